"""Whoever looks at a recording's steps as they are taken."""

from collections.abc import Callable
from typing import Any

from torch import nn

from ...capture.model.inputs import Call
from ...capture.model.model import Model
from ...capture.step.evidence import Step
from ...capture.step.kept import KeptTensors
from ...records.rows import StepRecord


class StepListener:
    """Each is called on the thread that runs the model, and may keep it waiting."""

    def on_model(self) -> None:
        """A module that may decode is being built."""

    def around_model(self, module: nn.Module, proceed: Callable[[], Any]) -> Any:
        """A call of the outermost module. If that is the decoder itself, its step has begun already."""
        return proceed()

    def before_step(self, model: Model, calls: tuple[Call, ...]) -> KeptTensors | None:
        """Gives what the step's numbers are to be kept in, if they are."""

    def on_step(self, step: Step) -> None:
        """Its layers are about to run."""

    def after_step(self, step: Step, record: StepRecord, head: nn.Module | None, verify: Callable[[], None]) -> None:
        """The step has been written. `head` gave its logits, and `verify` runs the reference for all so far."""

    def on_close(self) -> None:
        """The last step has been written, and the trace is still open."""
