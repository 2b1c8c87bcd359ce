"""A copy of a model and of all that it holds, which shares only its tensors and what cannot change."""

import argparse
import collections
import enum
import functools
import sys
import weakref
from collections.abc import Callable
from types import BuiltinMethodType, CellType, FunctionType, MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..base.errors import attempt
from ..base.libraries import PACKAGES
from ..capture.model import anatomy
from ..capture.model.compiled import is_compilers, untapped
from ..capture.taps.reachable import is_module_globals
from .undo import CONTAINERS, Trap, base_of, is_mock, is_stream, patches_in

HOOKS = ("_forward_hooks", "_forward_pre_hooks")
SCALARS = frozenset({bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, torch.Size})
# Past these limits an object is shared, and only the fence and the guard stand between it and a pass.
MOST_DEPTH = 24
MOST_OBJECTS = 1 << 16
MOST_ITEMS = 4096  # of a container whose items are copied too


def is_programs(hook: Any) -> bool:
    """A library's hooks are part of the model. The program's own may count, print or collect."""
    hook = hook.func if isinstance(hook, functools.partial) else hook
    return str(getattr(hook, "__module__", "")).partition(".")[0] not in PACKAGES


def own_space(value: Any) -> dict[str, Any]:
    """Its `__dict__`, without running any code of its class, or the fence's."""
    space: dict[str, Any] = object.__getattribute__(value, "__dict__") if type(value).__dictoffset__ else {}
    return space


@functools.lru_cache(maxsize=1024)
def is_shared(kind: Any) -> bool:
    """A tensor, a constant, or an object such as a lock or a file, of which a second would do harm."""
    if issubclass(kind, Tensor | type | type(sys) | enum.Enum | torch.jit.ScriptModule) or hasattr(kind, "__del__"):
        return True
    package = str(kind.__module__).partition(".")[0]
    is_system = package in sys.stdlib_module_names and not is_mock(kind)
    return package == "genscope" or (is_system and kind not in (SimpleNamespace, argparse.Namespace))


@functools.lru_cache(maxsize=1024)
def slots_of(kind: Any) -> dict[str, Any]:
    declared = [each for base in kind.__mro__ if "__slots__" in vars(base) for each in vars(base).items()]
    return {name: slot for name, slot in declared if type(slot) is MemberDescriptorType}


def state_of(value: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its attributes and its slots. A class may say that some must not go with a copy."""
    kind: Any = type(value)
    if getattr(kind, "__getstate__", None) is not getattr(object, "__getstate__", None):
        state = None if hasattr(kind, "__setstate__") else attempt(value.__getstate__)
        if type(state) is tuple and len(state) == 2 and slots_of(kind):
            return state[0] or {}, state[1]
    filled = {name: attempt(lambda: [slot.__get__(value)]) for name, slot in slots_of(kind).items()}  # noqa: B023 (it is called at once)
    return own_space(value), {name: each[0] for name, each in filled.items() if each}


class ModelCopy:
    """The program's hooks are left out."""

    def __init__(self, root: nn.Module, replacements: dict[int, Any]) -> None:
        self.copies = dict(replacements)  # by the id of the original
        self.originals: list[nn.Module] = []
        self.left_out_hooks = False
        self._met: list[Any] = []  # so that no id is used again
        self._shared: dict[int, Any] = {}
        self._depth = 0
        self.root: nn.Module = self.copy_of(root)

    def release(self) -> None:
        """It then holds nothing of the original but its tensors."""
        self.copies, self.originals, self._met, self._shared = {}, [], [], {}

    def shared(self) -> list[Any]:
        """The objects that it has in common with the original, and the code, which leads to globals."""
        kinds = {base for kind in set(map(type, self._met)) for base in kind.__mro__}
        functions = [each for each in self.copies.values() if type(each) is FunctionType]
        return [*self._shared.values(), *kinds, *functions, *patches_in(kinds)]

    def copy_of(self, value: Any) -> Any:
        if type(value) in SCALARS:
            return value
        if (made := self._copy_of(value := untapped(value))) is value:
            self._shared[id(value)] = value
        return made

    def _copy_of(self, value: Any) -> Any:
        if id(value) in self.copies:
            return self.copies[id(value)]
        kind = type(value)
        if issubclass(kind, nn.Module) and not issubclass(kind, torch.jit.ScriptModule):
            return self._copy_module(value)
        if self._depth >= MOST_DEPTH or len(self._met) >= MOST_OBJECTS + 16 * len(self.originals):
            return value
        try:
            self._depth += 1
            return self._copy_other(value, kind)
        finally:
            self._depth -= 1

    def _note(self, original: Any, made: Any) -> Any:
        self._met.append(original)
        self.copies[id(original)] = made
        return made

    def _copy_other(self, value: Any, kind: Any) -> Any:
        if issubclass(kind, CONTAINERS):
            return self._copy_container(value, kind)
        if issubclass(kind, tuple):
            items = list(map(self.copy_of, value)) if len(value) <= MOST_ITEMS else value
            is_same = all(ours is theirs for ours, theirs in zip(items, value, strict=True))
            return value if is_same else attempt(lambda: tuple.__new__(kind, items)) or value
        if kind is np.ndarray:
            made = value.copy() if value.size <= MOST_ITEMS else value.view()
            made.flags.writeable = value.size <= MOST_ITEMS
            return self._note(value, made)
        if kind is weakref.ref and (target := value()) is not None:
            return weakref.ref(self.copy_of(target))
        if (copy_callable := CALLABLES.get(kind)) is not None:
            return copy_callable(self, value)
        if is_stream(kind):
            return Trap()
        return value if is_shared(kind) else self._copy_object(value, kind)

    def _fill(self, made: Any, space: dict[str, Any]) -> None:
        if space:
            own = self._note(space, own_space(made))
            own.update({name: self.copy_of(each) for name, each in list(space.items())})

    def _copy_container(self, value: Any, kind: Any) -> Any:
        base = base_of(kind)
        if is_module_globals(value) or hasattr(kind, "__del__"):
            return value
        if (made := attempt(lambda: base.__new__(kind))) is None:
            return value
        self._note(value, made)
        copy_of = self.copy_of if base.__len__(value) <= MOST_ITEMS else lambda each: each

        def key_of(key: Any) -> Any:
            return copy_of(key) if issubclass(type(key), nn.Module) else key

        if issubclass(base, dict):
            for key, each in list(base.items(value)):
                base.__setitem__(made, key_of(key), copy_of(each))
        else:
            items = list(map(key_of if base is set else copy_of, list(base.__iter__(value))))
            base.__init__(made, items, *([value.maxlen] if base is collections.deque else []))
        if issubclass(kind, collections.defaultdict):
            made.default_factory = value.default_factory
        self._fill(made, own_space(value))
        return made

    def _copy_object(self, value: Any, kind: Any) -> Any:
        space, slots = state_of(value)
        # One that holds nothing may be known by its identity, and one of a class in C cannot be made.
        made: list[Any] | None = attempt(lambda: [object.__new__(kind)]) if space or slots else None
        if made is None:
            return value
        self._fill(self._note(value, made[0]), space)
        for name, each in slots.items():
            slots_of(kind)[name].__set__(made[0], self.copy_of(each))
        return made[0]

    def _copy_method(self, method: Any) -> Any:
        if type(method) is MethodType:
            return MethodType(self.copy_of(method.__func__), self.copy_of(method.__self__))
        owner = self.copy_of(method.__self__)
        return method if owner is method.__self__ else getattr(owner, method.__name__)

    def _copy_partial(self, partial: Any) -> Any:
        made = functools.partial(
            self.copy_of(partial.func), *self.copy_of(partial.args), **self.copy_of(partial.keywords)
        )
        self._fill(self._note(partial, made), vars(partial))
        return made

    def _copy_function(self, function: Any) -> Any:
        # What torch.compile made of a method would run the original.
        inner = vars(function).get("_torchdynamo_orig_callable")
        if inner is not None or (is_compilers(function) and (inner := vars(function).get("__wrapped__")) is not None):
            return self.copy_of(inner)
        if not (function.__closure__ or function.__defaults__ or function.__kwdefaults__):
            return function
        fresh = [cell for cell in function.__closure__ or () if id(cell) not in self.copies]
        for cell in fresh:
            self._note(cell, CellType())
        cells = tuple(self.copies[id(cell)] for cell in function.__closure__ or ())
        made = self._note(function, FunctionType(function.__code__, function.__globals__, closure=cells))
        for cell in fresh:
            for content in attempt(lambda: [cell.cell_contents]) or ():  # noqa: B023 (it is called at once)
                self.copies[id(cell)].cell_contents = self.copy_of(content)
        made.__name__, made.__qualname__, made.__module__ = (
            function.__name__,
            function.__qualname__,
            function.__module__,
        )
        self._fill(made, vars(function))
        made.__defaults__, made.__kwdefaults__ = map(self.copy_of, (function.__defaults__, function.__kwdefaults__))
        return made

    def _copy_module(self, module: nn.Module) -> nn.Module:
        made: nn.Module = self._note(module, object.__new__(type(module)))
        self.originals.append(module)
        space = own_space(module)
        own, depth = self._note(space, own_space(made)), self._depth
        try:
            self._depth = 0
            for key, value in list(space.items()):
                if type(value) in SCALARS:
                    own[key] = value
                elif key in HOOKS:
                    hooks = [each for each in list(value.items()) if each[0] >= 0]
                    own[key] = type(value)((at, self.copy_of(hook)) for at, hook in hooks if not is_programs(hook))
                    self.left_out_hooks |= len(own[key]) < len(hooks)
                elif key == "_modules":
                    own[key] = {name: self.copy_of(child) for name, child in value.items()}
                elif key in anatomy.TORCHS_OWN:
                    is_table = issubclass(type(value), dict | set)
                    own[key] = value if not is_table else type(value)() if "backward" in key else value.copy()
                elif key != "_compiled_call_impl":
                    own[key] = self.copy_of(value)
        finally:
            self._depth = depth
        return made


CALLABLES: dict[type, Callable[[ModelCopy, Any], Any]] = {
    MethodType: ModelCopy._copy_method,
    BuiltinMethodType: ModelCopy._copy_method,
    functools.partial: ModelCopy._copy_partial,
    FunctionType: ModelCopy._copy_function,
}
