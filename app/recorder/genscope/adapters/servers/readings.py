"""What every adapter gathers while its server takes one step."""

import time

import torch
from torch import Tensor

from ...base.errors import Remarks
from ...capture.step.failure import error_of
from ...capture.tensors import summarize
from .batch import Batch
from .parts import BatchParts


class Readings:
    def __init__(self) -> None:
        self.remarks = Remarks()
        self.of_pool = Remarks()
        self.outputs: dict[int, Tensor] = {}  # [fed, width], by layer
        self.parts: BatchParts | None = None
        self._started = time.perf_counter()

    def add_to(self, batch: Batch, error: BaseException | None) -> None:
        """Once the step has ended. It then lets go of the tensors."""
        batch.seconds, batch.error = time.perf_counter() - self._started, None if error is None else error_of(error)
        batch.pool_failure = next(iter(self.of_pool.notes), "")
        outputs, parts, self.outputs, self.parts = self.outputs, self.parts, {}, None
        if parts is not None:
            parts.stop()
            with self.remarks:
                batch.parts = parts.summaries()
        with self.remarks:
            if layers := sorted(outputs):
                vectors = [outputs[each].to(outputs[layers[0]].device) for each in layers]
                batch.summaries, batch.layers = summarize(torch.stack(vectors)), layers
