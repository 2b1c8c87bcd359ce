"""Why a step has no reference."""

import traceback
from types import FrameType

from ..base.errors import is_interrupt
from ..base.process import package_of


class NoReference(Exception):
    """There can be no reference, for this reason."""


def name_of(frame: FrameType) -> str:
    owner = f"{type(frame.f_locals['self']).__name__}." if "self" in frame.f_locals else ""
    return owner + frame.f_code.co_name


def reason_of(error: Exception) -> str:
    """A failed pass is most often the reference's own fault, so its exception would only mislead."""
    if is_interrupt(error):
        raise error
    if isinstance(error, NoReference):
        return str(error)
    if isinstance(error, MemoryError) or "OutOfMemory" in type(error).__name__:
        return "the reference ran out of memory"
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    names = [name_of(each) for each in frames if package_of(each) not in ("genscope", "torch", "contextlib")]
    where = f", and stopped in {names[-1]}" if names else ""
    return f"a copy of the model could not be run on a whole sequence without its cache{where}"
