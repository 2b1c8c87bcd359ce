"""Finds the operation that made a step's NaN or infinity, where a pass makes it too."""

from dataclasses import replace
from typing import Any

import numpy as np

from ..capture.operations.graph import Graph
from ..capture.operations.targets import behind_sum
from ..capture.tensors import first_tensor
from ..records.schema import Operation, OperationSlice
from .checks import PendingCheck
from .diagnosis import Run
from .tampering import Proceed, Tampering
from .watch import Variant


class Traced(Tampering):
    def __init__(self, layer: int, width: int) -> None:
        self._layer, self._width = layer, width
        self.operations: list[Operation] = []

    def around_layer(self, index: int, places: list[int], proceed: Proceed) -> Any:
        if index != self._layer:
            return proceed()
        graph = Graph()
        graph.step, graph.width = 0, self._width
        output = graph.around(proceed)
        if (tensor := first_tensor(output)) is not None and tensor.dim() == 3:
            focus = OperationSlice(target="layer", index=places[-1])
            self.operations = behind_sum(graph, [tensor], focus, len(tensor), tensor.shape[1])
        graph.release()
        return output


def trace_non_finite(check: PendingCheck, run: Run) -> OperationSlice | None:
    """The trace keeps only that operation and the names of its operands."""
    line, place = np.argwhere(check.summaries[..., 5] > 0)[0]
    assert check.frozen is not None
    assert check.record.number is not None
    layer = check.layers[line]
    traced = Traced(layer, check.frozen.model.info.width)
    run(check.nodes[place].path(), {}, Variant(traced))
    if (first := next((each for each in traced.operations if each.makes_non_finite), None)) is None:
        return None
    bad = first.values[~np.isfinite(first.values)]
    kept = [replace(traced.operations[each], inputs=(), values=None, context=None) for each in first.inputs]
    kept.append(replace(first, inputs=list(range(len(kept))), values=np.unique(bad), context=None))
    return OperationSlice(check.record.number, "layer", layer, check.sequence.row, check.indices[place], kept)
