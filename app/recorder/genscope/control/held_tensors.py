"""Answers about the tensors that a step has kept. core/trace/held_tensor.h says what each answer is."""

import difflib
import linecache
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ..base import masking
from ..base.errors import InputError
from ..capture.step.items import CUT_FIRST, Item, Items, has_values
from ..capture.tensors import dtype_name, local
from ..records.schema import SourcePlace, StepItem, StepItems, TensorFigures

BINS = 64
CHUNK = 1 << 22
MOST_SPELLED = 16
Report = Callable[[float], None]


def with_weights(items: Items) -> Iterator[Item]:
    """Weights are not copied, so they are as the model has them now."""
    yield from items.by_path.values()
    for owner in items.by_path.values():
        module = owner.module() if owner.module else None
        for name, weight in () if module is None else module.named_parameters(recurse=False):
            if has_values(weight):
                item = Item(f"{owner.path}.{name}", "weight", name, owner, layer=owner.layer, tensor=local(weight))
                item.shape, item.axes = weight.shape, [""] * weight.dim()
                yield item


def find(items: Items, path: str) -> Item | None:
    return items.by_path.get(path) or next((each for each in with_weights(items) if each.path == path), None)


def require(items: Items, path: str) -> Item:
    if (item := find(items, path)) is not None and item.tensor is not None:
        return item
    if item is not None and item.axes:
        raise InputError(path, "there was no room to keep it. Watch it, and restart the program")
    near = difflib.get_close_matches(path, [each.path for each in items.by_path.values() if each.axes], 1)
    cause = "this step has no tensor of that name" + "".join(f". The nearest is {each}" for each in near)
    raise InputError(path, items.remark or cause)


def place_of(item: Item) -> SourcePlace | None:
    if item.line is None:
        return None
    code, line = item.line
    function = getattr(code, "co_qualname", code.co_name)
    return SourcePlace(code.co_filename, line or 0, function, linecache.getline(code.co_filename, line or 0).strip())


def describe(item: Item, end: int, parent: int | None = None) -> StepItem:
    """`end` is the slot after the last that the step fed."""
    told = StepItem(item.path, item.kind, item.label, parent, item.layer, item.text, place_of(item))
    if item.kind == "variable":
        assignment = masking.masked(f"{item.label} = {item.text}")  # a secret is often known only by its name
        told.text = assignment.partition(" = ")[2]
    if (tensor := item.tensor) is None:
        return told
    told.dtype, told.shape, told.axes = dtype_name(tensor.dtype), list(tensor.shape), list(item.axes)
    told.whole_shape = () if tuple(tensor.shape) == tuple(item.shape) else list(item.shape)
    # A variable's positions need not be this step's.
    told.origin = [
        max(end - size, 0) if name in CUT_FIRST and item.kind != "variable" else whole - size
        for name, size, whole in zip(item.axes, tensor.shape, item.shape, strict=True)
    ]
    if item.kind != "weight" and tensor.numel():
        told.peak = np.float32((tensor if item.extremes is None else item.extremes).float().abs().max().cpu())
    if item.kind == "variable" and tensor.numel() <= MOST_SPELLED and not tensor.is_floating_point():
        told.text = str(tensor.tolist())
    return told


def listing(items: Items, end: int) -> StepItems:
    indices: dict[Item | None, int] = {}
    found = StepItems([], items.remark)
    for item in with_weights(items):
        indices[item] = len(found.items)
        found.items.append(describe(item, end, indices.get(item.parent)))
    return found


def pooled(values: Tensor, axis: int, pool: int) -> Tensor:
    if pool == 1:
        return values
    whole = values.shape[axis] // pool * pool
    blocks = [values.narrow(axis, 0, whole).unflatten(axis, (whole // pool, pool))]
    if rest := values.shape[axis] - whole:
        blocks.append(values.narrow(axis, whole, rest).unsqueeze(axis))
    most, least = (torch.cat([pick(each, axis + 1) for each in blocks], axis) for pick in (torch.amax, torch.amin))
    most, least = most.float(), least.float()
    return torch.where(-least >= most, least, most)  # a NaN is both


def read(tensor: Tensor, window: Sequence[Sequence[int]]) -> Tensor:
    fits = len(window) == tensor.dim() and all(
        0 <= begin <= end <= size and pool > 0 for (begin, end, pool), size in zip(window, tensor.shape, strict=True)
    )
    if not fits:
        raise InputError("the window", "it does not lie within the tensor")
    values = tensor[tuple(slice(begin, end) for begin, end, _ in window)]
    values = values if values.is_floating_point() and values.element_size() > 1 else values.float()
    for axis, (_, _, pool) in enumerate(window):
        values = pooled(values, axis, pool)
    return values


def figures(tensor: Tensor, report: Report) -> TensorFigures:
    chunks, zero = tensor.reshape(-1).split(CHUNK), np.float32(0)
    found = TensorFigures(0, 0, None, zero, zero, zero, zero, [])
    least, most, total, squares = math.inf, -math.inf, 0.0, 0.0
    for number, chunk in enumerate(chunks):
        report(number / len(chunks) / 2)
        values = chunk.float()
        if not (is_finite := values.isfinite()).all():
            if found.first_non_finite is None:
                found.first_non_finite = number * CHUNK + int(is_finite.int().argmin())
            found.nans += int(values.isnan().sum())
            found.infinities += int(values.isinf().sum())
            values = values[is_finite]
        if len(values):
            least, most, wide = min(least, float(values.min())), max(most, float(values.max())), values.double()
            total, squares = total + float(wide.sum()), squares + float(wide @ wide)
    if not (finite := tensor.numel() - found.nans - found.infinities):
        return found
    with np.errstate(over="ignore"):
        found.least, found.most, found.mean, found.norm = map(np.float32, (least, most, total / finite, squares**0.5))
    counts = torch.zeros(BINS, dtype=torch.float64)
    for number, chunk in enumerate(chunks if most > least else ()):
        report((1 + number / len(chunks)) / 2)
        counts += chunk.float().double().histc(BINS, least, most).cpu()
    found.counts = counts.long().tolist() if most > least else [finite]
    return found
