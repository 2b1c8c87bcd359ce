"""The later passes of a comparison, which compute in float32 or record the operations behind one value."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from ...base.errors import Remarks
from ...capture.model.inputs import Call
from ...capture.model.model import Model
from ...capture.operations.graph import Graph
from ...capture.operations.targets import behind_choice, behind_sum
from ...capture.step.evidence import Step
from ...capture.taps.modes import remove_stale_modes
from ...capture.taps.widening import Widening
from ...records.output import Output
from ...records.rows import StepRecord
from ...records.schema import Operation, OperationSlice
from .listener import StepListener


def numbers_among(step: Step) -> dict[tuple[str, str], int]:
    """The whole numbers that its call is given, or that are attributes of what it is given."""
    arguments = step.calls[0].arguments
    spaces = {"": arguments} | {name: getattr(each, "__dict__", {}) for name, each in arguments.items()}
    return {(name, key): each for name, space in spaces.items() for key, each in space.items() if type(each) is int}


class RerunListener(StepListener):
    def __init__(self, widens: bool) -> None:
        self._widening = Widening()
        self._widening.is_on = Widening.covers_process = widens
        self._widening.watch_this_thread()

    def before_step(self, model: Model, calls: tuple[Call, ...]) -> None:
        self._widening.watch_this_thread()


class FocusListener(RerunListener):
    """It watches from the program's start, since a wrong table or weight is made long before it is used."""

    def __init__(self, output: Output, focus: OperationSlice, widens: bool) -> None:
        super().__init__(widens)
        self._output, self._focus = output, focus
        self._layer = focus.layer if focus.target == "layer" else None
        self._step: Step | None = None
        self._found: OperationSlice | None = None
        self._left: dict[tuple[str, str], int] = {}  # in attributes, by the last step
        self._graph = Graph(self._is_in_other_layer)
        self._graph.is_on = True
        self._graph.watch_this_thread()

    def _is_in_other_layer(self) -> bool:
        visit = None if self._step is None else self._step.visit
        return visit is not None and visit.index != self._layer

    def _finish(self, find: Callable[[], list[Operation]]) -> None:
        if self._graph.is_on:
            self._graph.is_on = False
            with Remarks():  # the comparison then stops at the part
                self._found = replace(self._focus, operations=find())
            self._graph.release()

    def _finish_choice(self) -> None:
        if (made := self._graph.made) is not None:
            self._finish(lambda: behind_choice(made, self._focus))

    def on_step(self, step: Step) -> None:
        self._finish_choice()
        graph, focus = self._graph, self._focus
        if not graph.is_on:
            remove_stale_modes()
            return
        graph.watch_this_thread()
        self._step, step.on_value = step, self._on_value
        graph.step, graph.width = self._output.step_count(), step.model.info.width
        graph.holds = graph.step in (0, focus.step)
        if graph.step == focus.step:
            focus.numbers = [each for name, each in numbers_among(step).items() if self._left.get(name) != each]
        given = step.ids if step.embeddings is None else step.embeddings
        if graph.step == focus.step and focus.target == "input" and given is not None:
            self._finish(lambda: behind_sum(graph, [given], focus, step.rows, step.fed))

    def _on_value(self, layer: int | None, terms: list[Tensor]) -> None:
        graph, focus, step = self._graph, self._focus, self._step
        if not graph.is_on or step is None or not terms:
            return
        is_due = graph.step == focus.step
        self._left = {name: each for name, each in numbers_among(step).items() if name[0]}
        if is_due and layer == self._layer and focus.target in ("layer", "logits"):
            module = None if layer is None else step.model.layers[layer]
            self._finish(lambda: behind_sum(graph, terms, focus, step.rows, step.fed, module))
            return
        graph.made = [] if is_due and layer is None and focus.target == "choice" else None
        graph.holds |= layer is None and graph.step + 1 == focus.step
        with torch._C.DisableTorchFunction():
            for term in terms:
                graph.start_from(term)

    def after_step(self, step: Step, record: StepRecord, head: nn.Module | None, verify: Callable[[], None]) -> None:
        self._step = None if step is self._step else self._step
        self._graph.holds |= self._output.step_count() == self._focus.step

    def on_close(self) -> None:
        self._finish_choice()
        self._graph.release()
        remove_stale_modes()
        if self._found is not None:
            self._output.attach([self._found])
