"""Keeps the recorder's small, lasting allocations from holding on to the program's freed memory."""

import ctypes
import mmap
from pathlib import Path

from ...base.errors import attempt

MEASURED_EVERY = 1 << 10  # positions held or fed, summed over the steps
MOST_GROWTH = 48 << 20  # bytes


def resident_bytes() -> int:
    """Without mapped files, such as weights."""
    _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_bytes().split())
    return (resident - shared) * mmap.PAGESIZE


class Heap:
    """Each step frees large blocks: its logits, and a cache that has outgrown them. glibc reuses and joins those, but
    not across something that is kept, so without this a long run would hold gigabytes that nothing uses."""

    def __init__(self) -> None:
        self._trim = getattr(ctypes.pythonapi, "malloc_trim", None)
        self._positions = 0
        self._usual: int | None = None  # as a step leaves it, which a trim does not

    def after_step(self, positions: int) -> None:
        self._positions += positions
        if self._positions < MEASURED_EVERY or self._trim is None:
            return
        self._positions, resident = 0, attempt(resident_bytes) or 0
        if self._usual is None:
            self._usual = resident
        elif resident > self._usual + MOST_GROWTH:
            self._trim(0)
            self._usual = None
