"""Has a warning name the line that it would without the recorder.

`warnings.warn` counts frames to find that line, and a tap adds some. So while a tapped call runs, a stand-in counts
only the others. It is gone between such calls, or what the program imports there would keep it.
"""

import sys
import warnings
from _warnings import warn as pythons_warn
from collections.abc import Callable
from types import FrameType, FunctionType
from typing import Any

from torch.compiler import is_compiling

from ...base.process import package_of

# Those that have the function as `warn`: its own module, and any of a tapped method that imports it so.
HOMES: list[dict[str, Any]] = [vars(warnings)]


def is_import(frame: FrameType) -> bool:
    """Python does not count these."""
    return "importlib" in frame.f_code.co_filename and "_bootstrap" in frame.f_code.co_filename


def warn(message: Any, category: Any = None, stacklevel: int = 1, source: Any = None, **options: Any) -> None:
    __tracebackhide__ = True
    skipped = options.pop("skip_file_prefixes", ()) if sys.version_info >= (3, 12) else ()
    left, level = max(stacklevel - 1, bool(skipped)), 2
    frame: FrameType | None = sys._getframe(1)
    while left and frame is not None:
        frame = frame.f_back
        if frame is None or not is_import(frame):
            level += 1
            left -= frame is None or not (
                package_of(frame) == "genscope" or frame.f_code.co_filename.startswith(skipped)
            )
    pythons_warn(message, category, level, source, **options)


def add_home(method: Any) -> None:
    while method is not None:
        space = getattr(method, "__globals__", {})
        if any(space.get("warn") is each for each in (warn, pythons_warn)) and all(each is not space for each in HOMES):
            HOMES.append(space)
        method = vars(method).get("__wrapped__") if type(method) is FunctionType else None


def switch(is_on: bool) -> None:
    """Any function that the program has put there stays."""
    for space in HOMES:
        if space.get("warn") is (pythons_warn if is_on else warn):
            space["warn"] = warn if is_on else pythons_warn


def around(work: Callable[..., Any], *arguments: Any) -> Any:
    if is_compiling():
        return work(*arguments)
    try:
        switch(is_on=True)
        return work(*arguments)
    finally:
        switch(is_on=False)
