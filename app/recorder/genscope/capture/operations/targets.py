"""The values that a slice can start from."""

import inspect
import itertools

import torch
from torch import Tensor, nn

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


def behind_sum(
    graph: Graph, terms: list[Tensor], focus: OperationSlice, rows: int, fed: int, layer: nn.Module | None = None
) -> list[Operation]:
    """Of one tensor, or of two that a layer has left for the next to add. The last operation is `layer`'s own."""
    with torch._C.DisableTorchFunction(), torch.autocast(terms[0].device.type, enabled=False):
        nodes = list(map(graph.node_of, terms))
        target, code = nodes[0], layer and getattr(inspect.unwrap(type(layer).forward), "__code__", None)
        frames = list(itertools.dropwhile(lambda each: each[0] is not code, target.frames))
        if len(nodes) > 1 or 0 < len(frames) < len(target.frames):
            name, work = ("add", torch.add) if len(nodes) > 1 else ("view", torch.clone)
            target = Node(name, float("inf"), target.dtype, nodes, frames=frames, step=focus.step, is_data=True)
            target.value, target.replay = work(*terms).detach(), work
        return operations_behind(target, position_in(terms[0], focus, rows, fed), focus.step)


def behind_choice(made: list[Node], focus: OperationSlice) -> list[Operation]:
    """A token may leave torch as a Python number, so every integer that comes from the logits stands for it."""
    tokens = [each for each in made if each.is_data and each.dtype in (torch.int64, torch.int32)]
    choice = Node("choice", float("inf"), torch.int64, tokens or made[-1:], step=focus.step, is_data=True)
    with torch._C.DisableTorchFunction():
        return operations_behind(choice, None, focus.step)
