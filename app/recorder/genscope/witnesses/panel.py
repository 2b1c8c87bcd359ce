"""The witnesses of one recording, and when each is heard."""

import contextlib
import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ..adapters.transformers.library import has_config
from ..base import process
from ..base.errors import attempt
from ..base.identity import ByIdentity
from ..base.patches import wrapped
from ..capture.readback import later
from ..capture.step.evidence import Step
from ..capture.taps.methods import Arguments, Observer, Taps
from ..records.output import Sink
from ..records.rows import StepRecord
from ..records.schema import CONFIG_FILE, LIBRARY_MODEL, ROW_ALONE, WEIGHT_FILES, Request, Runs, Testimony
from ..reference.budget import Budget
from ..reference.checks import PendingCheck
from ..reference.plan import Plan
from .draws import DrawWatch
from .emptied import EmptiedBuffers
from .encoders import hear_alone, padded_call
from .files import WeightFiles
from .library import Checkpoints
from .loads import Loads
from .models import NO_TIME, ModelWitnesses
from .printed import Printed, Reply
from .prompts import Prompts
from .settings import lost_settings

MOST_ROWS = 8  # of one request
MOST_FAULTS = 16  # that the witnesses of text keep
NOT_RUN = "the program's model could not be run again, or the checkpoint could not be read"


class Panel:
    def __init__(self, output: Sink, taps: Taps, is_timed: bool, checkpoint: str | None) -> None:
        """`checkpoint` is the folder that the user has named."""
        self._output, self._budget, self._undo = output, Budget(is_timed), contextlib.ExitStack()
        self._checkpoints = Checkpoints(checkpoint, holds=not is_timed)
        self._files, self._loads = WeightFiles(self._budget, self._checkpoints.add), Loads(self._budget)
        self._models = ModelWitnesses(self._checkpoints)
        self._prompts, self._printed, self._draws = Prompts(), Printed(), DrawWatch(taps)
        self._emptied = EmptiedBuffers()
        self._met: ByIdentity[bool] = ByIdentity()
        self._heard: set[str] = set()
        self._encoded: list[Testimony] = []
        self._faults = 0
        self._undo.callback(self._checkpoints.release)
        self._files.watch(taps, self._undo)
        self._undo.enter_context(wrapped(nn.Module, "load_state_dict", self._loads.around_load))
        self._undo.enter_context(wrapped(nn.Module, "to_empty", self._emptied.around_to_empty))

    def class_taps(self) -> list[tuple[str, str, str, Observer]]:
        """A module to wait for, with a class in it, a method, and its observer."""
        return self._prompts.class_taps() + self._emptied.class_taps()

    def start_afresh(self) -> None:
        """For a new trace, as a forked child has."""
        self._met, self._heard, self._printed = ByIdentity(), set(), Printed()

    def before_writing(self, record: StepRecord, logits: Tensor | None) -> None:
        """For a step of a hand-written loop, whose choices nothing else shows."""

        def receive(ids: Tensor) -> None:
            for outcome, token in zip(record.details.row_records, ids.tolist(), strict=False):
                outcome.least_likely = token

        self._draws.hand_to(record.details)
        if logits is not None:
            later(receive, logits.argmin(1))
            self._draws.expect()

    def after_step(self, step: Step, record: StepRecord) -> None:
        if record.number is None or not record.fed or process.rank() is not None:
            return
        if step.model not in self._met:
            self._met[step.model] = True
            self._hear_files(step, record.number)
        for request in record.requests if self._budget.seconds_left() > 0 else ():
            with self._budget.spending():
                self._hear_prompts(step, record, request)
        self._printed.on_step(record)
        while self._encoded:
            self._keep_news([replace(self._encoded.pop(), step=record.number)])

    def on_encoding(self, encoder: nn.Module, arguments: Arguments, result: Any, padding: list[Runs]) -> None:
        """Each encoder is heard once, and that is told at the next step."""
        if encoder in self._met or self._budget.seconds_left() <= 0:
            return
        if (call := padded_call(encoder, arguments, result, padding)) is not None:
            self._met[encoder] = True
            with self._budget.spending():
                self._encoded += attempt(lambda: [Testimony(0, ROW_ALONE, call.row, alone=hear_alone(call))]) or []

    def _hear_prompts(self, step: Step, record: StepRecord, request: Request) -> None:
        number, rows = record.number or 0, [each.row for each in record.details.sequences if each.request == request.id]
        # Each prompt may have several beams or samples.
        for row, prompt in zip(
            rows[:: max(len(rows) // max(len(request.prompts), 1), 1)], request.prompts[:MOST_ROWS], strict=False
        ):
            if (encoding := self._prompts.encoding_of(prompt.ids)) is not None:
                self._keep_news(self._prompts.hear(encoding, step.model.info, number, row))
                if encoding.backend is not None:
                    self._printed.expect(Reply(encoding, prompt.ids, number, row, request), self._undo)

    def _keep_news(self, testimonies: Iterable[Testimony]) -> None:
        """That a witness agrees is said once."""
        for each in attempt(lambda: list(testimonies)) or ():
            is_fault = any((each.prompt, each.reply, each.lost, each.alone)) and self._faults < MOST_FAULTS
            if is_fault or each.witness not in self._heard:
                self._faults += is_fault
                self._heard.add(each.witness)
                self._output.attach([each])

    def _hear_files(self, step: Step, number: int) -> None:
        folder = self._checkpoints.named or step.model.info.path
        # A model that was loaded before the recording began still says where from.
        if folder and not self._files.all() and not self._files.is_partial and "safetensors" in sys.modules:
            for file in sorted(Path(folder).expanduser().glob("model*.safetensors")):
                self._files.add_safetensors(file, is_programs=False)
        owner = step.model.owner()
        files, loads = self._files.all(), [] if owner is None else self._loads.of(owner) + self._emptied.of(owner)
        if self._files.is_partial:
            self._output.attach([Testimony(number, WEIGHT_FILES, problem=NO_TIME)])
        elif files or loads:
            self._output.attach([Testimony(number, WEIGHT_FILES, files=files, loads=loads)])
        if owner is not None and has_config(owner) and (own := self._checkpoints.own_of(step.model.info)) is not None:
            lost = attempt(lambda: lost_settings(owner.config, own.config))
            self._keep_news([Testimony(number, CONFIG_FILE, lost=lost)] if lost is not None else [])
        if self._checkpoints.named is not None and LIBRARY_MODEL not in self._heard:
            self._heard.add(LIBRARY_MODEL)
            self._output.attach([Testimony(number, LIBRARY_MODEL, problem=NOT_RUN, is_required=True)])

    def on_answer(self, plan: Plan, checks: list[PendingCheck], budget: Budget) -> None:
        """A checkpoint that the user has named is waited for."""
        budget = budget if self._checkpoints.named is None else Budget()
        for each in self._models.hear(plan, checks, budget) if process.rank() is None else ():
            self._output.attach([each])

    def hear_last(self) -> None:
        self._keep_news(self._printed.hear())

    def close(self) -> None:
        self._undo.close()
