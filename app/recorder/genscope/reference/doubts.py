"""A pass may speak against a step only where it has shown that it computes what the program meant."""

import functools
from collections.abc import Callable

from ..analyse.attention.layers import sees_ahead
from ..base.errors import attempt
from .answer import Answer
from .beginning import Beginning, FirstStep
from .checks import Limits, Node, PendingCheck, looks_same
from .passes import FrozenModel, Job
from .watch import Pass

CHANGED = "the model's weights, adapters or settings changed before it could be run again"
UNLIKE = (
    "a copy of the model gives a different result than the program got from the same first call, so the result "
    "depends on something that the reference does not have"
)
NO_MASK = "the reference could not give the model a causal mask for a whole sequence"
QUANTISED = "the model quantises its activations, so a step and a whole sequence are rounded too differently to compare"
Rerun = Callable[[list[Node], Job], Pass]


class Doubts:
    def __init__(self, frozen: FrozenModel, limits: Limits) -> None:
        self._frozen, self._limits = frozen, limits
        self._of_steps: dict[FirstStep, str] = {}
        self._of_answer: tuple[Answer, str] | None = None

    def note_agreement(self, checks: list[PendingCheck]) -> None:
        if any(check.nodes[0].depth == 0 and check.layers for check in checks):
            self._frozen.changes.has_agreed = True

    def about(self, answer: Answer, check: PendingCheck, run: Rerun) -> str:
        """Why the pass has no say on a step that looks wrong. Empty if it has."""
        if self._frozen.reference is not None:
            return ""
        only_logits = bool(check.layers) and answer.first_apart(check) is None
        if doubt := check.doubt or answer.done.doubt or (check.doubt_of_logits if only_logits else ""):
            return doubt
        # A batch's rows may share one scale.
        if answer.done.rounds and (check.record.rows > 1 or self._limits.floor is None):
            return QUANTISED
        firsts = check.beginning.step.checks[:1] if check.beginning else []
        if answer.done.is_blind or (
            answer.done.sees_ahead and not any(sees_ahead(each.record) for each in [check, *firsts])
        ):
            return NO_MASK
        if not self._has_its_values:
            return CHANGED
        if self._frozen.model.info.ranks:
            return ""  # every rank must run the same passes, whatever its own numbers say
        if self._of_answer is None or self._of_answer[0] is not answer:
            self._of_answer = answer, self._outer_cause(answer, run)
        if self._of_answer[1] or (beginning := check.beginning) is None:
            return self._of_answer[1]
        if beginning.step not in self._of_steps:
            self._of_steps[beginning.step] = "" if self._is_faithful(answer, beginning) else UNLIKE
        return self._of_steps[beginning.step]

    @functools.cached_property
    def _has_its_values(self) -> bool:
        return self._frozen.has_its_values()

    def _is_faithful(self, answer: Answer, beginning: Beginning) -> bool:
        """The pass agrees with the sequence's first step, or the copy does once it is called just as it was then."""
        firsts = [each for each in beginning.step.checks if each.layers]
        own = [each for each in firsts if each.count_on(answer.path) == len(each.nodes)]
        if not firsts or any(each.first_apart(answer.done, len(each.nodes), self._limits) is None for each in own):
            return True
        first = next((each for each in own or firsts if each.sequence.row == beginning.row.index), (own or firsts)[0])
        job = Job(beginning=beginning, changes=[node.change for node in first.nodes])
        again = attempt(lambda: self._frozen.run_again(first.sequence.row, first.indices, job))
        if again is not None and again.layers and first.first_apart(again, len(first.nodes), self._limits) is None:
            return True
        # A copy starts afresh, where the program may have left the last sequence's state in the model.
        changes = self._frozen.changes
        return changes.has_agreed and (again is None or bool(changes.initial))

    def _outer_cause(self, answer: Answer, run: Rerun) -> str:
        """The result may hang on a variable that the program has changed between the steps."""
        surroundings, path = self._frozen.surroundings, answer.path
        changed = [] if surroundings is None else surroundings.changed()
        if surroundings is None or not changed:
            return ""

        def agrees(length: int, is_set_back: bool) -> bool:
            other = attempt(lambda: run(path[:length], Job(is_set_back=is_set_back)).summaries)
            ours = answer.done.summaries[:, :length]
            is_alike = other is not None and other.shape == ours.shape
            return is_alike and other is not None and looks_same(ours, other, ours[..., 4:5], self._limits.dtype)

        if (settings := [each for each in changed if each.is_setting()]) and not agrees(len(path), False):
            changed = settings
        elif surroundings.fed >= len(path) or agrees(surroundings.fed, True):
            return ""
        return f"the model's result depends on {changed[0].name}, which the program changes between its steps"
