"""Chooses the passes that answer for a model's checks, within a budget of positions."""

import contextlib
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ..errors import attempt
from ..observe.parts import STATE
from ..observe.tensors import Floats
from ..records.attachments import Attachment, Rounding
from .budget import OVER_BUDGET, Budget
from .checks import Node, PendingCheck, distances, looks_same
from .diagnosis import CauseSearch
from .model_copy import NoReference
from .passes import FrozenModel
from .tampering import RoundingNoise
from .watch import PLAIN, Pass, Variant

PROBED_TOKENS = 4
MOST_IN_A_ROW = 2
PROBED_LOGITS = 64  # positions at which their rounding is measured
NOT_RETURNED = "only the beams that were returned were run again; the other rules judge the rest"


class Answer:
    """One pass over a path, beside the checks that lie on it."""

    def __init__(self, plan: "Plan", path: list[Node], checks: list[PendingCheck]) -> None:
        self.counts = {check: count for check in checks if (count := check.count_on(path))}
        self._wanted: dict[int, list[int]] = {}
        for check, count in self.counts.items():
            for place, ids in check.wanted().items() if count == len(check.nodes) else ():
                self._wanted[place] = list(dict.fromkeys(self._wanted.get(place, []) + ids))
        self._plan, self._path, self.done = plan, path, plan.run(path, self._wanted)

    def _logits(self, check: PendingCheck) -> Floats | None:
        for place, ids in check.wanted().items():
            if self.counts[check] == len(check.nodes) and place in self.done.logits:
                return self.done.logits[place][[self._wanted[place].index(token) for token in ids]]
        return None

    def looks_right(self, check: PendingCheck) -> bool:
        return check.looks_right(self.done, self.counts[check], self._logits(check), self._plan.floor)

    def rounding(self, dtype: torch.dtype, layers: int) -> Rounding | None:
        """How far this pass is from the same with its input nudged, at worst."""
        nudge, wanted = RoundingNoise(dtype), dict(sorted(self._wanted.items())[-PROBED_LOGITS:])
        other = self._plan.run(self._path, wanted, Variant(nudge))
        if not nudge.was_applied or not other.layers or other.layers != self.done.layers:
            return None
        floor = np.full(layers, torch.finfo(dtype).eps / 2, np.float32)
        floor[other.layers] = np.maximum(distances(self.done.summaries, other.summaries).max(1), floor[0])
        pairs = [(each, self.done.logits[place]) for place, each in other.logits.items() if place in self.done.logits]
        logits = [np.nan_to_num(np.abs(ours - theirs).max() / max(np.abs(ours).max(), 1)) for ours, theirs in pairs]
        first = min(self.counts, key=lambda check: check.record.number or 0)
        worst = np.array(max(logits), np.float32) if logits else None
        return Rounding(first.record.number or 0, first.sequence.row, np.maximum.accumulate(floor), worst)

    def first_apart(self, check: PendingCheck) -> int | None:
        return check.first_apart(self.done, self.counts[check], self._plan.floor)

    def attachment(self, check: PendingCheck) -> Attachment:
        if self.counts[check] == len(check.nodes) and (layer := self.first_apart(check)) is not None:
            self._plan.suspects[check] = layer
        elif self.counts[check] == len(check.nodes) > 1 and check.nodes[0].depth > 0:
            # A scan that ignores its state may hardly show in its output, but it shows in the state that it leaves.
            recurrent = [layer for layer, parts in check.parts.items() if STATE in parts.names]
            self._plan.scans += [(check, layer) for layer in recurrent[:1]]
        return check.answered(self.done, self.counts[check], self._logits(check))


class Plan:
    def __init__(self, frozen: FrozenModel, budget: Budget) -> None:
        self._frozen, self._budget = frozen, budget
        self._mixes_well = False
        self.floor: Floats | None = None  # by layer
        self.scans: list[tuple[PendingCheck, int]] = []  # of several positions, from a cached state
        self.suspects: dict[PendingCheck, int] = {}  # each with the first layer that looks wrong

    def run(
        self, path: list[Node], wanted: dict[int, list[int]], variant: Variant = PLAIN, is_set_back: bool = True
    ) -> Pass:
        surroundings = self._frozen.surroundings
        with contextlib.nullcontext() if surroundings is None else surroundings.set_back(is_set_back):
            return self._run(path, wanted, variant)

    def _run(self, path: list[Node], wanted: dict[int, list[int]], variant: Variant) -> Pass:
        device = self._frozen.device
        if (start := path[-1].start) is not None:
            self._budget.spent += max(len(path), start.length)
            more = [node.token for node in path[start.length :]]
            return self._frozen.run_from(start.opening.feeds(start, more, device), wanted, variant)
        tokens = [node.token for node in path if node.embedding is None]
        given = torch.tensor([tokens], dtype=torch.int64, device=device)
        if len(tokens) < len(path):
            own = iter(self._embed(given)[0] if tokens else ())
            given = torch.stack([next(own) if node.embedding is None else node.embedding.to(device) for node in path])[
                None
            ]
        self._budget.spent += len(path)
        return self._frozen.run(given, wanted, variant)

    def _embed(self, ids: Tensor) -> Tensor:
        """Some models scale their tokens' embeddings, and not those that they are given."""
        rows = self._frozen.embed(ids)
        if not self._mixes_well:
            by_id, by_row = (self._frozen.run(each[:, :PROBED_TOKENS].clone(), {}).summaries for each in (ids, rows))
            self._budget.spent += 2 * by_id.shape[1]
            if not looks_same(by_id, by_row, by_id[..., 4:5], self._frozen.model.info.dtype):
                raise NoReference("the model treats a token and its embedding differently, so one pass cannot mix them")
            self._mixes_well = True
        return rows

    def answer(self, checks: list[PendingCheck], returned: set[Node]) -> Iterator[Attachment]:
        """The longest sequences go first, since a pass over one answers for all the steps that lead up to it.

        Each request's longest is run whatever it costs, and the budget is for its forks.
        """
        waiting, served = dict.fromkeys(checks), set[int | None]()
        partly: dict[PendingCheck, tuple[int, Attachment]] = {}
        for leaf in sorted(checks, key=lambda check: -check.nodes[-1].depth):
            end = leaf.nodes[-1]
            is_due = leaf.sequence.request not in served or self._budget.allows(end.depth + 1)
            if leaf not in waiting or (leaf.is_beam and end not in returned) or not is_due:
                continue
            served.add(leaf.sequence.request)
            answer = Answer(self, end.path(), list(waiting))
            yield from self._measure_rounding(answer)
            whole = [check for check, count in answer.counts.items() if count == len(check.nodes)]
            wrong = [check for check in whole if not answer.looks_right(check)]
            problem = self._outer_cause(answer, end.path()) if wrong else ""
            yield from (check.declined(problem) for check in wrong if problem)
            yield from self._confirm(answer, [check for check in whole if not (problem and check in wrong)], end)
            for check in whole:
                del waiting[check]
            for check, count in answer.counts.items():
                if check in waiting and count > partly.get(check, (0, None))[0] and answer.looks_right(check):
                    partly[check] = count, answer.attachment(check)
        for check in waiting:
            if check in partly:
                yield partly[check][1]
            yield check.declined(NOT_RETURNED if check.is_beam and check.nodes[-1] not in returned else OVER_BUDGET)
        yield from self._diagnose()

    def _outer_cause(self, answer: Answer, path: list[Node]) -> str:
        """Why the pass has no say, if its result hangs on a variable that the program has changed between the steps."""
        surroundings, info = self._frozen.surroundings, self._frozen.model.info
        changed = [] if surroundings is None or info.ranks else surroundings.changed()
        if surroundings is None or not changed:
            return ""

        def agrees(length: int, is_set_back: bool) -> bool:
            other = attempt(lambda: self.run(path[:length], {}, PLAIN, is_set_back).summaries)
            ours = answer.done.summaries[:, :length]
            return (
                other is not None and other.shape == ours.shape and looks_same(ours, other, ours[..., 4:5], info.dtype)
            )

        if (settings := [each for each in changed if each.is_setting()]) and not agrees(len(path), False):
            changed = settings
        elif surroundings.fed >= len(path) or agrees(surroundings.fed, True):
            return ""
        return f"the model's result depends on {changed[0].name}, which the program changes between its steps"

    def _measure_rounding(self, answer: Answer) -> Iterator[Attachment]:
        """Once, on the longest sequence. In float32 a fixed tolerance is tight enough."""
        info = self._frozen.model.info
        if self.floor is None and info.dtype in ("bfloat16", "float16") and self._frozen.reference is None:
            rounding = attempt(lambda: answer.rounding(getattr(torch, info.dtype), len(info.layers)))
            if rounding is not None:
                self.floor = np.asarray(rounding.layers)
                yield rounding

    def _diagnose(self) -> Iterator[Attachment]:
        budget, spent = self._budget, self._budget.spent
        if self.scans and not self.suspects and not budget.has_probed_scan:
            budget.has_probed_scan, self.suspects = (
                True,
                dict([min(self.scans, key=lambda each: each[0].nodes[0].depth)]),
            )
        in_order = sorted(self.suspects, key=lambda each: (each.sequence.row, each.sequence.begin))
        firsts = {check.record.number: check for check in reversed(in_order)}
        for _, check in (
            [] if self._frozen.model.info.ranks else sorted(firsts.items())[: min(MOST_IN_A_ROW, budget.diagnoses)]
        ):
            budget.diagnoses -= 1
            if (found := attempt(CauseSearch(check, self.suspects[check], self.run).diagnosis)) is not None:
                yield found
        budget.spent = spent

    def _confirm(self, long: Answer, checks: list[PendingCheck], end: Node) -> Iterator[Attachment]:
        """Where RoPE depends on the length, only a pass as long as a step's own sequence can speak against it."""
        doubtful = sorted(
            (each for each in checks if each.nodes[-1] is not end and not long.looks_right(each)),
            key=lambda each: each.nodes[-1].depth,
        )
        if self._frozen.model.info.ranks:
            doubtful = []  # every rank must run the same passes, whatever its own numbers say
        in_doubt = set(doubtful)
        yield from (long.attachment(check) for check in checks if check not in in_doubt)
        groups, is_first = [doubtful] if doubtful else [], True
        while groups:
            group = groups.pop()
            # The first try is cheap. After it, halving finds the first step that is wrong.
            middle = 0 if is_first else len(group) // 2
            last = group[middle].nodes[-1]
            if not is_first and not self._budget.allows(last.depth + 1):
                yield from (check.declined(OVER_BUDGET) for check in group)
                continue
            exact = Answer(self, last.path(), group[: middle + 1])
            if is_first and not self._depends_on_length(long, exact, group[0]):
                yield from map(long.attachment, group)
                return
            is_first = False
            settled = [each for each in group[: middle + 1] if each.nodes[-1] is last or exact.looks_right(each)]
            yield from map(exact.attachment, settled)
            rest = [group[middle + 1 :], [each for each in group[:middle] if each not in settled]]
            groups += filter(None, rest)

    def _depends_on_length(self, long: Answer, exact: Answer, check: PendingCheck) -> bool:
        """Later tokens can reach the first attention's queries only through the encoding of their positions."""
        ours, theirs = long.done.queries, exact.done.queries
        if ours is None or theirs is None:
            return self._frozen.model.info.positions == "rotary" and exact.looks_right(check)
        ours = ours[: len(theirs)]
        scale = np.abs(theirs).max(1, keepdims=True)
        is_same = looks_same(ours, theirs, scale, self._frozen.model.info.dtype)
        return not is_same or (len(theirs) == 1 and exact.looks_right(check))
