"""Block tables as the trace last had them, so that a step records only what has changed."""

import itertools

import numpy as np

from ..observe.tensors import Integers
from ..records.pool import TableChange

NO_BLOCK = -1


class Tables:
    """Of one group of layers."""

    def __init__(self) -> None:
        self._known = np.full((0, 0), NO_BLOCK, np.int32)  # [seats, places]

    def clear(self, seat: int) -> None:
        self._known[seat : seat + 1] = NO_BLOCK

    def changes(self, seats: Integers, tables: Integers, counts: Integers) -> list[TableChange]:
        """Only the first `counts` places of each table are read, since its tail holds other requests' old blocks."""
        tables = tables[:, : counts.max()]
        height, width = int(seats.max()) + 1, tables.shape[1]
        if height > len(self._known) or width > self._known.shape[1]:
            room = [(0, 2 * max(due - had, 0)) for due, had in zip((height, width), self._known.shape, strict=True)]
            self._known = np.pad(self._known, room, constant_values=NO_BLOCK)
        differs = self._known[seats, :width] != tables
        differs &= np.arange(width, dtype=np.int32) < counts[:, None].astype(np.int32)
        rows, places = np.divmod(np.flatnonzero(differs), width)
        self._known[seats[rows], places] = blocks = tables[rows, places]
        breaks = np.flatnonzero((rows[1:] != rows[:-1]) | (places[1:] != places[:-1] + 1)) + 1
        indices, firsts, listed = rows.tolist(), places.tolist(), blocks.tolist()
        runs = itertools.pairwise([0, *breaks.tolist(), len(listed)] if listed else [])
        return [TableChange(indices[begin], firsts[begin], listed[begin:end]) for begin, end in runs]
