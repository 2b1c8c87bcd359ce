"""What a step of a serving engine did in its pool."""

from dataclasses import dataclass


@dataclass
class TableChange:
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
    slots: list[int]
    changes: list[TableChange]
    copies: list[BlockCopy] | None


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
