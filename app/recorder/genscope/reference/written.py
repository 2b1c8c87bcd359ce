"""The keys and positions that a sequence held at a step, kept for a diagnosis that may come much later."""

from dataclasses import dataclass

import numpy as np

from ..analyse.sequences.history import Sequence
from ..capture.tensors import Floats, Integers


@dataclass(eq=False, slots=True)
class WrittenKeys:
    """One step's slots. Each fork and each rollback copies a whole `Sequence`, so a pending check cannot keep that."""

    before: "WrittenKeys | None"
    begin: int
    rows: Floats  # [layers, slots, 2 × CHANNELS]
    positions: Integers

    @classmethod
    def add_to(cls, sequence: Sequence, past: int) -> "WrittenKeys":
        before: WrittenKeys | None = sequence.written
        while before is not None and before.begin >= past:
            before = before.before
        begin = 0 if before is None else min(past, before.begin + len(before.positions))
        slots = slice(begin, sequence.length)
        sequence.written = written = cls(before, begin, sequence.rows[:, slots].copy(), sequence.marks[slots, 0].copy())
        return written

    def whole(self, layer: int) -> tuple[Floats, Integers]:
        """That layer's keys, and the positions, of all the slots up to its last."""
        keys, positions = [self.rows[layer]], [self.positions]
        later = self
        while (before := later.before) is not None:
            keys.append(before.rows[layer, : later.begin - before.begin])
            positions.append(before.positions[: later.begin - before.begin])
            later = before
        return np.concatenate(keys[::-1]), np.concatenate(positions[::-1])
