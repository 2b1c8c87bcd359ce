"""Finds the operation that made a step's NaN or infinity, where a pass makes it too."""

from dataclasses import replace

import numpy as np

from ..records.schema import OperationSlice
from .checks import PendingCheck
from .diagnosis import Run
from .tracing import Traced
from .watch import Variant


def trace_non_finite(check: PendingCheck, run: Run) -> OperationSlice | None:
    """The trace keeps only that operation and the names of its operands."""
    line, place = np.argwhere(check.summaries[..., 5] > 0)[0]
    assert check.frozen is not None
    assert check.record.number is not None
    layer = check.layers[line]
    traced = Traced(layer, check.frozen.model.info.width)
    run(check.nodes[place].path(), {}, Variant(traced))
    if (first := next((each for each in traced.found.operations if each.makes_non_finite), None)) is None:
        return None
    bad = first.values[~np.isfinite(first.values)]
    kept = [replace(traced.found.operations[each], inputs=(), values=None, context=None) for each in first.inputs]
    kept.append(replace(first, inputs=list(range(len(kept))), values=np.unique(bad), context=None))
    return OperationSlice(check.record.number, "layer", layer, check.sequence.row, check.indices[place], kept)
