"""Hears the witnesses that run a model: the library's own, and the program's in other circumstances."""

import functools
import math
import time
from collections.abc import Callable, Iterator

import numpy as np
from torch import nn

from ..adapters.transformers.library import is_stock
from ..base.errors import attempt
from ..base.identity import ByIdentity
from ..capture.model.weights import fingerprints
from ..records.schema import IN_FLOAT32, LIBRARY_MODEL, PassFigures, PassPair, Testimony
from ..reference.budget import Budget, OutOfTime
from ..reference.checks import PendingCheck
from ..reference.passes import Job
from ..reference.plan import HALF, Plan
from ..reference.refusal import NoReference, reason_of
from ..reference.tampering import Tampering
from ..reference.watch import Pass, Variant
from .circumstances import changes_for, require_room_to_widen
from .library import LEAST_SECONDS, Checkpoints, Folder, ask_library, has_own_code
from .passes import Circumstances, Question, first_apart

MOST_POSITIONS = 2048
NO_TIME = "there was no time for it, and --verify waits for it"
MORE_THAN_TOKENS = "the sequence holds more than tokens"
QUANTISES = "the model quantises its activations, so it rightly computes something else"


class Examination:
    """Of one model, on the longest sequence that has been answered for."""

    def __init__(self, plan: Plan, checks: list[PendingCheck], budget: Budget) -> None:
        last = max(checks, key=lambda each: each.nodes[-1].depth)
        assert last.frozen is not None
        self._plan, self._budget, self.frozen, self.info = plan, budget, last.frozen, last.frozen.model.info
        self._path = last.nodes[-1].path()[: None if last.nodes[-1].start else MOST_POSITIONS]
        self._checks = sorted(
            (each for each in checks if each.count_on(self._path)), key=lambda each: each.nodes[0].depth
        )
        self.first = self._checks[0] if self._checks else last
        tokens = next((list(ids) for each in self._checks for ids in each.wanted().values()), [])
        self._question = Question(len(self._path), tokens, self.info.width)
        self._is_half = self.info.dtype in HALF
        self._passes: dict[bool, Pass] = {}

    def _run(self, length: int, wanted: dict[int, list[int]], circumstances: Tampering, is_timed: bool = True) -> Pass:
        """Without what the program's hooks changed. Half of the time is left for the reference."""
        deadline = time.perf_counter() + self._budget.seconds_left() / 2 if is_timed else math.inf
        job = Job(wanted, Variant(circumstances), changes=[None] * length, deadline=deadline)
        return self._plan.run_job(self._path[:length], job)

    def _own(self, widens: bool) -> Pass:
        if widens not in self._passes:
            if widens:
                require_room_to_widen(self.frozen.root, self.frozen.device)
            self._passes[widens] = self._question.ask(self._run, Circumstances(widens))
        if self._passes[widens].rounds:
            raise NoReference(QUANTISES)
        return self._passes[widens]

    def _add_operations(
        self, figures: PassFigures, circumstances: Tampering, focus: tuple[int | None, int], is_timed: bool = False
    ) -> None:
        """Once something looks wrong, the passes that explain it are run whatever they cost."""
        run = functools.partial(self._run, is_timed=is_timed)
        figures.operations = attempt(lambda: self._question.operations(run, circumstances, *focus))
        if is_timed and figures.operations is None:
            raise OutOfTime(0)

    def _beside(self, widens: bool, other: Circumstances, done: Pass) -> PassPair:
        question, dtype = self._question, "float32" if widens else self.info.dtype
        if done.rounds:
            raise NoReference(QUANTISES)
        pair = PassPair(question.positions, question.figures_in(self._own(widens)), question.figures_in(done), dtype)
        if (focus := first_apart(pair.ours, pair.theirs, pair.positions, dtype)) is not None:
            # A right model often differs from float32, so that is no reason to go past the time limit.
            is_timed = self._budget.is_timed and dtype in HALF and bool(np.isfinite(self._own(widens).summaries).all())
            self._add_operations(pair.ours, Circumstances(widens), focus, is_timed)
            self._add_operations(pair.theirs, other, focus, is_timed)
        return pair

    def in_float32(self) -> PassPair:
        return self._beside(False, Circumstances(True), self._own(True))

    def changed(self, change: Callable[[nn.Module], None]) -> PassPair:
        self._own(self._is_half)
        other = Circumstances(self._is_half, change)
        pair = self._beside(self._is_half, other, done := self._question.ask(self._run, other))
        if first_apart(pair.ours, pair.theirs, pair.positions, pair.dtype) is not None:
            self._require_causal(other, done, pair.dtype)
        return pair

    def _require_causal(self, circumstances: Circumstances, done: Pass, dtype: str) -> None:
        """A witness may be the one that is wrong, as eager attention is in a model that gives it no mask."""
        half = Question(max(len(self._path) // 2, 1), [], self.info.width)
        short = half.ask(functools.partial(self._run, is_timed=False), circumstances)
        if first_apart(half.figures_in(short), half.figures_in(done), half.positions, dtype) is not None:
            raise NoReference("the model is not causal in those circumstances")

    def _as_recorded(self) -> PassFigures:
        """For a model that cannot be run again."""
        steps = [each for each in self._checks if each.layers == self.first.layers]
        summaries = np.concatenate([each.summaries[:, : each.count_on(self._path)] for each in steps], 1)
        if summaries.shape[1] != len(self._path) or any(each.change for each in self._path) or self.first.doubt:
            raise NoReference("the program's model could not be run again, and its steps cannot stand in for that")
        logits = {place: each.record.outcome_of(each.sequence) for each in steps[:1] for place in each.wanted()}
        known = {place: np.array(each.top.logits, np.float32) for place, each in logits.items() if each and each.top}
        return self._question.figures_in(Pass(self.first.layers, summaries, logits=known))

    def in_library(self, folder: Folder) -> PassPair:
        if self._budget.seconds_left() < LEAST_SECONDS:
            raise OutOfTime(LEAST_SECONDS)
        ids = [each.token for each in self._path]
        if self._path[-1].start is not None or not all(type(each) is int for each in ids):
            raise NoReference(MORE_THAN_TOKENS)
        question, root, widens = self._question, self.frozen.root, self._is_half
        if attempt(lambda: self._own(widens)) is None and widens not in self._passes:
            ours = self._as_recorded()
        else:
            ours = question.figures_in(self._own(widens))
        answer = ask_library(folder, root, ids, question, ours, self.info.dtype, self._budget.seconds_left())
        if answer.focus is not None:
            ours.weights = fingerprints(root)
            self._add_operations(ours, Circumstances(widens), answer.focus)
        is_patched = any(map(is_stock, [root, *self.frozen.model.layers]))
        return PassPair(question.positions, ours, answer.figures, self.info.dtype, folder.path.name, is_patched)


class ModelWitnesses:
    """Each is heard once for a model. The library is slow to start, so it waits until there is time for it."""

    def __init__(self, checkpoints: Checkpoints) -> None:
        self._checkpoints = checkpoints
        self._waiting: ByIdentity[dict[str, Callable[[Examination], PassPair]]] = ByIdentity()

    def _witnesses_of(self, seen: Examination, is_timed: bool) -> dict[str, Callable[[Examination], PassPair]]:
        found: dict[str, Callable[[Examination], PassPair]] = {}
        root, folder = seen.frozen.root, self._checkpoints.behind(seen.info)
        if seen.info.dtype in HALF:
            found[IN_FLOAT32] = Examination.in_float32
        for name, change in changes_for(root, seen.frozen.model, is_timed).items():
            found[name] = functools.partial(Examination.changed, change=change)
        # An adapter is meant to change what its checkpoint computes.
        is_due = has_own_code(root, seen.frozen.model) and not seen.frozen.model.library.adapters_of(root)
        if folder is not None and (self._checkpoints.named or is_due):
            found[LIBRARY_MODEL] = functools.partial(Examination.in_library, folder=folder)
        return found

    def hear(self, plan: Plan, checks: list[PendingCheck], budget: Budget) -> Iterator[Testimony]:
        frozen = checks[0].frozen
        if frozen is None or frozen.reference is not None or (waiting := self._waiting.get(frozen.model)) == {}:
            return
        seen = Examination(plan, checks, budget)
        if is_first := waiting is None:
            self._waiting[frozen.model] = waiting = self._witnesses_of(seen, budget.is_timed)
        assert waiting is not None
        for name, ask in list(waiting.items()):
            told = Testimony(seen.first.record.number or 0, name, seen.first.sequence.row)
            try:
                told.passes = ask(seen)
            except Exception as error:
                told.problem = NO_TIME if isinstance(error, OutOfTime) else reason_of(error)
            if told.problem != NO_TIME or name != LIBRARY_MODEL:
                del waiting[name]
            if is_first or name not in waiting:
                yield told
