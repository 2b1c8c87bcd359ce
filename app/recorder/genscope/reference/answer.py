"""One pass over a path, beside the checks that lie on it."""

from collections.abc import Callable

import numpy as np

from ..capture.tensors import Floats
from ..records.rows import Attachment
from ..records.schema import Rounding
from .checks import Limits, Node, PendingCheck, distances
from .diagnosis import Run
from .tampering import RoundingNoise
from .watch import Pass, Variant

PROBED_LOGITS = 64  # positions at which their rounding is measured


class Answer:
    def __init__(
        self, path: list[Node], checks: list[PendingCheck], limits: Limits, run: Callable[[dict[int, list[int]]], Pass]
    ) -> None:
        """`run` is given the tokens whose logits count, by position."""
        self.counts = {check: count for check in checks if (count := check.count_on(path))}
        self._wanted: dict[int, list[int]] = {}
        for check, count in self.counts.items():
            for place, ids in check.wanted().items() if count == len(check.nodes) else ():
                self._wanted[place] = list(dict.fromkeys(self._wanted.get(place, []) + ids))
        self.path, self._limits, self.done = path, limits, run(self._wanted)

    def _logits(self, check: PendingCheck) -> Floats | None:
        for place, ids in check.wanted().items():
            if self.counts[check] == len(check.nodes) and place in self.done.logits:
                return self.done.logits[place][[self._wanted[place].index(token) for token in ids]]
        return None

    def first_apart(self, check: PendingCheck) -> int | None:
        return check.first_apart(self.done, self.counts[check], self._limits)

    def looks_right(self, check: PendingCheck) -> bool:
        return self.first_apart(check) is None and check.logits_look_right(self._logits(check), self._limits)

    def attachment(self, check: PendingCheck) -> Attachment:
        return check.answered(self.done, self.counts[check], self._logits(check))

    def rounding(self, run: Run, step: float, layers: int) -> Rounding | None:
        """How far this pass is from the same with its input nudged by `step`, at worst."""
        nudge, wanted = RoundingNoise(step), dict(sorted(self._wanted.items())[-PROBED_LOGITS:])
        other = run(self.path, wanted, Variant(nudge))
        if not nudge.was_applied or not other.layers or other.layers != self.done.layers:
            return None
        floor = np.full(layers, step / 2, np.float32)
        floor[other.layers] = np.maximum(distances(self.done.summaries, other.summaries).max(1), floor[0])
        pairs = [(each, self.done.logits[place]) for place, each in other.logits.items() if place in self.done.logits]
        logits = [np.nan_to_num(np.abs(ours - theirs).max() / max(np.abs(ours).max(), 1)) for ours, theirs in pairs]
        first = min(self.counts, key=lambda check: check.record.number or 0)
        worst = np.array(max(logits), np.float32) if logits else None
        return Rounding(
            first.record.number or 0, row=first.sequence.row, layers=np.maximum.accumulate(floor), logits=worst
        )
