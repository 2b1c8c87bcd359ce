"""Puts back what a pass changes among the objects that a copy of the model shares with the program."""

import collections
import contextlib
import operator
import queue
import random
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from types import BuiltinMethodType, FunctionType
from typing import Any

import numpy as np
from torch import Tensor, nn

from ..capture.taps.code import Slot, function_in, is_programs
from ..capture.taps.methods import without_taps
from ..capture.taps.reachable import EMPTY, is_module_globals, is_record, read, slots_in, write
from .refusal import NoReference

DRAWS = "the model draws random numbers, and a second pass would change those that the program gets"
CONTAINERS = (dict, list, set, collections.deque)
MOST_DEPTH = 8
MOST_OBJECTS = 4096
MOST_ITEMS = 256  # that are followed in one container
MOST_VALUES = 1 << 20  # of an array


def is_alone() -> bool:
    """Whether no other thread of the program's can add to a list while a pass runs. Libraries' daemons do not."""
    others = [each for each in threading.enumerate() if each is not threading.current_thread() and each.is_alive()]
    return all(each.daemon and not function_in(getattr(each, "_target", None) or each.run) for each in others)


def is_mock(kind: type) -> bool:
    return issubclass(kind, getattr(sys.modules.get("unittest.mock"), "NonCallableMock", ()))


def is_stream(kind: type) -> bool:
    """An iterator, a file or a queue: what goes into it, or comes out, cannot be put back."""
    if issubclass(kind, weakref.ProxyTypes):
        return False
    is_queue = issubclass(kind, queue.Queue | queue.SimpleQueue) or kind.__module__ == "multiprocessing.queues"
    return is_queue or (hasattr(kind, "__next__") and not is_programs(kind.__module__) and not is_mock(kind))


class Trap:
    """Stands in for a stream, and ends the pass that uses it."""

    def __getattr__(self, name: str) -> "Trap":
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NoReference("the model uses an iterator, a queue or a file, which a second pass would disturb")

    __next__ = __iter__ = __enter__ = __call__


def patches_in(kinds: Iterable[type]) -> list[Any]:
    """What the program has put in place of the functions that a library's modules call."""
    names = {"torch.nn.functional", "torch", *(each.__module__ for each in kinds if not is_programs(each.__module__))}
    values = [each for name in names & sys.modules.keys() for each in list(vars(sys.modules[name]).values())]
    values += [without_taps(method) for each in kinds for method in list(vars(each).values())]
    # There are thousands, so they are sifted by their classes and their modules, which are few.
    mocks = set(filter(is_mock, set(map(type, values))))
    functions = [each for each in values if type(each) is FunctionType]
    homes = {each.__globals__.get("__name__", "") for each in functions}
    homes = {each for each in homes if is_programs(each) or each.startswith("genscope")}
    found = [without_taps(each) for each in functions if each.__globals__.get("__name__", "") in homes]
    return found + [each for each in values if type(each) in mocks]


def base_of(kind: type) -> Any:
    """The container whose methods run none of the program's code."""
    return next(each for each in (collections.OrderedDict, *CONTAINERS) if issubclass(kind, each))


def items_of(container: Any) -> list[Any]:
    """A dict's keys, and then its values."""
    base = base_of(type(container))
    return [*base.keys(container), *base.values(container)] if issubclass(base, dict) else [*base.__iter__(container)]


def refill(container: Any, items: list[Any]) -> None:
    if len(now := items_of(container)) == len(items) and all(map(operator.is_, now, items)):
        return
    base = base_of(type(container))
    base.clear(container)
    if issubclass(base, dict):
        for key, value in zip(items, items[len(items) // 2 :], strict=False):
            base.__setitem__(container, key, value)
    else:
        (base.update if base is set else base.extend)(container, items)


def drawn_from(generator: Any) -> tuple[Callable[[], Any], Callable[[Any], None]]:
    """How to read its state, and how to set it."""
    if isinstance(generator, random.Random):
        return generator.getstate, generator.setstate
    if isinstance(generator, np.random.RandomState):
        return lambda: generator.get_state(legacy=False), generator.set_state
    bits = generator.bit_generator
    return lambda: bits.state, lambda state: setattr(bits, "state", state)


def is_same_state(now: Any, then: Any) -> bool:
    if type(now) is dict:
        return all(is_same_state(value, then[key]) for key, value in now.items())
    return bool(np.all(now == then))


class Shared:
    """All that some objects lead to, as it is now. It does not look inside a torch module, which the fence guards."""

    def __init__(self, roots: list[Any]) -> None:
        self.slots: list[tuple[Slot, Any]] = []
        self.containers: list[tuple[Any, list[Any]]] = []
        self.arrays: list[tuple[Any, Any]] = []
        self.generators: list[tuple[Any, Any]] = []
        seen: dict[int, Any] = {}
        for _ in range(MOST_DEPTH):
            fresh = [seen.setdefault(id(each), each) for each in roots if id(each) not in seen]
            roots = [each for value in fresh[:MOST_OBJECTS] for each in self._note(value)]

    def _note(self, value: Any) -> list[Any]:
        """Gives what lies directly in it."""
        kind = type(value)
        if issubclass(kind, CONTAINERS):
            if is_module_globals(value):
                return []
            self.containers.append((value, items := items_of(value)))
            keys = items[: len(items) // 2] if issubclass(kind, dict) else range(len(items) * issubclass(kind, list))
            pairs = list(zip(keys, items[len(items) - len(keys) :], strict=True))[-MOST_ITEMS:]
            self.slots += [((value, key), each) for key, each in pairs if is_stream(type(each))]
            return items[-MOST_ITEMS:]
        if kind in (tuple, BuiltinMethodType):
            return list(value[:MOST_ITEMS]) if kind is tuple else [value.__self__]
        if kind is np.ndarray and value.flags.writeable and value.size <= MOST_VALUES:
            self.arrays.append((value, value.copy()))
        elif issubclass(kind, random.Random | np.random.Generator | np.random.RandomState):
            self.generators += [] if issubclass(kind, random.SystemRandom) else [(value, drawn_from(value)[0]())]
        elif (function := function_in(value)) is not None or kind is ContextVar or issubclass(kind, type):
            held = [(slot, each) for _, slot in slots_in("", value) if (each := read(slot)) is not EMPTY]
            self.slots += held
            return [*(each for _, each in held), *([] if function is None else [vars(function)])]
        elif not issubclass(kind, nn.Module | Tensor | type(sys)) and (is_mock(kind) or is_record(value)):
            return [vars(value), kind]
        return []

    def put_back(self) -> bool:
        """Says whether a generator had been drawn from."""
        for container, items in self.containers:
            refill(container, items)
        for slot, value in self.slots:
            if read(slot) is not value:
                write(slot, value)
        for array, values in self.arrays:
            array[...] = values
        drawn = [(each, state) for each, state in self.generators if not is_same_state(drawn_from(each)[0](), state)]
        for each, state in drawn:
            drawn_from(each)[1](state)
        return bool(drawn)


@contextlib.contextmanager
def undone(roots: list[Any]) -> Iterator[None]:
    """While other threads run, their changes cannot be told from those of the pass, so nothing is put back."""
    if not is_alone():
        yield
        return
    shared = Shared([*roots, random.random.__self__, np.random.random.__self__])  # type: ignore[attr-defined]
    try:
        for slot, value in shared.slots:
            if is_stream(type(value)):
                write(slot, Trap())
        yield
    finally:
        has_drawn = shared.put_back()
    if has_drawn:
        raise NoReference(DRAWS)
