"""Finds the parts of genscope that are compiled."""

import os
import shutil
import sys
from pathlib import Path

from .errors import InputError

NAME = "genscope-cli"
MISSING = (
    "not found, so there is no verdict. Install genscope's wheel, which includes it, or put it on the PATH; "
    "packaging/setup.sh makes both. A trace can also be checked on any other machine"
)


def find_checker() -> str:
    """In the package, in the build folder that holds this Python or this source, or on the PATH."""
    package = Path(__file__).resolve().parents[1]
    folders = [package / "bin", Path(sys.prefix).parent / "bin", package.parent.parent.parent / "build" / "bin"]
    folders += [each / "bin" for each in package.parents[3:4]]  # an install has the package under share
    folders[:0] = [Path(os.environ["GENSCOPE_BUILD"]) / "bin"] if "GENSCOPE_BUILD" in os.environ else []
    found = shutil.which(NAME, path=os.pathsep.join([*map(str, folders), os.environ.get("PATH", "")]))
    if found is None:
        raise InputError(NAME, MISSING)
    return found


def find_library(name: str) -> Path:
    """The wheel has it beside genscope-cli, and a build or an install under lib."""
    folder = Path(find_checker()).resolve().parent
    for place in (folder, folder.parent / "lib" / "genscope"):
        if (place / name).exists():
            return place / name
    raise InputError(name, f"it comes with genscope-cli, but was not found near {folder}")
