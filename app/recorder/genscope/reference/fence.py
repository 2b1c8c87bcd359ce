"""Stands between a pass and the program. It acts only in the pass's own thread."""

import builtins
import contextlib
import logging
import os
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

from ..base.identity import ByIdentity
from .model_copy import ModelCopy, own_space

# What a model tells in its forward, the program has told already.
VOICES = ((builtins, "print"), (warnings, "warn"), (warnings, "_showwarnmsg"), (logging.Logger, "handle"))


class Fence:
    """A global, a cache or a class can still lead to one of the program's modules. It then gives the copy."""

    def __init__(self, model_copy: ModelCopy, twins: ByIdentity[nn.Module]) -> None:
        """`twins` are the modules that `model_copy` was made from, by the program's own."""
        self._copy, self._twins = model_copy, twins
        self.own = {id(model_copy.copies[id(each)]) for each in model_copy.originals}
        self._made: list[nn.Module] = []

    def stand_in_for(self, module: nn.Module) -> nn.Module:
        if id(module) in self.own:
            return module
        if "_modules" not in own_space(module):  # the pass is making it, as a slice of a list of layers does
            self._made.append(module)
            self.own.add(id(module))
            return module
        twin, count = self._twins.get(module), len(self._copy.originals)
        try:
            INSIDE.fence = None
            made: nn.Module = self._copy.copy_of(module if twin is None else twin)
        finally:
            INSIDE.fence = self
        self.own.update(id(self._copy.copies[id(each)]) for each in self._copy.originals[count:])
        return made


class Inside(threading.local):
    fence: Fence | None = None


INSIDE = Inside()
LOCK = threading.RLock()  # passes take turns, since each replaces the same functions


# What stands in for each function while a pass runs, each with where it was put and what was there.
PLACED: list[tuple[Any, Any, Any, Any]] = []
MISSING = object()


def get_attribute(module: nn.Module, name: str) -> Any:
    fence = INSIDE.fence
    if fence is None or id(module) in fence.own or (stand_in := fence.stand_in_for(module)) is module:
        return object.__getattribute__(module, name)
    return getattr(stand_in, name)


def on_stand_in(original: Callable[..., None]) -> Callable[..., None]:
    return lambda module, *args: original(module if INSIDE.fence is None else INSIDE.fence.stand_in_for(module), *args)


def silenced(original: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: original(*args, **kwargs) if INSIDE.fence is None else None


def global_hooks() -> list[dict[int, Any]]:
    return [nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks]


def put(owner: Any, name: Any, value: Any) -> None:
    if isinstance(owner, dict):
        owner[name] = value
    elif value is MISSING:
        delattr(owner, name)
    else:
        setattr(owner, name, value)


def held_by(owner: Any, name: Any) -> Any:
    return (owner if isinstance(owner, dict) else vars(owner)).get(name, MISSING)


def put_up() -> None:
    hooks = [(table, key) for table in global_hooks() for key in list(table)]
    places: list[tuple[Any, Any, Callable[[Any], Any]]] = [(*each, silenced) for each in (*VOICES, *hooks)]
    places += [(nn.Module, "__setattr__", on_stand_in), (nn.Module, "__getattribute__", lambda _: get_attribute)]
    for owner, name, make in places:
        original = held_by(owner, name)
        PLACED.append((owner, name, original, stand_in := make(original)))
        put(owner, name, stand_in)


def take_down() -> None:
    """Also what an interrupt has left, which does nothing outside a pass."""
    with LOCK:
        while PLACED and INSIDE.fence is None:
            owner, name, original, stand_in = PLACED[-1]
            if held_by(owner, name) is stand_in:
                put(owner, name, original)
            PLACED.pop()


def fenced(fence: Fence, work: Callable[[], Any]) -> Any:
    with LOCK:
        outer, kept_casts = INSIDE.fence, torch.is_autocast_cache_enabled()
        try:
            take_down()
            if outer is None:
                put_up()
            # Autocast would keep weights that were cast without gradients, and give them to the program's next call.
            torch.set_autocast_cache_enabled(False)
            INSIDE.fence = fence
            with _disable_current_modes() if torch._C._len_torch_dispatch_stack() else contextlib.nullcontext():
                return work()
        finally:
            INSIDE.fence = outer
            torch.set_autocast_cache_enabled(kept_casts)
            take_down()


def after_fork() -> None:
    """The thread that held the lock is gone."""
    global LOCK
    LOCK = threading.RLock()


os.register_at_fork(after_in_child=after_fork)
