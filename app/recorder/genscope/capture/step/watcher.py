"""Watches a step from outside its layers, which is all that can be done for a compiled one."""

from ..model.inputs import tensors_among
from ..model.media import kind_of
from ..model.positions import positions_among
from .evidence import Step


class StepWatcher:
    reads_cache_updates = False

    def __init__(self, step: Step) -> None:
        self.step = step

    def end(self) -> None:
        """The stack has returned or thrown."""
        step = self.step
        with step.remarks:
            if not step.is_reshaped and step.rows and step.fed:
                step.note_positions(positions_among(step.arguments))
        with step.remarks:
            self._read_side_inputs()

    def _read_side_inputs(self) -> None:
        self.step.side_inputs = [path for path, each in tensors_among(self.step.arguments) if kind_of(path, each)]
