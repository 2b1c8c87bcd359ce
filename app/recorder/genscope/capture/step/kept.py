"""The numbers of one step that a trace has no room for. They are kept only while a debugger is attached."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..attention.masks import VisibleKeys
from ..model.states import State
from ..taps.methods import Arguments
from ..tensors import by_position, byte_count, first_tensor, local
from .items import Items

MOST_QUERIES = 256
MOST_WEIGHTS = 1 << 21  # of one layer's attention
MOST_VALUES = 1 << 16  # of one input


def copy_on_host(tensor: Tensor) -> Tensor:
    return local(tensor).to("cpu", copy=True)


def end_of(tensor: Tensor) -> Tensor:
    """All of a small tensor, and of a large one the last entries along its longest axes."""
    while tensor.numel() > MOST_VALUES:
        axis = tensor.shape.index(max(tensor.shape))
        tensor = tensor.narrow(axis, tensor.shape[axis] // 2, tensor.shape[axis] - tensor.shape[axis] // 2)
    return tensor


def scores_of(query: Tensor, key: Tensor, given: Arguments, count: int) -> Tensor | None:
    """[rows, heads, count, keys] of the last queries, as they enter the softmax. `given` are the kernel's arguments."""
    if (scores := given.get("scores")) is not None:
        return scores[:, :, -count:].float()  # type: ignore[no-any-return]
    if given.get("score_mod") is not None or given.get("alibi_slopes") is not None:
        return None
    scale = given.get("scale") or given.get("softmax_scale") or query.shape[3] ** -0.5
    grouped = query[:, :, -count:].float().reshape(len(query), key.shape[1], -1, query.shape[3])
    made: Tensor = (grouped @ key.float().mT).reshape(*query.shape[:2], count, -1) * scale
    if cap := given.get("softcap"):
        made = cap * (made / cap).tanh()
    bias = given.get("attn_mask")
    return made + bias[..., -count:, :] if bias is not None and bias.is_floating_point() else made


@dataclass
class LastOutput:
    """What a layer returned at the last position of each row."""

    parts: list[Tensor | None]  # [rows, width], or None for what is no hidden state
    is_listed: bool


class KeptTensors:
    """All of it is copied to the host, so it holds on to nothing of the program's."""

    def __init__(self, after_layer: Callable[[int], None] | None = None) -> None:
        self._after_layer = after_layer
        self.rows = self.fed = 0  # as the first layer gets them
        self.inputs: dict[int, tuple[Tensor, list[int]]] = {}  # by their place among the inputs, with their whole shape
        self.weights: dict[int, Tensor] = {}  # by layer: [rows, heads, last queries, keys], NaN where hidden
        self.outputs: dict[int, LastOutput] = {}
        self.states: dict[int, State] = {}
        self.logits: Tensor | None = None  # [rows, vocabulary]
        self.items: Items | None = None

    def add_input(self, index: int, tensor: Tensor) -> None:
        if not tensor.is_meta and not tensor.is_nested and tensor.layout == torch.strided:
            self.inputs[index] = copy_on_host(end_of(tensor)), list(tensor.shape)

    def add_attention(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, visible: VisibleKeys, given: Arguments
    ) -> None:
        """The tensors are [rows, heads, length, width]."""
        if (items := self.items) is not None:
            items.add_tensor(items.running, "queries", "operation", query, "row head position channel")
            items.add_tensor(items.running, "keys", "cache", key, "row head slot channel")
            items.add_tensor(items.running, "values", "cache", value, "row head slot channel")
        if query.shape[::2] != (self.rows, self.fed) or visible.keys != key.shape[2] or query.is_meta:
            return
        lines = math.prod(given["scores"].shape[:-2]) if "scores" in given else self.rows * query.shape[1]
        count = max(min(self.fed, MOST_QUERIES, MOST_WEIGHTS // (lines * visible.keys)), 1)
        with torch.no_grad(), torch.autocast(query.device.type, enabled=False):
            scores = scores_of(local(query), local(key), given, count)
        if scores is None:
            return
        scores = copy_on_host(scores)
        hidden = torch.zeros(self.rows, 1, count, scores.shape[3], dtype=torch.bool, device="cpu")
        hidden[..., : visible.keys] = True  # a sink, past the keys, takes its share
        for row in range(self.rows):
            for line in range(count):
                for begin, end in visible.of(row, visible.queries - count + line):
                    hidden[row, 0, line, begin:end] = False
        weights = scores.masked_fill(hidden, -math.inf).softmax(3).masked_fill(hidden, math.nan)
        self.weights[layer] = weights[..., : visible.keys]
        if items is not None:
            shares = self.weights[layer].masked_fill(hidden[..., : visible.keys], 0)
            item = items.add_within(items.running, "attention", "operation")
            item.tensor, item.axes = shares, ("row", "head", "position", "slot")
            item.shape = (*shares.shape[:2], self.fed, visible.keys)

    def add_output(self, layer: int, output: Any) -> None:
        first, is_listed = first_tensor(output), isinstance(output, tuple | list)
        if first is not None and not first.is_meta and by_position(first, self.rows, self.fed) is not None:
            laid_out = [
                by_position(each, self.rows, self.fed) if getattr(each, "shape", None) == first.shape else None
                for each in (output if is_listed else [first])
            ]
            parts = [None if each is None else copy_on_host(each[:, -1]) for each in laid_out]
            self.outputs[layer] = LastOutput(parts, is_listed)
        if self._after_layer is not None:
            self._after_layer(layer)

    def add_state(self, layer: int, state: State) -> None:
        self.states[layer] = State(
            *(list(map(copy_on_host, each[:1])) for each in (state.recurrent, state.convolution))
        )
        if (items := self.items) is not None and (mixer := items.last_recurrent) is not None:
            for each in state.recurrent[:1]:
                axes = "row head channel state" if each.dim() == 4 else "row channel state"
                items.add_tensor(mixer, "state", "cache", each, axes)
            for each in state.convolution[:1]:
                items.add_tensor(mixer, "convolution", "cache", each, "row channel tap")

    def byte_count(self) -> int:
        outputs = [part for each in self.outputs.values() for part in each.parts if part is not None]
        states = [part for each in self.states.values() for part in (*each.recurrent, *each.convolution)]
        logits = [] if self.logits is None else [self.logits]
        return sum(
            map(
                byte_count,
                (*(each for each, _ in self.inputs.values()), *self.weights.values(), *outputs, *states, *logits),
            )
        )
