"""The calls and steps that a thread is in."""

import threading
from dataclasses import dataclass, field

from torch import nn

from .observe.assembly import Assembly
from .observe.inputs import Call
from .observe.logits import Predictions
from .observe.requests import Caller
from .observe.step import Step
from .reference.checks import PendingCheck


@dataclass(eq=False)
class FinishedStep:
    """A step that waits for its logits and its choice before it is written."""

    step: Step
    assembly: Assembly
    module: nn.Module  # the outermost that was given the same tokens, and gave the logits
    predictions: Predictions = field(default_factory=Predictions)
    checks: list[PendingCheck] = field(default_factory=list)
    head: nn.Module | None = None  # the innermost that gave logits
    is_frozen: bool = False  # its checks have their copy of the model

    @property
    def has_logits(self) -> bool:
        return self.head is not None


class ThreadState(threading.local):
    """Each is put back by a plain assignment in a `finally`, which no signal can come between."""

    step: Step | None = None
    calls: tuple[Call, ...] = ()
    callers: tuple[Caller, ...] = ()
    finished: tuple[FinishedStep, ...] = ()
