"""Runs genscope-cli, where all judgement is."""

import json
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..base.errors import InputError
from ..base.programs import NAME, find_checker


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
