"""Keeps the recorder's small, lasting allocations from holding on to the program's freed memory."""

import ctypes

TRIMMED_EVERY = 1 << 20  # positions held, summed over the steps


class Heap:
    """A growing cache frees a block at each step that is too small for the next one. glibc joins such blocks, but not
    across something that is kept, so without this a long beam search would hold gigabytes that nothing uses."""

    def __init__(self) -> None:
        self._trim = getattr(ctypes.pythonapi, "malloc_trim", None)
        self._positions = 0

    def after_step(self, positions: int) -> None:
        self._positions += positions
        if self._positions >= TRIMMED_EVERY and self._trim is not None:
            self._positions = 0
            self._trim(0)
