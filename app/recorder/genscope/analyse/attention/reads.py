"""What each query really read, in the slots of its own sequence."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ...capture.attention.call import CHANNELS
from ...capture.attention.masks import runs_in, runs_of, within
from ...capture.tensors import Floats, Integers
from ...records.schema import FOREIGN, REPEATED, UNKNOWN_KEY, UNWRITTEN, KeyRead, MaskRecord, Runs, StrayKeys
from ..keys import ABSENT, MOST_DRIFT, KeyGroup, all_same, are_close, are_scaled, drift_between, hashes_of, same
from ..sequences.history import PADDING, History, Sequence
from ..sequences.spans import Span, mask_of

CODES = {UNWRITTEN: -2, FOREIGN: -3, REPEATED: -4, UNKNOWN_KEY: -5}  # in place of a slot
HIDDEN = -6
LEAST_ROUNDING = 1e-5
MOST_PAIRS = 1 << 22


def lines_of(layers: list[int]) -> slice | list[int]:
    """A slice where it can be, which copies nothing."""
    stride = layers[1] - layers[0] if len(layers) > 1 else 1
    is_even = stride > 0 and layers == list(range(layers[0], layers[-1] + 1, stride))
    return slice(layers[0], layers[-1] + 1, stride) if is_even else layers


def store(group: KeyGroup, span: Span) -> None:
    """Adds the span's own keys to its sequence, and those of a past that was not seen."""
    assert span.sequence is not None
    own, rows, keys = group.own[span.row][span.places], span.sequence.rows, group.samples[:, span.row]
    lines, end = lines_of(group.layers), span.past + span.fed
    rows[lines, span.past : end] = keys[:, own]
    if own.min() == ABSENT:
        rows[lines, span.past : end] = np.where((own == ABSENT)[:, None], np.nan, rows[lines, span.past : end])
    if span.past and span.parent is None and span.earlier is None:
        seen = mask_of(group.visible.of(span.row, span.begin), keys.shape[1])
        seen[own] = False
        is_plain = span.fed == group.visible.queries and not seen[own[0] :].any()
        places = (np.arange(own[0]) if is_plain else np.flatnonzero(seen))[-span.past :]
        rows[lines, span.past - len(places) : span.past] = keys[:, places]


@dataclass
class Placement:
    """Where one sequence's slots lie among the keys of some layers."""

    read: KeyRead
    shift: int | None = None  # from a key's place to its slot, if they simply lie in order
    pieces: list[tuple[int, int, int]] = field(default_factory=list)  # begin, end, and the slot of the first

    def slots_of(self, runs: Runs) -> Runs:
        found = [
            [slot + low - begin, slot + high - begin]
            for begin, end, slot in self.pieces
            for low, high in within(runs, begin, end)
        ]
        merged: list[list[int]] = []
        for run in sorted(found):
            if merged and merged[-1][1] >= run[0]:
                merged[-1][1] = max(merged[-1][1], run[1])
            else:
                merged.append(run)
        return merged


class SpanReader:
    def __init__(self, history: History, group: KeyGroup, span: Span, index: int) -> None:
        assert span.sequence is not None
        self._history, self._group, self._span, self._index = history, group, span, index
        self._sequence: Sequence = span.sequence
        self._end = span.past + span.fed
        self._own: Integers = group.own[span.row][span.places]
        is_real = (self._sequence.marks[span.past : self._end, 0] != PADDING).tolist()
        self._queries = [
            (offset, group.visible.of(span.row, span.begin + offset)) for offset in range(span.fed) if is_real[offset]
        ]
        self._shift = self._end - 1 - int(self._own[-1])

    def placements(self) -> list[Placement]:
        """For each layer of the group. They are most often one and the same."""
        group, shift = self._group, self._shift
        low, high = max(-shift, 0), self._end - shift
        is_in_order = self._own[-1] != ABSENT and self._own[0] + shift == self._span.past
        is_in_order = is_in_order and all(
            not runs or (low <= runs[0][0] and runs[-1][1] <= high) for _, runs in self._queries
        )
        keys = group.samples[:, self._span.row]
        rounding = group.rounding if group.rounding > LEAST_ROUNDING else 0
        plain = Placement(
            KeyRead(self._index, lost=[[0, shift]] if shift > 0 else (), drift=rounding),
            shift,
            [(low, high, low + shift)],
        )
        written = self._sequence.rows[lines_of(group.layers), low + shift : self._end]
        if is_in_order and all_same(keys[:, low:high], written):
            return [plain] * len(group.layers)
        found: dict[int, Placement] = {}
        if is_in_order:
            found = dict.fromkeys(np.flatnonzero(same(keys[:, low:high], written).all(1)).tolist(), plain)
        while pending := [line for line in range(len(group.layers)) if line not in found]:
            slots, placement = self._locate(group.layers[pending[-1]], keys[pending[-1]])
            placement.read.drift = max(placement.read.drift, rounding)
            places = np.flatnonzero(slots >= 0)
            rows = self._sequence.rows[[group.layers[line] for line in pending]][:, slots[places]]
            agree = same(keys[pending][:, places], rows)
            for line, agrees in zip(pending, (agree | ~agree[-1]).all(1).tolist(), strict=True):
                if agrees:
                    found[line] = placement
                    self._fill(group.layers[line], keys[line], places, slots)
        return [found[line] for line in range(len(group.layers))]

    def _fill(self, layer: int, keys: Floats, places: Integers, slots: Integers) -> None:
        """A key that its own step did not get to see is learned when it first shows."""
        rows = self._sequence.rows[layer]
        unseen = places[np.isnan(rows[slots[places]]).all(1)]
        rows[slots[unseen]] = keys[unseen]

    def _locate(self, layer: int, keys: Floats) -> tuple[Integers, Placement]:
        rows, own = self._sequence.rows[layer, : self._end], self._own
        seen = mask_of([run for _, runs in self._queries for run in runs], len(keys))
        # Those that it sees come first: in a flattened batch, the others may be another sequence's twins of them.
        slots = np.where(seen, ABSENT, HIDDEN)
        slots[own[own != ABSENT]] = self._span.past + np.flatnonzero(own != ABSENT)
        self._match_equal(slots, keys, rows)
        slots[(slots == ABSENT) & ~keys.any(1)] = CODES[UNWRITTEN]
        leading = int(np.argmax(slots != CODES[UNWRITTEN]))
        if leading and self._group.own_zeros(leading):
            slots[:leading] = CODES[UNKNOWN_KEY]
        exact = slots.copy()
        self._match(slots, keys[:, CHANNELS:], rows[:, CHANNELS:])
        turned = np.flatnonzero(slots != exact)
        turned = turned[~are_close(keys[turned], rows[slots[turned]])]
        read = KeyRead(self._index, runs_of(sorted(set(own.tolist()))), rotated=runs_of(sorted(slots[turned].tolist())))
        writers = self._match_others(layer, slots, keys, rows)
        slots[slots == HIDDEN] = ABSENT
        self._match_equal(slots, keys, rows)
        self._match_near(slots, keys, rows, seen, read)
        slots[slots == ABSENT] = CODES[UNKNOWN_KEY]
        read.lost = runs_of(self._free(slots).tolist())
        read.strays = self._strays(slots, seen, writers)
        places = np.flatnonzero(slots >= 0)
        cuts = np.flatnonzero((np.diff(places) != 1) | (np.diff(slots[places]) != 1)) + 1
        pieces = [
            (int(each[0]), int(each[-1]) + 1, int(slots[each[0]])) for each in np.split(places, cuts) if len(each)
        ]
        return slots, Placement(read, pieces=pieces)

    def _match_equal(self, slots: Integers, keys: Floats, rows: Floats) -> None:
        places = np.flatnonzero(slots == ABSENT)
        places = places[np.isin(places + self._shift, self._free(slots))]
        places = places[same(keys[places], rows[places + self._shift])]
        slots[places] = places + self._shift
        self._match(slots, keys, rows)

    def _match_others(self, layer: int, slots: Integers, keys: Floats, rows: Floats) -> Integers:
        """Marks the keys that are seen twice, or are another sequence's. Gives the step that wrote each of those."""
        writers, others = np.full(len(keys), ABSENT), np.flatnonzero(slots == ABSENT)
        if not len(others):
            return writers
        writers[others], theirs = self._history.writers_of(layer, keys[others], self._sequence)
        # Two sequences that begin alike may share what either computed.
        is_shared = np.isin(theirs, self._free(slots))
        is_shared[is_shared] = are_close(keys[others[is_shared]], rows[theirs[is_shared]])
        is_foreign = (theirs >= 0) | np.isin(others, self._group.own[self._span.row])
        is_repeated = np.isin(hashes_of(keys[others]), hashes_of(rows))
        slots[others] = np.select(
            [is_repeated, is_shared, is_foreign], [CODES[REPEATED], theirs, CODES[FOREIGN]], ABSENT
        )
        return writers

    def _free(self, slots: Integers) -> Integers:
        is_free = np.ones(self._end, bool)
        is_free[slots[slots >= 0]] = False
        return np.flatnonzero(is_free)

    def _match(self, slots: Integers, keys: Floats, rows: Floats) -> None:
        """Equal rows take their slots one each, the latest first."""
        places, free = np.flatnonzero(slots == ABSENT), self._free(slots)
        if not len(places) or not len(free):
            return
        places = places[np.isin(hashes_of(keys[places]), hashes_of(rows[free]))]
        by_hash: dict[int, list[int]] = {}
        for slot, each in zip(free.tolist(), hashes_of(rows[free]).tolist(), strict=True):
            by_hash.setdefault(each, []).append(slot)
        for place, each in zip(places.tolist()[::-1], hashes_of(keys[places]).tolist()[::-1], strict=True):
            if by_hash.get(each):
                slots[place] = by_hash[each].pop()

    def _match_near(self, slots: Integers, keys: Floats, rows: Floats, seen: NDArray[np.bool_], read: KeyRead) -> None:
        """Rows that a cache has changed still lie in order, or else nearest to what they were."""
        places, free = np.flatnonzero(slots == ABSENT), self._free(slots)
        if not len(places) or not len(free):
            return
        pairs = [
            (places[kept], places[kept] + self._shift) for kept in [np.isin(places + self._shift, free)] if kept.any()
        ]
        places = places[seen[places]]
        if 0 < len(places) <= len(free):
            pairs.append(
                (
                    places,
                    free[np.isnan(rows[free]).all(1)]
                    if np.isnan(rows[free]).all(1).sum() == len(places)
                    else free[-len(places) :],
                )
            )
        if 0 < len(places) * len(free) <= MOST_PAIRS:
            nearest = np.nan_to_num(np.square(keys[places, None] - rows[free]).sum(2), nan=np.inf).argmin(1)
            pairs += [(places, free[nearest])] if len(set(nearest.tolist())) == len(places) else []
        drifts = [drift_between(keys[ours], rows[theirs], rows) for ours, theirs in pairs]
        best = next((index for index, drift in enumerate(drifts) if drift < MOST_DRIFT), None)
        # With as many keys as slots, each is still in its place, however much it has changed.
        is_whole = bool(pairs) and self._shift == 0 and len(pairs[0][0]) == len(free)
        if best is not None or is_whole:
            ours, theirs = pairs[best or 0]
            slots[ours], read.altered = theirs, runs_of(sorted(theirs.tolist()))
            read.values_are_keys = all_same(keys[ours, CHANNELS:], rows[theirs, :CHANNELS])
            read.drift = max(drifts[best or 0], float(are_scaled(keys[ours], rows[theirs])))

    def _strays(self, slots: Integers, seen: NDArray[np.bool_], writers: Integers) -> list[StrayKeys]:
        found = []
        for kind, code in CODES.items():
            places = runs_in(((slots == code) & seen)[None])[0]
            for offset, runs in self._queries if places else ():
                if hit := [part for run in runs for part in within(places, *run)]:
                    writer = int(writers[hit[0][0]])
                    found.append(StrayKeys(kind, offset, hit, writer if kind == FOREIGN and writer >= 0 else None))
                    break
        return found


def mask_record(
    group: KeyGroup, kind: str, spans: list[Span], placements: list[Placement], least_keys: int
) -> MaskRecord:
    visible, rows = group.visible, len(group.own)
    reads = [each.read for each in placements if each.shift is None or each.read.lost or each.read.drift]
    shift = placements[0].shift
    if shift is not None and shift >= 0 and len(spans) == rows and all(each.shift == shift for each in placements):
        return MaskRecord(
            kind,
            visible.rows,
            visible.queries,
            visible.keys,
            runs=visible.runs,
            implied=visible.implied,
            first_key=shift,
            reads=reads,
        )
    runs = [
        placement.slots_of(visible.of(span.row, query))
        for span, placement in zip(spans, placements, strict=True)
        for query in range(span.begin, span.begin + span.fed)
    ]
    keys = max(least_keys, visible.keys, *(span.past + span.fed for span in spans))
    return MaskRecord(kind, rows, visible.queries, keys, runs=runs, implied=visible.implied, reads=reads)


def masks_of(
    history: History, group: KeyGroup, kinds: list[str], spans: list[Span], least_keys: int
) -> list[MaskRecord]:
    """For each layer of the group, given its kind. Layers that read alike share one record."""
    by_span = [SpanReader(history, group, span, index).placements() for index, span in enumerate(spans)]
    made: dict[tuple[object, ...], MaskRecord] = {}
    masks = []
    for kind, *placements in zip(kinds, *by_span, strict=True):
        key = (kind, *map(id, placements))
        if key not in made:
            made[key] = mask_record(group, kind, spans, placements, least_keys)
        masks.append(made[key])
    return masks
