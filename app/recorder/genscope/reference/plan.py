"""Chooses the passes that answer for a model's checks, within a budget."""

import functools
import itertools
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..base.errors import attempt
from ..capture.attention.parts import STATE
from ..records.rows import Attachment
from .answer import Answer
from .beginning import Beginning
from .budget import FREE_SECONDS, MOST_DIAGNOSES, OUT_OF_TIME, OVER_BUDGET, Budget, OutOfTime
from .checks import Limits, Node, PendingCheck, looks_same
from .diagnosis import CauseSearch
from .doubts import Doubts
from .non_finite import trace_non_finite
from .passes import FrozenModel, Job
from .refusal import NoReference
from .watch import PLAIN, Pass, Variant

PROBED_TOKENS = 4
MOST_IN_A_ROW = 2
QUANTISED_STEP = 2**-6  # enough to have activations of eight bits round anew
MOST_QUANTISED = 0.1  # a tolerance of three times more than this would let most bugs pass
HALF = ("bfloat16", "float16")
NOT_RETURNED = "only the beams that were returned were run again; the other rules check the rest"


def in_turn(checks: list[PendingCheck], is_timed: bool) -> list[PendingCheck]:
    """The longest first, since a pass over one answers for all the steps that lead up to it.

    Where time may run out, the shortest row comes second: it has the most padding.
    """
    ordered = sorted(checks, key=lambda check: -check.nodes[-1].depth)
    if not is_timed:
        return ordered
    continued = {check.nodes[0].parent for check in checks}
    last = [check for check in ordered if check.nodes[-1] not in continued]
    return list(dict.fromkeys(itertools.chain(*zip(last, reversed(last), strict=True), ordered)))


class Plan:
    """For checks whose sequences began with the same settings."""

    def __init__(self, frozen: FrozenModel, budget: Budget, beginning: Beginning | None = None) -> None:
        self._frozen, self._budget, self._info = frozen, budget, frozen.model.info
        self._mixes_well = False
        self._beginning = beginning
        self._limits = Limits(self._info.dtype)
        self._doubts = Doubts(frozen, self._limits)
        self._scans: list[tuple[PendingCheck, int]] = []  # of several positions, from a cached state
        self._suspects: dict[PendingCheck, int] = {}  # each with the first layer that looks wrong

    def run(self, path: list[Node], wanted: dict[int, list[int]], variant: Variant = PLAIN) -> Pass:
        """Once a step looks wrong, the passes that make sure of it are run whatever they cost."""
        return self._rerun(path, Job(wanted, variant))

    def _rerun(self, path: list[Node], job: Job) -> Pass:
        return self.run_job(path, replace(job, changes=[node.change for node in path]))

    def run_job(self, path: list[Node], job: Job) -> Pass:
        job = replace(job, beginning=self._beginning)
        device = self._frozen.device
        if (start := path[-1].start) is not None:
            self._budget.spent += max(len(path), start.length)
            more = [node.token for node in path[start.length :]]
            return self._frozen.run_from(start.opening.feeds(start, more, device), job)
        tokens = [node.token for node in path if node.embedding is None]
        given = torch.tensor([tokens], dtype=torch.int64, device=device)
        if len(tokens) < len(path):
            own = iter(self._embed(given)[0] if tokens else ())
            rows = [next(own) if node.embedding is None else node.embedding.to(device) for node in path]
            given = torch.stack(rows)[None]
        self._budget.spent += len(path)
        return self._frozen.run(given, job)

    def _embed(self, ids: Tensor) -> Tensor:
        """Some models scale their tokens' embeddings, and not those that they are given."""
        rows = self._frozen.embed(ids)
        if not self._mixes_well:
            job = Job(beginning=self._beginning, changes=[None] * min(ids.shape[1], PROBED_TOKENS))
            by_id, by_row = (self._frozen.run(each[:, :PROBED_TOKENS].clone(), job).summaries for each in (ids, rows))
            self._budget.spent += 2 * by_id.shape[1]
            if not looks_same(by_id, by_row, by_id[..., 4:5], self._info.dtype):
                raise NoReference("the model treats a token and its embedding differently, so one pass cannot mix them")
            self._mixes_well = True
        return rows

    def _in_time(self, path: list[Node], checks: list[PendingCheck]) -> Answer | None:
        """None if the pass would not end in time."""
        budget, costs = self._budget, self._budget.costs
        needs_floor = self._info.dtype in HALF and id(self._frozen.model) not in budget.floors
        left, cost = budget.seconds_left() / (1 + needs_floor), costs.get(id(self._frozen.model), 0)
        if cost * len(path) >= left:
            return None
        deadline = time.perf_counter() + left
        try:
            return Answer(path, checks, self._limits, lambda wanted: self._rerun(path, Job(wanted, deadline=deadline)))
        except OutOfTime as late:
            costs[id(self._frozen.model)] = max(late.seconds, left) / len(path)
            return None

    def answer(self, checks: list[PendingCheck], returned: set[Node]) -> Iterator[Attachment]:
        """Each request's longest sequence is run whatever it costs in positions, and the budget is for its forks."""
        waiting, served, budget = dict.fromkeys(checks), Counter[int | None](), self._budget
        partly: dict[PendingCheck, tuple[int, Attachment]] = {}
        late: set[PendingCheck] = set()
        for leaf in in_turn(checks, budget.is_timed):
            end, request = leaf.nodes[-1], leaf.sequence.request
            is_due = not served[request] or budget.allows(end.depth + 1)
            if leaf not in waiting or (leaf.is_beam and end not in returned) or not is_due:
                continue
            # One large batch leaves time for the requests that follow it.
            self._beginning, reserve = leaf.beginning, FREE_SECONDS / 2 if served[request] > 1 else 0
            is_affordable = budget.seconds_left() > max(
                reserve, budget.costs.get(id(self._frozen.model), 0) * end.depth
            )
            if not is_affordable or (answer := self._in_time(end.path(), list(waiting))) is None:
                late.add(leaf)
                continue
            served[request] += 1
            yield from self._settle(answer, end)
            for check, count in answer.counts.items():
                if count == len(check.nodes):
                    del waiting[check]
                elif count > partly.get(check, (0, None))[0] and answer.looks_right(check):
                    partly[check] = count, answer.attachment(check)
        for check in waiting:
            if check in partly:
                yield partly[check][1]
            is_dropped = check.is_beam and check.nodes[-1] not in returned
            yield check.declined(NOT_RETURNED if is_dropped else OUT_OF_TIME if check in late else OVER_BUDGET)
        yield from self._diagnose()

    def _settle(self, answer: Answer, end: Node) -> Iterator[Attachment]:
        """For the checks that lie wholly on its path."""
        whole = [check for check, count in answer.counts.items() if count == len(check.nodes)]
        yield from self._trace_non_finite(whole)
        yield from self._measure_rounding(answer, whole)
        doubts = {
            check: self._doubts.about(answer, check, self._rerun) for check in whole if not answer.looks_right(check)
        }
        yield from (check.declined(doubt) for check, doubt in doubts.items() if doubt)
        self._doubts.note_agreement([check for check in whole if check not in doubts])
        yield from self._confirm(answer, [check for check in whole if not doubts.get(check)], end)

    def _trace_non_finite(self, checks: list[PendingCheck]) -> Iterator[Attachment]:
        broken = [each for each in checks if each.layers and each.summaries[..., 5:].any()]
        if broken and not self._budget.has_traced and not self._info.ranks and self._frozen.reference is None:
            self._budget.has_traced, first = True, min(broken, key=lambda each: each.record.number or 0)
            if (found := attempt(lambda: trace_non_finite(first, self.run))) is not None:
                yield found

    def _attach(self, answer: Answer, check: PendingCheck) -> Attachment:
        if (layer := answer.first_apart(check)) is not None:
            self._suspects[check] = layer
        elif len(check.nodes) > 1 and check.nodes[0].depth > 0 and not check.doubt:
            # A scan that ignores its state may hardly show in its output, but it shows in the state that it leaves.
            recurrent = [layer for layer, parts in check.parts.items() if STATE in parts.names]
            self._scans += [(check, layer) for layer in recurrent[:1]]
        return answer.attachment(check)

    def _measure_rounding(self, answer: Answer, checks: list[PendingCheck]) -> Iterator[Attachment]:
        """Once, on the longest sequence. In float32 a fixed tolerance is tight enough, unless the model quantises."""
        limits, floors, key = self._limits, self._budget.floors, id(self._frozen.model)
        if limits.floor is not None or self._frozen.reference is not None:
            return
        if self._budget.is_timed and key in floors:
            limits.floor, limits.of_logits = floors[key]
            if all(map(answer.looks_right, checks)):
                return
        if self._info.dtype in HALF or (answer.done.rounds and not all(map(answer.looks_right, checks))):
            step = max(torch.finfo(getattr(torch, self._info.dtype)).eps, QUANTISED_STEP * answer.done.rounds)
            rounding = attempt(lambda: answer.rounding(self.run, step, len(self._info.layers)))
            if rounding is not None and not (
                answer.done.rounds and np.max(np.asarray(rounding.layers)) > MOST_QUANTISED
            ):
                limits.floor, limits.of_logits = np.asarray(rounding.layers), float(np.asarray(rounding.logits or 0))
                floors[key] = limits.floor, limits.of_logits
                yield rounding

    def _diagnose(self) -> Iterator[Attachment]:
        budget, spent = self._budget, self._budget.spent
        if is_probe := bool(self._scans and not self._suspects and not budget.has_probed_scan):
            budget.has_probed_scan, self._suspects = (
                True,
                dict([min(self._scans, key=lambda each: each[0].nodes[0].depth)]),
            )
        in_order = sorted(self._suspects, key=lambda each: (each.sequence.row, each.sequence.begin))
        firsts = {check.record.number: check for check in reversed(in_order)}
        for _, check in [] if self._info.ranks else sorted(firsts.items())[: min(MOST_IN_A_ROW, budget.diagnoses)]:
            if budget.seconds_left() <= 0 and (budget.diagnoses < MOST_DIAGNOSES or is_probe):
                break
            budget.diagnoses, self._beginning = budget.diagnoses - 1, check.beginning
            if (found := attempt(CauseSearch(check, self._suspects[check], self.run).diagnosis)) is not None:
                yield found
        budget.spent = spent

    def _confirm(self, long: Answer, checks: list[PendingCheck], end: Node) -> Iterator[Attachment]:
        """Where RoPE depends on the length, only a pass as long as a step's own sequence can speak against it."""
        doubtful = sorted(
            (each for each in checks if each.nodes[-1] is not end and not long.looks_right(each)),
            key=lambda each: each.nodes[-1].depth,
        )
        if self._info.ranks:
            doubtful = []  # every rank must run the same passes, whatever its own numbers say
        in_doubt = set(doubtful)
        yield from (self._attach(long, check) for check in checks if check not in in_doubt)
        groups, is_first = [doubtful] if doubtful else [], True
        while groups:
            group = groups.pop()
            # The first try is cheap. After it, halving finds the first step that is wrong.
            middle = 0 if is_first else len(group) // 2
            last = group[middle].nodes[-1]
            is_late = self._budget.seconds_left() <= 0
            if not is_first and (is_late or not self._budget.allows(last.depth + 1)):
                yield from (check.declined(OUT_OF_TIME if is_late else OVER_BUDGET) for check in group)
                continue
            exact = Answer(path := last.path(), group[: middle + 1], self._limits, functools.partial(self.run, path))
            if is_first and not self._depends_on_length(long, exact, group[0]):
                yield from (self._attach(long, check) for check in group)
                return
            is_first = False
            settled = [each for each in group[: middle + 1] if each.nodes[-1] is last or exact.looks_right(each)]
            yield from (self._attach(exact, check) for check in settled)
            rest = [group[middle + 1 :], [each for each in group[:middle] if each not in settled]]
            groups += filter(None, rest)

    def _depends_on_length(self, long: Answer, exact: Answer, check: PendingCheck) -> bool:
        """Later tokens can reach the first attention's queries only through the encoding of their positions."""
        ours, theirs = long.done.queries, exact.done.queries
        if ours is None or theirs is None:
            return self._info.positions == "rotary" and exact.looks_right(check)
        ours = ours[: len(theirs)]
        scale = np.abs(theirs).max(1, keepdims=True)
        is_same = looks_same(ours, theirs, scale, self._info.dtype)
        return not is_same or (len(theirs) == 1 and exact.looks_right(check))
