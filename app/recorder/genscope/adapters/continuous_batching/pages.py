"""Reads what continuous batching tells attention for one step: where keys are written, read and seen."""

import itertools
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...capture.taps.methods import Arguments
from ...capture.tensors import Integers
from ...records.schema import SLIDING_ATTENTION, BlockCopy
from ..servers.batch import Attention
from .page_layouts import Layout

ODD_MASK = (
    "a continuous batching mask does not give each query one contiguous range of its request's keys, so it was not "
    "checked"
)
ODD_READ = (
    "continuous batching read keys that do not fill whole blocks, so only the first key of each block was checked"
)


def integers(tensor: Tensor) -> Integers:
    values: Integers = tensor.to("cpu", torch.int64, copy=True).numpy()
    return values


@dataclass
class BlockMoves:
    """What was done to the blocks since the last step."""

    copies: defaultdict[int, list[tuple[int | None, int]]]  # by group
    first_block: int  # in the trace, where a cache that is still alive has the numbers before it


class Group:
    """Layers that share their blocks, in one step."""

    def __init__(self, layout: Layout, given: Arguments, starts: list[int], pasts: list[int]) -> None:
        self._layout, self._given = layout, given
        self._is_ring = layout.kind == SLIDING_ATTENTION
        self._starts, self._pasts = np.array(starts), np.array(pasts)
        self._fed = np.diff(self._starts)
        self._ends = self._pasts + self._fed
        self._key_starts = integers(self._own("cu_seq_lens_k"))[: len(self._starts)]
        self._handed = np.diff(self._key_starts)
        # A window is handed its latest keys, and any other layer its first.
        self._lengths = self._ends if self._is_ring else self._handed
        self.remarks: list[str] = []

    def _own(self, name: str) -> Any:
        value = self._given[name]
        return value[self._layout.kind] if isinstance(value, dict) else value

    def _window(self, of_kernel: int | None) -> int | None:
        """The one that the queries see through. A mask stands in for the kernel's own."""
        owners = np.repeat(np.arange(len(self._fed)), self._fed)
        later = self._starts[1:][owners] - 1 - np.arange(len(owners))  # for each query, those of its request after it
        due, ends = self._lengths[owners] - later, self._key_starts[1:][owners] - later
        counts = np.minimum(self._handed[owners] - later, of_kernel or due)
        has_plain_mask = True
        if (mask := self._own("attention_mask")) is not None:
            lines = mask[0, 0, : len(owners)]
            seen = (lines if mask.dtype == torch.bool else lines > torch.finfo(mask.dtype).min / 2).cpu().numpy()
            counts, keys = seen.sum(1), np.arange(seen.shape[1])
            has_plain_mask = np.array_equal(seen, (keys < ends[:, None]) & (keys >= (ends - counts)[:, None]))
        window = int(counts.max()) if (counts < due).any() else None
        if not has_plain_mask or (counts != np.minimum(due, window or due)).any():
            self.remarks.append(ODD_MASK)
        return window

    def _indices(self) -> tuple[Integers, list[Integers]]:
        """The slots that are written, and those that each request reads. A step without any past reads none."""
        layout = self._layout
        written = layout.slots_of(integers(self._given["write_index"][layout.number])[: self._starts[-1]])
        read = layout.slots_of(integers(self._given["read_index"][layout.number]))
        return written, np.split(read if len(read) else written, self._key_starts[1:])[:-1]

    def _from_table(self) -> tuple[Integers, Integers]:
        """The kernel itself stores each new key after those that it is told of."""
        layout, size = self._layout, self._layout.block_size
        tables = integers(self._given["block_table"][layout.number])[: len(self._fed)] // (layout.stride // size)
        places = self._handed - 1
        return tables[np.arange(len(tables)), places // size] * size + places % size, tables

    def _from_blocks(self) -> tuple[Integers, Integers]:
        (written, reads), size = self._indices(), self._layout.block_size
        tables = np.full((len(reads), -(-self._ends.max() // size)), self._layout.read_trash // self._layout.stride)
        for table, read in zip(tables, reads, strict=True):
            blocks = read[::size] // size
            table[: len(blocks)] = blocks[: len(table)]
            if not np.array_equal(read, (blocks[:, None] * size + np.arange(size)).ravel()[: len(read)]):
                self.remarks.append(ODD_READ)
        return written, tables

    def _from_ring(self, copies: list[tuple[int | None, int]]) -> tuple[Integers, Integers]:
        """A ring does not keep to whole blocks, so each slot counts as one.

        Attention gets a copy of the keys from before the step writes over them, and the new keys whether or not they
        are stored. Those that the ring then does not hold are given spare numbers.
        """
        (written, reads), trash = self._indices(), int(self._layout.slots_of(np.array(self._layout.write_trash)))
        spare = itertools.count(self._layout.slots)
        tables, overwritten = np.full((len(reads), self._ends.max()), trash), written.copy()
        for index in np.flatnonzero(written == trash):
            written[index] = next(spare)
        for table, read, past, begin, fed in zip(tables, reads, self._pasts, self._starts, self._fed, strict=False):
            old = read[: len(read) - fed][-past:] if past else read[:0]
            for index in np.flatnonzero(np.isin(old, overwritten)):
                copies.append((int(old[index]), number := next(spare)))
                old[index] = number
            table[past - len(old) : past + fed] = np.concatenate([old, written[begin : begin + fed]])
        return written, tables

    def attention(self, moves: BlockMoves, window_of_kernel: int | None) -> Attention:
        size, first, copies = self._layout.block_size, moves.first_block, moves.copies[self._layout.number]
        if self._is_ring:
            copies = [
                (None if source is None else source * size + slot, target * size + slot)
                for source, target in copies
                for slot in range(size)
            ]
            size, (written, tables) = 1, self._from_ring(copies)
        else:
            written, tables = self._from_blocks() if self._given.get("block_table") is None else self._from_table()
        return Attention(
            self._layout.layers,
            size,
            self._window(window_of_kernel),
            (written + first * size).tolist(),
            self._lengths[self._fed > 0].tolist(),
            tables[self._fed > 0] + first,
            [BlockCopy(None if source is None else source + first, target + first) for source, target in copies],
            has_plain_mask=ODD_MASK not in self.remarks,
        )
