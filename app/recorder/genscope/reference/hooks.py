"""Sees what the program's hooks change in a step, so that a pass can make the same change without calling them."""

import contextlib
import functools
import hashlib
import re
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from ..base.errors import Remarks
from ..capture.model.inputs import is_cache_name
from ..capture.tensors import local
from .model_copy import HOOKS, SCALARS, is_programs

UNFIT = "a hook changes the model's {} in a way that cannot be reproduced for a whole sequence"
MOST_BYTES = 1 << 28


@dataclass(frozen=True)
class Site:
    """A tensor that enters or leaves a module."""

    module: int  # the id of the program's own
    is_input: bool
    call: int  # of that module, within the step
    name: str | int  # of the argument, or its place among the outputs


@dataclass(eq=False)
class Deltas:
    """What hooks added in one step: by site, the axis of the positions, and the change as [rows, fed, ...]."""

    by_site: dict[Site, tuple[int, Tensor]] = field(default_factory=dict)
    doubt: str = ""
    seconds: float = 0

    def size(self) -> int:
        return sum(delta.nbytes for _, delta in self.by_site.values())

    def release(self) -> None:
        self.by_site, self.doubt = {}, "the program's hooks changed more data than genscope can keep"

    def digest(self, row: int, index: int) -> bytes:
        digest = hashlib.sha256(repr(list(self.by_site)).encode())
        for _, delta in self.by_site.values():
            digest.update(delta[row, index].numpy().tobytes())
        return digest.digest()


Change = tuple[Deltas, int, int]  # with a row, and a place in it


def inputs_of(args: Any, kwargs: dict[str, Any]) -> dict[str | int, Any]:
    return dict[str | int, Any](enumerate(args if type(args) is tuple else (args,))) | kwargs


def outputs_of(output: Any) -> dict[str | int, Any]:
    return dict(enumerate(tree_flatten(output)[0]))


def is_same(before: Any, after: Any) -> bool:
    if isinstance(before, Tensor) and isinstance(after, Tensor):
        is_alike = (before.shape, before.device) == (after.shape, after.device)
        return is_alike and (before.is_meta or bool(((before == after) | (before != before)).all()))
    if type(before) in (tuple, list) and type(after) is type(before):
        return len(before) == len(after) and all(map(is_same, before, after))
    return before is after or (type(before) in SCALARS and type(after) is type(before) and before == after)


class HookWatch:
    """Of one step."""

    def __init__(self, rows: int, fed: int) -> None:
        self.deltas, self._size = Deltas(), (rows, fed)
        self._thread: int | None = threading.get_ident()
        self._calls: Counter[int] = Counter()  # by hook

    def _add(self, site: Site, before: Any, after: Any) -> bool:
        """Whether it is a change of a vector at each position."""
        if not (isinstance(before, Tensor) and isinstance(after, Tensor) and before.is_floating_point()):
            return False
        axes = [axis for axis in range(1, before.dim() - 1) if (len(before), before.shape[axis]) == self._size]
        if before.shape != after.shape or len(axes) != 1 or re.search("mask|pos", str(site.name)):
            return False
        delta = (after.to("cpu", torch.float32) - before.to("cpu", torch.float32)).movedim(axes[0], 1)
        earlier = self.deltas.by_site.get(site, (0, 0))[1]
        self.deltas.by_site[site] = axes[0], delta + earlier
        return bool(delta.isfinite().all()) and self.deltas.size() <= MOST_BYTES

    def _compare(self, module: nn.Module, is_input: bool, call: int, before: dict[Any, Any], after: Any) -> None:
        for name in before.keys() | after.keys():
            old, new = (
                local(each) if isinstance(each, Tensor) else each for each in (before.get(name), after.get(name))
            )
            if not is_same(old, new) and not self._add(Site(id(module), is_input, call, name), old, new):
                self.deltas.by_site, self.deltas.doubt = {}, UNFIT.format(type(module).__name__)
                return

    def _around(self, hook: Callable[..., Any], number: int, is_input: bool, module: nn.Module, *given: Any) -> Any:
        if threading.get_ident() != self._thread or self.deltas.doubt:
            return hook(module, *given)

        def values_in(held: tuple[Any, ...]) -> dict[str | int, Any]:
            return inputs_of(held[0], held[1] if len(held) > 1 else {}) if is_input else outputs_of(held[-1])

        remarks, began, before = Remarks(), time.perf_counter(), {}
        call, self._calls[number] = self._calls[number], self._calls[number] + 1
        with remarks:
            for name, each in values_in(given).items():
                before[name] = (
                    local(each).clone() if isinstance(each, Tensor) and not is_cache_name(str(name)) else each
                )
        self.deltas.seconds += time.perf_counter() - began
        result = hook(module, *given)
        began = time.perf_counter()
        with remarks:
            held = given if result is None else tuple(result) if is_input and len(given) > 1 else (result,)
            self._compare(module, is_input, call, before, values_in(held))
        if remarks.notes:
            self.deltas.doubt = UNFIT.format(type(module).__name__)
        self.deltas.seconds += time.perf_counter() - began
        return result

    @contextlib.contextmanager
    def on(self, modules: list[nn.Module]) -> Iterator[None]:
        tables = [(vars(module)[name], name == HOOKS[1]) for module in modules for name in HOOKS]
        hooks = [(table, number, hook, is_input) for table, is_input in tables for number, hook in list(table.items())]
        hooks = [each for each in hooks if each[1] >= 0 and is_programs(each[2])]
        try:
            for table, number, hook, is_input in hooks:
                table[number] = functools.partial(self._around, hook, number, is_input)
            yield
        finally:
            self._thread = None
            for table, number, _, _ in hooks:
                # Another thread's watch may lie on top, and then takes this one off with its own.
                while getattr(watch_of(table.get(number)), "_thread", 0) is None:
                    table[number] = table[number].args[0]


def watch_of(hook: Any) -> HookWatch | None:
    owner = getattr(hook.func, "__self__", None) if type(hook) is functools.partial else None
    return owner if isinstance(owner, HookWatch) else None


class Replay:
    """Adds to one line of a pass what the hooks added at each of its positions."""

    def __init__(self, changes: list[Change | None], line: int, places: Callable[[int], list[int]]) -> None:
        self._line, self._places, self._count = line, places, len(changes)
        self._by_site: dict[Site, tuple[int, list[int], list[Tensor]]] = {}
        self._calls: Counter[tuple[int, bool]] = Counter()
        self._doubt = ""
        for position, (deltas, row, index) in [(at, each) for at, each in enumerate(changes) if each is not None]:
            self._doubt = self._doubt or deltas.doubt
            for site, (axis, delta) in deltas.by_site.items():
                _, positions, rows = self._by_site.setdefault(site, (axis, [], []))
                positions.append(position)
                rows.append(delta[row, index])

    @property
    def doubt(self) -> str:
        """Once the pass has ended."""
        return self._doubt or (UNFIT.format("activations") if self._by_site else "")

    def add_to(self, copies: dict[int, nn.Module]) -> None:
        """`copies` are the pass's modules, by the ids of the program's."""
        for key in {site.module for site in self._by_site} & copies.keys():
            module = copies[key]
            module._forward_hooks[-3] = functools.partial(self._after, key)
            module._forward_pre_hooks[-3] = functools.partial(self._before, key)
            module._forward_pre_hooks_with_kwargs[-3] = True

    def _changed(self, key: int, is_input: bool, values: dict[str | int, Any]) -> dict[str | int, Any]:
        call, self._calls[key, is_input] = self._calls[key, is_input], self._calls[key, is_input] + 1
        for name, value in values.items():
            if (found := self._by_site.get(site := Site(key, is_input, call, name))) is None:
                continue
            axis, positions, rows = found
            if not isinstance(value, Tensor) or value.dim() <= axis + 1:
                continue
            places, changed = self._places(value.shape[axis]), value.to(torch.float32, copy=True)
            line = changed.movedim(axis, 1)[self._line]
            if len(places) == self._count and {each.shape for each in rows} == {line.shape[1:]}:
                line[[places[each] for each in positions]] += torch.stack(rows).to(line.device)
                values[name] = changed.to(value.dtype)
                del self._by_site[site]
        return values

    def _before(self, key: int, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        values = self._changed(key, True, inputs_of(args, kwargs))
        return tuple(values[index] for index in range(len(args))), {name: values[name] for name in kwargs}

    def _after(self, key: int, module: nn.Module, args: Any, output: Any) -> Any:
        return tree_unflatten(self._changed(key, False, outputs_of(output)).values(), tree_flatten(output)[1])
