"""The position by which a query was really turned: the angle between its projection and what attention got."""

import cmath
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...capture.attention.projections import LEARNED_FROM, Outputs, Source
from ...capture.tensors import Floats, Integers

FASTEST = 8  # pairs that are followed
MOST_ERROR = 0.05  # in radians; bfloat16 leaves about 0.01
SLOWEST = 0.02  # a pair that turns less than this for each position cannot tell neighbours apart
FEWEST_POSITIONS = 3
LEAST_EVIDENCE = 12
REACH = 4  # frequencies fitted up to a position hold up to so many times it
MOST_JUMPS = 64
UNKNOWN = -1

Angles = NDArray[np.float64]


def wrapped(angles: Angles) -> Angles:
    return (angles + math.pi) % (2 * math.pi) - math.pi


@dataclass
class Pairing:
    """The channels that turn together, before and after: [2, pairs] each."""

    before: Integers
    after: Integers

    def turns(self, projected: Floats, query: Floats) -> NDArray[Any]:
        """Each pair's rotation and scale, as a complex number. NaN for a pair of zeros."""
        old, new = projected[..., self.before], query[..., self.after]
        with np.errstate(all="ignore"):
            turns: NDArray[Any] = (new[..., 0, :] + 1j * new[..., 1, :]) / (old[..., 0, :] + 1j * old[..., 1, :])
        return turns


def pairings(width: int) -> Iterator[Pairing]:
    spans = {width, 3 * width // 4, width // 2, 2 * width // 5, width // 3, width // 4, width // 8, 64, 32}
    for span in sorted((each for each in spans if 2 <= each <= width and each % 2 == 0), reverse=True):
        for start in dict.fromkeys((0, width - span)):
            channels = np.arange(start, start + span)
            halves, neighbours = channels.reshape(2, -1), channels.reshape(-1, 2).T
            yield from (Pairing(halves, halves), Pairing(neighbours, neighbours), Pairing(neighbours, halves))


class Rotation:
    def __init__(self, pairing: Pairing, frequencies: Angles, reach: int) -> None:
        self._pairing, self._frequencies = pairing, frequencies
        self._fitted = reach  # the furthest position that the frequencies were fitted to

    @staticmethod
    def fit(projected: Floats, query: Floats) -> "Rotation | None":
        """From [positions, width] of consecutive positions."""
        for pairing in pairings(query.shape[1]):
            count, pairs = len(query), pairing.before.shape[1]
            # Each length that is kept, and each angle that repeats, is one thing that chance would have to get right.
            if pairs < 2 or count * (pairs - 1) + (count - 2) * pairs < LEAST_EVIDENCE:
                continue
            turns = pairing.turns(projected, query)
            scales = np.abs(turns)
            # A norm after the rotation scales each position as a whole.
            if not (scales.min(1) > (1 - MOST_ERROR) * scales.max(1)).all():
                continue
            steps = np.angle(turns[1:] / turns[:-1]).astype(np.float64)
            frequencies = steps.mean(0)
            fastest = np.argsort(-np.abs(frequencies))[:FASTEST]
            if np.abs(steps - frequencies).max() < MOST_ERROR and np.abs(frequencies).max() > SLOWEST:
                return Rotation(
                    Pairing(pairing.before[:, fastest], pairing.after[:, fastest]), frequencies[fastest], len(steps)
                )
        return None

    def find_keys(self, outputs: Outputs, keys: Floats, positions: Integers) -> Source | None:
        """The projection that these turns of it would make into `keys`, [positions, width]."""
        count, width = keys.shape
        if positions.min() < 0 or positions.max() == 0 or count * len(self._frequencies) < LEAST_EVIDENCE // 3:
            return None
        for (part, layout), output in outputs.items():
            if len(output) == count and output.shape[1] % width == 0:
                turns = self._pairing.turns(output.reshape(count, -1, width), keys[:, None])
                errors = np.abs(self._errors(np.angle(turns), positions[:, None])).max((0, 2))
                for head in np.flatnonzero(errors < MOST_ERROR)[:1].tolist():
                    return Source(part, layout, output.shape[1], slice(head * width, (head + 1) * width))
        return None

    def _errors(self, angles: Angles, positions: Integers) -> Angles:
        return wrapped(angles - positions[..., None] * self._frequencies)

    def _confirm(self, angles: Angles, positions: Integers) -> int:
        """How many of the first positions fit. Each one further out makes the frequencies more exact."""
        count = 0
        while count < len(positions):
            in_reach = positions[count:] <= REACH * self._fitted
            end = len(positions) if in_reach.all() else count + int(in_reach.argmin())
            errors = self._errors(angles[count:end], positions[count:end])
            fits = np.abs(errors).max(1, initial=0) < (REACH + 1) * MOST_ERROR / 2
            good = len(fits) if fits.all() else int(fits.argmin())
            if good == 0:
                break
            furthest = int(positions[count : count + good].argmax())
            if positions[count + furthest] > self._fitted:
                self._fitted = int(positions[count + furthest])
                self._frequencies = self._frequencies + errors[furthest] / self._fitted
            count += good
        return count

    def _search(self, angles: Angles) -> int:
        """The one position in reach that fits closely."""
        errors = np.abs(self._errors(angles, np.arange(REACH * self._fitted + 1))).max(1)
        best = int(errors.argmin())
        others = np.flatnonzero(errors < 2 * MOST_ERROR)
        return (
            best if errors[best] < MOST_ERROR and np.abs(others - best).max() <= 2 * MOST_ERROR / SLOWEST else UNKNOWN
        )

    def _is_next(self, projected: list[float], query: list[float], position: int) -> bool:
        """For one position that adds little to the fit, Python is quicker than NumPy."""
        pairs = zip(
            *self._pairing.before.tolist(), *self._pairing.after.tolist(), self._frequencies.tolist(), strict=True
        )
        return 0 <= position <= 2 * self._fitted and all(
            abs(
                cmath.phase(
                    complex(query[c], query[d])
                    * complex(projected[a], -projected[b])
                    * cmath.rect(1, -position * frequency)
                )
            )
            < MOST_ERROR
            for a, b, c, d, frequency in pairs
        )

    def positions(self, projected: Floats, query: Floats, likely: Integers) -> Integers:
        """Of one row, [fed, width]. A likely position stands wherever it fits, and UNKNOWN where none does."""
        if len(likely) == 1 and self._is_next(projected[0].tolist(), query[0].tolist(), int(likely[0])):
            return likely
        # A query of zeros has no angle. That is what stands for padding which a kernel never got.
        if not (is_given := query.any(1)).all():
            found = likely.copy()
            if is_given.any():
                found[is_given] = self.positions(projected[is_given], query[is_given], likely[is_given])
            return found
        angles = np.angle(self._pairing.turns(projected, query)).astype(np.float64)
        found, index = np.full(len(angles), UNKNOWN), 0
        likely = likely.copy()
        for _ in range(MOST_JUMPS):
            count = self._confirm(angles[index:], likely[index:]) if likely[index] >= 0 else 0
            found[index : index + count] = likely[index : index + count]
            index += count
            # Beyond reach, a position could pass for a nearer one.
            if index < len(angles) and not count and likely[index] <= REACH * self._fitted:
                position = self._search(angles[index]) if np.isfinite(angles[index]).all() else UNKNOWN
                count = (
                    0
                    if position == UNKNOWN
                    else self._confirm(angles[index:], position + np.arange(len(angles) - index))
                )
                found[index : index + count] = position + np.arange(count)
                index += max(count, 1)
            elif not count:
                index += 1
            if index >= len(angles):
                break
        return found


class RotationLearner:
    """Gathers the first row's last positions, over several steps if they are short."""

    def __init__(self) -> None:
        self._outputs: Outputs = {}
        self._query: Floats | None = None

    def learn(self, outputs: Outputs, query: Floats) -> tuple[Source, Rotation] | None:
        is_given = query.any(1)
        outputs = {key: each[is_given] for key, each in outputs.items() if len(each) == len(query)}
        query = query[is_given]
        if self._query is not None and len(query) < LEARNED_FROM and query.shape[1] == self._query.shape[1]:
            known = {key: each for key, each in self._outputs.items() if key in outputs}
            alike = {key: each for key, each in known.items() if each.shape[1] == outputs[key].shape[1]}
            outputs = {key: np.concatenate([each, outputs[key]]) for key, each in alike.items()}
            query = np.concatenate([self._query, query])
        self._outputs = {key: each[-LEARNED_FROM:] for key, each in outputs.items()}
        self._query = query = query[-LEARNED_FROM:]
        width = query.shape[1]
        for (part, layout), output in self._outputs.items() if len(query) >= FEWEST_POSITIONS else ():
            # In a fused projection, the queries are one of the thirds.
            for offset in dict.fromkeys(output.shape[1] // 3 * third for third in range(3)):
                projected = output[:, offset : offset + width]
                if projected.shape != query.shape or offset % width:
                    continue
                if (rotation := Rotation.fit(projected, query)) is not None:
                    return Source(part, layout, output.shape[1], slice(offset, offset + width)), rotation
        return None
