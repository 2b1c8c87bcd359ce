"""Tells keys apart by what they hold: which are a step's own, and which slot of a sequence each of the others is."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ..capture.attention.call import CHANNELS
from ..capture.attention.masks import VisibleKeys
from ..capture.attention.projections import Outputs, Source
from ..capture.tensors import Floats, Integers

ABSENT = -1
LEAST_COSINE = 0.98
# Rows that have moved further than this, over how far they lie from one another, are other rows.
MOST_DRIFT = 0.6
ROUNDING = 0.03  # as much as bfloat16 leaves in a deep layer
MIXERS = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9, 0xD6E8FEB86659FD93], np.uint64)


def same(ours: Floats, theirs: Floats) -> NDArray[np.bool_]:
    """Of each row, bit for bit, so that a NaN equals itself."""
    equal: NDArray[np.bool_] = (ours.view(np.uint32) == theirs.view(np.uint32)).all(-1)
    return equal


def all_same(ours: Floats, theirs: Floats) -> bool:
    return ours.shape == theirs.shape and bool((ours.view(np.uint64) == theirs.view(np.uint64)).all())


def hashes_of(rows: Floats) -> NDArray[np.uint64]:
    words = rows.view(np.uint64) * MIXERS[: rows.shape[-1] // 2]
    hashes: NDArray[np.uint64] = (words ^ words >> np.uint64(29)).sum(-1, np.uint64)
    return hashes


def are_close(ours: Floats, theirs: Floats) -> NDArray[np.bool_]:
    """Of each row: whether the two could be one computation, rounded differently."""
    with np.errstate(all="ignore"):
        close: NDArray[np.bool_] = np.abs(ours - theirs).max(-1, initial=0) <= ROUNDING * np.abs(theirs).max(
            -1, initial=0
        )
    return close


def drift_between(found: Floats, written: Floats, among: Floats) -> float:
    """How far the rows that differ have moved, over how far those of `among` lie from one another."""
    with np.errstate(all="ignore"):
        moves = np.square(found.astype(np.float64) - written).sum(-1)
        moves = moves[np.isfinite(moves) & (moves > 0)]
        rows = among[np.isfinite(among).all(-1)].astype(np.float64)
    if not len(moves):
        return 0.0
    spread = rows.var(0).sum() if len(rows) > 2 else np.square(rows).sum() / 4
    return float(np.sqrt(moves.mean() / spread)) if spread > 0 else 1.0


def are_scaled(found: Floats, written: Floats) -> bool:
    """Whether each key and each value is a multiple of what was written, which no rounding gives."""
    ours, theirs = (each.astype(np.float64).reshape(-1, CHANNELS) for each in (found, written))
    with np.errstate(all="ignore"):
        factors = (ours * theirs).sum(1) / np.square(theirs).sum(1)
    moved = np.isfinite(factors) & (np.abs(factors - 1) > 0.02) & (factors != 0)
    left = np.square(ours - factors[:, None] * theirs)[moved].sum()
    return bool(
        moved.any()
        and left < 1e-3 * np.nansum(np.square(ours - theirs)[moved])
        and np.allclose(ours[~moved], theirs[~moved], 0.02, 0, True)
    )


@dataclass(eq=False)
class KeyGroup:
    """Layers whose attention was handed as many keys, under the same mask."""

    layers: list[int]
    visible: VisibleKeys
    samples: Floats  # [layers, rows, keys, 2 × CHANNELS]
    own: list[Integers] = field(default_factory=list)  # for each row, where each position fed lies among the keys
    own_zeros: Callable[[int], bool] = lambda count: False  # whether the layers put so many keys of zeros first
    rounding: float = 0  # how far their values are from what the projection gave

    def deepest(self, row: int) -> Floats:
        """Its keys depend most on what came before them."""
        keys: Floats = self.samples[-1, row]
        return keys


def likely_places(group: KeyGroup, row: int, told: list[int]) -> list[Integers]:
    """Where a step's own keys usually lie. Only what they hold can confirm it."""
    visible, fed, keys = group.visible, group.visible.queries, group.visible.keys
    last = visible.of(row, fed - 1)
    ends = dict.fromkeys((last[-1][1] if last else keys, keys))
    places = [np.arange(end - fed, end) for end in ends if end >= fed]
    if len(told) == fed and min(told) >= 0 and max(told) < keys:
        places.insert(0, np.array(told))
    return places


def last_seen(group: KeyGroup, row: int) -> list[Integers]:
    """Each query's last key, as in a flattened batch, if no two queries share one."""
    lines = [group.visible.of(row, query) for query in range(group.visible.queries)]
    places = [runs[-1][1] - 1 for runs in lines if runs]
    return [np.array(places)] if len(set(places)) == len(lines) else []


def places_by_value(held: NDArray[np.uint64], own: NDArray[np.uint64], is_fresh: NDArray[np.bool_] | None) -> Integers:
    """Equal values take a place each, in order: first among those that this step changed, and then the latest."""
    by_value: dict[int, list[int]] = {}
    for place in range(len(held)) if is_fresh is None else np.argsort(is_fresh, kind="stable").tolist():
        by_value.setdefault(int(held[place]), []).append(place)
    return np.array([by_value[each].pop() if by_value.get(each) else ABSENT for each in own.tolist()[::-1]][::-1])


def find_own(
    group: KeyGroup,
    row: int,
    told: list[int],
    probe: tuple[int, Floats] | None,
    earlier: Floats | None,
    is_known: Callable[[Floats], bool],
) -> Integers | None:
    """`probe` is a line of the group with its projected values, and `earlier` the last step's keys in this place."""
    keys, fed = group.deepest(row), group.visible.queries
    places = likely_places(group, row, told)
    if probe is not None:
        values, projected = group.samples[probe[0], row, :, CHANNELS:], probe[1][row]
        for each in places:
            if all_same(values[each], projected):
                return each
    places = [*last_seen(group, row), *places] if fed > 1 else places
    if probe is not None:
        for each in places[:1]:
            if all_same(values[each], projected):
                return each
        is_fresh = ~same(keys, earlier) if earlier is not None and earlier.shape == keys.shape else None
        found = places_by_value(hashes_of(values), hashes_of(projected), is_fresh)
        if found[-1] != ABSENT or (found != ABSENT).sum() * 2 >= fed:
            return found
    if len(keys) == fed and probe is None:
        return np.arange(fed)
    if (
        earlier is not None
        and earlier.shape == keys.shape
        and len(changed := np.flatnonzero(~same(keys, earlier))) == fed
    ):
        places.insert(0, changed)
    if len(filled := np.flatnonzero(keys.any(1))) >= fed:
        places.append(np.arange(filled[-1] + 1 - fed, filled[-1] + 1))
    new = [each for each in places if keys[each[-1]].any() and not is_known(keys[each[-1]])]
    if probe is None:
        return next(iter(new or places), None)
    errors = [direction_error(values[each], projected) for each in new or places]
    if not errors or (not new and min(errors) > MOST_DRIFT / 4):
        return np.full(fed, ABSENT)
    group.rounding = max(group.rounding, min(errors))
    return (new or places)[errors.index(min(errors))]


def direction_error(ours: Floats, theirs: Floats) -> float:
    """The sine of the angle between two sets of rows, each of which may have been scaled."""
    first, second = ours.astype(np.float64), theirs.astype(np.float64)
    lengths = np.linalg.norm(first, axis=-1) * np.linalg.norm(second, axis=-1)
    usable = np.isfinite(lengths) & (lengths > 0)
    cosines = (first[usable] * second[usable]).sum(-1) / lengths[usable]
    return float(np.sqrt(max(1 - max(float(cosines.mean()), 0) ** 2, 0))) if len(cosines) else 1.0


def find_values(outputs: Outputs, values: Floats, width: int, end: int) -> Source | None:
    """`values` are [keys, CHANNELS], and those of the last positions fed probably lie just before `end`."""
    near: tuple[float, Source] | None = None
    exact: list[tuple[int, Source]] = []
    for (part, layout), output in outputs.items():
        count = min(len(output), end)
        for offset in range(0, output.shape[1] - CHANNELS + 1, max(width, CHANNELS)):
            source = Source(part, layout, output.shape[1], slice(offset, offset + CHANNELS))
            rows = output[:, source.channels]
            if rows[-1].any() and (values[values[:, 0] == rows[-1, 0]] == rows[-1]).all(1).any():
                # Rows that begin alike put one of the values into a wrong layout too, but not several.
                exact.append((len(np.intersect1d(rows[:, 0], values[:, 0])), source))
            # A cache that quantises, or a norm with no module, leaves only the direction.
            if (
                not exact
                and count >= CHANNELS
                and (error := direction_error(rows[-count:], values[end - count : end])) < 1
            ):
                near = min(near or (error, source), (error, source), key=lambda each: each[0])
    if exact:
        return max(exact, key=lambda each: each[0])[1]
    return near[1] if near is not None and 1 - near[0] ** 2 > LEAST_COSINE**2 else None
