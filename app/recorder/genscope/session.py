"""What is known of the recorded process: its command, its rank, and the line that it is running."""

import hashlib
import linecache
import os
import platform
import shlex
import sys
from pathlib import Path
from types import FrameType, TracebackType
from typing import Any

import torch

VERSION = "0.1.0"

LIBRARIES = frozenset({"genscope", "torch", "transformers", "accelerate", "peft", "contextlib", "runpy"})


class InputError(ValueError):
    """Something that the recorder was given cannot be used."""

    def __init__(self, subject: object, cause: str) -> None:
        super().__init__(f"{subject}: {cause}")


def warn(message: str) -> None:
    # Not `warnings.warn`, which the recorded program may have turned into an error.
    print(f"genscope: {message}", file=sys.stderr)


def describe_error(error: BaseException) -> str:
    try:
        text = str(error)
    except Exception:
        text = ""
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def rank() -> int | None:
    """None unless the process is one of several."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank() if torch.distributed.get_world_size() > 1 else None
    number, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return int(number) if number.isdecimal() and size.isdecimal() and int(size) > 1 else None


def group() -> str:
    parts = [os.environ.get(name, "") for name in ("TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT")]
    if "LOCAL_WORLD_SIZE" in os.environ and os.environ["LOCAL_WORLD_SIZE"] == os.environ.get("WORLD_SIZE"):
        parts.append(str(os.getppid()))  # the launcher, which tells two runs on one port apart
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def path_of_rank(path: Path) -> Path:
    number = rank()
    return path if number is None else path.with_name(f"{path.stem}.rank{number}{path.suffix}")


def session_info(command: list[str], number: int | None) -> dict[str, Any]:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for name in ("transformers", "accelerate", "peft"):
        if name in sys.modules:
            versions[name] = str(getattr(sys.modules[name], "__version__", ""))
    return {
        "writer": f"genscope recorder {VERSION}",
        "versions": versions,
        "holds_sequence": False,
        "command": shlex.join(command),
        "rank": number,
        "group": None if number is None else group(),
    }


def is_users(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__package__") or frame.f_globals.get("__name__")).partition(".")[0] not in LIBRARIES


def format_line(frame: FrameType, line: int) -> str:
    name = frame.f_code.co_filename
    return f"{name}:{line}: {linecache.getline(name, line).strip()}".removesuffix(": ")


def calling_line() -> str:
    """The innermost line on the call stack that is no library's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not is_users(frame):
        frame = frame.f_back
    return "" if frame is None else format_line(frame, frame.f_lineno)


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
        if trace.tb_next.tb_frame.f_globals.get("__package__") == __package__:
            trace.tb_next = trace.tb_next.tb_next
        else:
            trace = trace.tb_next
