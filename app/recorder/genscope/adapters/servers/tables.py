"""Block tables as the trace last had them, so that a step records only what has changed."""

import numpy as np

from ...capture.tensors import Integers
from ...records.schema import TableChange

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
        differs = self._known[:, :width][seats] != tables
        differs &= np.arange(width, dtype=counts.dtype) < counts[:, None]
        rows, places = np.divmod(differs.ravel().nonzero()[0], width)
        self._known[seats[rows], places] = blocks = tables[rows, places]
        found: list[TableChange] = []
        last = None
        for row, place, block in zip(rows.tolist(), places.tolist(), blocks.tolist(), strict=True):
            if (row, place - 1) != last:
                found.append({"sequence": row, "first": place, "blocks": []})
            found[-1]["blocks"].append(block)
            last = row, place
        return found
