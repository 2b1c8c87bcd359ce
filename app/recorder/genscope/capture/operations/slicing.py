"""Finds the values that one position's result depends on.

What feeds what is the gradient of each operation where that is not zero. This drops padding, masked keys, other rows
and unused experts, with no rule for any operation.
"""

import heapq
import linecache
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ...base.errors import attempt
from ...records.schema import Operation, SourcePlace
from ..tensors import Floats, dtype_name, on_host
from .fused import write_out
from .node import Layout, Node, sample_of

MASKED_BELOW = -1e4
MOST_OPERATIONS = 4000
MOST_VALUES = 1 << 25  # of all operations together
MOST_CONTEXT = 1 << 17
FIRST_KEPT, LAST_KEPT = 8, 24  # along a long axis
MOST_RUNS = 2  # the keys that a query sees are a window, and perhaps the first few


def has_gradient(node: Node) -> bool:
    return node.value is not None and not node.is_cut and (node.dtype.is_floating_point or node.dtype.is_complex)


def widened(value: Tensor) -> Tensor:
    """A copy, since autograd refuses what was made in inference mode."""
    return value.to(torch.float32 if value.is_floating_point() else value.dtype, copy=True)


def tame(value: Tensor) -> Tensor:
    """A saturated softmax or an overflow has no gradient, though it depends on its input. Masks and zeros stay."""
    value = widened(value)
    if not value.is_floating_point():
        return value
    mild = value.nan_to_num(1).abs().clamp(0.25, 2)
    return torch.where((value == 0) | (value < MASKED_BELOW), value, mild)


def through_memory(node: Node, wanted: Tensor) -> list[Tensor | None]:
    def end_of(layout: Layout) -> int:
        return layout[2] + 1 + sum((size - 1) * stride for size, stride in zip(*layout[:2], strict=True))

    own, *others = node.layouts
    places = torch.arange(max(map(end_of, node.layouts)), device=wanted.device)
    memory = torch.zeros_like(places, dtype=torch.bool)
    memory[places.as_strided(*own[:3])[wanted]] = True
    return [memory.as_strided(*each[:3]) if each[3] == own[3] else None for each in others]


def through(node: Node, wanted: Tensor) -> list[Tensor | None]:
    """For each input, which of its values the `wanted` ones depend on. None where that is not known."""
    inputs = node.inputs
    if node.options and (asked := write_out(node, wanted)) is not None:
        return [asked]
    if node.layouts:
        return through_memory(node, wanted)
    if node.name in ("linear", "addmm") or any(each.value is None or each.is_cut for each in inputs):
        # A product with a weight, which is not held, reads whole rows.
        rows = wanted.any(-1, keepdim=True)
        fits = [each.is_data and each.value is not None and each.value.shape[:-1] == rows.shape[:-1] for each in inputs]
        return [rows.expand(each.value.shape) if fit else None for each, fit in zip(inputs, fits, strict=True)]  # type: ignore[union-attr]
    if node.replay is None or not any(map(has_gradient, inputs)):
        return [None] * len(inputs)
    values = [tame(each.value).requires_grad_(has_gradient(each)) for each in inputs if each.value is not None]
    result = node.replay(*values)
    # Unequal weights, so that a softmax's gradients do not cancel.
    weights = 1 + torch.arange(wanted.numel(), device=wanted.device).view(wanted.shape).mul(0.618).frac()
    asked_for = [each for each in values if each.requires_grad]
    found = iter(torch.autograd.grad(result, asked_for, (weights * wanted).to(result.dtype), allow_unused=True))
    gradients = [next(found) if each.requires_grad else None for each in values]
    return [None if each is None else each != 0 for each in gradients]


def is_sound(node: Node) -> bool:
    return node.value is None or not node.is_data or bool(node.value.isfinite().all())


def walk(target: Node, wanted: Tensor | None) -> Iterator[tuple[Node, Tensor | None]]:
    """The latest first, each with those of its values that matter, if that is known."""
    masks = {target: wanted}
    waiting = [(-target.order, id(target), target)]
    while waiting:
        node = heapq.heappop(waiting)[2]
        mask = masks.pop(node)
        found = None if mask is None else attempt(lambda: through(node, mask))  # noqa: B023 (it is called at once)
        yield node, mask
        if node.is_data and node.value is None and node is not target:
            continue  # an earlier step's work, of which only the last line is of use
        for each, part in zip(node.inputs, found or [None] * len(node.inputs), strict=True):
            # A shared cache is wrong where it is made, though none of its first values count.
            if part is not None and not part.any() and not node.is_overwritten:
                # A softmax of one score has no gradient, though an infinite score makes it NaN.
                if node.name != "softmax" or is_sound(node) or is_sound(each):
                    continue
                part = ~each.value.isfinite()  # type: ignore[union-attr]
            if each not in masks:
                heapq.heappush(waiting, (-each.order, id(each), each))
            known = masks.get(each)
            masks[each] = part if known is None else known if part is None else known | part


def box_of(value: Tensor, wanted: Tensor, is_table: bool) -> Tensor:
    """The smallest block that holds what is wanted. A table keeps its first rows too, which shows a wrong index."""
    is_large = bool(wanted.sum() > MOST_CONTEXT)
    for axis in range(value.dim()):
        used = wanted.movedim(axis, 0).reshape(wanted.shape[axis], -1).any(1)
        is_last = axis == value.dim() - 1
        if is_table:
            used = used | (torch.arange(len(used), device=used.device) < FIRST_KEPT + LAST_KEPT)
        places = used.nonzero()[:, 0]
        if is_last and (is_table or (places.diff() > 1).sum() >= MOST_RUNS):
            continue
        if not is_last and not is_table and is_large and len(places) > FIRST_KEPT + LAST_KEPT:
            places = torch.cat([places[:FIRST_KEPT], places[-LAST_KEPT:]])
        value = value.index_select(axis, places)
    return value


def values_of(node: Node, wanted: Tensor | None, is_table: bool) -> Floats | None:
    if node.value is None:
        return None
    is_known = wanted is not None and wanted.shape == node.value.shape
    return as_rows(
        box_of(node.value, wanted, is_table) if wanted is not None and is_known else sample_of(node.value, False)
    )


def as_rows(value: Tensor) -> Floats:
    """A complex number, or any pair along the last axis, becomes two neighbours in a row."""
    if value.is_complex():
        value = torch.view_as_real(torch.atleast_1d(value).resolve_conj()).flatten(-2)
    elif value.dim() > 1 and value.shape[-1] == 2:
        value = value.flatten(-2)
    return on_host(torch.atleast_1d(value.squeeze()))


def note_overflow(operation: Operation, node: Node, wanted: Tensor | None) -> None:
    held = [each.value for each in node.inputs if each.value is not None and not each.is_cut]
    operation.makes_non_finite = True
    if node.replay is not None and node.value is not None and len(held) == len(node.inputs):
        precise = attempt(lambda: node.replay(*map(widened, held)).float().abs())  # type: ignore[misc]
        if precise is not None and precise.shape == node.value.shape:
            operation.peak = on_host((precise if wanted is None else precise[wanted]).max())


def operations_behind(target: Node, wanted: Tensor | None, step: int) -> list[Operation]:
    found: dict[Node, tuple[Operation, Tensor | None]] = {}
    room = MOST_VALUES
    with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng([]):
        for node, mask in walk(target, wanted):
            is_earlier = node.step < step
            is_table = not node.is_data and (is_earlier or not node.name)
            values = attempt(lambda: values_of(node, mask, is_table)) if room > 0 else None  # noqa: B023
            room -= 0 if values is None else values.size
            operation = Operation(node.name, (), node.scalars, places_of(node), node.module, node.weight)
            operation.dtype, operation.is_data, operation.is_earlier = dtype_name(node.dtype), node.is_data, is_earlier
            operation.is_cut, operation.is_overwritten = mask is None or is_table, node.is_overwritten
            if values is not None and values.size and node.value is not None:
                operation.values = values
                if values.size < node.value.numel() <= min(MOST_CONTEXT, room):
                    operation.context = as_rows(node.value)
                    room -= node.value.numel()
            found[node] = operation, mask
            if len(found) == MOST_OPERATIONS:
                break
        numbers = {node: number for number, node in enumerate(reversed(found))}
        for node, (operation, mask) in found.items():
            operation.inputs = [numbers[each] for each in node.inputs if each in numbers]
            operands = [found[each][0] for each in node.inputs if each in found]
            if node.is_data and not is_finite(operation) and all(map(is_finite, operands)) and not fills(node):
                note_overflow(operation, node, mask)
    return [operation for operation, _ in reversed(found.values())]


def fills(node: Node) -> bool:
    return not node.name or any("inf" in each for each in node.scalars)


def is_finite(operation: Operation) -> bool:
    """A mask's -inf does not count."""
    values = operation.values
    return values is None or bool((np.isfinite(values) if operation.is_data else values < np.inf).all())


def places_of(node: Node) -> list[SourcePlace]:
    return [
        SourcePlace(
            code.co_filename,
            line,
            getattr(code, "co_qualname", code.co_name),
            linecache.getline(code.co_filename, line).strip(),
        )
        for code, line in node.frames
    ]
