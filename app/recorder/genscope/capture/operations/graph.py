"""Notes each call of torch: what it read, what it made, and the lines that called it."""

import functools
import itertools
import re
import sys
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn

from ...base.errors import Remarks
from ...base.identity import ByIdentity
from ...base.process import is_users, package_of
from ..taps.methods import by_name
from ..taps.modes import Mode
from ..taps.writes import targets_of, tensors_of
from .fused import ARGUMENTS
from .node import Layout, Node, layout_of, sample_of

MOST_HELD_BYTES = 1 << 30
LARGEST_TABLE = 1 << 20  # anything larger that does not come from the input is a weight, and is not held
LARGEST_VALUE = 1 << 27
MOST_WRITES = 4
LIBRARY_FRAMES, MOST_FRAMES = 2, 5
COMPREHENSIONS = ("<genexpr>", "<listcomp>", "<dictcomp>")
OPERATOR = re.compile(r"__[ri]?(add|sub|mul|truediv|div|floordiv|matmul|pow|mod|and|or|xor)__")
HANDS_ON = "call"  # the wrapper of a kernel. All else that the recorder calls is its own reading


@dataclass(slots=True)
class Memory:
    """What is known of one storage."""

    views: dict[Layout, Node] = field(default_factory=dict)  # since it was last written to
    writes: list[tuple[Layout, Node]] = field(default_factory=list)
    holders: list[Node] = field(default_factory=list)  # whose values lie in it


class Hole:
    """Stands for a tensor among the arguments of a call, so that they do not keep it alive."""


@functools.cache
def plain_name(name: str) -> str:
    """`x * y`, `y * x`, `x *= y` and `x.mul_(y)` are all `mul`."""
    found = OPERATOR.fullmatch(name)
    return (found[1] if found else name.strip("_")).replace("truediv", "div")


def has_memory(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_plain and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)


def describe(value: Any) -> str:
    if isinstance(value, slice):
        parts = [value.start, value.stop] + [value.step] * (value.step is not None)
        return ":".join("" if each is None else describe(each) for each in parts)
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(describe, value[:8]))}{', …' * (len(value) > 8)}]"
    if isinstance(value, float):
        return f"{value:.7g}"
    if value is None or value is ... or isinstance(value, int | str | torch.dtype):
        return "..." if value is ... else str(value).removeprefix("torch.")[:40]
    return "tensor" if isinstance(value, Tensor) else ""


def scalars_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[str]:
    given = [("", each) for each in args] + [(f"{name}=", each) for name, each in kwargs.items() if name[0] != "_"]
    plain = [(name, each) for name, each in given if each is not None and not tensors_of([each])]
    return [name + text for name, each in plain if (text := describe(each)) and name not in ("device=", "inplace=")]


def replay_of(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], place: int | None) -> Callable[..., Tensor]:
    """`place` is that of the result among the call's, or None for a call that writes to its first argument."""

    def swapped(value: Any, swap: Callable[[Any], Any], kind: type) -> Any:
        if type(value) in (list, tuple):
            return type(value)(swap(each) if isinstance(each, kind) else each for each in value)
        return swap(value) if isinstance(value, kind) else value

    names = list(kwargs)
    form = [swapped(each, lambda _: Hole(), Tensor) for each in (*args, *kwargs.values())]

    def replay(*tensors: Tensor) -> Tensor:
        given = iter([tensors[0].clone(), *tensors[1:]] if place is None else tensors)
        filled = [swapped(each, lambda _: next(given), Hole) for each in form]
        count = len(filled) - len(names)
        result = func(*filled[:count], **dict(zip(names, filled[count:], strict=True)))
        return tensors_of([filled[0] if place is None else result])[place or 0]

    return replay


class Graph(Mode):
    """Nodes live as long as the memory that they describe. Only those that `holds` covers have values."""

    def __init__(self, skips: Callable[[], bool] = lambda: False) -> None:
        super().__init__()
        self.skips = skips
        self.step = -1
        self.holds = True
        self.width = 0  # of the residual stream
        self.made: list[Node] | None = None  # gathers the nodes, if it is set
        self._root: nn.Module | None = None
        self._memories: ByIdentity[Memory] = ByIdentity()
        self._order = itertools.count()
        self._held: deque[tuple[Node, int]] = deque()
        self._held_bytes = 0
        self._names: ByIdentity[dict[int, str]] = ByIdentity()

    def release(self) -> None:
        self.is_on = False
        self._memories, self._held = ByIdentity(), deque()

    def around_model(self, root: nn.Module, proceed: Callable[[], Any]) -> Any:
        """For one call, whose own callers do not count."""
        try:
            self._root = root
            return self.around(proceed)
        finally:
            self._root = None

    def _memory_of(self, tensor: Tensor) -> Memory:
        if (memory := self._memories.get(storage := tensor.untyped_storage())) is None:
            self._memories[storage] = memory = Memory()
        return memory

    def _hold(self, node: Node, tensor: Tensor) -> None:
        is_weight = tensor.numel() > LARGEST_TABLE or (isinstance(tensor, nn.Parameter) and tensor.dim() > 1)
        if (node.value is not None and not node.is_cut) or tensor.numel() > LARGEST_VALUE or not self.holds:
            return
        if is_weight and not node.is_data:
            return
        node.value, node.is_cut = tensor.detach(), False
        self._memory_of(tensor).holders.append(node)
        self._held.append((node, tensor.nbytes))
        self._held_bytes += tensor.nbytes
        while self._held_bytes > MOST_HELD_BYTES:
            oldest, size = self._held.popleft()
            self._held_bytes -= size
            if oldest.value is not None and not oldest.is_cut:
                oldest.value, oldest.is_cut = sample_of(oldest.value, oldest.is_data), True

    def start_from(self, tensor: Tensor) -> None:
        """Whatever made it is of no interest."""
        if has_memory(tensor):
            node = Node("", next(self._order), tensor.dtype, step=self.step, is_data=True)
            memory = self._memory_of(tensor)
            memory.views, memory.writes = {layout_of(tensor): node}, [(layout_of(tensor), node)]
            self._hold(node, tensor)

    def node_of(self, tensor: Tensor) -> Node:
        if not has_memory(tensor):
            return Node("", next(self._order), tensor.dtype)
        memory, layout = self._memory_of(tensor), layout_of(tensor)
        if (node := memory.views.get(layout)) is None:
            memory.views[layout] = node = Node("", next(self._order), tensor.dtype, step=self.step)
            if memory.writes:
                last = memory.writes[-1][1]
                node.name, node.frames, node.module, node.step = "view", last.frames, last.module, last.step
                node.inputs = [each for _, each in memory.writes]
                node.layouts = [layout, *(each for each, _ in memory.writes)]
                node.is_data = any(each.is_data for each in node.inputs)
            else:
                memory.writes.append((layout, node))
                is_stream = tensor.dim() > 1 and tensor.shape[-1] == self.width and tensor.is_floating_point()
                node.is_data = is_stream and not isinstance(tensor, nn.Parameter)
        self._hold(node, tensor)
        return node

    def _names_in(self, root: nn.Module) -> dict[int, str]:
        if (names := self._names.get(root)) is None:
            named = itertools.chain(root.named_modules(), root.named_buffers(), root.named_parameters())
            self._names[root] = names = {id(each): name for name, each in named}
        return names

    def _locate(self, frame: FrameType | None) -> tuple[list[tuple[CodeType, int]], list[nn.Module]]:
        """The lines that lead here, and the modules that are running. Both start with the innermost."""
        frames: list[tuple[CodeType, int]] = []
        modules = []
        while frame is not None and frame.f_code is not Graph.around_model.__code__:
            package = package_of(frame)
            if package == "torch" and self.holds and frame.f_code.co_name == "_call_impl":
                modules.append(frame.f_locals["self"])
            is_wanted = package not in ("torch", "genscope") and (len(frames) < LIBRARY_FRAMES or is_users(frame))
            if is_wanted and len(frames) < MOST_FRAMES and frame.f_code.co_name not in COMPREHENSIONS:
                frames.append((frame.f_code, frame.f_lineno))
            frame = frame.f_back
        return frames, modules if self._root is None else [*modules, self._root]

    def _before(self, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        read = tensors_of((*args, *kwargs.values()))
        inputs = [self.node_of(each) for each in read]
        written = [each for each in tensors_of(targets_of(func, name, args, kwargs)) if has_memory(each)]
        for memory in map(self._memory_of, written):
            for holder in memory.holders:
                if holder.value is not None and not holder.is_cut:
                    holder.value = holder.value.clone()
            memory.holders = []
        return read, inputs, written

    def _after(self, call: tuple[Any, ...], read: list[Tensor], inputs: list[Node], written: list[Tensor]) -> None:
        func, name, args, kwargs, result = call
        made: list[tuple[int | None, Tensor]] = [(None, each) for each in written]
        made = made or list(enumerate(tensors_of([result])))
        # A call such as `contiguous` may give back what it was given.
        made = [
            (place, each)
            for place, each in made
            if has_memory(each) and (written or layout_of(each) not in self._memory_of(each).views)
        ]
        if not made:
            return
        frames, modules = self._locate(sys._getframe(2))
        names = self._names_in(modules[-1]) if modules else {}
        for node, tensor in zip(inputs, read, strict=True):
            node.weight = names.get(id(tensor), node.weight)
        is_learned = [isinstance(each, nn.Parameter) for each in read]
        is_data = any(each.is_data for each in inputs) or (bool(modules) and any(is_learned) and not all(is_learned))
        name = plain_name(func.__self__.__name__ if name == "__get__" else name)
        for place, tensor in made:
            node = Node(
                name, next(self._order), tensor.dtype, list(inputs), scalars_of(args, kwargs), frames, self.step
            )
            node.module, node.is_data = names.get(id(modules[0]), "") if modules else "", is_data
            if self.holds:
                node.replay = replay_of(func, args, kwargs, place)
            if name in ARGUMENTS:
                given = by_name(ARGUMENTS[name], args, kwargs)
                node.options = {
                    key: self.node_of(each) if isinstance(each, Tensor) else each for key, each in given.items()
                }
            memory, layout = self._memory_of(tensor), layout_of(tensor)
            if written:
                others = [each for each in memory.writes if each[0] != layout]
                memory.views, memory.writes = {}, [*others[:1], *others[1:][-MOST_WRITES:]]
            if written or not memory.writes:
                memory.writes.append((layout, node))
            memory.views[layout] = node
            self._hold(node, tensor)
            if self.made is not None:
                self.made.append(node)

    def _note_foreign_write(self, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Layers may well share a tensor, but not a place in it."""
        for tensor in filter(has_memory, tensors_of(targets_of(func, name, args, kwargs))):
            memory = self._memories.get(tensor.untyped_storage())
            write = layout_of(tensor), plain_name(name), scalars_of(args, kwargs), self.step
            for layout, node in () if memory is None else memory.writes:
                node.is_overwritten |= node.is_data and (layout, node.name, node.scalars, node.step) == write

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "") if self.is_on else "", kwargs or {}
        if not name or name == "__set__":
            return func(*args, **kwargs)
        if self.skips():
            with Remarks():
                self._note_foreign_write(func, name, args, kwargs)
            return func(*args, **kwargs)
        if is_recorders(sys._getframe(1)):
            return func(*args, **kwargs)
        if name == "__get__" and getattr(func.__self__, "__name__", "") not in ("T", "mT", "real", "imag"):
            return func(*args, **kwargs)
        before = None
        with Remarks():  # its result is then a tensor whose making was not seen
            before = self._before(func, name, args, kwargs)
        result = func(*args, **kwargs)
        if before is not None:
            with Remarks():
                self._after((func, name, args, kwargs, result), *before)
        return result


def is_recorders(frame: FrameType | None) -> bool:
    while frame is not None and (frame.f_code.co_name == "__torch_function__" or package_of(frame) == "torch"):
        if frame.f_code.co_name == "forward":
            return False
        frame = frame.f_back
    return frame is not None and package_of(frame) == "genscope" and frame.f_code.co_name != HANDS_ON
