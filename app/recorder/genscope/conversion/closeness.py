"""Whether a stored tensor holds given values, as far as its type can."""

import math
from dataclasses import dataclass

import numpy as np

from .stored import Array, Stored

UNQUANTISED_BITS = 16


def allowance_of(tensor: Stored) -> float:
    """The error of a block that one outlier rules, which is the worst. A float may have passed through bfloat16."""
    return min(max(5 * 2**-tensor.bits, 0.004), 0.75)


@dataclass
class Closeness:
    """Sums over the rows that it has been shown."""

    allowed: float
    least: float  # the error of a value that is too small for its type
    due: float = 0  # the sum of squares
    product: float = 0
    apart: float = 0
    count: int = 0
    rows: int = 0
    wrong_rows: int = 0
    first_wrong: int = 0

    @classmethod
    def of(cls, *tensors: Stored) -> "Closeness":
        is_quantised = min(each.bits for each in tensors) < UNQUANTISED_BITS
        return cls(min(math.hypot(*map(allowance_of, tensors)), 0.8), 1e-4 if is_quantised else 1e-7)

    def add(self, due: Array, values: Array) -> "Closeness":
        with np.errstate(all="ignore"):
            difference = values - due
            sizes, errors = np.einsum("ij,ij->i", due, due), np.einsum("ij,ij->i", difference, difference)
            self.product += float(np.einsum("ij,ij->i", due, difference).sum(dtype=float))
        # Below three bits, a sound quantisation may give up a whole row.
        most = min(4 * self.allowed, 0.9) if self.allowed < 0.5 else 2
        wrong = np.flatnonzero(~(errors <= most**2 * sizes + self.least**2 * due.shape[1]))
        if len(wrong) and not self.wrong_rows:
            self.first_wrong = self.rows + int(wrong[0])
        self.wrong_rows += len(wrong)
        self.rows += len(due)
        self.count += due.size
        self.due += float(sizes.sum(dtype=float))
        self.apart += float(errors.sum(dtype=float))
        return self

    @property
    def error(self) -> float:
        return math.sqrt(self.apart / self.due) if self.due else float(self.apart != 0)

    @property
    def factor(self) -> float:
        """That fits the values best."""
        return 1 + self.product / self.due if self.due else 1

    @property
    def scatter(self) -> float:
        """The error that is left with that factor."""
        return math.sqrt(max(self.error**2 - (self.factor - 1) ** 2, 0))

    def holds(self) -> bool:
        # Quantisation scatters values, and shrinks them by no more than about the square of that.
        is_scaled = abs(self.factor - 1) > 2 * self.scatter**2 + max(self.allowed / 4, 0.004)
        is_near = self.error <= self.allowed and not is_scaled
        return not self.wrong_rows and (is_near or self.apart <= self.count * (self.least / 4) ** 2)
