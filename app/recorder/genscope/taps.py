"""Observes the methods of single objects.

A module hook would miss a direct call of `forward`, and would fire before accelerate has moved the inputs.
"""

import functools
import inspect
import operator
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch

Arguments = dict[str, Any]
Proceed = Callable[[], Any]
Observer = Callable[[Any, Arguments, Proceed], Any]


def positional_names(method: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(method).parameters.values()
    except (TypeError, ValueError):
        return []
    return [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]


@functools.lru_cache(maxsize=256)
def names_after_self(function: Callable[..., Any]) -> list[str]:
    """A cache is tapped anew at each step, and reading a signature is slow."""
    return positional_names(MethodType(function, object()))


class Tap:
    """Stands in for a method. The observer gets the arguments by name, and must call `proceed` exactly once."""

    def __init__(self, owner: Any, name: str, observer: Observer) -> None:
        self._owner = owner  # as a bound method would hold it: in `load().generate(...)`, nothing else does
        self._name = name
        self._replaced = vars(owner).get(name)
        self._observer: Observer | None = observer
        self._names: list[str] | None = None
        self._bound: MethodType | None = None  # good for as long as the class has that function
        vars(owner)[name] = self

    @property
    def __wrapped__(self) -> Any:
        if self._replaced is not None:
            return self._replaced
        kind = type(self._owner)
        method = next(vars(base)[self._name] for base in kind.__mro__ if self._name in vars(base))
        return method.__get__(self._owner, kind) if hasattr(type(method), "__get__") else method

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the owner gets the plain method."""
        return operator.itemgetter(0), ((self.__wrapped__,),)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        method: Any = self._bound
        if method is None or getattr(type(self._owner), self._name, None) is not method.__func__:
            method = self.__wrapped__
            self._bound = method if self._replaced is None and type(method) is MethodType else None
        if self._observer is None:
            return method(*args, **kwargs)
        if self._names is None:
            self._names = names_after_self(method.__func__) if type(method) is MethodType else positional_names(method)
        arguments = dict(zip(self._names, args, strict=False))
        if len(args) > len(self._names):
            arguments.update((f"args[{index}]", args[index]) for index in range(len(self._names), len(args)))
        arguments.update(kwargs)
        return self._observer(self._owner, arguments, functools.partial(method, *args, **kwargs))

    def remove(self) -> None:
        self._observer = None  # for whoever has kept or wrapped it since
        self.take_off(self._owner)

    def take_off(self, owner: Any) -> None:
        if vars(owner).get(self._name) is not self:
            return
        if self._replaced is None:
            del vars(owner)[self._name]
        else:
            vars(owner)[self._name] = self._replaced


def untapped(module: torch.nn.Module, arguments: Arguments, proceed: Proceed) -> Any:
    """DataParallel copies a module's attributes to its replicas, whose taps would run the original."""
    replica = proceed()
    for name in list(vars(replica)):
        while isinstance(tap := vars(replica).get(name), Tap) and tap._name == name:
            tap.take_off(replica)
    return replica


class Taps:
    """The taps of one recording."""

    def __init__(self) -> None:
        self._taps: weakref.WeakSet[Tap] = weakref.WeakSet()

    def add(self, module: torch.nn.Module, name: str, observer: Observer) -> None:
        own = vars(module)
        if name == "forward" and "_hf_hook" in own and "_old_forward" in own:
            name = "_old_forward"  # what accelerate calls once it has moved the inputs
        present = own.get(name)
        while isinstance(present, Tap):
            if present._observer == observer:
                return
            present = present._replaced
        if name in own or hasattr(type(module), name):
            self._taps.add(Tap(module, name, observer))
            self.add(module, "_replicate_for_data_parallel", untapped)

    def remove(self) -> None:
        taps = list(self._taps)
        for _ in range(2):  # a module that has two roles has one tap on top of another
            for tap in taps:
                tap.remove()
