"""Works out which sequences a step's rows hold, and what each goes on from, by the keys and states that it read."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...capture.attention.call import CHANNELS
from ...capture.attention.masks import holds, within
from ...capture.tensors import ZERO_DIGEST, Floats, Integers
from ...records.schema import Runs
from ..keys import ABSENT, MOST_DRIFT, KeyGroup, all_same, drift_between, hashes_of, same
from ..positions.rotation import UNKNOWN
from .history import FEWEST_SEQUENCES, PADDING, History, Sequence, States

MOST_TWINS = 8


@dataclass(eq=False)
class Span:
    """The part of a row that continues one sequence."""

    row: int
    begin: int = 0
    fed: int = 0
    past: int = 0
    parent: Sequence | None = None  # without one, its past was not seen
    earlier: "Span | None" = None  # in place of a parent: a span of the same step
    guessed: bool = False
    sequence: Sequence | None = None  # once it has been added to the history

    @property
    def places(self) -> slice:
        return slice(self.begin, self.begin + self.fed)


@dataclass
class RowEvidence:
    """What a step was seen to do."""

    fed: int
    positions: Integers  # [rows, fed], with UNKNOWN and PADDING
    first_ids: list[int]
    group: KeyGroup | None  # the one that sees furthest
    states: list[States]  # that each row started from, if any were read
    cache: Any
    held: int | None  # what the cache or the caller says that it holds
    request: int | None
    counted: int = 0  # the first keys, which a growing cache says that it was given, though they be zeros


def mask_of(runs: Runs, keys: int) -> NDArray[np.bool_]:
    mask = np.zeros(keys, bool)
    for begin, end in runs:
        mask[begin:end] = True
    return mask


class Row:
    def __init__(self, history: History, evidence: RowEvidence, row: int) -> None:
        self._history, self._evidence, self._row = history, evidence, row
        self._candidates = history.candidates(evidence.cache, evidence.request, row)
        self._positions: list[int] = evidence.positions[row].tolist()

    def spans(self) -> list[Span]:
        evidence = self._evidence
        spans = (
            [self._by_state() if evidence.states else self._by_cache()]
            if evidence.group is None
            else self._by_keys(evidence.group)
        )
        for span, end in zip(spans, [*(each.begin for each in spans[1:]), evidence.fed], strict=True):
            span.fed = end - span.begin
            # The head that is sampled may have been zeroed, and then all rows look alike.
            if span.past and evidence.group is not None and len(evidence.positions) > 1:
                span.guessed = span.guessed or not evidence.group.deepest(self._row).any()
        return spans

    def _own(self) -> Sequence | None:
        """What this row of this cache object held after its last step."""
        last = self._history.by_cache.get(self._evidence.cache) or []
        return last[self._row] if len(last) == len(self._evidence.positions) else None

    def _by_cache(self) -> Span:
        held, own = self._evidence.held, self._own()
        if own is not None and held == own.length:
            # Rows may have been reordered, and nothing here would show it.
            return Span(self._row, past=own.length, parent=own, guessed=len(self._evidence.positions) > 1)
        last, position = self._history.last_step, self._positions[0]
        goes_on = position > 0 or (position == UNKNOWN and self._evidence.fed == 1)
        if held is None and goes_on and len(last) == len(self._evidence.positions):
            return Span(self._row, past=last[self._row].length, parent=last[self._row], guessed=True)
        return Span(self._row, past=held or 0, guessed=held is None)

    def _by_state(self) -> Span:
        states, held, own = self._evidence.states[self._row], self._evidence.held, self._own()
        is_zero = all(each == ZERO_DIGEST for each in states)
        if held == 0 or (is_zero and own is None):
            return Span(self._row, past=held or 0)
        for sequence in self._candidates:
            if sequence.states == states:
                # A caller that names another length may be going back in a buffer that only looks like a state.
                return Span(
                    self._row, past=sequence.length, parent=sequence, guessed=held not in (None, sequence.length)
                )
        for sequence in self._history.sequences:
            if len(slots := np.flatnonzero(sequence.marks[: sequence.length, 2] == hash(states))):
                return Span(self._row, past=int(slots[-1]) + 1, parent=sequence)
        nearest = max(self._candidates, key=self._agreement, default=None)
        parent = nearest if nearest is not None and self._agreement(nearest) else own
        if own is not None and held is not None and held < own.length and not self._agreement(own):
            return Span(self._row, past=held, parent=own)  # the cache went back to a state from within a step
        if parent is not None:
            return Span(self._row, past=parent.length, parent=parent)
        return Span(self._row, past=held or 1)

    def _agreement(self, sequence: Sequence) -> int:
        states = self._evidence.states[self._row] if self._evidence.states else ()
        return sum(ours == theirs != ZERO_DIGEST for ours, theirs in zip(states, sequence.states, strict=False))

    def _by_keys(self, group: KeyGroup) -> list[Span]:
        own, positions = group.own[self._row].tolist(), self._positions
        real = [index for index, position in enumerate(positions) if position != PADDING]
        spans = [self._source(group, real[0] if real else 0, next((place for place in own if place != ABSENT), ABSENT))]
        index_at = dict(zip(own, range(len(own)), strict=True)) if len(real) > 1 else {}
        for before, index in itertools.pairwise(real):
            runs = group.visible.of(self._row, index)
            if own[before] == ABSENT or holds(runs, own[before]) or not holds(runs, own[index]):
                continue
            # Not seeing the position before it starts a sequence if its position agrees, and else is a mistake.
            position, others = positions[index], within(runs, 0, own[index])
            nearest = index_at.get(others[-1][1] - 1) if others else None
            is_apart = position == UNKNOWN or own[index] != own[index - 1] + 1
            if nearest is not None:
                earlier = next(span for span in reversed(spans) if span.begin <= nearest)
                span = Span(self._row, past=earlier.past + nearest - earlier.begin + 1, earlier=earlier)
                parts = position != UNKNOWN and positions[nearest] + 1 == position
            elif runs == [[own[index], own[index] + 1]]:
                span, parts = Span(self._row), is_apart or positions[before] + 1 != position
            else:
                span = self._source(group, index, own[index])
                parts = is_apart or (span.parent is not None and span.parent.position_before(span.past) + 1 == position)
            if parts:
                span.begin = index
                spans.append(span)
        return spans

    def _continued_unseen(self, keys: Floats, runs: Runs, place: int) -> Sequence | None:
        """The row's own sequence, where the row goes on from it though attention was not handed its keys."""
        if (own := self._own()) is None:
            return None
        if own.pruned_to and own.pruned_to == self._evidence.held:
            return own
        # A kernel that unpads is handed none of a past that is all padding.
        if not 0 < place == own.length or within(runs, 0, place):
            return None
        return own if (own.marks[:place, 0] == PADDING).all() and not keys[:place].any() else None

    def _source(self, group: KeyGroup, query: int, place: int) -> Span:
        """What a query goes on from, given where the first of its sequence's new keys lies."""
        keys, layer, runs = group.deepest(self._row), group.layers[-1], group.visible.of(self._row, query)
        own, position = group.own[self._row], self._positions[query]
        if place == 0 and len(keys) == len(own):
            return Span(self._row)
        if (continued := self._continued_unseen(keys, runs, place)) is not None:
            return Span(self._row, past=continued.length, parent=continued)
        if place > 0 and (holds(runs, place - 1) or position != 0):
            last = keys[place - 1].tobytes()
            # The beams of one prompt have the same keys, but their states may round differently.
            by_state = sorted(self._candidates, key=self._agreement, reverse=True) if self._evidence.states else None
            for sequence in by_state or self._candidates:
                count = min(sequence.length, place)
                if count and sequence.rows[layer, sequence.length - 1].tobytes() == last:
                    is_all = not runs or runs[0][0] >= place - count
                    is_next = holds(runs, place - 1) or sequence.length == place
                    if is_all and is_next and all_same(keys[place - count : place], sequence.keys(layer)[-count:]):
                        return Span(self._row, past=sequence.length, parent=sequence)
        held = np.asarray(keys.any(1))
        held[: self._evidence.counted] = True
        held[own[own != ABSENT]] = False
        seen = held & mask_of(runs, len(keys))
        place = len(keys) if place == ABSENT else place
        before, seen_before = np.flatnonzero(held[:place]), np.flatnonzero(seen[:place])
        is_padded = len(before) > 0 and self._is_padding(layer, keys[before[-1]])
        if not held.any() or (position in (0, PADDING) and not len(seen_before) and not is_padded):
            return Span(self._row)
        if not seen.any() and not is_padded and position == UNKNOWN and self._evidence.held is None:
            return Span(self._row)
        # The nearest key that it sees, the nearest that it was handed, and in a ring the last of all.
        anchors = list(dict.fromkeys([*seen_before[-1:], *before[-1:], *np.flatnonzero(seen)[-1:]]))
        found = [span for anchor in anchors if (span := self._by_anchor(keys, layer, seen, int(anchor))) is not None]
        for span in found:
            if position > 0 and span.parent is not None and span.parent.position_before(span.past) + 1 == position:
                return span
        if found:
            return self._furthest(found[:2] if len(before) else found, keys, layer, seen, position)
        return self._by_nearness(keys, layer, held, place) or self._unseen(held, seen, place)

    def _is_padding(self, layer: int, key: Floats) -> bool:
        return any(
            each.length and each.marks[each.length - 1, 0] == PADDING and same(each.keys(layer)[-1], key)
            for each in self._candidates[:FEWEST_SEQUENCES]
        )

    def _by_anchor(self, keys: Floats, layer: int, seen: NDArray[np.bool_], anchor: int) -> Span | None:
        """Of the sequences that wrote this key, the one that wrote most of the others. It may have turned since."""
        values, twins = keys[:, CHANNELS:], []
        for sequence in dict.fromkeys(self._candidates):
            rows = sequence.keys(layer)
            slots = np.flatnonzero(rows[:, CHANNELS] == values[anchor, 0])
            slots = slots[same(rows[slots, CHANNELS:], values[anchor])]
            if len(exact := slots[same(rows[slots], keys[anchor])]) or len(slots):
                slots = exact if len(exact) else slots
                twins.append((sequence, anchor if anchor in slots else int(slots[-1])))
            if len(twins) == MOST_TWINS:
                break
        hashes = hashes_of(values[seen])

        def rank(twin: tuple[Sequence, int]) -> tuple[int, int]:
            return int(np.isin(hashes, hashes_of(twin[0].keys(layer)[:, CHANNELS:])).sum()), self._agreement(twin[0])

        if not twins:
            return None
        sequence, slot = max(twins, key=rank) if len(twins) > 1 else twins[0]
        return Span(self._row, past=slot + 1, parent=sequence)

    def _furthest(self, found: list[Span], keys: Floats, layer: int, seen: NDArray[np.bool_], position: int) -> Span:
        """Where its position follows from no neighbour, it goes on from the latest key that it sees or lies next to."""
        span = max((each for each in found if each.parent is found[0].parent), key=lambda each: each.past)
        assert span.parent is not None
        written, hashes = hashes_of(span.parent.keys(layer)), hashes_of(keys[seen])
        later = np.flatnonzero(np.isin(written[span.past :], np.setdiff1d(hashes, written[: span.past])))
        span.past += int(later[-1]) + 1 if len(later) else 0
        # A cache that picks its keys may drop the latest. One that keeps an unbroken run of them was cut back.
        kept = np.flatnonzero(np.isin(written, hashes))
        if np.any(np.diff(kept) > 1) and span.parent.position_before(span.parent.length) + 1 == position > 0:
            span.past = span.parent.length
        return span

    def _by_nearness(self, keys: Floats, layer: int, held: NDArray[np.bool_], place: int) -> Span | None:
        """For a cache that quantises, or makes its keys anew from a latent at each step."""
        filled = np.flatnonzero(held[:place])
        end = int(filled[-1]) + 1 if len(filled) else 0
        best: tuple[float, Span | None] = MOST_DRIFT, None
        for sequence in list(dict.fromkeys(self._candidates))[:FEWEST_SEQUENCES] if end else ():
            for length in dict.fromkeys((sequence.length, min(end, sequence.length))):
                count, rows = min(length, end), sequence.keys(layer)
                drift = drift_between(keys[end - count : end], rows[length - count : length], rows)
                if count and drift < best[0] and (length >= end or self._evidence.fed > 1):
                    best = drift, Span(self._row, past=length, parent=sequence)
        last = self._history.last_step
        if best[1] is None and len(last) == len(self._evidence.positions) and self._evidence.fed == 1:
            # Nothing is as it was written, but the length and the token say that it is the last step's cache.
            sequence = last[self._row]
            if sequence.length == end and self._evidence.first_ids[self._row] in sequence.likely:
                return Span(self._row, past=end, parent=sequence)
        return best[1]

    def _unseen(self, held: NDArray[np.bool_], seen: NDArray[np.bool_], place: int) -> Span:
        is_plain = not seen[place:].any() and held[:place].sum() * 2 > place and self._is_whole_row()
        return Span(self._row, past=max(self._evidence.held or 0, place) if is_plain else int(seen.sum()))

    def _is_whole_row(self) -> bool:
        assert self._evidence.group is not None
        own = self._evidence.group.own[self._row]
        return bool(own[-1] - own[0] == len(own) - 1)
