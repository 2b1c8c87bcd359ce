"""What the reference may spend: positions if it was asked for, and otherwise also a share of the program's time."""

import contextlib
import math
import os
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from .refusal import NoReference

TIMES_THE_PROGRAM = 5
MOST_DIAGNOSES = 6
FREE_SECONDS = 2.0
SHARE = 0.25
OVER_BUDGET = f"some sequences were not run again, to stay within {TIMES_THE_PROGRAM} times the program's own positions"
OUT_OF_TIME = "some steps were not run again, so that the program takes at most 25% longer; --verify runs them"


class OutOfTime(NoReference):
    def __init__(self, seconds: float) -> None:
        """`seconds` are what the whole pass would have taken."""
        super().__init__(seconds)
        self.seconds = seconds

    def __str__(self) -> str:
        return OUT_OF_TIME


@dataclass
class Account:
    """The reference's seconds since some moment."""

    opened: float = field(default_factory=lambda: time.perf_counter())
    spent: float = 0

    def left(self) -> float:
        programs = time.perf_counter() - self.opened - self.spent
        return max(FREE_SECONDS, SHARE * programs) - self.spent

    def reopen(self) -> None:
        self.opened, self.spent = time.perf_counter(), 0


class Spending(threading.local):
    since: float | None = None


PROCESS = Account()  # so that a thousand tests do not get the free seconds a thousand times
os.register_at_fork(after_in_child=PROCESS.reopen)


class Budget:
    """Of one recording."""

    def __init__(self, is_timed: bool = False) -> None:
        self.is_timed = is_timed
        self.fed = 0  # positions, by the program
        self.spent = 0
        self.diagnoses = MOST_DIAGNOSES  # that may still be made; their positions do not count
        self.has_probed_scan = False
        self.has_traced = False  # a NaN to its operation
        self.costs: dict[int, float] = {}  # by model: the seconds that a position took in a pass that was too long
        self.floors: dict[int, tuple[Any, float]] = {}  # by model: what rounding did to its layers and its logits
        self._account, self._spending = Account(), Spending()

    def allows(self, positions: int) -> bool:
        return self.spent + positions <= TIMES_THE_PROGRAM * self.fed

    def seconds_left(self) -> float:
        if not self.is_timed:
            return math.inf
        since = self._spending.since
        return min(self._account.left(), PROCESS.left()) - (0 if since is None else time.perf_counter() - since)

    def is_fresh(self) -> bool:
        """Whether there is time to spare for details that only a diagnosis needs."""
        return not self.is_timed or (self._account.spent < FREE_SECONDS / 8 and self.seconds_left() > FREE_SECONDS / 2)

    def charge(self, seconds: float) -> None:
        if self.is_timed:
            self._account.spent += seconds
            PROCESS.spent += seconds

    @contextlib.contextmanager
    def spending(self) -> Iterator[None]:
        """Its time is the reference's, and not the program's."""
        if self._spending.since is not None:
            yield
            return
        began = time.perf_counter()
        try:
            self._spending.since = began
            yield
        finally:
            self._spending.since = None
            self.charge(time.perf_counter() - began)
