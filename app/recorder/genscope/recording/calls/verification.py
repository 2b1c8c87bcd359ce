"""Drives the reference for one recording: which steps it covers, and when its passes run."""

import contextlib
import threading
from dataclasses import dataclass, field

from torch import nn

from ...adapters import nnsight
from ...analyse.assembly import Assembly
from ...analyse.sequences.requests import GenerateCall
from ...base.errors import Remarks
from ...capture.model.model import Model
from ...capture.readback import sync
from ...capture.step.evidence import Step
from ...records.output import Sink
from ...reference.checks import PendingCheck
from ...reference.passes import Reference
from ...reference.verifier import StateBefore, Verifier


@dataclass(eq=False)
class StepChecks:
    """The reference's part in one step. Without a verifier it does nothing."""

    verifier: Verifier | None = None
    reads_parts: bool = False
    skipped: str = ""  # why the reference leaves the step out
    before: StateBefore | None = None
    checks: list[PendingCheck] = field(default_factory=list)
    is_frozen: bool = False  # they have their copy of the model

    def before_step(self, step: Step) -> contextlib.AbstractContextManager[None]:
        """Gives the context in which the step is to run."""
        if self.verifier is not None:
            with step.remarks:
                sync()
                with self.verifier.budget.spending():
                    self.before = self.verifier.before_step(step)
        return contextlib.nullcontext() if self.before is None else self.before.watching()

    def after_step(self, step: Step) -> None:
        if self.verifier is not None and self.before is not None:
            with self.verifier.budget.spending():
                self.verifier.after_step(step, self.before)

    def gather(self, step: Step, assembly: Assembly, caller: GenerateCall | None) -> None:
        if self.verifier is not None and self.before is not None:
            with self.verifier.budget.spending():
                self.checks = self.verifier.checks_of(step, assembly, self.before, caller)
            self.before = None

    def freeze(self, step: Step, module: nn.Module) -> None:
        if self.verifier is not None and self.checks and not self.is_frozen:
            self.is_frozen = True
            with step.remarks, self.verifier.budget.spending():
                self.verifier.add_frozen(step, module, self.checks)


class Verification:
    def __init__(self, output: Sink, verify: bool | None, reference: Reference | None) -> None:
        self.verifier = None if verify is False else Verifier(output.attach, reference, not verify, nnsight.doubt_about)
        self._output = output
        self._lock = threading.RLock()
        self._last_skipped = ""

    def plan(self, model: Model, may_begin: bool, is_needed: bool) -> StepChecks:
        """For a step that `may_begin` a sequence, of a model whose steps may need a reference to be judged at all."""
        if self.verifier is None:
            return StepChecks()
        if skipped := self.verifier.why_skip(model, may_begin, is_needed):
            return StepChecks(skipped=skipped)
        return StepChecks(self.verifier, self.verifier.reads_parts(model, may_begin))

    def on_written(self, step: StepChecks, number: int | None) -> None:
        if self.verifier is None:
            return
        if step.checks:
            self.verifier.wait(step.checks)
        if number is not None and step.skipped not in ("", self._last_skipped):
            self.verifier.skip(number, step.skipped)
        self._last_skipped = step.skipped

    def on_model_left(self, has_begun: bool) -> None:
        """The program's own code is about to go on, after a call that `has_begun` a sequence or not."""
        if self.verifier is None:
            return
        if self.verifier.is_due(has_begun):
            self.run_pending_checks()
            return
        with Remarks(), self.verifier.budget.spending():
            self.verifier.leave_waiting()  # a change of the weights then shows at the sequence's first step

    def run_pending_checks(self, is_extra: bool = False) -> None:
        verifier = self.verifier
        if verifier is None or not self._output.is_open() or (is_extra and not verifier.budget.is_fresh()):
            return
        remarks = Remarks()
        # The last waits for a daemon thread's, which Python would otherwise end inside torch, and abort.
        with remarks, self._lock, verifier.budget.spending():
            verifier.run_pending_checks(is_extra)
        for note in remarks.notes:
            self._output.add_note(f"some steps were not verified: {note}")
