"""A model that genscope can run itself: a program's, through a copy that shares its weights, or one that it loaded."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..adapters.driver import Driver, Feed, Parts
from ..adapters.registry import driver_for, encoder_for
from ..adapters.transformers.loading import Encode
from ..analyse.attention.layers import sees_ahead
from ..base.errors import InputError, describe_error
from ..capture.model import anatomy
from ..capture.model.model import Model, arithmetic
from ..reference.arguments import FirstCall
from ..reference.aside import RUNNING
from ..reference.changes import Changes, by_place, spaces_of
from ..reference.guard import Guard
from ..reference.model_copy import ModelCopy
from .following import Following
from .plain_driver import PlainDriver
from .tensor_edits import making
from .watcher import UnwrittenStep, Watcher


class LiveModel:
    """A program's, which it holds weakly."""

    def __init__(self, model: Model) -> None:
        self.model, self.info = model, model.info
        self.head: Callable[[], nn.Module | None] = type(None)  # the module that gives the logits
        self.first: FirstCall | None = None
        self.changes = Changes()
        self._shared: list[Tensor] | None = None
        self._watcher: Watcher | None = None

    def refusal(self, cause: str) -> InputError:
        return InputError(self.info.name, cause)

    @functools.cached_property
    def parts(self) -> Parts:
        head, stack = self.head(), self.model.stack()
        if stack is None:
            raise self.refusal("the program has freed this model")
        if head is None:
            raise self.refusal("no call of it has returned logits yet")
        model_copy = ModelCopy(head, self.model.library.prepare_reference(list(head.modules())))
        copies, initial = model_copy.copies, self.changes.initial
        held = [
            value
            for place, value in by_place(spaces_of(anatomy.parts_of(stack))).items()
            if isinstance(value, Tensor) and place not in initial
        ]
        self._shared = [*head.parameters(), *held]
        self.changes.set_back(copies[id(stack)])
        layers = [copies[id(layer)] for layer in self.model.layers]
        return Parts(model_copy.root, copies[id(stack)], layers, copies.get(id(self.model.table.module())))

    @functools.cached_property
    def driver(self) -> Driver:
        if (driver := driver_for(self.parts, self.model, self.unwatched)) is not None:
            return driver
        if self.first is None:
            raise self.refusal(
                "genscope saw no call that started a sequence, so it does not know how to call the model"
            )
        plain = PlainDriver(self.parts, self.model.library, self.first, self.changes)
        trial = Feed(torch.arange(3)[None], {}, torch.ones(1, 3))
        for plain.is_whole in (False, True):
            try:
                record = self._take(lambda: plain.call(trial), None).record
            except Exception as error:
                problem = error.cause if isinstance(error, InputError) else describe_error(error)
                continue
            if record.details.error is None and not sees_ahead(record):
                return plain
            problem = record.details.error.message if record.details.error else "positions attend to later ones"
        raise self.refusal(f"it cannot be called on a whole sequence, without the program's cache: {problem}")

    @functools.cached_property
    def encode(self) -> Encode | None:
        return encoder_for(self.model)

    def _undisturbed(self, work: Callable[[], Any]) -> Any:
        """In the program's arithmetic, and without its random numbers."""
        weight, kind = arithmetic(self.parts.layers)
        dtype = getattr(torch, self.info.dtype)
        with torch.no_grad(), contextlib.nullcontext() if dtype == weight else torch.autocast(kind, dtype):
            return work() if self._shared is None else Guard(only=self._shared).around(work)

    def unwatched(self, work: Callable[[], Any]) -> Any:
        outer = RUNNING.is_in_pass
        try:
            RUNNING.is_in_pass = True
            return self._undisturbed(work)
        finally:
            RUNNING.is_in_pass = outer

    def _take(
        self, call: Callable[[], Any], after_layer: Callable[[int], None] | None, following: Following | None = None
    ) -> UnwrittenStep:
        self._watcher = self._watcher or Watcher(self.parts.root, self.parts.stack)
        self._watcher.following = following
        return self._watcher.take(self.info.name, lambda: self._undisturbed(call), after_layer)

    def take(self, feed: Feed, after_layer: Callable[[int], None], following: Following | None) -> UnwrittenStep:
        driver = self.driver

        def call() -> Any:
            with making(feed, self.parts, self.info) as left:
                return driver.call(left)

        return self._take(call, after_layer, following)

    def release(self) -> None:
        """Before the program goes on, which may change its model or free it."""
        if self._watcher is not None:
            self._watcher.close()
        self._watcher = self._shared = None
        for name in ("parts", "driver"):
            vars(self).pop(name, None)


def loaded(root: nn.Module, stack: nn.Module, encode: Encode | None) -> LiveModel:
    """No program has it, so it is run itself."""
    watcher = Watcher(root, stack)
    if (model := watcher.model) is None:
        raise InputError(type(root).__name__, "its layers could not be found")
    live = LiveModel(model)
    live.head, live.encode, live._watcher = weakref.ref(root), encode, watcher
    live.parts = Parts(root, stack, model.layers, model.table.module())
    return live
