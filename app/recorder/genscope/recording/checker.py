"""Runs genscope-cli, where all judgement is."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..base.errors import InputError

NAME = "genscope-cli"
MISSING = (
    "not found, so there is no verdict. Install genscope's wheel, which includes it, or put it on the PATH; "
    "packaging/setup.sh makes both. A trace can also be checked on any other machine"
)


def find_checker() -> str:
    """In the package, in the build folder that holds this Python or this source, or on the PATH."""
    package = Path(__file__).resolve().parents[1]
    folders = [package / "bin", Path(sys.prefix).parent / "bin", package.parent.parent.parent / "build" / "bin"]
    folders[:0] = [Path(os.environ["GENSCOPE_BUILD"]) / "bin"] if "GENSCOPE_BUILD" in os.environ else []
    found = shutil.which(NAME, path=os.pathsep.join([*map(str, folders), os.environ.get("PATH", "")]))
    if found is None:
        raise InputError(NAME, MISSING)
    return found


def run_checker(*arguments: str | Path) -> subprocess.CompletedProcess[str]:
    """Raises InputError unless it has given an answer."""
    try:
        done = subprocess.run(
            [find_checker(), *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            check=False,
        )
    except OSError as error:
        raise InputError(NAME, f"cannot be run: {error.strerror}") from None
    if done.returncode not in (0, 1, 3) or not done.stdout:
        raise InputError(NAME, done.stderr.strip().removeprefix("error: ") or f"ended with status {done.returncode}")
    return done


def verdict_of(trace: Path, allowed: Iterable[str] = ()) -> dict[str, Any]:
    """As docs/command-line.md describes it."""
    verdict: dict[str, Any] = json.loads(
        run_checker("check", trace, "--json", *(f"--allow={rule}" for rule in allowed)).stdout
    )
    return verdict
