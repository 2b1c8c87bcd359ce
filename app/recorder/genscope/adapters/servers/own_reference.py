"""The reference of a server that runs the program's own model, in the program's own process."""

import weakref

import numpy as np
from torch import nn

from ...capture.model.model import Model
from ...records.output import Output
from ...records.rows import ModelRecord, StepRecord
from ...records.schema import ReferenceGap
from ...reference.budget import OUT_OF_TIME, Budget
from ...reference.passes import FrozenModel, Reference
from ...reference.refusal import reason_of
from ..outside.model import freeze
from .batch import Batch
from .reference import Checks, Prompt, StepEvidence
from .requests import LiveRequest, LiveRequests

MOST_WAITING = 4096
MOST_FOLLOWED = 16  # unasked, or gathering for a busy server would leave the passes no time


class OwnReference:
    """The model may be changed or dropped whenever no request waits, so the passes run then."""

    def __init__(self, output: Output, root: nn.Module, model: Model, hint: Reference | None, budget: Budget) -> None:
        self._output, self._root, self._model, self._hint = output, weakref.ref(root), model, hint
        self._budget, self._checks = budget, Checks(len(model.layers), budget)
        self._frozen: FrozenModel | str = ""  # or why there is none
        self._has_skipped = False

    def wants_parts(self) -> bool:
        return not self._budget.is_timed

    def _freeze(self) -> None:
        try:
            root = self._root()
            assert root is not None
            self._frozen = freeze(root, self._model)
            self._frozen.reference = self._hint
            self._frozen.note_values()
        except Exception as error:
            self._frozen = reason_of(error)

    def _note_skip(self, step: int) -> None:
        if not self._has_skipped:
            self._has_skipped = True
            self._output.attach([ReferenceGap(step, 0, problem=OUT_OF_TIME, out_of_time=True)])

    def add(self, model: ModelRecord, record: StepRecord, batch: Batch, live: LiveRequests) -> None:
        checks, columns = self._checks, record.details.batch
        assert columns is not None
        assert record.number is not None
        if self._budget.seconds_left() <= 0:
            checks.followed.clear()
            return self._note_skip(record.number)
        with self._budget.spending():
            for request in record.requests:
                if self._budget.is_timed and len(checks.followed) >= MOST_FOLLOWED:
                    self._note_skip(record.number)
                elif request.name:
                    asked = live.named(request.name).asked
                    checks.follow(request.id, Prompt(asked.ids, asked.rows, asked.adapter is not None))
            summaries = np.zeros((0, record.fed, 6), np.float32) if batch.summaries is None else batch.summaries
            step = StepEvidence(record, batch.layers, summaries, batch.parts)
            for line, number in enumerate(columns.requests):
                if number in checks.followed:
                    checks.add(step, line, number)
            if checks.waiting and not self._frozen:
                self._freeze()
        if len(checks.waiting) >= MOST_WAITING:
            self.rest()

    def forget(self, live: LiveRequest) -> None:
        self._checks.forget(live.record.id)

    def rest(self) -> None:
        frozen, self._frozen = self._frozen, ""  # it holds the weights
        if self._checks.waiting:
            with self._budget.spending():
                self._output.attach(self._checks.answer(frozen))
