"""Stands between a pass and the program. It acts only in the pass's own thread."""

import builtins
import contextlib
import logging
import random
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

from ..observe.identity import ByIdentity
from ..patches import wrapped
from .model_copy import ModelCopy, own_space
from .refusal import NoReference
from .surroundings import is_alone

DRAWS = "the model draws random numbers, and a second pass would change those that the program gets"
# What a model tells in its forward, the program has told already.
VOICES = ((builtins, "print"), (warnings, "warn"), (warnings, "_showwarnmsg"), (logging.Logger, "handle"))


class Fence:
    """A global, a cache or a class can still lead to one of the program's modules. It then gives the copy."""

    def __init__(self, model_copy: ModelCopy, twins: ByIdentity[nn.Module]) -> None:
        """`twins` are the modules that `model_copy` was made from, by the program's own."""
        self._copy, self._twins = model_copy, twins
        self._own = {id(model_copy.copies[id(each)]) for each in model_copy.originals}
        self._made: list[nn.Module] = []

    def stand_in_for(self, module: nn.Module) -> nn.Module:
        if id(module) in self._own:
            return module
        if "_modules" not in own_space(module):  # the pass is making it, as a slice of a list of layers does
            self._made.append(module)
            self._own.add(id(module))
            return module
        twin, count = self._twins.get(module), len(self._copy.originals)
        try:
            INSIDE.fence = None
            made: nn.Module = self._copy.copy_of(module if twin is None else twin)
        finally:
            INSIDE.fence = self
        self._own.update(id(self._copy.copies[id(each)]) for each in self._copy.originals[count:])
        return made


class Inside(threading.local):
    fence: Fence | None = None


INSIDE = Inside()
LOCK = threading.RLock()  # passes take turns, since each replaces the same functions


def get_attribute(module: nn.Module, name: str) -> Any:
    fence = INSIDE.fence
    if fence is None or (stand_in := fence.stand_in_for(module)) is module:
        return object.__getattribute__(module, name)
    return getattr(stand_in, name)


def on_stand_in(original: Callable[..., None], module: nn.Module, *args: Any) -> None:
    original(module if INSIDE.fence is None else INSIDE.fence.stand_in_for(module), *args)


def unless_inside(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return original(*args, **kwargs) if INSIDE.fence is None else None


def global_hooks() -> list[dict[int, Any]]:
    return [nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks]


@contextlib.contextmanager
def without_global_hooks() -> Iterator[None]:
    def silenced(hook: Any) -> Any:
        return lambda *given: unless_inside(hook, *given)

    swaps = [(table, key, hook, silenced(hook)) for table in global_hooks() for key, hook in list(table.items())]
    try:
        for table, key, _, stand_in in swaps:
            table[key] = stand_in
        yield
    finally:
        for table, key, hook, stand_in in swaps:
            if table.get(key) is stand_in:
                table[key] = hook


@contextlib.contextmanager
def without_draws() -> Iterator[None]:
    """Of Python's and NumPy's own generators. The guard sees torch's."""
    ours: Any = np.random.get_state()
    theirs = random.getstate()
    try:
        yield
    finally:
        now: Any = np.random.get_state()
        has_drawn = random.getstate() != theirs or now[2:] != ours[2:] or not np.array_equal(now[1], ours[1])
        if has_drawn and is_alone():
            random.setstate(theirs)
            np.random.set_state(ours)
            raise NoReference(DRAWS)


@contextlib.contextmanager
def fenced(fence: Fence) -> Iterator[None]:
    with LOCK, contextlib.ExitStack() as undo:
        for owner, name in VOICES:
            undo.enter_context(wrapped(owner, name, unless_inside))
        undo.enter_context(wrapped(nn.Module, "__setattr__", on_stand_in))
        undo.enter_context(without_global_hooks())
        undo.enter_context(without_draws())
        undo.enter_context(_disable_current_modes())
        # Autocast would keep weights that were cast without gradients, and give them to the program's next call.
        kept_casts, outer = torch.is_autocast_cache_enabled(), INSIDE.fence
        try:
            torch.set_autocast_cache_enabled(False)
            nn.Module.__getattribute__ = get_attribute  # type: ignore[method-assign,assignment]
            INSIDE.fence = fence
            yield
        finally:
            INSIDE.fence = outer
            if outer is None and "__getattribute__" in vars(nn.Module):
                del nn.Module.__getattribute__
            torch.set_autocast_cache_enabled(kept_casts)
