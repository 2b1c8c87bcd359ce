"""What one step computed, as a tree of modules, operations and their tensors. Only a debugger asks for it."""

import sys
import weakref
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from types import CodeType

import torch
from torch import Tensor, nn

from ...base.process import line_above
from ..tensors import byte_count, local

ROOM = 3 << 27  # bytes for one step
TENSORS_OF_A_LAYER = 96
CACHES_OF_A_LAYER = 8  # keys, values and attention grow with the context, and are few
ITEM_BYTES = 1 << 10
CUT_FIRST = ("position", "slot")


@dataclass(eq=False, slots=True)
class Item:
    path: str
    kind: str
    label: str
    parent: "Item | None" = None
    text: str = ""
    line: tuple[CodeType, int] | None = None
    layer: int | None = None
    module: "weakref.ref[nn.Module] | None" = None
    tensor: Tensor | None = None  # a copy on the host, of the end if it is large
    shape: Sequence[int] = ()  # of the whole
    extremes: Tensor | None = None  # of the whole, if it was cut, so that a NaN anywhere shows
    axes: Sequence[str] = ()


def has_values(tensor: Tensor) -> bool:
    is_plain = type(local(tensor)) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_plain and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized or tensor.is_complex())


def axes_of(shape: Sequence[int], rows: int, fed: int) -> list[str]:
    """By their sizes. One that is not known has no name."""
    if len(shape) == 4 and shape[0] == rows and (shape[2] == fed or shape[1] == fed):
        return ["row", *(("head", "position") if shape[2] == fed else ("position", "head")), "channel"]
    if len(shape) in (2, 3) and tuple(shape[:2]) == (rows, fed):
        return ["row", "position", "channel"][: len(shape)]
    if len(shape) == 3 and tuple(shape[:2]) == (fed, rows):
        return ["position", "row", "channel"]
    return ["position" if size == fed > 1 and list(shape).count(fed) == 1 else "" for size in shape]


def end_within(tensor: Tensor, axes: Sequence[str], most: int) -> Tensor:
    """Its last positions, or failing that its last lines, in at most so many bytes."""
    for axis in sorted(range(tensor.dim()), key=lambda axis: (axes[axis] not in CUT_FIRST, axis == tensor.dim() - 1)):
        if tensor.nbytes > most and (axes[axis] in CUT_FIRST or not axes[axis]):
            count = max(tensor.shape[axis] * most // tensor.nbytes, 1)
            tensor = tensor.narrow(axis, tensor.shape[axis] - count, count)
    return tensor


class Items:
    def __init__(self, wanted: Collection[str], everything: bool, layers: int) -> None:
        """The `wanted` paths are kept whole, and with `everything` the others as far as there is room."""
        self.wanted, self.by_path = frozenset(wanted), dict[str, Item]()
        self.rows = self.fed = 0
        self.remark = ""
        self.running: Item | None = None  # the innermost module
        self.last_recurrent: Item | None = None
        self._room = ROOM if everything else 0
        self._layers, self._layer = layers, 0
        self._counts = Counter[str]()

    def add(self, path: str, kind: str, label: str, parent: Item | None) -> Item:
        """A path that comes again gets a number."""
        self._counts[path] += 1
        mark = f"#{self._counts[path]}" if self._counts[path] > 1 else ""
        item = Item(path + mark, kind, label + mark, parent, layer=parent.layer if parent else None)
        self.by_path[item.path] = item
        return item

    def add_within(self, parent: Item | None, name: str, kind: str) -> Item:
        return self.add(f"{parent.path}/{name}" if parent else name, kind, name, parent)

    def _share_of(self, item: Item) -> int:
        """Of the room that is left, so that the last layer gets about as much as the first."""
        self._layer = self._layer if item.layer is None else item.layer
        tensors = CACHES_OF_A_LAYER if "slot" in item.axes else TENSORS_OF_A_LAYER
        return self._room // (tensors * max(self._layers + 1 - self._layer, 1))

    def hold(self, item: Item, tensor: Tensor, axes: Sequence[str] = ()) -> None:
        if not has_values(tensor):
            return
        with torch._C.DisableTorchFunction():
            tensor = local(tensor)
            item.shape, item.axes = tuple(tensor.shape), axes or axes_of(tensor.shape, self.rows, self.fed)
            if item.path not in self.wanted:
                whole, tensor = tensor, end_within(tensor, item.axes, self._share_of(item))
                if tensor is not whole and self._room and whole.is_floating_point() and whole.element_size() > 1:
                    item.extremes = torch.stack(torch.aminmax(whole.detach()))
                if tensor.nbytes > self._room:
                    return
                self._room -= tensor.nbytes
            item.tensor = tensor.to("cpu", copy=True)

    def add_tensor(self, parent: Item | None, name: str, kind: str, tensor: Tensor, axes: str) -> Item:
        """For what the recorder has read itself, such as the keys that attention was handed."""
        item, names = self.add_within(parent, name, kind), axes.split()
        item.line = line_above(sys._getframe()) if parent is self.running else None
        self.hold(item, tensor, names if len(names) == tensor.dim() else [""] * tensor.dim())
        return item

    def callers(self) -> list[Item]:
        return [each for each in self.by_path.values() if each.kind == "frame" and each.parent is None]

    def byte_count(self) -> int:
        held = {id(each.tensor): each.tensor for each in self.by_path.values() if each.tensor is not None}
        return ITEM_BYTES * len(self.by_path) + sum(map(byte_count, held.values()))

    def keep_only_wanted(self) -> None:
        self.by_path = {path: each for path, each in self.by_path.items() if path in self.wanted}
        for each in self.by_path.values():
            each.parent = None
        self.running = self.last_recurrent = None
        self.remark = (
            "The program has moved on, and this step has given up its tensors to make room, except those that are "
            "watched. Set a breakpoint at this step and restart."
        )
