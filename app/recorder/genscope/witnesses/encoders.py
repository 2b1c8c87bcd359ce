"""Holds a padded row's encoding to that of the same row alone. The reference does that for a decoder."""

import functools
import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..base.errors import attempt
from ..capture.taps.code import is_programs
from ..capture.taps.methods import Arguments
from ..capture.taps.widening import HALVES, Widening
from ..capture.tensors import first_tensor
from ..records.schema import RowAlone, Runs, SourcePlace
from ..reference.arguments import call_with
from ..reference.aside import on_copy
from ..reference.guard import Guard
from ..reference.refusal import NoReference
from .models import QUANTISES
from .places import calling_places

HARMLESS, HALF_NOISE = 0.01, 0.04  # of the output's norm
PART_NOISE = 1e-4


@dataclass
class Call:
    """Of an encoder, with the row that has the most padding."""

    encoder: nn.Module
    arguments: Arguments
    output: Tensor
    row: int
    kept: slice  # its real positions

    def row_of(self, value: Any, is_trimmed: bool) -> Any:
        rows, length = self.output.shape[:2]
        if not isinstance(value, Tensor) or value.shape[:1] != (rows,):
            return value
        # Features have their positions first, and may be as wide as they are long. A mask may be square.
        last = 2 if value.is_floating_point() and value.dim() == 3 else value.dim()
        axes = [self.kept if is_trimmed and size == length else slice(None) for size in value.shape[1:last]]
        return value[(slice(self.row, self.row + 1), *axes)]

    def encode(self, rows: str, widens: bool = True, hook: Any = None) -> Tensor:
        """The row's real positions, from `all` the rows, from that row when `padded`, or from it `alone`."""
        given = {
            name: each if rows == "all" else self.row_of(each, rows == "alone") for name, each in self.arguments.items()
        }

        def work(own: nn.Module) -> Any:
            for name, part in own.named_modules() if hook else ():
                part._forward_hooks[-1] = functools.partial(hook, name)
            return Widening().around(lambda: call_with(own, given)) if widens else call_with(own, given)

        output = first_tensor(on_copy(self.encoder, work, guard := Guard()))
        if guard.rounded:
            raise NoReference(QUANTISES)
        assert output is not None
        return output[0] if rows == "alone" else output[self.row if rows == "all" else 0, self.kept]

    def first_leak(self) -> str:
        """The first part whose output at the real positions depends on the padding."""
        alone: dict[str, tuple[torch.Size, float]] = {}
        leaks: list[str] = []
        met: set[str] = set()

        def note(name: str, part: nn.Module, given: Any, result: Any) -> None:
            if (output := first_tensor(result)) is not None and output.is_floating_point():
                alone.setdefault(name, (output.shape, float(output.abs().sum())))

        def compare(name: str, part: nn.Module, given: Any, result: Any) -> None:
            if name in alone and name not in met and (output := first_tensor(result)) is not None:
                met.add(name)
                shape, due = alone[name]
                axes = [
                    slice(None) if own == other else self.kept for own, other in zip(output.shape, shape, strict=True)
                ]
                if (real := output[tuple(axes)]).shape == shape and abs(
                    float(real.abs().sum()) - due
                ) > PART_NOISE * due:
                    leaks.append(name)

        self.encode("alone", hook=note)
        self.encode("padded", hook=compare)
        return leaks[0] if leaks else ""


def distance(ours: Tensor, theirs: Tensor) -> float:
    return float((ours.float() - theirs.float()).norm() / theirs.float().norm())


def padded_call(encoder: nn.Module, arguments: Arguments, result: Any, padding: list[Runs]) -> Call | None:
    """None unless a row is padded at one end."""
    output, counts = first_tensor(result), [runs[0][1] - runs[0][0] if len(runs) == 1 else 0 for runs in padding]
    if output is None or not any(counts):
        return None
    begin, end = padding[row := counts.index(max(counts))][0]
    if (begin == 0) == (end == output.shape[1]):
        return None
    return Call(encoder, arguments, output.detach(), row, slice(end, None) if begin == 0 else slice(begin))


def hear_alone(call: Call) -> RowAlone | None:
    """None if they agree. One pass shows that, and the others are run only to confirm and explain a difference."""
    own = call.output[call.row, call.kept]
    is_half = own.dtype in HALVES or any(each.dtype in HALVES for each in call.encoder.parameters())
    if not distance(own, call.encode("alone", widens=False)) > (HALF_NOISE if is_half else HARMLESS):
        return None
    alone, kind = call.encode("alone"), type(call.encoder)
    is_padding = (apart := distance(call.encode("padded"), alone)) > HARMLESS
    if not is_padding and not (apart := distance(call.encode("all"), alone)) > HARMLESS:
        return None
    part = (attempt(call.first_leak) or "") if is_padding else ""
    code = attempt(lambda: inspect.unwrap(kind.forward).__code__) if is_programs(kind.__module__) else None
    places = [SourcePlace(code.co_filename, code.co_firstlineno, f"{kind.__qualname__}.forward")] if code else []
    padding = call.output.shape[1] - len(own)
    return RowAlone(kind.__name__, padding, apart, is_padding, bool(call.kept.start), part, places + calling_places())
