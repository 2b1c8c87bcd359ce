"""Holds the steps of genscope's own loop to cache-free passes of the checkpoint that it has loaded."""

import numpy as np
import torch

from ..adapters.outside.model import freeze
from ..capture.tensors import Floats
from ..records.output import Output
from ..records.rows import Attachment, StepRecord
from ..reference.budget import Budget
from ..reference.checks import Node, PendingCheck
from ..reference.plan import Plan
from ..reference.refusal import reason_of
from .journal import FILLER, PADDING, Entry, Item
from .live_model import LiveModel

EDITED = "a step was edited by hand, so later steps are expected to differ"


def summaries_of(record: StepRecord) -> tuple[list[int], Floats]:
    """[layers, rows, fed, 5], from the figures that the record stores."""
    layers = sorted(each.layer for each in record.details.layers if each.norm is not None)
    shape, floats = (len(layers), record.rows, record.fed), np.frombuffer(record.floats, np.float32)
    count = len(layers) * record.rows * record.fed
    return layers, np.concatenate([floats[: 4 * count].reshape(*shape, 4), floats[4 * count :].reshape(*shape, 1)], -1)


class LoopReference:
    def __init__(self, live: LiveModel, output: Output, is_timed: bool) -> None:
        self._live, self._output, self._budget = live, output, Budget(is_timed)
        self._budget.diagnoses = 0  # they need the keys that a program's recording keeps
        self._nodes: dict[tuple[Node | None, int, bytes], Node] = {}
        self._ends: dict[int, tuple[object, Node | None]] = {}  # by the id of a line of the last step: it, and its end
        self._waiting: list[PendingCheck] = []
        self._branch = 0

    def _after(self, parent: Node | None, item: Item) -> Node | None:
        if item.origin == PADDING:
            return parent
        if (key := (parent, item.token, item.embedding)) not in self._nodes:
            row = torch.frombuffer(bytearray(item.embedding), dtype=torch.float32) if item.embedding else None
            row = None if row is None else row.to(getattr(torch, self._live.info.dtype))
            self._nodes[key] = Node(parent, item.token, row, 0 if parent is None else parent.depth + 1)
        return self._nodes[key]

    def _gather(self, entry: Entry, record: StepRecord) -> None:
        (layers, summaries), ends, self._ends = summaries_of(record), self._ends, {}
        for row, sequence in zip(entry.rows, record.details.sequences, strict=True):
            line, indices, nodes = row.line, [], []
            goes_on = id(line.earlier) in ends and line.earlier is not None and line.earlier.length == line.past
            node = ends[id(line.earlier)][1] if goes_on else None
            for item in () if goes_on else line.items()[: line.past]:
                node = self._after(node, item)
            for index, item in enumerate(line.fed):
                if (node := self._after(node, item)) is not None and item.origin not in (PADDING, FILLER):
                    indices.append(index)
                    nodes.append(node)
            self._ends[id(line)] = line, node
            if nodes:
                check = PendingCheck(record, sequence, indices, nodes, layers, summaries[:, sequence.row, indices])
                check.problem = EDITED if entry.edited else ""
                self._waiting.append(check)
        self._budget.fed += record.rows * record.fed

    def add(self, entry: Entry, record: StepRecord) -> bool:
        """Says whether a pass was run. One costs the whole sequence, so steps wait until they are half of all."""
        with self._budget.spending():
            has_left = entry.place.branch != self._branch and self.run_pending_checks()
            self._branch = entry.place.branch
            if not entry.has_failed:
                self._gather(entry, record)
            is_over = entry.has_failed or all(row.has_stopped for row in entry.rows)
            is_due = is_over or 2 * len(self._waiting) > entry.place.step * record.rows
            return (is_due and self.run_pending_checks()) or has_left

    def run_pending_checks(self) -> bool:
        checks, self._waiting = self._waiting, []
        found: list[Attachment] = [check.declined(check.problem) for check in checks if check.problem]
        if open_checks := [check for check in checks if not check.problem]:
            try:
                frozen = freeze(self._live.parts.root, self._live.model)
                for check in open_checks:
                    check.frozen = frozen
                found += list(Plan(frozen, self._budget).answer(open_checks, set()))
            except Exception as error:
                found += [check.declined(reason_of(error)) for check in open_checks]
        if found:
            self._output.attach(sorted(found, key=lambda each: (each.step, each.row)), self._branch)
        return bool(found)
