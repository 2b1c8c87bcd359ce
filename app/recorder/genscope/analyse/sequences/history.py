"""The sequences that a model has been fed, each with a sample of the keys and a digest of the states that it wrote."""

import itertools
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...base.identity import ByIdentity
from ...capture.attention.call import CHANNELS
from ...capture.tensors import Floats, Integers
from ..keys import hashes_of, same
from ..positions.rotation import UNKNOWN

PADDING = -2  # in place of a position
MOST_BYTES = 1 << 27
MOST_SEQUENCES = 1024
FEWEST_SEQUENCES = 16
RECENT = 32

States = tuple[str, ...]  # a digest for each recurrent layer


@dataclass(eq=False)
class Sequence:
    """It only ever grows. Going back, or on from a copy, starts another that shares its beginning."""

    id: int
    rows: Floats  # [layers, room, 2 × CHANNELS]; NaN for what was not seen
    marks: Integers  # [room, 3]: each slot's position, the step that wrote it, and a hash of the states after it
    length: int = 0
    states: States = ()
    request: int | None = None
    cache: int | None = None
    row: int = 0  # in its last step
    guessed: bool = False
    pruned_to: int | None = None  # what its cache held after its last step, if that step itself dropped keys
    likely: list[int] = field(default_factory=list)  # the tokens that its last step predicted
    cache_digests: dict[str, int] = field(default_factory=dict)  # where no key is read: of its cache, with its length
    has_prompt: bool = False  # it has been fed several positions at once
    is_generating: bool = False
    inputs: list[Any] = field(default_factory=list)  # the verifier's, for each slot
    written: Any = None  # the verifier's, for its last step

    def keys(self, layer: int) -> Floats:
        return self.rows[layer, : self.length]

    def position_before(self, length: int) -> int:
        """Of the last slot that is not padding."""
        slot = length - 1
        while slot >= 0 and self.marks[slot, 0] == PADDING:
            slot -= 1
        return int(self.marks[slot, 0]) if slot >= 0 else UNKNOWN

    def grow(self, count: int) -> None:
        end, (layers, room, width) = self.length + count, self.rows.shape
        if end > room:
            room = end + max(end // 8, 32)
            rows, marks = np.full((layers, room, width), np.nan, np.float32), np.full((room, 3), UNKNOWN)
            rows[:, : self.length], marks[: self.length] = self.rows[:, : self.length], self.marks[: self.length]
            self.rows, self.marks = rows, marks
        self.length = end


class History:
    def __init__(self, layers: int) -> None:
        self._layers = layers
        self._numbers = itertools.count()
        self.sequences: list[Sequence] = []  # the latest first
        self.last_step: list[Sequence] = []
        self.by_cache: ByIdentity[list[Sequence]] = ByIdentity()  # those of the last step on each cache object
        self.adds_positions = False  # the model has been seen to run more positions than it was given
        self.last_prompts: list[tuple[list[Any], str]] = []  # the ids and origins of the last step, if it had no past
        self.last_keys: dict[int, Floats] = {}  # of the deepest layer of each group, [rows, keys, 2 × CHANNELS]

    def start(self, parent: Sequence | None, length: int) -> Sequence:
        """One that begins with so many positions of `parent`, or else with so many that were not seen."""
        sequence = Sequence(
            next(self._numbers), np.empty((self._layers, 0, 2 * CHANNELS), np.float32), np.empty((0, 3), np.int64)
        )
        sequence.grow(length)
        if parent is not None:
            sequence.rows[:, :length], sequence.marks[:length] = parent.rows[:, :length], parent.marks[:length]
            sequence.inputs, sequence.request, sequence.guessed = parent.inputs[:length], parent.request, parent.guessed
            sequence.has_prompt, sequence.is_generating = parent.has_prompt, parent.is_generating
            sequence.written = parent.written
        return sequence

    def keep(self, fed: list[Sequence]) -> None:
        if fed != self.last_step:
            fresh = set(fed)
            kept: list[Sequence] = []
            size = 0
            for sequence in (*fed, *(each for each in self.sequences if each not in fresh)):
                size += sequence.rows.nbytes
                is_needed = len(kept) < max(2 * len(fed), FEWEST_SEQUENCES)
                if is_needed or (size <= MOST_BYTES and len(kept) < MOST_SEQUENCES):
                    kept.append(sequence)
            self.sequences, self.last_step = kept, fed

    def candidates(self, cache: Any, request: int | None, row: int) -> list[Sequence]:
        """All of them, with the likeliest first, which decides between sequences that hold the same."""
        near = self.by_cache.get(cache) or [each for each in self.sequences[:RECENT] if request in (None, each.request)]
        return [*(each for each in near if each.row == row), *near, *self.sequences]

    def holds(self, layer: int, key: Floats) -> bool:
        return any(same(each.keys(layer), key).any() for each in self.sequences[:FEWEST_SEQUENCES])

    def writers_of(self, layer: int, keys: Floats, reader: Sequence) -> tuple[Integers, Integers]:
        """The step that wrote each of the keys for another sequence, and its slot there. Or UNKNOWN."""
        steps, slots, hashes = np.full(len(keys), UNKNOWN), np.full(len(keys), UNKNOWN), hashes_of(keys)
        for other in reversed(self.sequences[:RECENT]):
            if other is not reader:
                _, ours, theirs = np.intersect1d(hashes, hashes_of(other.keys(layer)), return_indices=True)
                steps[ours], slots[ours] = np.maximum(other.marks[theirs, 1], 0), theirs
        return steps, slots
