"""Gathers what steps computed, and has it answered by cache-free passes between the program's calls."""

import contextlib
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ..analyse.assembly import Assembly
from ..analyse.sequences.requests import GenerateCall
from ..base import process
from ..base.errors import Remarks, attempt
from ..base.identity import ByIdentity
from ..capture.model import anatomy
from ..capture.model.model import Model
from ..capture.step.evidence import Step
from ..records.rows import Attachment
from ..records.schema import ReferenceGap
from .arguments import FirstCall
from .beginning import ByRow, FirstStep, Settings, row_lists, settings_of, sources_of
from .budget import OUT_OF_TIME, Budget
from .changes import HOOK_TABLES, Changes, Snapshot
from .checks import Node, PendingCheck
from .doubts import CHANGED
from .fence import global_hooks
from .hooks import MOST_BYTES, Deltas, HookWatch
from .model_copy import is_programs
from .passes import FrozenModel, Reference
from .plan import Plan
from .refusal import NoReference, reason_of
from .surroundings import Surroundings
from .tree import RANDOM, UNSEEN, Circumstances, Tree, is_random

MOST_WAITING = 1024
MOST_OWED = 0.1  # seconds, up to which a sequence that has been begun is still followed
FIRST_STEPS = 3  # of a sequence, whose parts are always read
SEVERAL_RANKS = "all ranks must run the same reference passes, which only --verify ensures"
UNWATCHED = "no layer was seen to run, so it is not certain what the reference should compute"
OUTER_HOOKS = "the program has hooks outside the decoder, and the reference does not see whether they change anything"
GLOBAL_HOOKS = "the program has hooks on all modules, and the reference does not see whether they change anything"


@dataclass
class ModelState:
    """One model."""

    changes: Changes = field(default_factory=Changes)
    settings: tuple[Any, ...] = ()
    condition: object = field(default_factory=object)  # another once the program has changed the model
    replacements: dict[int, Any] = field(default_factory=dict)  # for its copies, as of that change
    of_hooks: Settings = field(default_factory=dict)  # likewise
    is_random: bool = False
    first_calls: dict[int, FirstCall] = field(default_factory=dict)  # by the id of the stack, or of a module around it
    frozen_models: dict[int, FrozenModel] = field(default_factory=dict)  # likewise
    surroundings: Surroundings | None = None
    outer: list[weakref.ref[nn.Module]] = field(default_factory=list)  # the modules around the stack, and beside it
    steps: int = 0  # since one of several positions
    is_skipped: bool = False  # for now
    was_skipped: bool = False


@dataclass
class StateBefore:
    """How things stood before a step."""

    snapshot: Snapshot
    as_first: FirstStep  # in case it turns out to start a sequence
    surroundings: Surroundings | None  # likewise
    hooks: HookWatch
    hooked: list[nn.Module]
    doubt: str

    def watching(self) -> contextlib.AbstractContextManager[None]:
        return self.hooks.on(self.hooked) if self.hooked else contextlib.nullcontext()


def has_hooks(module: nn.Module | None) -> bool:
    tables = () if module is None else HOOK_TABLES(vars(module))
    return any(number >= 0 and is_programs(hook) for table in tables for number, hook in table.items())


class Verifier:
    """Steps wait here, so that one pass over the longest sequence answers for all that lead up to it."""

    def __init__(
        self,
        store: Callable[[Sequence[Attachment]], None],
        reference: Reference | None,
        is_timed: bool,
        doubt_about: Callable[[nn.Module], str],
    ) -> None:
        """`doubt_about` says why a library may be changing what a stack computes, out of the reference's sight."""
        self._doubt_about = doubt_about
        self._store, self._reference = store, reference
        self._watched: ByIdentity[ModelState] = ByIdentity()
        self._waiting: list[PendingCheck] = []
        self._tree = Tree(has_reference=reference is not None)
        self._marks: ByIdentity[object] = ByIdentity()
        self._returned: set[Node] = set()
        self._deltas: deque[Deltas] = deque()
        self._delta_bytes = 0
        self.budget = Budget(is_timed)
        self._lock = threading.RLock()
        # It is given checks that have been answered, the means to run their model again, and the time that is left.
        self.on_answer: Callable[[Plan, list[PendingCheck], Budget], None] = lambda plan, checks, budget: None
        self.running: set[int] = set()  # the requests that have not returned

    def _watch(self, model: Model) -> ModelState:
        if (watched := self._watched.get(model)) is None:
            self._watched[model] = watched = ModelState()
        return watched

    def why_skip(self, model: Model, may_begin: bool, is_needed: bool) -> str:
        """Why the model's next step is not to be gathered at all. Empty if it is."""
        budget, watched = self.budget, self._watch(model)
        if budget.is_timed and process.rank() is not None:
            if not is_needed:
                return SEVERAL_RANKS
            budget.is_timed = False
        left = budget.seconds_left()
        watched.is_skipped = left <= 0 if may_begin else watched.is_skipped or left < -MOST_OWED
        watched.was_skipped |= watched.is_skipped
        return OUT_OF_TIME if watched.is_skipped else ""

    def reads_parts(self, model: Model, may_begin: bool) -> bool:
        """They cost more than all else, and only the first step that is wrong needs them."""
        watched = self._watch(model)
        watched.steps = 0 if may_begin else watched.steps + 1
        return watched.steps < FIRST_STEPS or self.budget.is_fresh()

    def _on_change(self, watched: ModelState, step: Step) -> None:
        stack, parts = step.calls[-1].module, list(step.calls[0].module.modules())
        watched.condition, watched.frozen_models = object(), {}
        watched.replacements = step.model.library.prepare_reference(parts)
        watched.is_random = self._reference is None and is_random(stack)
        lists = [(name, keywords[name]) for part in stack.modules() for keywords, name in row_lists(part)]
        watched.of_hooks = {name: ByRow(values) for name, values in lists if len(values) == step.rows}

    def before_step(self, step: Step) -> StateBefore:
        library, stack = step.model.library, step.calls[-1].module
        with self._lock:
            watched, settings = self._watch(step.model), library.settings_of(stack)
            snapshot = watched.changes.before_step(stack, not library.has_explicit_cache)
            if snapshot.was_set or settings != watched.settings:
                watched.settings = settings
                self._on_change(watched, step)
        is_new = not watched.first_calls or (step.fed > 1 and not library.has_explicit_cache)
        # A library's cache says whether it is empty, or holds only an adapter's prefix.
        if library.has_explicit_cache:
            is_new = step.cache.past <= sum(
                each.shape[0] for each in library.adapters_of(step.calls[0].module) if each.shape
            )
        calls = {}
        for call in step.calls:
            earlier = None if is_new else FirstCall((None, None), {}, 1, 1, 2)
            earlier = (
                earlier
                if is_new or library.has_standard_arguments
                else watched.first_calls.get(id(call.module), earlier)
            )
            calls[id(call.module)] = FirstCall.of(call, step.rows, step.fed, earlier)
        of_calls = [settings_of(call, step.rows, step.fed) for call in step.calls]
        as_first = FirstStep(calls, of_calls, watched.of_hooks, 0, step.fed)
        if not library.has_standard_arguments:
            as_first.sources = sources_of(step.calls, step.rows, self._marks)
        surroundings = None
        if self._reference is None and is_new:
            surroundings = attempt(lambda: Surroundings(step.calls[0].module, step.fed))
        if watched.surroundings is not None and (not is_new or step.fed == 1):
            attempt(watched.surroundings.before_later_step)
        if is_new or not watched.outer:
            parts = anatomy.parts_of(step.calls[0].module, seen={id(stack)}) if len(step.calls) > 1 else []
            watched.outer = [
                weakref.ref(part) for _, part in [*parts[1:], ("", stack)] if part is not step.calls[0].module
            ]
        hooked = [part for each in watched.changes.hooked if (part := each()) is not None and part is not stack]
        doubt = GLOBAL_HOOKS if any(global_hooks()) else self._doubt_about(stack)
        hooked = hooked if not step.is_compiled and self._reference is None else []
        return StateBefore(snapshot, as_first, surroundings, HookWatch(step.rows, step.fed), hooked, doubt)

    def _keep(self, deltas: Deltas) -> Deltas | None:
        """A sequence is remembered for long after its last step, so the oldest are let go."""
        if not deltas.by_site:
            return None
        self._deltas.append(deltas)
        self._delta_bytes += deltas.size()
        while self._delta_bytes > MOST_BYTES:
            self._delta_bytes -= self._deltas[0].size()
            self._deltas.popleft().release()
        return deltas

    def after_step(self, step: Step, before: StateBefore) -> None:
        self.budget.charge(before.hooks.deltas.seconds + (0 if step.parts is None else step.parts.seconds))
        with self._lock:
            self._watch(step.model).changes.after_step(step.calls[-1].module, before.snapshot)

    def checks_of(
        self, step: Step, assembly: Assembly, before: StateBefore, caller: GenerateCall | None
    ) -> list[PendingCheck]:
        """Once the step's record has been filled."""
        deltas, budget = before.hooks.deltas, self.budget
        with self._lock:
            watched, kept = self._watch(step.model), self._keep(deltas)
        begins = all(span.past == 0 for span in assembly.spans)
        if begins or (step.model.library.has_explicit_cache and not watched.first_calls):
            watched.first_calls = watched.first_calls | before.as_first.calls
        if (fresh := before.surroundings) is not None and begins:
            is_like = watched.surroundings is not None and fresh.is_like(watched.surroundings)
            watched.surroundings, watched.frozen_models = fresh, watched.frozen_models if is_like else {}
        budget.fed += step.rows * step.fed
        before.as_first.end = assembly.record.past + step.fed
        outer = OUTER_HOOKS if any(has_hooks(each()) for each in watched.outer) else ""
        problem, unseen = RANDOM if watched.is_random else "", OUT_OF_TIME if watched.was_skipped else UNSEEN
        unwatched = UNWATCHED if not step.visits and not step.is_compiled else ""
        seen = Circumstances(
            watched.condition, before.as_first, kept, problem, before.doubt or deltas.doubt or unwatched, outer, unseen
        )
        checks = self._tree.checks_of(step, assembly, caller, seen)
        is_first = caller is not None and caller.request.step < 0
        for check in checks:
            budget.fed += check.sequence.past if is_first and check.unseen_past else 0
            check.is_beam = caller is not None and caller.has_beams
            if check.nodes and check.nodes[0].start is not None:  # its pass runs those modules too
                known = check.nodes[0].start.opening.names | watched.of_hooks.keys()
                lost = sorted(before.as_first.settings[0].keys() - known)
                check.doubt = (
                    check.doubt or outer or (f"the reference cannot give the model its {lost[0]}" if lost else "")
                )
        return [check for check in checks if check.indices]

    def add_frozen(self, step: Step, module: nn.Module, checks: list[PendingCheck]) -> None:
        """`module` is the one to call again: the stack, or the module around it that gave the logits."""
        watched = self._watch(step.model)
        start = next((check.nodes[0].start for check in checks if check.nodes), None)
        module = (start and start.opening.module()) or module
        is_known = start or step.model.library.has_standard_arguments
        first = watched.first_calls.get(id(module), FirstCall((None, None), {}, 1, 1, 2) if is_known else None)
        frozen = watched.frozen_models.get(id(module))
        if first is not None and frozen is None and not all(check.problem for check in checks):
            watched.frozen_models[id(module)] = frozen = FrozenModel(
                step.model, module, watched.replacements, watched.changes, first, watched.surroundings
            )
            frozen.reference, frozen.may_race = self._reference, not self.budget.is_timed
        for check in checks:
            check.frozen, check.problem = frozen, check.problem or ("" if frozen else UNSEEN)

    def wait(self, checks: list[PendingCheck]) -> None:
        """Once their step has been written."""
        with self._lock:
            self._waiting += [
                check for check in checks if check.record.number is not None and (check.frozen or check.problem)
            ]

    def skip(self, number: int, why: str) -> None:
        """Says so at the first of a run of steps."""
        self._store([ReferenceGap(number, 0, problem=why, out_of_time=why == OUT_OF_TIME)])

    def on_returned(self, caller: GenerateCall) -> None:
        """Follows each returned beam down from the end of its prompt."""
        checks = [
            each for each in self._waiting if each.is_beam and each.nodes and each.sequence.request == caller.request.id
        ]
        prompts = {each.nodes[-1] for each in checks if "g" not in each.record.origins[each.sequence.row]}
        self._returned |= prompts
        for tokens in caller.request.returned:
            paths = [[node] for node in prompts]
            for path in paths:
                for token in tokens:
                    if (node := self._tree.find(path[-1], token)) is None:
                        break
                    path.append(node)
            self._returned.update(*sorted(paths, key=len)[-1:])

    def is_waiting(self) -> bool:
        return bool(self._waiting)

    def holds_dropped_model(self) -> bool:
        frozen = self._waiting[-1].frozen if self._waiting else None
        return frozen is not None and frozen.model.stack() is None

    def is_due(self, has_begun: bool) -> bool:
        """A pass costs the whole length, so steps wait until they are half of it.

        One that `has_begun` a sequence may be a lone call, whose circumstances end with it. Where time is short it
        waits all the same, so that the steps after it get the time.
        """
        if not self._waiting:
            return False
        last = self._waiting[-1]
        if has_begun:
            is_alone = self._waiting[0].record is last.record
            return not is_alone or self.budget.seconds_left() > 4 * last.record.seconds / last.record.rows
        return len(self._waiting) >= max(
            MOST_WAITING, last.nodes[-1].depth // 2 * last.record.rows if last.nodes else 0
        )

    def leave_waiting(self) -> None:
        """The program goes on before the passes are run."""
        if self._waiting and (frozen := self._waiting[-1].frozen) is not None:
            frozen.note_values()

    def run_pending_checks(self, is_extra: bool = False) -> None:
        """An extra one is asked for by a debugger, which pays for it in time: it takes none of the positions."""
        spent = self.budget.spent
        with self._lock:
            # Another thread's beams may not have been returned yet.
            later = {each for each in self._waiting if each.is_beam and each.sequence.request in self.running}
            checks, self._waiting = [each for each in self._waiting if each not in later], list(later)
            returned = set(self._returned)
            if not self._waiting and not self.running:
                self._returned = set()
                self._tree.forget()
        found = [check.declined(check.problem) for check in checks if check.problem]
        alike: dict[tuple[FrozenModel, Any], list[PendingCheck]] = {}
        for check in checks:
            if not check.problem and check.frozen is not None:
                alike.setdefault((check.frozen, check.beginning and check.beginning.key), []).append(check)
        for (frozen, _), group in alike.items():
            found += self._answer(frozen, group, returned)
            self._watch(frozen.model).frozen_models = {}  # they hold the weights, which the program may want to free
        self.budget.spent = spent if is_extra else self.budget.spent
        if found:
            self._store(sorted(found, key=lambda each: (each.step, each.row)))

    def _answer(self, frozen: FrozenModel, checks: list[PendingCheck], returned: set[Node]) -> list[Attachment]:
        plan = Plan(frozen, self.budget)
        try:
            if not frozen.is_intact():
                raise NoReference(CHANGED)
            found = list(plan.answer(checks, returned))
        except Exception as error:
            found = [check.declined(reason) for reason in [reason_of(error)] for check in checks]
        with Remarks():
            if frozen.is_intact():
                self.on_answer(Plan(frozen, Budget(), checks[0].beginning), checks, self.budget)
        return found
