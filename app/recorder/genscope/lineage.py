"""Works out which cache a step went on from, and which of its rows, from what the cache holds."""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from .caches import KeySample
from .tensors import ZERO_DIGEST

CACHES_FOLLOWED = 16

Digests = dict[int, list[str]]  # for each recurrent layer, of each row


@dataclass
class Contents:
    """A cache at one moment."""

    rows: int
    length: int | None  # None if it does not say
    keys: KeySample | None = None
    states: Digests = field(default_factory=dict)


@dataclass(eq=False)
class Track:
    """One cache over time."""

    number: int
    left: Contents = field(default_factory=lambda: Contents(0, 0))
    owner: weakref.ref[Any] | None = None
    address: int = 0  # of an owner such as a list, which takes no weak reference
    history: list[list[Any]] = field(default_factory=list)  # the verifier's, for each row and slot

    def belongs_to(self, cache: Any) -> bool:
        return cache is not None and (self.owner() is cache if self.owner else self.address == id(cache))

    def is_abandoned(self) -> bool:
        return self.owner is None or self.owner() is None

    def give_to(self, cache: Any) -> None:
        try:
            self.owner = weakref.ref(cache)
        except TypeError:
            self.owner, self.address = None, id(cache)


@dataclass
class Descent:
    track: Track
    past: int
    source: Track | None = None  # whose rows these go on from: the track itself, or the one that it was copied from
    parents: list[int] = field(default_factory=list)
    remark: str = ""


def parents_by_keys(left: Contents, found: Contents) -> list[int] | None:
    old, new = left.keys, found.keys
    if old is None or new is None or old.layer != new.layer or (found.length or 0) > (left.length or 0):
        return None
    begin, end = max(old.first, new.first), new.first + new.values.shape[1]
    ours = new.values[:, begin - new.first :]
    theirs = old.values[:, begin - old.first : end - old.first].to(ours)
    if begin >= end or ours.shape[1:] != theirs.shape[1:]:
        return None
    if torch.equal(ours, theirs):
        return list(range(len(ours)))
    parents = []
    for row, values in enumerate(ours):
        twins = (theirs == values).flatten(1).all(1).nonzero().flatten().tolist()
        if not twins:
            return None
        parents.append(max(twins, key=lambda twin: (agreement(left, twin, found, row), twin == row)))
    return parents


def agreement(left: Contents, parent: int, found: Contents, row: int) -> int:
    return sum(layer in left.states and left.states[layer][parent] == now[row] for layer, now in found.states.items())


def parents_by_states(left: Contents, found: Contents, least: int) -> list[int] | None:
    parents = []
    for row in range(found.rows):
        ranked = ((agreement(left, parent, found, row), parent == row, parent) for parent in range(left.rows))
        layers, _, parent = max(ranked, default=(0, False, 0))
        if layers < least:
            return None
        parents.append(parent)
    return parents


class Lineage:
    """The caches of one model."""

    def __init__(self, numbers: Iterator[int]) -> None:
        self._numbers = numbers
        self._tracks: list[Track] = []  # the latest first

    def follow(self, cache: Any, found: Contents, guess: int) -> Descent:
        """`guess` is the length to assume for a filled cache that tells none and is new to the trace."""
        own = next((track for track in self._tracks if track.belongs_to(cache)), None)
        descent = self._descent(own, found, guess)
        others = [track for track in self._tracks if track is not descent.track and track is not own]
        if len(others) >= CACHES_FOLLOWED:
            others.remove(next((track for track in reversed(others) if track.is_abandoned()), others[-1]))
        self._tracks = [descent.track, *others]
        descent.track.give_to(cache)
        return descent

    def _new(self) -> Track:
        return Track(next(self._numbers))

    def _descent(self, own: Track | None, found: Contents, guess: int) -> Descent:
        is_zero = bool(found.states) and all(each == ZERO_DIGEST for rows in found.states.values() for each in rows)
        if found.length == 0 or (found.length is None and is_zero and own is None):
            return Descent(own or self._new(), 0)

        def parents_in(track: Track) -> list[int] | None:
            if found.keys is not None:
                return parents_by_keys(track.left, found)
            if found.states and not is_zero:
                return parents_by_states(track.left, found, 1 if track is own else len(found.states))
            # With nothing to compare, a single row can only be itself.
            is_same = track is own and track.left.rows == found.rows and found.length in (None, track.left.length)
            return list(range(found.rows)) if is_same and (is_zero or found.rows == 1) else None

        for track in sorted(self._tracks, key=lambda each: (each is not own, each.left.length != found.length)):
            if (parents := parents_in(track)) is not None:
                past = (track.left.length if found.length is None else found.length) or 0
                goes_on = track is own or (track.is_abandoned() and past == track.left.length)
                return Descent(track if goes_on else self._new(), past, track, parents)
        if own is not None:
            past = found.length or own.left.length or guess
            return Descent(self._new(), past, remark="the cache could not be followed from its last step")
        remark = "" if found.length else "the cache was filled before the trace saw it, and does not tell its length"
        return Descent(self._new(), found.length or guess, remark=remark)
