"""What is known of the recorded process: its command, its rank, and the line that it is running."""

import hashlib
import inspect
import linecache
import os
import platform
import sys
from pathlib import Path
from types import CodeType, FrameType, TracebackType
from typing import Any

from .libraries import PACKAGES

VERSION = "0.2.0"

LIBRARIES = frozenset({*PACKAGES, "genscope", "contextlib", "runpy", "threading", "multiprocessing"})


def rank() -> int | None:
    """None unless the process is one of several."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank()) if distributed.get_world_size() > 1 else None
    number, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return int(number) if number.isdecimal() and size.isdecimal() and int(size) > 1 else None


def group() -> str:
    parts = [os.environ.get(name, "") for name in ("TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT")]
    if "LOCAL_WORLD_SIZE" in os.environ and os.environ["LOCAL_WORLD_SIZE"] == os.environ.get("WORLD_SIZE"):
        parts.append(str(os.getppid()))  # the launcher, which tells two runs on one port apart
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def path_of_rank(path: Path, number: int | None) -> Path:
    return path if number is None else path.with_name(f"{path.stem}.rank{number}{path.suffix}")


def versions() -> dict[str, str]:
    found = {name: str(getattr(sys.modules[name], "__version__", "")) for name in PACKAGES if name in sys.modules}
    return found | {"python": platform.python_version()}


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__package__") or frame.f_globals.get("__name__")).partition(".")[0]


def is_users(frame: FrameType) -> bool:
    return package_of(frame) not in LIBRARIES


def line_above(frame: FrameType | None) -> tuple[CodeType, int] | None:
    """The innermost line that is neither torch's nor genscope's."""
    while frame is not None and package_of(frame) in ("torch", "genscope"):
        frame = frame.f_back
    return None if frame is None else (frame.f_code, frame.f_lineno)


def format_line(frame: FrameType, line: int) -> str:
    name = frame.f_code.co_filename
    return f"{name}:{line}: {linecache.getline(name, line).strip()}".removesuffix(": ")


def function_of(frame: FrameType) -> str:
    return str(getattr(frame.f_code, "co_qualname", frame.f_code.co_name))  # Python 3.10 has only the plain name


def variables_of(frame: FrameType) -> list[tuple[str, Any]]:
    held = frame.f_locals
    found = list(held.items())
    # Before Python 3.13 the frame keeps that dictionary, which would keep old values alive.
    if sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED and sys.getrefcount(held) <= 3:
        for name in frame.f_code.co_varnames:
            held.pop(name, None)
    return found


def calling_line() -> tuple[str, str]:
    """The innermost line on the call stack that is no library's, and its function."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not is_users(frame):
        frame = frame.f_back
    return ("", "") if frame is None else (format_line(frame, frame.f_lineno), function_of(frame))


def raising_line(error: BaseException) -> str:
    found, trace = "", error.__traceback__
    while trace is not None:
        if is_users(trace.tb_frame):
            found = format_line(trace.tb_frame, trace.tb_lineno)
        trace = trace.tb_next
    return found


def hide_own_frames(trace: TracebackType | None) -> None:
    """Takes the taps out of a traceback, which then reads as it would have without them."""
    while trace is not None and trace.tb_next is not None:
        if package_of(trace.tb_next.tb_frame) == "genscope":
            trace.tb_next = trace.tb_next.tb_next
        else:
            trace = trace.tb_next
