"""What recorded steps computed, on a tree of the sequences that they fed, until a pass has answered for them."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..capture.attention.masks import runs_of
from ..capture.attention.parts import LayerParts
from ..capture.tensors import Floats
from ..records.rows import Attachment, StepRecord
from ..records.schema import ReferenceGap, ReferenceOutput, SequenceRecord
from .beginning import Beginning
from .budget import OUT_OF_TIME
from .hooks import Change
from .opening import Start
from .passes import FrozenModel
from .watch import Pass
from .written import WrittenKeys

TIMES_THE_FLOOR = 2.5
FAINT = 0.05


@dataclass(eq=False, slots=True)
class Node:
    """One position. Sequences that begin alike share theirs."""

    parent: "Node | None"
    token: Any  # an id, one for each codebook, or the digest of an embedding row
    embedding: Tensor | None
    depth: int
    start: Start | None = None  # the call that its sequence began with, if that held more than tokens
    change: Change | None = None  # that hooks made here

    def path(self) -> list["Node"]:
        nodes: list[Node] = []
        node: Node | None = self
        while node is not None:
            nodes.append(node)
            node = node.parent
        return nodes[::-1]


def trigger_of(dtype: str) -> float:
    """The one loose tolerance, which only chooses the passes to run. It is stricter than the checker's."""
    return max(float(torch.finfo(getattr(torch, dtype)).eps ** 0.5 / 2), 8e-4)


def looks_same(ours: Floats, theirs: Floats, scale: Floats, dtype: str) -> bool:
    with np.errstate(all="ignore"):
        return not bool((np.abs(ours - theirs) > trigger_of(dtype) * scale).any())


def distances(ours: Floats, theirs: Floats) -> Floats:
    """[layers, positions], from two sets of summaries, by the formula in docs/trace-format.md."""
    with np.errstate(all="ignore"):
        difference = ours[..., :5].astype(np.float64) - theirs[..., :5]
        apart = np.maximum(np.sqrt(np.square(difference[..., :4]).mean(-1)), np.abs(difference[..., 4]))
        found: Floats = np.nan_to_num(apart / np.maximum.accumulate(np.maximum(ours[..., 4], theirs[..., 4])), posinf=1)
    return found.astype(np.float32)


@dataclass
class Limits:
    """What rounding explains."""

    dtype: str
    floor: Floats | None = None  # by layer, if it was measured
    of_logits: float = 0


@dataclass(eq=False)
class PendingCheck:
    """What one step computed for one sequence."""

    record: StepRecord
    sequence: SequenceRecord
    indices: list[int]  # in the row, padding aside
    nodes: list[Node]  # for each of those
    layers: list[int]
    summaries: Floats  # [layers, indices, 6]
    frozen: FrozenModel | None = None
    problem: str = ""
    is_beam: bool = False
    unseen_past: bool = False
    written: WrittenKeys | None = None
    parts: dict[int, LayerParts] = field(default_factory=dict)  # by layer
    parts_line: int | None = None  # its own among them, if they were read for each sequence and not for each row
    as_fed: Node | None = None  # its last position, if its cache holds something other than its request
    beginning: Beginning | None = None
    doubt: str = ""  # why it may rightly differ from a pass
    doubt_of_logits: str = ""  # the same, for what follows the layers

    def count_on(self, path: list[Node]) -> int:
        """How many of its positions lie on that path."""
        count = max(min(len(self.nodes), len(path) - self.nodes[0].depth), 0)
        while count and path[self.nodes[count - 1].depth] is not self.nodes[count - 1]:
            count -= 1
        return count

    def wanted(self) -> dict[int, list[int]]:
        """Its top tokens, by their position."""
        outcome = self.record.outcome_of(self.sequence)
        if outcome is None or outcome.top is None or outcome.choice_index != self.indices[-1]:
            return {}
        return {self.nodes[-1].depth: outcome.top.ids}

    def _beside(self, done: Pass, count: int) -> tuple[list[int], Floats, Floats]:
        layers = [layer for layer in self.layers if layer in done.layers]
        first = self.nodes[0].depth
        theirs = done.summaries[:, first : first + count][[done.layers.index(layer) for layer in layers]]
        return layers, self.summaries[[self.layers.index(layer) for layer in layers], :count], theirs

    def first_apart(self, done: Pass, count: int, limits: Limits) -> int | None:
        """The first layer that looks wrong."""
        layers, ours, theirs = self._beside(done, count)
        if not layers:
            return None
        floor = limits.floor
        most = trigger_of(limits.dtype) if floor is None else TIMES_THE_FLOOR * floor[layers, None]
        shares = (distances(ours, theirs) / most).max(1)
        if not (shares > 1).any():
            return None
        # In float32 a small fault stands far above rounding some layers before it passes the limit.
        return layers[int(np.argmax(shares > (1 if floor is not None else FAINT)))]

    def logits_look_right(self, logits: Floats | None, limits: Limits) -> bool:
        outcome = self.record.outcome_of(self.sequence)
        if logits is None or outcome is None or outcome.top is None:
            return True
        ours = np.array(outcome.top.logits)
        most = (
            trigger_of(limits.dtype)
            if limits.floor is None
            else TIMES_THE_FLOOR * max(limits.floor[-1], limits.of_logits)
        )
        with np.errstate(all="ignore"):
            is_far = (np.abs(ours - logits) > most * max(np.abs(logits).max(), 1)).any()
        return not is_far and np.array_equal(np.isfinite(ours), np.isfinite(logits))

    def answered(self, done: Pass, count: int, logits: Floats | None, has_parts: bool) -> Attachment:
        assert self.frozen is not None
        assert self.record.number is not None
        layers, _, theirs = self._beside(done, count)
        indices, windows = runs_of(self.indices[:count]), [done.windows.get(layer, -1) for layer in layers]
        figures = theirs[..., :4], theirs[..., 4], self.nodes[0].depth, windows, logits
        # Inside compiled code, what a hook changes cannot be seen.
        has_hooks = self.frozen.left_out_hooks and self.frozen.reference is None and not self.layers
        first = self.beginning.step.calls.get(self.frozen.key) if self.beginning else None
        return ReferenceOutput(
            self.record.number,
            self.sequence.row,
            indices,
            layers,
            *figures,
            has_hooks,
            first is not None and not self.frozen.model.library.has_standard_arguments and first.has_mask(),
            self.unseen_past,
            done.added[:, figures[2] : figures[2] + count] if has_parts and layers and done.added is not None else None,
        )

    def declined(self, problem: str) -> Attachment:
        assert self.record.number is not None
        return ReferenceGap(self.record.number, self.sequence.row, problem=problem, out_of_time=problem == OUT_OF_TIME)
