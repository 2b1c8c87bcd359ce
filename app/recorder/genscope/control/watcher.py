"""Records the calls that genscope's own loop makes, exactly as a program's are."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from ..adapters.decoders import Decoder
from ..base.errors import InputError
from ..capture.model.inputs import Call
from ..capture.model.model import Model
from ..capture.step.evidence import Step
from ..capture.step.kept import KeptTensors
from ..recording.calls.listener import StepListener
from ..recording.recorder import Recorder
from ..records.output import Sink
from ..records.rows import StepRecord
from ..reference.refusal import NoReference
from .following import Following


@dataclass
class UnwrittenStep:
    """A step that has not been written."""

    record: StepRecord
    kept: KeptTensors


class Watcher(StepListener):
    def __init__(self, root: nn.Module, stack: nn.Module) -> None:
        self._recorder = Recorder(Sink(), False, listener=self)
        self.model = self._recorder.watch([Decoder(root, stack)])
        self._taken: list[UnwrittenStep] = []
        self._after_layer: Callable[[int], None] | None = None
        self.following: Following | None = None

    def around_model(self, module: nn.Module, proceed: Callable[[], Any]) -> Any:
        return proceed() if self.following is None else self.following.around_model(module, proceed)

    def on_step(self, step: Step) -> None:
        if self.following is not None:
            self.following.on_step(step)

    def before_step(self, model: Model, calls: tuple[Call, ...]) -> KeptTensors:
        return KeptTensors(self._after_layer)

    def after_step(self, step: Step, record: StepRecord, head: nn.Module | None, verify: Callable[[], None]) -> None:
        assert step.kept is not None
        self._taken.append(UnwrittenStep(record, step.kept))

    def take(
        self, name: str, call: Callable[[], object], after_layer: Callable[[int], None] | None = None
    ) -> UnwrittenStep:
        """What a layer throws is in the record. Anything else is raised."""
        self._taken, self._after_layer = [], after_layer
        try:
            call()
        except NoReference as reason:
            raise InputError(name, f"genscope's own loop cannot run it: {reason}") from None
        except Exception as error:
            if isinstance(error, InputError) or len(self._taken) != 1 or self._taken[0].record.details.error is None:
                raise
        taken, self._taken = self._taken, []
        if len(taken) != 1 or (taken[0].record.details.error is None and taken[0].kept.logits is None):
            raise InputError(
                name, "genscope's own loop cannot run it: a call of it is not a single step that returns logits"
            )
        return taken[0]

    def close(self) -> None:
        self._recorder.close(verifies=False)
