"""What a step of a serving engine did in its pool."""

import struct
from array import array
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypedDict

if TYPE_CHECKING:
    from ..observe.tensors import Floats


def packed(integers: list[int]) -> "array[int]":
    """They are then stored as they lie in memory, which is quicker than writing them out."""
    return array("i", struct.pack(f"{len(integers)}i", *integers))  # quicker than giving the list to `array`


class TableChange(TypedDict):
    """A step has dozens, and `json` writes a dictionary without calling back."""

    sequence: int
    first: int
    blocks: list[int]


@dataclass
class BlockCopy:
    from_: int | None  # None if the block is cleared
    to: int


@dataclass
class PagedKeys:
    layers: list[int]
    block_size: int
    slots: "array[int]"
    changes: list[TableChange]
    copies: list[BlockCopy] | None
    loaded: list[int] | None


@dataclass
class PagedStates:
    layers: list[int]
    slots: list[int]
    before: list[str]
    after: list[str] | None = None


@dataclass
class PoolRecord:
    keys: list[PagedKeys]
    states: list[PagedStates]
    released: list[int] | None
    ended: list[int] | None


@dataclass
class Tops:
    """The likeliest tokens at each request's last position. Each is [requests, tokens], in float32."""

    ids: "Floats"
    logits: "Floats"
    probabilities: "Floats"


@dataclass
class KernelMask:
    kind: str
    lengths: "array[int]"
    window: int | None


@dataclass
class BatchColumns:
    """A flattened batch as lists, since a record for each request would take longer to make than the step."""

    ids: "array[int]"
    positions: "array[int]"
    origins: str
    requests: "array[int]"
    starts: "array[int]"
    pasts: "array[int]"
    chosen: "array[int]"
    top: Tops | None
    masks: list[KernelMask]
    layer_masks: list[int]
    device: str
