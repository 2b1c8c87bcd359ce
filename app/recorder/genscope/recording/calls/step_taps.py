"""The taps inside a decoder, which hand each call to the step that its thread is in."""

from typing import Any

from torch import nn

from ...capture.model.model import Model
from ...capture.readback import is_capturing
from ...capture.step.evidence import Step
from ...capture.step.layer_watcher import LayerWatcher
from ...capture.taps.methods import Arguments, Observer, Proceed, Taps
from .thread_state import ThreadState


class StepTaps:
    def __init__(self, taps: Taps, thread: ThreadState) -> None:
        self._taps, self._thread = taps, thread
        self._around_layer = self._in_step("around_layer")
        self._around_attention = self._in_step("around_attention")
        self._around_cross = self._in_step("around_cross")
        self._around_recurrence = self._in_step("around_recurrence")
        self._around_update = self._in_step("around_update")

    def add_layers(self, model: Model) -> None:
        for layer in {type(each): each for each in model.layers}.values():
            for name in model.library.methods_of(layer):
                self._taps.add(layer, name, self._around_layer)

    def add_parts(self, step: Step) -> None:
        """At each step, since the program may have given a layer another `forward` or another kernel."""
        model, taps = step.model, self._taps
        taps.add_to_each(model.layers, self._around_layer)
        taps.add_to_each([part() for part in model.parts], self._around_part)
        taps.add_to_each([part() for part in model.encoders], self._around_positions)
        if model.library.has_known_layers:
            taps.add_to_each([part() for kind, part in model.mixers if kind == "recurrent"], self._around_recurrence)
        if model.cross_attentions:
            taps.add_to_each([part() for part in model.cross_attentions.values()], self._around_cross)
        if model.library.declares_masks(step.calls[-1].module):
            taps.add_to_each([part() for kind, part in model.mixers if kind == "attention"], self._around_attention)

    def add_cache(self, cache: Any) -> None:
        self._taps.add_to_class(type(cache), "update", self._around_update, self._wants_updates)

    def _wants_updates(self) -> bool:
        watcher = self._thread.watcher
        return watcher is not None and watcher.reads_cache_updates

    def _in_step(self, method: str) -> Observer:
        """An observer that hands a call to that method of this thread's watcher."""
        thread = self._thread

        def observe(owner: Any, arguments: Arguments, proceed: Proceed) -> Any:
            watcher = thread.watcher
            if not isinstance(watcher, LayerWatcher) or (watcher.step.uses_gpu and is_capturing()):
                return proceed()
            return getattr(watcher, method)(owner, arguments, proceed)

        return observe

    def _around_part(self, module: nn.Module, arguments: Arguments, proceed: Proceed) -> Any:
        output, watcher = proceed(), self._thread.watcher
        if watcher is not None and (visit := (step := watcher.step).visit) is not None:
            number = step.model.part_numbers.get((visit.index, id(module)))
            if number is not None and not (step.uses_gpu and is_capturing()):
                with step.remarks:
                    step.added.add(number, output, step.rows, step.fed)
        return output

    def _around_positions(self, module: nn.Module, arguments: Arguments, proceed: Proceed) -> Any:
        step = None if self._thread.watcher is None else self._thread.watcher.step
        if step is not None and step.positions.ids is None and any(part() is module for part in step.model.encoders):
            with step.remarks:
                step.note_positions(arguments.get("position_ids", arguments.get("input")))
        return proceed()
