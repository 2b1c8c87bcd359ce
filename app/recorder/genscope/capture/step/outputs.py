"""The summaries of the layers' outputs, or of their parts'."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...base.errors import Remarks
from ..model.anatomy import parameters
from ..readback import later, sync
from ..tensors import Floats, by_position, first_tensor, local, summarize, summarize_there

BATCHED_BELOW = 1 << 16  # smaller outputs are kept, and summarised together when the step ends


def terms_of_stream(layer: nn.Module, output: Any) -> list[Tensor]:
    """A layer in the manner of vLLM hands on two tensors, and leaves their sum to the next layer's norm."""
    if isinstance(output, tuple | list) and len(output) > 1 and any("resid" in name for name in parameters(layer)):
        first, second = output[:2]
        if isinstance(first, Tensor) and isinstance(second, Tensor) and first.shape == second.shape:
            return [first, second]
    return [] if (tensor := first_tensor(output)) is None else [tensor]


def stream_of(layer: nn.Module, output: Any) -> Any:
    terms = [] if isinstance(output, Tensor) else terms_of_stream(layer, output)
    return terms[0].detach() + terms[1].detach() if len(terms) > 1 else output


class LayerOutputs:
    def __init__(self, remarks: Remarks, may_borrow: bool = False) -> None:
        """`may_borrow` once a step has shown that no layer changes the output of the one before it in place."""
        self._remarks, self._may_borrow = remarks, may_borrow
        self._kept: dict[int, Tensor | Floats] = {}
        self._originals: list[tuple[int, Tensor, int]] = []  # each with its layer and its version then
        self._intact: list[bool] = []  # whether each of those still was
        self._borrowed_shape: torch.Size | None = None
        self.misfits: dict[int, tuple[int, ...]] = {}  # the shapes of those that could not be read
        self.are_left_alone: bool | None = None

    def add(self, index: int, output: Any, rows: int, fed: int) -> None:
        is_plain = self._may_borrow and type(output) is Tensor and output.shape == self._borrowed_shape
        if is_plain and not output.is_meta and not output.requires_grad and not output.is_inference():
            self._kept[index] = output
            self._originals.append((index, output, output._version))
            return
        given = output if isinstance(output, Tensor) else first_tensor(output)
        hidden = None if given is None else by_position(local(given), rows, fed)
        if hidden is None:
            self.misfits[index] = () if given is None else given.shape
            self._remarks.add("a layer's output is not one vector for each position fed")
        elif hidden.is_meta:
            self._remarks.add("a layer's output is on the meta device, and has no values")
        elif hidden.numel() >= BATCHED_BELOW and hidden.is_cuda:
            self._send([index], hidden[None])
        elif hidden.numel() >= BATCHED_BELOW:
            self._kept[index] = summarize(hidden)
        elif fed == 1 and not hidden.is_inference():
            self._kept[index] = hidden if self._may_borrow else hidden.clone()
            self._originals.append((index, hidden, hidden._version))
            self._borrowed_shape = hidden.shape
        else:
            self._kept[index] = hidden.clone()

    def _check_originals(self) -> None:
        originals, self._originals = self._originals, []
        for index, original, version in originals:
            kept = self._kept[index]
            if kept is not original and original.is_cuda:
                later(lambda same: self._intact.append(bool(same)), original.eq(torch.as_tensor(kept)).all())
                continue
            is_same = original._version == version if kept is original else torch.equal(original, torch.as_tensor(kept))
            self._intact.append(is_same)
            if kept is original and not is_same:
                del self._kept[index]
                self._remarks.add("a layer's output was changed in place before it was read")

    def _send(self, layers: list[int], outputs: Tensor) -> None:
        later(lambda found: self._kept.update(zip(layers, found.numpy(), strict=True)), summarize_there(outputs))

    def send(self) -> None:
        """Asks for the summaries of those that are on a GPU."""
        there = {index: each for index, each in self._kept.items() if isinstance(each, Tensor) and each.is_cuda}
        try:
            self._check_originals()
            alike: dict[Any, list[int]] = {}
            for index in there.keys() & self._kept.keys():
                alike.setdefault((there[index].device, there[index].shape), []).append(index)
        finally:
            self._kept = {index: each for index, each in self._kept.items() if index not in there}
        for layers in alike.values():
            self._send(layers, torch.stack([there[index] for index in layers]))

    def table(self, count: int, rows: int, fed: int) -> Floats | None:
        """[count, rows, fed, 5], with a norm of -1 for each that could not be read. None if none could."""
        found, summaries = self.summaries()
        if not found or summaries.shape[1:3] != (rows, fed):
            return None
        table = np.full((count, rows, fed, 5), -1, np.float32)
        table[found] = summaries[..., :5]
        return table

    def summaries(self) -> tuple[list[int], Floats]:
        """The layers whose output could be read, in order, and their summaries [layers, rows, fed, 6]."""
        self._check_originals()
        sync()
        self.are_left_alone, self._intact = all(self._intact) if self._intact else None, []
        layers = sorted(self._kept)
        kept, self._kept = [self._kept[index] for index in layers], {}
        if not kept:
            return [], np.zeros((0, 0, 0, 6), np.float32)
        tensors = [each for each in kept if isinstance(each, Tensor)]
        if len(tensors) == len(kept) and len({(each.device, each.shape) for each in tensors}) == 1:
            return layers, summarize(torch.stack(tensors))
        return layers, np.array([summarize(each) if isinstance(each, Tensor) else each for each in kept], np.float32)
