"""What a hand-written loop draws between two steps."""

import threading
from typing import Any

import torch
from torch import Tensor

from ..base.errors import attempt
from ..capture.readback import is_capturing, later
from ..capture.taps.methods import Arguments, Proceed, Taps
from ..capture.tensors import local
from ..records.schema import Draws, SourcePlace, StepDetails
from .places import calling_places

MOST_CALLS = 256
REGISTERED: list[object] = []  # TorchScript knows a function by its id, which must never be another's


class Waiting(threading.local):
    def __init__(self) -> None:
        self.calls: list[tuple[int, Tensor, Tensor, Tensor]] | None = None  # None unless a step has given logits
        self.places: list[SourcePlace] = []


class DrawWatch:
    """torch is tapped only once a loop of the program's own has got logits."""

    def __init__(self, taps: Taps) -> None:
        self._taps, self._waiting, self._is_on = taps, Waiting(), False

    def expect(self) -> None:
        if not self._is_on:
            self._is_on, builtins = True, torch.jit._builtins
            name = builtins._find_builtin(torch.multinomial)
            self._taps.add(torch, "multinomial", self._around_draw)
            REGISTERED.append(torch.multinomial)
            builtins._register_builtin(torch.multinomial, name)
        self._waiting.calls = []

    def _around_draw(self, _: Any, arguments: Arguments, proceed: Proceed) -> Any:
        drawn = proceed()
        if not torch.compiler.is_compiling() and (calls := self._waiting.calls) is not None and len(calls) < MOST_CALLS:
            attempt(lambda: self._note(arguments.get("input", arguments.get("args[0]")), drawn))
        return drawn

    def _note(self, chances: Any, drawn: Tensor) -> None:
        waiting = self._waiting
        if waiting.calls is None or torch.jit.is_tracing() or is_capturing() or type(chances) is not Tensor:  # type: ignore[attr-defined]
            return
        with torch._C.DisableTorchFunction():
            rows = torch.atleast_2d(local(chances))
            best, count = rows.max(1), drawn.numel() // len(rows)
            figures = [each.repeat_interleave(count) for each in (best.indices, best.values.float() / rows.sum(1))]
            waiting.calls.append((rows.shape[1], drawn.flatten().clone(), *figures))  # type: ignore[arg-type]
        if len(waiting.calls) == 1:
            waiting.places = calling_places()[:2]

    def hand_to(self, details: StepDetails) -> None:
        """Those of the last width, since a sampler may also draw for something other than a token."""
        calls, places, self._waiting.calls = self._waiting.calls, self._waiting.places, None
        if not calls:
            return
        width = calls[-1][0]

        def receive(drawn: Tensor, likeliest: Tensor, peak: Tensor) -> None:
            details.draws = Draws(width, drawn.tolist(), likeliest.tolist(), peak.numpy(), places)

        alike = [each[1:] for each in calls if each[0] == width and each[1].device == calls[-1][1].device]
        later(receive, *map(torch.cat, zip(*alike, strict=True)))
