"""One result of one call of torch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType

import torch
from torch import Tensor


@dataclass(eq=False, slots=True)
class Node:
    name: str  # empty if its making was not seen
    order: float  # its inputs' are lower
    dtype: torch.dtype
    inputs: list["Node"] = field(default_factory=list)
    scalars: list[str] = field(default_factory=list)
    frames: list[tuple[CodeType, int]] = field(default_factory=list)
    step: int = -1
    module: str = ""
    weight: str = ""
    is_data: bool = False
    value: Tensor | None = None
    is_cut: bool = False  # only a sample of its value is left
    is_overwritten: bool = False
    replay: Callable[..., Tensor] | None = None  # takes a tensor for each input
    options: dict[str, object] = field(default_factory=dict)  # the arguments of a fused attention or norm
    # For a tensor whose memory was written through other views: its own place there, and then each input's.
    layouts: list["Layout"] = field(default_factory=list)


Layout = tuple[torch.Size, tuple[int, ...], int, torch.dtype]  # the sizes, the strides and the offset


def layout_of(tensor: Tensor) -> Layout:
    return tensor.shape, tensor.stride(), int(tensor.storage_offset()), tensor.dtype


def sample_of(value: Tensor, is_data: bool) -> Tensor:
    """A copy of a few rows. A table's first rows are those that are used, and a sequence's last."""
    for axis, size in enumerate(value.shape[:-1]):
        if size > (8 if is_data else 32):
            places = [0, 1, *range(size - 6, size)] if is_data else list(range(32))
            value = value.index_select(axis, torch.tensor(places, device=value.device))
    return value.detach().clone()
