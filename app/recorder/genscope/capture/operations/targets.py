"""The values that a slice can start from."""

import torch
from torch import Tensor

from ...records.schema import Operation, OperationSlice
from ..tensors import by_position
from .graph import Graph
from .node import Node
from .slicing import operations_behind


def position_in(tensor: Tensor, focus: OperationSlice, rows: int, fed: int) -> Tensor | None:
    """Which of its values lie at the focus. Logits may be only those of the last positions."""
    if not tensor.is_floating_point():
        return None
    count = tensor.shape[1] if focus.target == "logits" else fed
    places = by_position(torch.arange(tensor.numel(), device=tensor.device).view(tensor.shape), rows, count)
    if places is None:
        return None
    wanted = torch.zeros(tensor.shape, dtype=torch.bool, device=tensor.device)
    wanted.view(-1)[places[focus.row, max(focus.index - fed, -count)]] = True
    return wanted


def behind_sum(graph: Graph, terms: list[Tensor], focus: OperationSlice, rows: int, fed: int) -> list[Operation]:
    """Of one tensor, or of two that a layer has left for the next to add."""
    with torch._C.DisableTorchFunction(), torch.autocast(terms[0].device.type, enabled=False):
        target, *others = map(graph.node_of, terms)
        if others:
            # The lines that both terms have in common are the layer's own.
            shared = {code for code, _ in others[0].frames}
            frames = [each for each in target.frames if each[0] in shared]
            target = Node("add", float("inf"), target.dtype, [target, *others], frames=frames, step=focus.step)
            target.is_data, target.value, target.replay = True, torch.add(terms[0], terms[1]).detach(), torch.add
        return operations_behind(target, position_in(terms[0], focus, rows, fed), focus.step)


def behind_choice(made: list[Node], focus: OperationSlice) -> list[Operation]:
    """A token may leave torch as a Python number, so every integer that comes from the logits stands for it."""
    tokens = [each for each in made if each.is_data and each.dtype in (torch.int64, torch.int32)]
    choice = Node("choice", float("inf"), torch.int64, tokens or made[-1:], step=focus.step, is_data=True)
    with torch._C.DisableTorchFunction():
        return operations_behind(choice, None, focus.step)
