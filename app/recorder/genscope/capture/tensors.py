"""The figures that a trace keeps in place of a tensor. The formulas are in docs/trace-format.md."""

import dataclasses
import functools
import math
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

LOW_BITS = 0xFFFFFFFF
ZERO_DIGEST = "0" * 16
MOST_NESTING = 6
FEW = 512  # up to here, Python sums a decode step's ids and masks faster than torch starts its operations
FEW_VALUES = 1 << 15
PIECE = 1 << 20  # values summed at once, which bounds the scratch memory

Floats = NDArray[np.float32]
Integers = NDArray[np.int64]
Padding = NDArray[np.bool_]  # [rows, fed]


def on_host(tensor: Tensor) -> Floats:
    """It may share the tensor's memory."""
    values: Floats = local(tensor).to("cpu", torch.float32).contiguous().numpy()
    return values


def local(tensor: Tensor) -> Tensor:
    """This process's share of a distributed tensor, outside autograd."""
    tensor = getattr(tensor, "_local_tensor", tensor)
    return tensor.detach() if tensor.requires_grad else tensor


@functools.cache
def device_name(device: torch.device) -> str:
    return f"{device.type}:{device.index or 0}"


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def byte_count(tensor: Tensor) -> int:
    return local(tensor).numel() * tensor.element_size()


def tensors_in(value: Any, path: str, depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield path, value
    elif value is None or depth == MOST_NESTING or isinstance(value, int | float | str):
        return
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from tensors_in(item, f"{path}[{index}]", depth + 1)
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from tensors_in(item, f"{path}.{key}", depth + 1)
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from tensors_in(getattr(value, field.name, None), f"{path}.{field.name}", depth + 1)


def first_tensor(value: Any) -> Tensor | None:
    return next((tensor for _, tensor in tensors_in(value, "")), None)


def hashes(begin: int, end: int, device: torch.device) -> Tensor:
    mixed = torch.arange(begin + 1, end + 1, dtype=torch.int64, device=device) * 0x9E3779B1 & LOW_BITS
    mixed = (mixed ^ mixed >> 15) * 0x85EBCA6B & LOW_BITS
    return mixed ^ mixed >> 13


@functools.lru_cache(maxsize=16)
def multipliers(begin: int, count: int, device: torch.device) -> Tensor:
    return hashes(begin, begin + count, device) | 1


@functools.cache
def few_multipliers() -> list[int]:
    return multipliers(0, FEW, torch.device("cpu")).tolist()


@functools.lru_cache(maxsize=16)
def signs(width: int, device: torch.device) -> Tensor:
    bits = hashes(0, width, device)[:, None] >> torch.arange(16, 20, device=device) & 1
    return (2 * bits - 1).double()  # [width, 4]


def digest_sums(rows: Tensor) -> Tensor:
    """The digest of each row of [rows, values], as a wrapped int64."""
    total = None
    for begin in range(0, max(rows.shape[1], 1), PIECE):
        piece = rows if rows.shape[1] <= PIECE else rows[:, begin : begin + PIECE]
        if piece.is_floating_point():
            piece = (piece.float() + 0.0).view(torch.int32)  # adding 0 turns -0 into 0
        count = piece.shape[1]
        # Rounded up, so that a mask that grows by one at each step finds its multipliers cached.
        factors = multipliers(begin, 1 << count.bit_length(), rows.device)[:count]
        part = ((piece.long() & LOW_BITS) * factors).sum(1)
        total = part if total is None else total + part
    assert total is not None
    return total


def format_digests(sums: Tensor) -> list[str]:
    return [f"{value % (1 << 64):016x}" for value in sums.tolist()]


def has_digest(tensor: Tensor) -> bool:
    return not (tensor.is_meta or tensor.is_complex() or tensor.is_nested or tensor.layout != torch.strided)


def is_few(tensor: Tensor) -> bool:
    return tensor.dim() == 2 and tensor.numel() <= FEW and not tensor.is_floating_point()


def digest(tensor: Tensor) -> str | None:
    if not has_digest(tensor):
        return None
    tensor = local(tensor)
    if is_few(tensor):
        words = (value & LOW_BITS for row in tensor.tolist() for value in row)
        return f"{sum(map(operator.mul, words, few_multipliers())) % (1 << 64):016x}"
    return format_digests(digest_sums(tensor.reshape(1, -1)))[0]


def summarize_few(vectors: Floats) -> Floats:
    """NumPy starts its operations sooner than torch."""
    values, summary = vectors.astype(np.float64), np.zeros((*vectors.shape[:-1], 6), np.float32)
    with np.errstate(all="ignore"):
        summary[..., :4] = values @ signs(values.shape[-1], torch.device("cpu")).numpy()
        summary[..., 4] = np.sqrt(np.einsum("...i,...i", values, values))
    if not np.isfinite(summary[..., 4]).all():
        summary[..., 5] = (~np.isfinite(values)).sum(-1)
    return summary


def summarize_there(vectors: Tensor) -> Tensor:
    """[..., width] to [..., 6]: four projections, the norm, and the count of values that are not finite."""
    width = vectors.shape[-1]
    if vectors.numel() > max(PIECE, width):
        pieces = vectors.reshape(-1, width).split(max(PIECE // width, 1))
        return torch.cat([summarize_there(piece) for piece in pieces]).reshape(*vectors.shape[:-1], 6)
    # Double precision is left alone by autocast and TF32.
    values = (vectors.cpu() if vectors.is_mps else vectors).double()
    norms = torch.linalg.vector_norm(values, dim=-1, keepdim=True)
    is_finite = values.is_cpu and math.isfinite(norms.sum().item())  # a GPU counts sooner than it answers
    counts = torch.zeros_like(norms) if is_finite else (~values.isfinite()).sum(-1, keepdim=True)
    return torch.cat([values @ signs(width, values.device), norms, counts], -1).float()


def summarize(vectors: Tensor) -> Floats:
    """The same, on the host."""
    is_small = vectors.is_cpu and vectors.numel() <= FEW_VALUES
    return summarize_few(on_host(vectors)) if is_small else on_host(summarize_there(vectors))


def by_position(hidden: Tensor, rows: int, fed: int) -> Tensor | None:
    """Hidden states as [rows, fed, width], whichever way the model lays them out."""
    shape = hidden.shape
    if len(shape) >= 3 and shape[:2] == (rows, fed):
        return hidden if len(shape) == 3 else hidden.flatten(2)
    if len(shape) == 3 and shape[:2] == (fed, rows):
        return hidden.transpose(0, 1)
    if len(shape) == 4 and shape[1:3] == (rows, fed):
        return hidden.movedim(0, 2).flatten(2)
    if len(shape) == 2 and shape[0] == rows * fed:
        return hidden.reshape(rows, fed, shape[1])
    return None
