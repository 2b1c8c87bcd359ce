"""Sets a pass of the program's model beside a witness's, and finds where to record the operations of both."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from ..capture.taps.widening import Widening
from ..capture.tensors import Floats
from ..records.schema import OperationSlice, PassFigures
from ..reference.faint import NOISE
from ..reference.tampering import Proceed, Tampering
from ..reference.tracing import Traced
from ..reference.watch import Pass

FIRST_POSITIONS, LAST_POSITIONS = 32, 32
LEAST_NOISE = 1e-3
JUMP = 3
TELLING_POSITION = 7  # a rotation or a mask shows little before it
MOST_CONTEXT = 1 << 14
MOST_VALUES = 1 << 21

Run = Callable[[int, dict[int, list[int]], Tampering], Pass]  # takes a length, and the tokens whose logits count


class Circumstances(Tampering):
    def __init__(self, widens: bool, change: Callable[[nn.Module], None] | None = None) -> None:
        self._widens, self._change = widens, change

    def around_model(self, root: nn.Module, proceed: Proceed) -> Any:
        if self._change is not None:
            self._change(root)
        return Widening().around(proceed) if self._widens else proceed()


@dataclass
class Question:
    """What both sides are asked about one sequence."""

    length: int
    tokens: list[int]  # whose logits count
    width: int

    @property
    def positions(self) -> list[int]:
        return [each for each in range(self.length) if not FIRST_POSITIONS <= each < self.length - LAST_POSITIONS]

    def figures_in(self, done: Pass) -> PassFigures:
        blank = np.full(len(self.tokens), np.nan, np.float32)
        logits = np.array([done.logits.get(each, blank) for each in self.positions], np.float32)
        summaries = np.ascontiguousarray(done.summaries[:, self.positions, :5]) if done.layers else None
        return PassFigures(done.layers, summaries, logits if self.tokens else None)

    def ask(self, run: Run, circumstances: Tampering) -> Pass:
        return run(self.length, dict.fromkeys(self.positions, self.tokens) if self.tokens else {}, circumstances)

    def operations(self, run: Run, circumstances: Tampering, layer: int | None, position: int) -> OperationSlice | None:
        """None if they are too many to keep."""
        run(position + 1, {}, traced := Traced(layer, self.width, circumstances))
        for each in traced.found.operations:
            each.context = each.context if each.context is not None and each.context.size <= MOST_CONTEXT else None
        size = sum(each.values.size for each in traced.found.operations if each.values is not None)
        return traced.found if size <= MOST_VALUES else None


def distances_of_added(ours: Floats, theirs: Floats) -> Floats:
    """[layers, positions], roughly as the checker has them."""
    ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
    own, due = (np.diff(each[..., :4], axis=0, prepend=0) for each in (ours, theirs))
    norms = np.maximum(ours[..., 4], theirs[..., 4])
    size = np.maximum(np.sqrt((own**2 + due**2).mean(-1) / 2), 0.1 * norms)
    size[0] = norms[0]
    found: Floats = np.sqrt(np.square(own - due).mean(-1)) / np.maximum(size, 1e-30)
    return np.where(np.isfinite(ours[..., 4]) == np.isfinite(theirs[..., 4]), np.nan_to_num(found), np.inf)


def distances_of_logits(ours: Floats, theirs: Floats) -> Floats:
    """A constant may have been added to all."""
    apart = ours - theirs
    found: Floats = np.nan_to_num(np.abs(apart - apart[:, :1]).max(1) / np.maximum(np.abs(theirs).max(1), 1))
    return found


def first_apart(
    ours: PassFigures, theirs: PassFigures, positions: list[int], dtype: str
) -> tuple[int | None, int] | None:
    """A layer, or None for the logits, and a position. This only chooses what to record: the checker judges."""
    lines: list[tuple[int | None, Floats]] = []
    with np.errstate(all="ignore"):
        if count := min(len(ours.layers), len(theirs.layers)):
            apart = distances_of_added(np.asarray(ours.summaries)[:count], np.asarray(theirs.summaries)[:count])
            lines += zip(ours.layers, apart, strict=False)
        if ours.logits is not None and theirs.logits is not None:
            lines.append((None, distances_of_logits(np.asarray(ours.logits), np.asarray(theirs.logits))))
    noise = NOISE.get(dtype, LEAST_NOISE)
    for layer, line in lines:
        if np.median(line) > JUMP * noise or line.max() > 2 * JUMP * noise:
            clear = np.flatnonzero(line >= line.max() / 2)
            return layer, positions[int(next((each for each in clear if each >= TELLING_POSITION), clear[-1]))]
        noise = max(noise, float(np.median(line)))
    return None
