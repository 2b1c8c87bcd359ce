"""What each part of a layer gave at one position, by which a mismatch is followed down to an operand."""

import functools
import re
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...base.errors import Remarks
from ..tensors import Floats, first_tensor, local, summarize
from .masks import VisibleKeys

INPUT, QUERY, KEYS, VALUES, WINDOW, STATE = "<input>", "<query>", "<keys>", "<values>", "<window>", "<state>"
MOST_PARTS = 48
AROUND = 2  # setting the hooks, calling them and reading the operands take as long again
# No module gives these, so each is read as it enters the projection that follows it.
INLETS = {
    "the attention": re.compile(r"(.+)\.o_proj|(.*att.*)\.(?:out_proj|c_proj|dense)"),
    "the activation": re.compile(r"(.+)\.down_proj|(mlp)\.(?:c_proj|fc2|dense_4h_to_h)"),
}


@dataclass
class LayerParts:
    """In the order in which they were computed."""

    names: list[str]
    widths: list[int]
    summaries: Floats  # [parts, rows, 5]


def submodules(module: nn.Module, prefix: str = "") -> list[tuple[str, nn.Module]]:
    """Experts aside, each of which gets only some of the positions."""
    found = []
    for name, child in module.named_children():
        if "expert" not in name and not isinstance(child, nn.Dropout | nn.Identity):
            found += [*submodules(child, f"{prefix}{name}."), (prefix + name, child)]
    return found


@functools.cache
def inlet_of(name: str) -> str | None:
    found = [(what, match) for what, pattern in INLETS.items() if (match := pattern.fullmatch(name))]
    return next((f"{what} in {match[1] or match[2]}" for what, match in found), None)


class PartReader:
    """Reads the last position of each row."""

    def __init__(self, rows: int, fed: int, reads_inlets: bool = False) -> None:
        self._rows, self._fed, self._thread = rows, fed, threading.get_ident()
        self._reads_inlets = reads_inlets
        self._vectors: dict[int, dict[str, Tensor]] = {}
        self._layer = 0
        self.seconds = 0.0  # that reading has taken

    def add(self, name: str, vectors: Tensor) -> None:
        """`vectors` are [rows, ...]."""
        if len(vectors) == self._rows and vectors.is_floating_point() and not vectors.is_meta:
            self._vectors[self._layer].setdefault(name, local(vectors).flatten(1).to("cpu", torch.float32, copy=True))

    def _add_output(self, name: str, output: Any) -> None:
        tensor, size = first_tensor(output), (self._rows, self._fed)
        if tensor is not None and tensor.dim() > 2 and tensor.shape[:2] == size:
            self.add(name, tensor[:, -1])
        elif tensor is not None and tensor.dim() == 4 and tensor.shape[::2] == size:
            self.add(name, tensor[:, :, -1])
        elif tensor is not None and tensor.dim() == 2 and len(tensor) == self._rows * self._fed:
            self.add(name, tensor.unflatten(0, size)[:, -1])

    def add_operands(self, query: Tensor, key: Tensor, value: Tensor, visible: VisibleKeys) -> None:
        """The tensors are [rows, heads, length, width]. The mean of the keys that are seen is the same in any order."""
        if query.shape[::2] != (self._rows, self._fed) or visible.keys != key.shape[2] or query.shape[1] % key.shape[1]:
            return
        self.add(QUERY, query[:, :, -1])
        seen = [visible.of(row, visible.queries - 1) or [[0, 1]] for row in range(self._rows)]
        for name, held in ((KEYS, local(key)), (VALUES, local(value))):
            means = [
                sum(held[row % len(held), :, begin:end].sum(1, dtype=torch.float32) for begin, end in runs)
                / sum(end - begin for begin, end in runs)
                for row, runs in enumerate(seen)
            ]
            self.add(
                name,
                torch.stack(list(map(torch.as_tensor, means))).repeat_interleave(query.shape[1] // key.shape[1], 1),
            )

    def add_state(self, windows: list[Tensor], states: list[Tensor]) -> None:
        """As the layer leaves them. The window comes first, since the state is made from it."""
        for name, tensors in ((WINDOW, windows), (STATE, states)):
            for tensor in tensors[:1]:
                self.add(name, tensor)

    def _keep(self, name: str, part: nn.Module, arguments: Any, output: Any) -> None:
        if threading.get_ident() == self._thread:
            began = time.perf_counter()
            with Remarks():  # the part is then left out
                if self._reads_inlets and (inlet := inlet_of(name)) is not None:
                    self._add_output(inlet, arguments)
                self._add_output(name, output)
            self.seconds += AROUND * (time.perf_counter() - began)

    def around(self, index: int, layer: nn.Module, hidden: Tensor | None, proceed: Callable[[], Any]) -> Any:
        self._layer, self._vectors[index] = index, {}
        self._keep(INPUT, layer, None, hidden)
        parts = submodules(layer)[:MOST_PARTS]
        try:
            for name, part in parts:
                part._forward_hooks[-id(self)] = functools.partial(self._keep, name)
            return proceed()
        finally:
            for _, part in parts:
                part._forward_hooks.pop(-id(self), None)

    def summaries(self) -> dict[int, LayerParts]:
        by_width: dict[int, list[tuple[int, str]]] = defaultdict(list)
        for layer, vectors in self._vectors.items():
            for name, each in vectors.items():
                by_width[each.shape[1]].append((layer, name))
        made: dict[tuple[int, str], Floats] = {}
        for keys in by_width.values():
            made.update(
                zip(keys, summarize(torch.stack([self._vectors[layer][name] for layer, name in keys])), strict=True)
            )
        layers, self._vectors = self._vectors, {}
        return {
            layer: LayerParts(
                list(vectors),
                [each.shape[1] for each in vectors.values()],
                np.stack([made[layer, name][:, :5] for name in vectors]),
            )
            for layer, vectors in layers.items()
            if vectors
        }
