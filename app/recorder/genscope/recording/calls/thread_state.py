"""The calls and steps that a thread is in."""

import threading
from dataclasses import dataclass, field

from torch import nn

from ...analyse.assembly import Assembly, ModelMemory
from ...analyse.sequences.requests import GenerateCall
from ...capture.model.inputs import Call
from ...capture.step.decode_fast_path import DecodePattern
from ...capture.step.evidence import Step
from ...capture.step.logits import Predictions
from ...capture.step.watcher import StepWatcher
from .verification import StepChecks


@dataclass(eq=False)
class ModelTrack:
    """What a recording keeps of a model from one step to the next."""

    memory: ModelMemory
    decode_pattern: DecodePattern | None = None
    needs_reference: bool = False  # some of its steps cannot be judged without one
    lacks_digests: bool = False  # some step left none by which a compiled one could tell that it goes on from it


@dataclass(eq=False)
class UnwrittenStep:
    """A step that has run, and waits for its logits and its choice."""

    step: Step
    track: ModelTrack
    assembly: Assembly
    checks: StepChecks
    module: nn.Module  # the outermost that was given the same tokens, and gave the logits
    predictions: Predictions = field(default_factory=Predictions)
    head: nn.Module | None = None  # the innermost that gave logits
    is_asked: bool = False  # by a call such as `generate`, which shows its own choices


class ThreadState(threading.local):
    """Each is put back by a plain assignment in a `finally`, which no signal can come between."""

    watcher: StepWatcher | None = None
    calls: tuple[Call, ...] = ()
    callers: tuple[GenerateCall, ...] = ()
    unwritten: tuple[UnwrittenStep, ...] = ()
