"""The taps inside a decoder, which hand each call to the step that its thread is in."""

from collections.abc import Callable
from typing import Any

from torch import nn

from .observe.model import Model
from .observe.readback import is_capturing
from .observe.step import Step
from .observe.taps import Arguments, Observer, Proceed, Taps
from .thread_state import ThreadState


class StepTaps:
    def __init__(self, taps: Taps, thread: ThreadState) -> None:
        self._taps, self._thread = taps, thread
        self._around_layer = self._in_step(Step.around_layer)
        self._around_attention = self._in_step(Step.around_attention)
        self._around_cross = self._in_step(Step.around_cross)
        self._around_recurrence = self._in_step(Step.around_recurrence)
        self._around_update = self._in_step(Step.around_update)

    def add_layers(self, model: Model) -> None:
        for layer in {type(each): each for each in model.layers}.values():
            for name in model.library.methods_of(layer):
                self._taps.add(layer, name, self._around_layer)

    def add_parts(self, step: Step) -> None:
        """At each step, since the program may have given a layer another `forward` or another kernel."""
        model, taps = step.model, self._taps
        taps.add_to_each(model.layers, self._around_layer)
        taps.add_to_each([part() for part in model.encoders], self._around_positions)
        if model.library.is_regular:
            taps.add_to_each([part() for kind, part in model.mixers if kind == "recurrent"], self._around_recurrence)
        if model.crossers:
            taps.add_to_each([part() for part in model.crossers.values()], self._around_cross)
        if step.declares_masks:
            taps.add_to_each([part() for kind, part in model.mixers if kind == "attention"], self._around_attention)

    def add_cache(self, cache: Any) -> None:
        self._taps.add_to_class(type(cache), "update", self._around_update, self._wants_updates)

    def _wants_updates(self) -> bool:
        step = self._thread.step
        return step is not None and step.routine is None

    def _in_step(self, method: Callable[[Step, Any, Arguments, Proceed], Any]) -> Observer:
        """An observer that hands a call to the step that this thread is in."""
        thread = self._thread

        def observe(owner: Any, arguments: Arguments, proceed: Proceed) -> Any:
            step = thread.step
            if step is None or step.outside is not None or (step.uses_gpu and is_capturing()):
                return proceed()
            return method(step, owner, arguments, proceed)

        return observe

    def _around_positions(self, module: nn.Module, arguments: Arguments, proceed: Proceed) -> Any:
        step = self._thread.step
        if step is not None and step.positions is None and any(part() is module for part in step.model.encoders):
            with step.remarks:
                step.meet_positions(arguments.get("position_ids", arguments.get("input")))
        return proceed()
