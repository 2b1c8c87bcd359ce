"""Follows a model's call through its modules and operations, and keeps what each gave."""

import sys
import threading
import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn

from ..base.errors import Remarks
from ..base.patches import wrapped
from ..base.process import line_above
from ..capture.model import anatomy
from ..capture.model.compiled import COMPILER
from ..capture.operations.graph import is_recorders, plain_name, scalars_of
from ..capture.step.evidence import Step
from ..capture.step.items import Item, Items
from ..capture.taps.modes import Mode
from ..capture.taps.writes import targets_of, tensors_of
from ..capture.tensors import first_tensor, tensors_in
from ..reference.aside import RUNNING
from .call_stack import add_frames, fill_frame, forward_frame, raising_frame

COMPILED = "The program uses torch.compile, which hides what a step computes. Restart it with that turned off."


@dataclass(slots=True)
class Running:
    module: nn.Module
    line: tuple[CodeType, int] | None
    item: Item | None = None
    frame: FrameType | None = None  # of its forward, whose variables outlast the call while this is held


class Following(Mode):
    """For one thread's calls. What comes before a step's beginning, such as a vision tower, is not kept."""

    def __init__(self, wanted: Collection[str], everything: bool, has_stack: bool) -> None:
        super().__init__()
        self.wanted, self.everything, self._has_stack = wanted, everything, has_stack
        self._items: Items | None = None
        self._thread: int | None = None
        self._running: list[Running] = []
        self._names: dict[int, str] = {}
        self._layers: dict[int, int] = {}
        self._last: tuple[weakref.ref[Tensor], Item] | None = None  # the latest result, while nothing has run since
        self._is_in_pass = False

    def on_step(self, step: Step) -> None:
        if step.kept is None or self._thread not in (None, threading.get_ident()):
            return
        step.kept.items = items = Items(self.wanted, self.everything, len(step.model.layers))
        items.rows, items.fed = step.rows, step.fed
        with Remarks():
            if self._has_stack and self.everything:
                add_frames(items, sys._getframe())
        if COMPILER.is_in_use() or step.is_compiled:
            items.remark = COMPILED
            return
        self._names = {id(part): name for name, part in anatomy.parts_of(step.calls[0].module)}
        self._layers = {id(layer): index for index, layer in enumerate(step.model.layers)}
        self._items, self._last = items, None
        self._running = self._running or [Running(step.calls[0].module, None)]
        with Remarks():
            for depth in range(len(self._running)):
                self._enter(depth)
            self._add_inputs(step.arguments)

    def _enter(self, depth: int) -> None:
        assert self._items is not None
        running, parent = self._running[depth], self._running[depth - 1].item if depth else None
        module = running.module
        if depth:
            outer = self._names.get(id(self._running[depth - 1].module), "")
            path = self._names.get(id(module)) or f"{outer}.{type(module).__name__}".lstrip(".")
            running.item = item = self._items.add(path, "module", path.removeprefix(f"{outer}."), parent)
            item.text, item.line, item.module = type(module).__name__, running.line, weakref.ref(module)
            item.layer = self._layers.get(id(module), item.layer)
            if anatomy.is_recurrent(module):
                self._items.last_recurrent = item
        self._items.running = running.item

    def _add_inputs(self, arguments: dict[str, Any]) -> None:
        assert self._items is not None
        for name, value in arguments.items():
            for path, tensor in tensors_in(value, name):
                self._items.hold(self._items.add_within(self._items.running, path, "input"), tensor)

    def _note_frame(self) -> None:
        if self._has_stack and self.everything and (running := self._running[-1]).frame is None:
            running.frame = forward_frame(sys._getframe())

    def _leave(self, running: Running, result: Any) -> None:
        items, item = self._items, running.item
        if items is None or item is None:
            return
        output = first_tensor(result)
        if output is not None and self._last and self._last[0]() is output and item.path not in items.wanted:
            same = self._last[1]
            item.tensor, item.shape, item.axes, item.extremes = same.tensor, same.shape, same.axes, same.extremes
        elif output is not None:
            items.hold(item, output)
        for name, buffer in running.module.named_buffers(recurse=False):
            items.hold(items.add(f"{item.path}.{name}", "buffer", name, item), buffer, [""] * buffer.dim())
        if running.frame is not None:
            fill_frame(items, items.add_within(item, "frame", "frame"), running.frame, 0)
        # The program may be paused before the outermost module returns.
        outermost = self._running[0].frame if self._layers.get(id(running.module)) == len(self._layers) - 1 else None
        if outermost and not any(each.line and each.line[0] is outermost.f_code for each in items.callers()):
            fill_frame(items, items.add("frame of the model", "frame", "", None), outermost, 0)

    def _is_away(self) -> bool:
        return not self.is_on or RUNNING.is_in_pass != self._is_in_pass or threading.get_ident() != self._thread

    def _around_module(self, call: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self._is_away():
            return call(module, *args, **kwargs)
        self._note_frame()
        running = Running(module, line_above(sys._getframe()))
        self._running.append(running)
        try:
            with Remarks():
                if self._items is not None:
                    self._enter(len(self._running) - 1)
                    if id(module) in self._layers and (hidden := first_tensor([*args, *kwargs.values()])) is not None:
                        self._add_inputs({"input": hidden})
            result = call(module, *args, **kwargs)
            with Remarks(), torch._C.DisableTorchFunction():
                self._leave(running, result)
            return result
        finally:
            self._running.pop()
            if self._items is not None:
                self._items.running = self._running[-1].item

    def _add_operation(self, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        assert self._items is not None
        self._note_frame()
        written = tensors_of(targets_of(func, name, args, kwargs))
        # A call such as `contiguous` may give back what it was given.
        made = written or [each for each in tensors_of([result]) if not args or each is not args[0]]
        name = plain_name(func.__self__.__name__ if name == "__get__" else name)
        for tensor in made:
            item = self._items.add_within(self._items.running, name, "operation")
            item.text, item.line = ", ".join(scalars_of(args, kwargs)), line_above(sys._getframe())
            self._items.hold(item, tensor)
            self._last = weakref.ref(tensor), item

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        if self._items is None or torch.compiler.is_compiling():
            return result
        name = getattr(func, "__name__", "")
        if name and (name == "__setitem__" or isinstance(result, Tensor | tuple | list)) and not self._is_away():
            if is_recorders(sys._getframe(1)):
                self._last = None if name[-1] == "_" else self._last
            else:
                with Remarks():
                    self._add_operation(func, name, args, kwargs, result)
        return result

    def around_model(self, module: nn.Module, proceed: Callable[[], Any]) -> Any:
        if self._thread is not None or COMPILER.is_in_use():
            return proceed()
        try:
            self._thread, self._is_in_pass = threading.get_ident(), RUNNING.is_in_pass
            self._running = [Running(module, None)]
            with wrapped(nn.Module, "_call_impl", self._around_module):
                return self.around(proceed)
        except Exception as error:
            with Remarks():
                if self._items is not None and self._has_stack and self.everything:
                    add_frames(self._items, raising_frame(error))
            raise
        finally:
            self._items = self._thread = self._last = None
            self._running = []
