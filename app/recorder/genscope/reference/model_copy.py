"""A copy of a model that shares its weights and nothing that a step changes, so that running it harms nobody."""

import copy
import functools
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ..observe import anatomy
from ..observe.compiled import is_compilers
from ..observe.taps import ObjectTap, without_taps
from ..process import VERSIONED

HOOKS = ("_forward_hooks", "_forward_pre_hooks")
MOST_DEPTH = 4
MOST_ITEMS = 4096
MOST_CLONED = 1 << 24  # values of a tensor that is not all zeros; a larger one is taken for weights

Place = tuple[str, str]  # a module's name, and an attribute of it
MISSING = object()


class NoReference(Exception):
    """There can be no reference, for this reason."""


def is_plain_object(value: Any) -> bool:
    return hasattr(value, "__dict__") and not callable(value) and not isinstance(value, Tensor | type(torch))


def frozen(value: Any, thaws: bool = False, depth: int = 0) -> Any:
    """A copy as it is now. Zeros take no memory in it, unless it `thaws` an earlier copy for use."""
    if isinstance(value, Tensor):
        if isinstance(value, nn.Parameter) or value.is_meta or value.layout != torch.strided:
            return value
        if not thaws and not value.any():
            return value.new_zeros(()).expand(value.shape)
        is_zeros = value.dim() > 0 and not any(value.stride())
        return (
            value.detach().clone(memory_format=torch.contiguous_format)
            if is_zeros or value.numel() <= MOST_CLONED
            else value
        )
    if depth == MOST_DEPTH:
        return value
    if type(value) in (list, tuple) and len(value) <= MOST_ITEMS:
        return type(value)(frozen(each, thaws, depth + 1) for each in value)
    if type(value) is dict and len(value) <= MOST_ITEMS:
        return {key: frozen(each, thaws, depth + 1) for key, each in value.items()}
    if is_plain_object(value) and not any("__new__" in vars(base) for base in type(value).__mro__[:-1]):
        made = object.__new__(type(value))
        vars(made).update({key: frozen(each, thaws, depth + 1) for key, each in vars(value).items()})
        return made
    return value


def is_as_frozen(value: Any, then: Any) -> bool:
    if value is then:
        return True
    if isinstance(value, Tensor) and isinstance(then, Tensor):
        is_alike = (value.shape, value.dtype, value.device) == (then.shape, then.dtype, then.device)
        return is_alike and (torch.equal(value, then) or bool(((value == then) | (value != value)).all()))
    if type(value) is not type(then):
        return False
    if type(value) in (list, tuple):
        return len(value) == len(then) and all(map(is_as_frozen, value, then))
    if type(value) is dict or is_plain_object(value):
        ours, theirs = (value, then) if type(value) is dict else (vars(value), vars(then))
        return ours.keys() == theirs.keys() and all(is_as_frozen(each, theirs[key]) for key, each in ours.items())
    return isinstance(value, int | float | str) and value == then


def attributes(root: nn.Module) -> dict[Place, Any]:
    return {
        (name, key): value
        for name, part in anatomy.parts_of(root)
        for key, value in anatomy.attributes_of(part).items()
    }


def is_programs(hook: Any) -> bool:
    """A library's hooks are part of the model. The program's own may count, print or collect."""
    hook = hook.func if isinstance(hook, functools.partial) else hook
    return str(getattr(hook, "__module__", "")).partition(".")[0] not in VERSIONED


@dataclass
class ModelCopy:
    root: nn.Module
    copies: dict[int, Any]  # by the id of the original
    left_out_hooks: bool = False

    def copy_of(self, value: Any, depth: int = 0) -> Any:
        value = without_taps(value) if isinstance(value, ObjectTap) else value
        kind = type(value)
        if id(value) in self.copies:
            return self.copies[id(value)]
        if isinstance(value, nn.Module) and not isinstance(value, torch.jit.ScriptModule):
            return self._copy_module(value)
        if depth == MOST_DEPTH:
            return value
        if kind in (list, tuple) and len(value) <= MOST_ITEMS:
            return kind([self.copy_of(each, depth + 1) for each in value])
        if kind is dict and len(value) <= MOST_ITEMS:
            return {key: self.copy_of(each, depth + 1) for key, each in value.items()}
        if kind is MethodType and isinstance(value.__self__, nn.Module):
            return MethodType(value.__func__, self.copy_of(value.__self__))
        if kind is functools.partial:
            return functools.partial(
                *self.copy_of((value.func, *value.args), depth), **self.copy_of(value.keywords, depth)
            )
        # What torch.compile made of a method would run the original.
        if "_torchdynamo_orig_callable" in getattr(value, "__dict__", ()):
            return self.copy_of(value._torchdynamo_orig_callable)
        return self.copy_of(value.__wrapped__) if is_compilers(value) and hasattr(value, "__wrapped__") else value

    def _copy_module(self, module: nn.Module) -> nn.Module:
        made: nn.Module = object.__new__(type(module))
        self.copies[id(module)] = made
        own = vars(made)
        for key, value in list(vars(module).items()):
            if key in HOOKS:
                own[key] = type(value)((number, hook) for number, hook in list(value.items()) if not is_programs(hook))
                self.left_out_hooks |= any(number >= 0 and number not in own[key] for number in list(value))
            elif key in anatomy.TORCHS_OWN and key != "_modules":
                own[key] = copy.copy(value) if key in ("_parameters", "_buffers") else value
            elif key == "_modules":
                own[key] = {name: self.copy_of(child) for name, child in value.items()}
            elif key != "_compiled_call_impl":
                own[key] = value if isinstance(value, int | float | str | None) else self.copy_of(value)
        return made

    def put(self, values: dict[Place, Any]) -> None:
        parts = dict(anatomy.parts_of(self.root))
        for (name, key), value in values.items():
            if name in parts:
                table = parts[name]._buffers if key in parts[name]._buffers else vars(parts[name])
                table.pop(key, None)
                if value is not MISSING:
                    table[key] = value


def copy_model(root: nn.Module, replacements: dict[int, Any]) -> ModelCopy:
    model_copy = ModelCopy(root, dict(replacements))
    model_copy.root = model_copy.copy_of(root)
    return model_copy


@dataclass
class Snapshot:
    """A model's attributes before one step."""

    values: dict[Place, Any]
    copies: dict[Place, Any]
    was_set: bool  # by the program since the last step, among those that steps leave alone


class Changes:
    """Learns which attributes a model's steps change, such as a cache inside it, and what each held before any did."""

    def __init__(self) -> None:
        self.initial: dict[Place, Any] = {}
        self._settled: dict[Place, Any] = {}  # the others, as the last step left them
        self._steps_to_compare = 0

    def before_step(self, stack: nn.Module, is_thorough: bool) -> Snapshot:
        values = attributes(stack)
        others = {place: value for place, value in values.items() if place not in self.initial}
        was_set = others.keys() != self._settled.keys() or not all(
            value is self._settled[place] or (isinstance(value, int | float | str) and value == self._settled[place])
            for place, value in others.items()
        )
        self._settled = others
        # A change in place shows only against a copy. A prefill and one decode step make all the kinds that there are.
        self._steps_to_compare = 2 if was_set else self._steps_to_compare
        is_compared = is_thorough and self._steps_to_compare > 0
        copies = {place: frozen(value) for place, value in others.items() if is_compared and place[1] != "config"}
        return Snapshot(values, copies, was_set)

    def after_step(self, stack: nn.Module, before: Snapshot) -> None:
        self._steps_to_compare -= 1
        for place, value in attributes(stack).items():
            then = before.copies.get(place, before.values.get(place, MISSING))
            if place in self.initial:
                self._follow_size(place, before.values.get(place), value)
            elif not is_as_frozen(value, then) and not callable(value):
                self.initial[place] = then
                self._settled.pop(place, None)
            else:
                self._settled[place] = value

    def _follow_size(self, place: Place, before: Any, after: Any) -> None:
        """The program may have made itself a buffer of another size."""
        initial = self.initial[place]
        if after is before and isinstance(after, Tensor) and getattr(initial, "shape", None) not in (None, after.shape):
            self.initial[place] = after.new_zeros(()).expand(after.shape)
