"""Records the operations behind the last position of a pass."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..capture.operations.graph import Graph
from ..capture.operations.targets import behind_sum
from ..capture.step.outputs import terms_of_stream
from ..capture.tensors import by_position, first_tensor
from ..records.schema import OperationSlice
from .tampering import Proceed, Tampering


class Traced(Tampering):
    def __init__(self, layer: int | None, width: int, inner: Tampering | None = None) -> None:
        """Of a layer's output, or else of the logits, in a pass that `inner` changes."""
        self.found = OperationSlice(target="logits" if layer is None else "layer", layer=layer or 0)
        self.needs_all_logits = layer is None
        self._layer, self._inner = layer, inner or Tampering()
        self._layers: list[nn.Module] = []
        self._skips, self._length = False, 0
        self._graph = Graph(lambda: self._skips)
        self._graph.step, self._graph.width = 0, width

    def prepare(self, stack: nn.Module, layers: list[nn.Module]) -> None:
        self._inner.prepare(stack, layers)
        self._layers = layers

    def around_layer(self, index: int, places: list[int], proceed: Proceed) -> Any:
        self._skips = index != self._layer
        output, layer = proceed(), self._layers[index]
        self._length, self._skips = places[-1] + 1, True
        terms = terms_of_stream(layer, output)
        if index == self._layer:
            self._slice(terms, layer)
        else:
            with torch._C.DisableTorchFunction():
                for term in terms:
                    self._graph.start_from(term)
        self._skips = self._layer is not None and index >= self._layer
        return output

    def _slice(self, terms: list[Tensor], layer: nn.Module | None) -> None:
        if not terms:
            return
        rows, fed = terms[0].shape[:2] if terms[0].dim() == 3 and layer is not None else (1, self._length)
        if layer is None or by_position(terms[0], rows, fed) is not None:
            focus = replace(self.found, index=self._length - 1)
            self.found = replace(focus, operations=behind_sum(self._graph, terms, focus, rows, fed, layer))

    def around_model(self, root: nn.Module, proceed: Proceed) -> Any:
        try:
            output = self._inner.around_model(root, lambda: self._graph.around_model(root, proceed))
            if self._layer is None and (logits := first_tensor(getattr(output, "logits", output))) is not None:
                self._slice([logits], None)
            return output
        finally:
            self._layers = []
            self._graph.release()
