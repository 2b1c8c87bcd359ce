"""Gathers what steps computed, and has it answered by cache-free passes between the program's calls."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ..errors import attempt, describe_error, is_interrupt
from ..observe import anatomy
from ..observe.assembly import Assembly
from ..observe.identity import ByIdentity
from ..observe.requests import Caller
from ..observe.step import Step
from ..records.attachments import Attachment
from .arguments import FirstCall
from .budget import Budget
from .checks import Node, PendingCheck
from .model_copy import Changes, NoReference, Snapshot
from .passes import FrozenModel, Reference
from .plan import Plan
from .surroundings import Surroundings
from .tree import CHANGED, UNSEEN, Tree

MOST_WAITING = 1024


@dataclass
class Watched:
    """One model."""

    changes: Changes = field(default_factory=Changes)
    settings: tuple[Any, ...] = ()
    condition: object = field(default_factory=object)  # another once the program has changed the model
    replacements: dict[int, Any] = field(default_factory=dict)  # for its copies, as of that change
    first_calls: dict[int, FirstCall] = field(default_factory=dict)  # by the id of the stack, or of a module around it
    frozen_models: dict[int, FrozenModel] = field(default_factory=dict)  # likewise
    surroundings: Surroundings | None = None


@dataclass
class StateBefore:
    """How things stood before a step."""

    snapshot: Snapshot
    calls: dict[int, FirstCall]  # in case it turns out to start a sequence
    surroundings: Surroundings | None  # likewise


def settings_of(step: Step) -> tuple[Any, ...]:
    stack = step.calls[-1].module
    parts = [part for _, part in anatomy.parts_of(stack)]
    weights = [each for part in parts for each in part._parameters.values() if each is not None and not each.is_meta]
    versions = [(id(each), 0 if each.is_inference() else each._version) for each in weights]
    hooks = [number for part in parts for number in (*part._forward_hooks, *part._forward_pre_hooks) if number >= 0]
    return versions, hooks, step.model.library.settings_of(stack)


class Verifier:
    """Steps wait here, so that one pass over the longest sequence answers for all that lead up to it."""

    def __init__(self, store: Callable[[Sequence[Attachment]], None], reference: Reference | None) -> None:
        self._store, self._reference = store, reference
        self._watched: ByIdentity[Watched] = ByIdentity()
        self._waiting: list[PendingCheck] = []
        self._tree = Tree(has_reference=reference is not None)
        self._returned: set[Node] = set()
        self._budget = Budget()
        self._lock = threading.RLock()
        self.running: set[int] = set()  # the requests that have not returned

    def _watch(self, step: Step) -> Watched:
        if (watched := self._watched.get(step.model)) is None:
            self._watched[step.model] = watched = Watched()
        return watched

    def before_step(self, step: Step) -> StateBefore:
        library = step.model.library
        with self._lock:
            watched, settings = self._watch(step), settings_of(step)
            snapshot = watched.changes.before_step(step.calls[-1].module, not library.is_regular)
            if snapshot.was_set or settings != watched.settings:
                watched.settings, watched.condition, watched.frozen_models = settings, object(), {}
                watched.replacements = library.prepare_reference(list(step.calls[0].module.modules()))
        is_needed = library.is_regular or step.fed > 1 or not watched.first_calls
        calls = {id(call.module): FirstCall.of(call, library, step.rows, step.fed) for call in step.calls if is_needed}
        may_start = self._reference is None and (step.fed > 1 or not watched.first_calls)
        surroundings = attempt(lambda: Surroundings(step.calls[0].module, step.fed)) if may_start else None
        return StateBefore(snapshot, calls, surroundings)

    def after_step(
        self, step: Step, assembly: Assembly, before: StateBefore, caller: Caller | None
    ) -> list[PendingCheck]:
        with self._lock:
            watched = self._watch(step)
            watched.changes.after_step(step.calls[-1].module, before.snapshot)
            watched.settings = settings_of(step)  # a first call may rescale weights, or add a library's hooks
        if step.model.library.is_regular or all(span.past == 0 for span in assembly.spans):
            watched.first_calls = watched.first_calls | before.calls
        if (fresh := before.surroundings) is not None and all(span.past == 0 for span in assembly.spans):
            is_like = watched.surroundings is not None and fresh.is_like(watched.surroundings)
            watched.surroundings, watched.frozen_models = fresh, watched.frozen_models if is_like else {}
        self._budget.fed += step.rows * step.fed
        checks = self._tree.checks_of(step, assembly, caller, watched.condition)
        is_first = caller is not None and caller.request.step is None
        for check in checks:
            self._budget.fed += check.sequence.past if is_first and check.unseen_past else 0
            check.is_beam = caller is not None and caller.has_beams
        return [check for check in checks if check.indices]

    def add_frozen(self, step: Step, module: nn.Module, checks: list[PendingCheck]) -> None:
        """`module` is the one to call again: the stack, or the module around it that gave the logits."""
        watched = self._watch(step)
        start = next((check.nodes[0].start for check in checks if check.nodes), None)
        module = (start and start.opening.module()) or module
        first = watched.first_calls.get(id(module), FirstCall((None, None), {}, 1, 1, 2) if start else None)
        frozen = watched.frozen_models.get(id(module))
        if first is not None and frozen is None and not all(check.problem for check in checks):
            watched.frozen_models[id(module)] = frozen = FrozenModel(
                step.model, module, watched.replacements, watched.changes, first, watched.surroundings
            )
            frozen.reference = self._reference
        for check in checks:
            check.frozen, check.problem = frozen, check.problem or ("" if frozen else UNSEEN)

    def wait(self, checks: list[PendingCheck]) -> None:
        """Once their step has been written."""
        with self._lock:
            self._waiting += [
                check for check in checks if check.record.number is not None and (check.frozen or check.problem)
            ]

    def meet_returned(self, caller: Caller) -> None:
        """Follows each returned beam down from the end of its prompt."""
        checks = [
            each for each in self._waiting if each.is_beam and each.nodes and each.sequence.request == caller.request.id
        ]
        prompts = {each.nodes[-1] for each in checks if "g" not in each.record.origins[each.sequence.row]}
        self._returned |= prompts
        for tokens in caller.request.returned or ():
            paths = [[node] for node in prompts]
            for path in paths:
                for token in tokens:
                    if (node := self._tree.find(path[-1], token)) is None:
                        break
                    path.append(node)
            self._returned.update(*sorted(paths, key=len)[-1:])

    def is_due(self) -> bool:
        """A pass costs the whole length, so steps wait until they are half of it."""
        latest = self._waiting[-1].nodes if self._waiting else []
        return len(self._waiting) >= max(
            MOST_WAITING, latest[-1].depth // 2 * self._waiting[-1].record.rows if latest else 0
        )

    def settle(self, is_extra: bool = False) -> None:
        """An extra one is asked for by a debugger, which pays for it in time: it takes nothing from the budget."""
        spent = self._budget.spent
        with self._lock:
            # Another thread's beams may not have been returned yet.
            later = {each for each in self._waiting if each.is_beam and each.sequence.request in self.running}
            checks, self._waiting = [each for each in self._waiting if each not in later], list(later)
            returned = set(self._returned)
            if not self._waiting and not self.running:
                self._returned = set()
                self._tree.forget()
        found = [check.declined(check.problem) for check in checks if check.problem]
        for frozen in dict.fromkeys(check.frozen for check in checks if not check.problem):
            assert frozen is not None
            found += self._answer(
                frozen, [each for each in checks if each.frozen is frozen and not each.problem], returned
            )
            if (watched := self._watched.get(frozen.model)) is not None:
                watched.frozen_models = {}  # they hold the weights, which the program may want to free
        self._budget.spent = spent if is_extra else self._budget.spent
        if found:
            self._store(sorted(found, key=lambda each: (each.step, each.row)))

    def _answer(self, frozen: FrozenModel, checks: list[PendingCheck], returned: set[Node]) -> list[Attachment]:
        try:
            if not frozen.is_intact():
                raise NoReference(CHANGED)
            return list(Plan(frozen, self._budget).answer(checks, returned))
        except Exception as error:
            if is_interrupt(error):
                raise
            problem = str(error) if isinstance(error, NoReference) else f"the pass failed: {describe_error(error)}"
            return [check.declined(problem) for check in checks]
