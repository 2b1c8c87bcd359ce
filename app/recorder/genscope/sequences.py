"""The sequences that a recording has fed, as a tree: beams, drafts and packed rows branch off one another."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .lineage import Descent
from .model_info import RECURRENT
from .writer import NO_TOKEN, Info, StepRecord


@dataclass(eq=False, slots=True)
class Node:
    """One position. With a `problem`, neither it nor what follows it can be run again."""

    parent: "Node | None" = None
    token: Any = NO_TOKEN  # an id, or one for each codebook
    embedding: Tensor | None = None
    position: int | None = None
    depth: int = 0
    problem: str = ""

    def path(self) -> list["Node"]:
        nodes, node = [], self
        while node.parent is not None:
            nodes.append(node)
            node = node.parent
        return [node, *reversed(nodes)]


Slots = list[Node | None]  # None for padding

UNSEEN = Node(problem="a cache was filled or changed where the trace did not see it")


def held_rows(record: StepRecord, descent: Descent | None) -> list[Slots]:
    source = None if descent is None else descent.source
    if descent is None or source is None or max(descent.parents) >= len(source.history):
        return [[UNSEEN] * record.past for _ in range(record.rows)]
    if source is descent.track and descent.parents == list(range(len(source.history))):
        for slots in source.history:
            del slots[record.past :]
        rows = source.history
    else:
        rows = [source.history[parent][: record.past] for parent in descent.parents]
    return [slots if len(slots) == record.past else [UNSEEN] * record.past for slots in rows]


def positions_of(record: StepRecord, row: int) -> list[list[int]]:
    """For each axis. Empty if the step has none that fit it."""
    axes: list[Any] = record.positions
    if not axes:
        return []
    axes = [[axes]] if isinstance(axes[0], int) else [axes] if isinstance(axes[0][0], int) else axes
    if len(axes[0]) not in (1, record.rows) or len(axes[0][0]) != record.fed:
        return []
    return [axis[row % len(axis)] for axis in axes]


def predecessor(slots: Slots, position: int | None, mask: Info | None, query: int) -> Node | None:
    """The last real slot, unless the positions and the mask agree on another, as in packed rows and trees."""
    before = next((node for node in reversed(slots) if node is not None), None)

    def continues(node: Node | None) -> bool:
        return node is None or node.position is None or node.position + 1 == position

    if position is None or mask is None or continues(before):
        return before
    own = len(slots) - mask["first_key"]
    seen = [min(end, own) - 1 for begin, end in mask["runs"][query % len(mask["runs"])] if begin < own]
    other = slots[mask["first_key"] + seen[-1]] if seen else None
    return other if continues(other) else before


def extend(
    record: StepRecord, descent: Descent | None, embeddings: Tensor | None, problem: str
) -> list[list[tuple[int, Node]]]:
    """Adds what a step fed to its cache's rows, and gives each row's new nodes with their places in the step."""
    masks = (mask for mask in record.details["masks"] if mask["kind"] != RECURRENT)
    mask = next((mask for mask in masks if mask["queries"] == record.fed and mask["rows"] in (1, record.rows)), None)
    rows = held_rows(record, descent)
    added: list[list[tuple[int, Node]]] = [[] for _ in rows]
    for row, slots in enumerate(rows):
        axes = positions_of(record, row)
        for index, origin in enumerate(record.origins[row]):
            if origin == "_":
                slots.append(None)
                continue
            values = {axis[index] for axis in axes}
            node = Node(position=min(values) if len(values) == 1 else None, problem=problem)
            node.token = record.ids[row][index] if record.ids else NO_TOKEN
            node.embedding = None if embeddings is None else embeddings[row, index]
            if len(values) > 1:
                node.problem = "an image's positions cannot be made again from the sequence"
            node.parent = predecessor(slots, node.position, mask, row * record.fed + index)
            if node.parent is not None:
                node.depth, node.problem = node.parent.depth + 1, node.parent.problem or node.problem
            slots.append(node)
            if origin != ".":
                added[row].append((index, node))
    if descent is not None:
        descent.track.history = rows
    return added
