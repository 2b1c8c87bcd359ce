"""The variables outside a model that its own code reads, such as a position that a loop keeps in a global."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..capture.model import anatomy
from ..capture.taps.code import Slot, function_in, is_programs
from ..capture.taps.reachable import EMPTY, is_module_globals, is_record, reachable_from, read, write
from .arguments import is_loops
from .refusal import NoReference
from .undo import CONTAINERS, is_alone

MOST_VALUES = 1 << 12  # of a tensor; a larger one is taken for weights or a cache
SCALARS = (bool, int, float, str, type(None))


def is_array(value: Any) -> bool:
    if type(value) is np.ndarray:
        return bool(value.size <= MOST_VALUES)
    return (
        type(value) is Tensor and value.layout == torch.strided and not value.is_meta and value.numel() <= MOST_VALUES
    )


def copy_of(value: Any) -> Any:
    if type(value) is Tensor and is_array(value):
        return value.detach().clone()
    return value.copy() if type(value) is set or is_array(value) else value


def is_same(value: Any, then: Any) -> bool:
    if is_array(value) and is_array(then):
        is_alike = type(value) is type(then) and (value.shape, value.dtype) == (then.shape, then.dtype)
        return is_alike and bool(((value == then) | (value != value)).all())
    return value is then or (type(value) in (*SCALARS, set) and type(value) is type(then) and value == then)


def is_global(slot: Slot) -> bool:
    return isinstance(slot[0], type) or is_module_globals(slot[0])


@dataclass
class Variable:
    name: str
    slot: Slot
    value: Any
    other: Any = EMPTY  # the first other value that a step found in it
    is_late: bool = False  # the step after the first still found it as it was

    def is_changed(self) -> bool:
        return (now := read(self.slot)) is not EMPTY and not is_same(now, self.value)

    def changed_to(self) -> Any:
        return read(self.slot) if self.is_changed() else self.other

    def is_setting(self) -> bool:
        """A fraction or a word may be meant. A count or a flag that keeps the loop's books moves at once."""
        values = (self.value, self.changed_to())
        if any(type(each) in (float, str) or (type(each) is Tensor and each.is_floating_point()) for each in values):
            return True
        return self.is_late and not is_loops(self.name.lower())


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
        outer = [*named, *((name, value) for name, _, value in reachable_from(named))]
        self.shared = {id(each): each for _, each in outer if type(each) in (list, dict, set) or is_record(each)}
        self.shared = {key: each for key, each in self.shared.items() if not isinstance(each, nn.Module)}
        self._lengths = [(name, each, len(each)) for name, each in outer if issubclass(type(each), CONTAINERS)]
        self._steps = 0
        self._variables = [
            Variable(name, slot, copy_of(value))
            for name, slot, value in reached
            if type(slot[0]) is not tuple
            and not isinstance(value, nn.Module)
            and (type(value) in (*SCALARS, dict, set) or is_array(value) or is_record(value))
        ]

    def before_later_step(self) -> None:
        """A value may be set for a few steps, and be back by the time of the pass."""
        self._steps += 1
        for each in self._variables:
            if each.other is EMPTY and each.is_changed():
                each.other, each.is_late = copy_of(read(each.slot)), self._steps > 1

    def changed(self) -> list[Variable]:
        return [each for each in self._variables if each.other is not EMPTY or each.is_changed()]

    def is_like(self, other: "Surroundings") -> bool:
        pairs = zip(self._variables, other._variables, strict=False)
        return len(self._variables) == len(other._variables) and all(is_same(a.value, b.value) for a, b in pairs)

    def twins_in(self, copies: dict[int, Any]) -> dict[int, Any]:
        """Of those of a model's copy, the ones that hold a variable."""
        holders = {id(each.slot[0]) for each in self._variables}
        return {key: copies[key] for key in holders & copies.keys() if key not in self.shared}

    @contextlib.contextmanager
    def set_back(self, twins: dict[int, Any], is_back: bool, must_be_alone: bool) -> Iterator[None]:
        """In the copy's own holder if it has one."""
        changed = self.changed()
        shared = [each for each in changed if id(each.slot[0]) not in twins]
        moved = [each.name for each in shared] + [name for name, each, length in self._lengths if len(each) != length]
        if moved and must_be_alone and not is_alone():
            raise NoReference(f"the model uses {moved[0]}, which the reference cannot set while other threads run")
        held = [(each.slot, read(each.slot)) for each in shared]
        try:
            for each in changed:
                slot = twins.get(id(each.slot[0]), each.slot[0]), each.slot[1]
                write(slot, copy_of(each.value if is_back else each.changed_to()))
            yield
        finally:
            for slot, value in held:
                if value is not EMPTY and read(slot) is not value:
                    write(slot, value)
