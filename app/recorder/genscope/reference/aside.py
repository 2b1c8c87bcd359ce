"""Runs a piece of the program's code so that the program cannot notice."""

import contextlib
import copy
import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from ..base.errors import is_interrupt
from ..base.identity import ByIdentity
from ..capture.attention.call import WATCHED
from ..capture.model.compiled import THREAD as COMPILED
from .fence import Fence, fenced
from .guard import Guard
from .model_copy import ModelCopy
from .refusal import NoReference
from .undo import is_alone, undone

T = TypeVar("T")


class Running(threading.local):
    is_in_pass = False


RUNNING = Running()  # no recording takes the calls of a pass for steps


def undisturbed(work: Callable[[], Any], guard: Guard, fence: Fence | None, shared: list[Any]) -> Any:
    """What it changes of the `shared` objects is put back. Without a fence it is meant to reach the model."""
    guarded = functools.partial(guard.around, work)
    had_gradients, attention = torch.is_grad_enabled(), WATCHED.attention
    try:
        RUNNING.is_in_pass, COMPILED.stays_eager, WATCHED.attention = True, True, None
        torch._C._set_grad_enabled(False)
        with contextlib.nullcontext() if fence is None else undone(shared):
            output = guarded() if fence is None else fenced(fence, guarded)
    except Exception as error:
        if guard.refusal is None or is_interrupt(error):
            raise
    finally:
        RUNNING.is_in_pass, COMPILED.stays_eager, WATCHED.attention = False, False, attention
        torch._C._set_grad_enabled(had_gradients)
    if guard.refusal is not None:
        # The guard's own would be kept in a cycle with its traceback, and so would the weights.
        raise copy.copy(guard.refusal)
    return output


def on_copy(value: Any, work: Callable[[Any], T], guard: Guard | None = None) -> T:
    """Hands `work` a copy of a module or of any other object. Raises NoReference if the program could notice."""
    if not is_alone():
        raise NoReference("the program's other threads were running")
    made = ModelCopy(nn.Module(), {})
    try:
        own = made.copy_of(value)
        result: T = undisturbed(lambda: work(own), guard or Guard(), Fence(made, ByIdentity()), made.shared())
        return result
    finally:
        made.release()
