"""The variables outside a model that its own code reads, such as a position that a small engine keeps in a global."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..observe import anatomy
from ..observe.code import Slot, function_in, is_programs
from ..observe.reachable import EMPTY, is_record, reachable_from, read, write
from .refusal import NoReference

MOST_VALUES = 1 << 12  # of a tensor; a larger one is taken for weights or a cache
SCALARS = (bool, int, float, str, type(None))


def is_array(value: Any) -> bool:
    if type(value) is np.ndarray:
        return bool(value.size <= MOST_VALUES)
    return (
        type(value) is Tensor and value.layout == torch.strided and not value.is_meta and value.numel() <= MOST_VALUES
    )


def copy_of(value: Any) -> Any:
    return value if not is_array(value) else value.copy() if type(value) is np.ndarray else value.detach().clone()


def is_same(value: Any, then: Any) -> bool:
    if is_array(value) and is_array(then):
        is_alike = type(value) is type(then) and (value.shape, value.dtype) == (then.shape, then.dtype)
        return is_alike and bool(((value == then) | (value != value)).all())
    return value is then or (type(value) in SCALARS and type(value) is type(then) and value == then)


def is_global(slot: Slot) -> bool:
    return isinstance(slot[0], type) or (type(slot[0]) is dict and "__builtins__" in slot[0])


def is_alone() -> bool:
    """Whether no other thread of the program's can add to a list while a pass runs. Libraries' daemons do not."""
    others = [each for each in threading.enumerate() if each is not threading.current_thread() and each.is_alive()]
    return all(each.daemon and not function_in(getattr(each, "_target", None) or each.run) for each in others)


@dataclass
class Variable:
    name: str
    slot: Slot
    value: Any

    def is_setting(self) -> bool:
        """A count or a flag is the loop's bookkeeping, and a fraction or a word may be a deliberate change."""
        values = (self.value, read(self.slot))
        return any(type(each) in (float, str) or (type(each) is Tensor and each.is_floating_point()) for each in values)


class Surroundings:
    """As they stood before a sequence's first step, which is how a pass over that sequence must find them."""

    def __init__(self, root: nn.Module, fed: int) -> None:
        self.fed = fed  # by that step
        parts = [part for _, part in anatomy.parts_of(root)]
        kinds = {
            base for kind in set(map(type, parts)) for base in kind.__mro__ if not base.__module__.startswith("torch")
        }
        roots: list[tuple[str, Any]] = [("", kind) for kind in kinds if is_programs(kind.__module__)]
        roots += [("", vars(kind)["forward"]) for kind in kinds if function_in(vars(kind).get("forward"))]
        own = [part for part in parts if is_programs(type(part).__module__) or "forward" in vars(part)]
        held = [(f"self.{name}", each) for part in own for name, each in anatomy.attributes_of(part).items()]
        reached = list(reachable_from(roots + held))
        # What its code reaches by name, a copy of the model must share with it.
        named = roots + [(name, value) for name, slot, value in reached if is_global(slot)]
        outer = [*(value for _, value in named), *(value for _, _, value in reachable_from(named))]
        self.shared = {id(each): each for each in outer if type(each) in (list, dict, set) or is_record(each)}
        self.shared = {key: each for key, each in self.shared.items() if not isinstance(each, nn.Module)}
        self._variables = [
            Variable(name, slot, copy_of(value))
            for name, slot, value in reached
            if type(slot[0]) is not tuple
            and not isinstance(value, nn.Module)
            and (type(value) in (*SCALARS, dict) or is_array(value) or is_record(value))
        ]

    def changed(self) -> list[Variable]:
        return [
            each for each in self._variables if (now := read(each.slot)) is not EMPTY and not is_same(now, each.value)
        ]

    def is_like(self, other: "Surroundings") -> bool:
        pairs = zip(self._variables, other._variables, strict=False)
        return len(self._variables) == len(other._variables) and all(is_same(a.value, b.value) for a, b in pairs)

    def twins_in(self, copies: dict[int, Any]) -> dict[int, Any]:
        """Of those of a model's copy, the ones that hold a variable."""
        holders = {id(each.slot[0]) for each in self._variables}
        return {key: copies[key] for key in holders & copies.keys() if key not in self.shared}

    @contextlib.contextmanager
    def set_back(self, twins: dict[int, Any], is_back: bool, must_be_alone: bool) -> Iterator[None]:
        """In the copy's own holder if it has one. Whatever a pass does to the program's is undone."""
        changed, can_undo = self.changed(), is_alone()
        shared = [each for each in changed if id(each.slot[0]) not in twins]
        if shared and must_be_alone and not can_undo:
            raise NoReference(f"the model uses {shared[0].name}, which a pass cannot set while other threads run")
        held = [(each.slot, read(each.slot)) for each in (self._variables if can_undo else shared)]
        contents = [
            (each, each.copy()) for each in self.shared.values() if can_undo and type(each) in (list, dict, set)
        ]
        try:
            for each in changed:
                slot = twins.get(id(each.slot[0]), each.slot[0]), each.slot[1]
                write(slot, copy_of(each.value if is_back else read(each.slot)))
            yield
        finally:
            for container, content in contents:
                if len(container) != len(content):
                    container.clear()
                    (container.extend if type(container) is list else container.update)(content)
            for slot, value in held:
                if value is not EMPTY and read(slot) is not value:
                    write(slot, value)
