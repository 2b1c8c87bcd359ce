"""Finds the variables and objects that a function or a model can reach, without running any of the program's code."""

import threading
from argparse import Namespace
from collections.abc import Iterator
from contextvars import ContextVar
from types import CellType, SimpleNamespace
from typing import Any

from torch import nn

from .code import Slot, function_in, is_programs, slots_named_by

MOST_DEPTH = 4
MOST_ITEMS = 64
EMPTY = object()


def read(slot: Slot) -> Any:
    holder, key = slot
    try:
        if isinstance(holder, CellType | ContextVar):
            return holder.cell_contents if isinstance(holder, CellType) else holder.get()
        return vars(holder)[key] if isinstance(holder, type) else holder[key]
    except (LookupError, ValueError):
        return EMPTY


def write(slot: Slot, value: Any) -> None:
    holder, key = slot
    if isinstance(holder, CellType):
        holder.cell_contents = value
    elif isinstance(holder, ContextVar):
        holder.set(value)
    elif isinstance(holder, type):
        setattr(holder, key, value)
    else:
        holder[key] = value


def is_module_globals(value: Any) -> bool:
    return issubclass(type(value), dict) and dict.__contains__(value, "__builtins__")


def is_record(value: Any) -> bool:
    """An object that holds the program's own variables."""
    kind = type(value)
    return kind in (SimpleNamespace, Namespace, threading.local) or (
        is_programs(kind.__module__) and (kind.__dictoffset__ != 0 or issubclass(kind, threading.local))
    )


def slots_in(name: str, value: Any) -> Iterator[tuple[str, Slot]]:
    """Those that lie directly in it, each with its name."""
    kind = type(value)
    if (function := function_in(value)) is not None:
        yield from slots_named_by(function)
        if kind.__name__ == "method":
            yield name, ([value.__self__], 0)
    elif kind is ContextVar:
        yield name, (value, None)
    elif issubclass(kind, dict) and len(value) <= MOST_ITEMS:
        yield from ((f"{name}[{key!r}]", (value, key)) for key in list(value) if type(key) in (str, int))
    elif kind in (list, tuple) and len(value) <= MOST_ITEMS:
        yield from ((f"{name}[{index}]", (value, index)) for index in range(len(value)))
    elif issubclass(kind, type):
        own = [each for each in list(vars(value)) if not each.startswith("__") or each == "__call__"]
        yield from ((f"{value.__name__}.{each}", (value, each)) for each in own if is_programs(value.__module__))
    elif not issubclass(kind, nn.Module) and is_record(value):
        yield from ((f"{name}.{each}", (vars(value), each)) for each in list(vars(value))[:MOST_ITEMS])
        yield name, ([kind], 0)


def reachable_from(roots: list[tuple[str, Any]]) -> Iterator[tuple[str, Slot, Any]]:
    """Each slot with its name and its value, the nearest first. It does not look inside a torch module."""
    seen: dict[int, Any] = {}
    for _ in range(MOST_DEPTH + 1):
        fresh = [(name, seen.setdefault(id(value), value)) for name, value in roots if id(value) not in seen]
        found = [(name, slot, read(slot)) for each in fresh for name, slot in slots_in(*each)]
        yield from (each for each in found if each[2] is not EMPTY)
        roots = [(name, value) for name, _, value in found]
