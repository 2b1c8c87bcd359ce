"""A tensor in a file, which is read a few rows at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float32]

MOST_AT_ONCE = 1 << 22  # values


@dataclass(frozen=True)
class Stored:
    """Its last axis counts as columns and all others as rows. A vector is one column."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    bits: float  # for each value
    read_rows: Callable[[int, int], Array]  # from the whole tensor, of which this may be a part
    first: int = 0  # the row of the whole that it starts at

    @property
    def columns(self) -> int:
        return self.shape[-1] if len(self.shape) > 1 else 1

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rows(self) -> int:
        return self.size // max(self.columns, 1)

    def read(self) -> Array:
        return self.read_rows(self.first, self.first + self.rows).reshape(self.rows, self.columns)

    def part(self, begin: int, count: int) -> "Stored":
        shape = (count, self.columns) if len(self.shape) > 1 else (count,)
        return replace(self, shape=shape, first=self.first + begin)

    def split(self, count: int) -> list["Stored"]:
        return [self.part(index * (self.rows // count), self.rows // count) for index in range(count)]

    def chunks(self) -> Iterator["Stored"]:
        step = max(MOST_AT_ONCE // max(self.columns, 1), 1)
        return (self.part(begin, min(step, self.rows - begin)) for begin in range(0, self.rows, step))

    def describe(self) -> str:
        return f"{self.dtype} {list(self.shape)}"


def held(name: str, values: Array) -> Stored:
    return Stored(name, values.shape, "float32", 32, lambda begin, end: values[begin:end])
