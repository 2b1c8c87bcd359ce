"""Ends a pass as soon as its first layers show that it cannot end in time."""

import math
import time

import torch

from .budget import OutOfTime

FIRST_SHARE = 1 / 3  # of the time, for all up to the end of the first layer


class Pace:
    def __init__(self, deadline: float = math.inf, layers: int = 1, device: torch.device | None = None) -> None:
        self._deadline, self._layers, self._device = deadline, layers, device
        self._began, self._ends = time.perf_counter(), list[float]()
        self._next = self._began + (deadline - self._began) * max(FIRST_SHARE, 1 / layers)
        self._foreseen: float | None = None

    def after_layer(self) -> None:
        if self._deadline == math.inf:
            return
        if self._device is not None and self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        self._ends.append(now := time.perf_counter())
        # The first layer may be slow to start, so only the later ones tell the pace.
        if (count := len(self._ends)) > 1:
            self._foreseen = now + (now - self._ends[0]) / (count - 1) * (self._layers - count)
        if now <= self._next:
            self._next = now if (self._foreseen or now) > self._deadline else self._deadline

    def lateness(self) -> OutOfTime | None:
        if (now := time.perf_counter()) < self._next or (len(self._ends) >= self._layers and now <= self._deadline):
            return None
        return OutOfTime((now - self._began) * self._layers if self._foreseen is None else self._foreseen - self._began)
