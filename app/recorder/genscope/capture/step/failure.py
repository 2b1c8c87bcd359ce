"""What an exception's frames show: the statement that threw, and the tensors that it names."""

import difflib
import linecache
import re
import sys
import traceback
from types import FrameType
from typing import Any

from torch import Tensor, nn

from ...base.errors import attempt, describe_error
from ...base.process import function_of, package_of
from ...records.schema import MissingName, NamedTensor, SourcePlace, StepError
from ..tensors import device_name, dtype_name, local

MOST_LINES = 6
MOST_PLACES = 8
MOST_TENSORS = 12
MOST_READ = 1 << 20
NAME = re.compile(r"[A-Za-z_]\w*(?:\.[A-Za-z_]\w*|\[-?\d+\])*")
PART = re.compile(r"\.\w+|\[-?\d+\]")


def statement_at(frame: FrameType, line: int) -> str:
    text = ""
    for number in range(line, line + MOST_LINES):
        text += " " + linecache.getline(frame.f_code.co_filename, number).strip()
        if sum(map(text.count, "([")) <= sum(map(text.count, ")]")):
            break
    return text.strip()


def member(value: Any, part: str) -> Any:
    """By a plain attribute or a sequence's index, so that none of the program's code runs. None if there is none."""
    if part[0] == "[":
        index = int(part[1:-1])
        return value[index] if type(value) in (tuple, list) and -len(value) <= index < len(value) else None
    own = getattr(value, "__dict__", {})
    spaces = (own, value._parameters, value._buffers) if isinstance(value, nn.Module) else (own,)
    return next((space[part[1:]] for space in spaces if part[1:] in space), None)


def resolve(frame: FrameType, path: str) -> tuple[str, Any]:
    """As far as it leads, or up to the first tensor."""
    name = PART.split(path)[0]
    value = frame.f_locals.get(name)
    for part in PART.findall(path):
        if isinstance(value, Tensor) or (inner := member(value, part)) is None:
            break
        name, value = name + part, inner
    return name, value


def flaw_of(tensor: Tensor) -> str:
    if tensor.isneginf().all(-1).any():
        return "emptied"
    return "infinite" if tensor.isposinf().any() else "nan" if tensor.isnan().any() else ""


def described(name: str, tensor: Tensor, is_named: bool) -> NamedTensor:
    found = NamedTensor(name, list(tensor.shape), dtype_name(tensor.dtype), device_name(tensor.device), is_named)
    if not tensor.is_floating_point() and 0 < tensor.numel() <= MOST_READ:
        found.extremes = attempt(lambda: [int(local(tensor).min()), int(local(tensor).max())]) or ()
    elif 0 < tensor.numel() <= MOST_READ and tensor.dim():
        found.flaw = attempt(lambda: flaw_of(local(tensor))) or ""
    return found


def tensors_at(frames: list[tuple[FrameType, int]]) -> list[NamedTensor]:
    """Those that the last two statements name, and then the other locals of the innermost frame of the model's."""
    found: dict[int, NamedTensor] = {}
    own = [each for each in frames if package_of(each[0]) != "torch"]
    # Inside torch, only a module's own `forward` tells something: its weight.
    inner = (
        [each for each in frames[frames.index(own[-1]) :] if each[0].f_code.co_name == "forward"][-1:] if own else []
    )
    for frame, line in [*own[-1:], *inner]:
        for name, value in (resolve(frame, path) for path in NAME.findall(statement_at(frame, line))):
            if isinstance(value, Tensor):
                found.setdefault(id(value), described(name, value, True))
    for name, value in own[-1][0].f_locals.items() if own else ():
        if isinstance(value, Tensor):
            found.setdefault(id(value), described(name, value, False))
    return list(found.values())[:MOST_TENSORS]


def missing_name(error: BaseException, frame: FrameType) -> MissingName | None:
    """An attribute or a keyword that a library's object does not have."""
    owner, name = getattr(error, "obj", None), getattr(error, "name", None)
    if isinstance(error, AttributeError) and name is None and (found := re.search(r"attribute '(\w+)'", str(error))):
        owner, name = frame.f_locals.get("self"), found[1]
    if not isinstance(error, AttributeError) or owner is None or name is None:
        return None
    kind = owner if isinstance(owner, type) else type(owner)
    library = kind.__module__.partition(".")[0]
    public = [each for each in dir(kind) if each[0] != "_"]
    version = str(getattr(sys.modules.get(library), "__version__", ""))
    return MissingName(kind.__name__, name, library, version, difflib.get_close_matches(name, public, 2))


def is_stop(error: BaseException) -> bool:
    """Whether the program raised it only to cut a call short, once it had the activations that it came for."""
    frames = list(traceback.walk_tb(error.__traceback__))
    if not isinstance(error, Exception) or not frames or not statement_at(*frames[-1]).startswith("raise "):
        return False
    is_bare = not error.args and type(error) in (Exception, ValueError, RuntimeError)
    return is_bare or re.search("Stop|Early|Exit|Abort|Catch|Caught|Done", type(error).__name__) is not None


def error_of(error: BaseException, layer: int | None = None) -> StepError:
    record = StepError(describe_error(error), layer)
    frames = [each for each in traceback.walk_tb(error.__traceback__) if package_of(each[0]) != "genscope"]
    if frames and isinstance(error, Exception):
        own = next((each for each in reversed(frames) if package_of(each[0]) != "torch"), frames[-1])
        record.function = own[0].f_code.co_name
        record.owner = type(own[0].f_locals["self"]).__name__ if "self" in own[0].f_locals else ""
        record.statement = attempt(lambda: statement_at(*own)) or ""
        record.tensors = attempt(lambda: tensors_at(frames)) or ()
        outside = [(frame, line) for frame, line in reversed(frames) if package_of(frame) != "torch"]
        record.places = [
            SourcePlace(frame.f_code.co_filename, line, function_of(frame)) for frame, line in outside[:MOST_PLACES]
        ]
        record.missing = attempt(lambda: missing_name(error, frames[-1][0]))
    return record
