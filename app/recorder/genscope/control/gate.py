"""Where a program's threads wait while it is paused."""

import threading
from collections.abc import Callable

SECONDS_BETWEEN_LOOKS = 0.02


class Gate:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._is_open = False
        self.has_arrived = False  # at its first step
        self.steps = 0  # that it has finished
        self.status: int | None = None  # once it has ended

    def pass_through(self, steps: int | None = None) -> None:
        """Before a step, or with the new count after one, which closes it."""
        with self._changed:
            self.has_arrived = True
            if steps is not None:
                self.steps, self._is_open = max(self.steps, steps), False
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._is_open)

    def end(self, steps: int, status: int) -> None:
        with self._changed:
            self.steps, self.status = steps, status
            self._changed.notify_all()

    def wait_until(self, is_met: Callable[[], bool], look: Callable[[], None], opens: bool) -> None:
        """Or until the program has ended. `look` may raise, to give up."""
        with self._changed:
            try:
                while not is_met() and self.status is None:
                    if opens and not self._is_open:
                        self._is_open = True
                        self._changed.notify_all()
                    self._changed.wait(SECONDS_BETWEEN_LOOKS)
                    if not is_met():
                        look()
            finally:
                self._is_open = False
