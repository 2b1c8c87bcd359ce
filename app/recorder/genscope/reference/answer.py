"""One pass over a path, beside the checks that lie on it."""

from collections.abc import Callable

import numpy as np

from ..capture.tensors import Floats
from ..records.rows import Attachment
from ..records.schema import Rounding
from .checks import Limits, Node, PendingCheck, distances
from .diagnosis import Run
from .faint import faintly_wrong, parts_apart
from .tampering import RoundingNoise
from .watch import Pass, Variant

PROBED_LOGITS = 64  # positions at which their rounding is measured
UNSTEADY = 0.2  # of what a part adds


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
        self._faint = faintly_wrong(self.counts, self.done, limits.dtype)

    def _logits(self, check: PendingCheck) -> Floats | None:
        for place, ids in check.wanted().items():
            if self.counts[check] == len(check.nodes) and place in self.done.logits:
                return self.done.logits[place][[self._wanted[place].index(token) for token in ids]]
        return None

    def first_apart(self, check: PendingCheck) -> int | None:
        layers = [check.first_apart(self.done, self.counts[check], self._limits)]
        if check in self._faint and check.frozen is not None:
            layers.append(check.frozen.model.part_layers[self._faint[check]])
        return min((each for each in layers if each is not None), default=None)

    def looks_right(self, check: PendingCheck) -> bool:
        return self.first_apart(check) is None and check.logits_look_right(self._logits(check), self._limits)

    def attachment(self, check: PendingCheck) -> Attachment:
        return check.answered(self.done, self.counts[check], self._logits(check), bool(self._faint))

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
        found = Rounding(first.record.number or 0, np.maximum.accumulate(floor), worst, first.sequence.row)
        if self.done.added is not None and other.added is not None:
            found.parts = np.quantile(parts_apart(self.done.added, other.added), 0.7, 1).astype(np.float32)
            # A part that magnifies rounding does so very unevenly, so one nudge tells little about what follows it.
            if len(unsteady := np.flatnonzero(found.parts > UNSTEADY)) and found.layers is not None:
                found.layers[unsteady[0] * layers // len(found.parts) :] *= 2
        return found
