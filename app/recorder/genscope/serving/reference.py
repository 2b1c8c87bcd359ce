"""Holds an engine's requests to cache-free passes that share none of its kernels."""

import functools
import weakref
from collections.abc import Callable

import numpy as np
import torch
from torch import nn

from ..adapters import library_of
from ..errors import describe_error, is_interrupt
from ..observe import anatomy
from ..observe.attention import CHANNELS
from ..observe.kernels import KERNELS
from ..observe.model import Model
from ..recorder import decoders_in
from ..records.attachments import Attachment, ReferenceOutput
from ..records.steps import NO_TOKEN, StepRecord
from ..reference.arguments import FirstCall
from ..reference.budget import Budget
from ..reference.changes import Changes
from ..reference.checks import Node, PendingCheck
from ..reference.doubts import CHANGED
from ..reference.passes import FrozenModel, Reference
from ..reference.plan import Plan
from ..reference.refusal import NoReference
from ..reference.written import WrittenKeys
from .batch import Batch
from .requests import LiveRequest

MOST_WAITING = 4096
HAS_ADAPTER = "the reference does not apply a request's adapter"
HAS_MEDIA = "the reference is not given a request's images or audio"


def reason_of(error: Exception) -> str:
    if is_interrupt(error):
        raise error
    return str(error) if isinstance(error, NoReference) else describe_error(error)


def freeze(root: nn.Module, model: Model) -> FrozenModel:
    KERNELS.search([])
    replacements = model.library.prepare_reference(list(root.modules()))
    return FrozenModel(model, root, replacements, Changes(), FirstCall((None, None), {}, 1, 1, 2))


def place_of(attachment: Attachment) -> tuple[int, int]:
    """The checker reports a step's first request that differs, which is also the one that is diagnosed."""
    return attachment.step, attachment.indices[0][0] if isinstance(attachment, ReferenceOutput) else 0


class EngineReference:
    def __init__(self, load: Callable[[], nn.Module], layers: int) -> None:
        self._load, self._layers = load, layers
        self._root: nn.Module | None = None  # which a `FrozenModel` holds only weakly
        self._paths: dict[LiveRequest, tuple[list[Node], WrittenKeys | None]] = {}
        self._waiting: list[PendingCheck] = []
        self._budget = Budget()

    def forget(self, live: LiveRequest) -> None:
        self._paths.pop(live, None)

    def is_due(self) -> bool:
        return len(self._waiting) >= MOST_WAITING

    def _extend(
        self, live: LiveRequest, past: int, ids: list[int], positions: list[int]
    ) -> tuple[list[Node], WrittenKeys]:
        """The prompt is as it was asked for, whatever the cache holds and whatever was fed."""
        path, written = self._paths.get(live, ([], None))
        begin, prompt = min(len(path), past), live.asked.ids
        del path[begin:]
        for position in range(begin, past + len(ids)):
            token = prompt[position] if position < len(prompt) else ids[position - past]
            path.append(Node(path[-1] if path else None, token, live.asked.rows.get(position), position))
        while written is not None and written.begin >= begin:
            written = written.before
        applied = np.array([*range(begin, past), *positions])
        unread = np.broadcast_to(np.float32("nan"), (self._layers, len(applied), 2 * CHANNELS))
        self._paths[live] = path, (written := WrittenKeys(written, begin, unread, applied))
        self._budget.fed += len(applied)
        return path[past:], written

    def add(self, record: StepRecord, batch: Batch, lives: list[LiveRequest]) -> None:
        for line, (live, each) in enumerate(zip(lives, record.details.sequences, strict=True)):
            places = slice(each.begin, each.begin + each.fed)
            nodes, written = self._extend(live, each.past, batch.ids[places], batch.positions[places])
            summaries = (
                np.zeros((0, each.fed, 6), np.float32) if batch.summaries is None else batch.summaries[:, places]
            )
            check = PendingCheck(record, each, list(range(places.start, places.stop)), nodes, batch.layers, summaries)
            is_whole = live.asked.ids.count(NO_TOKEN) == len(live.asked.rows)
            check.written, check.problem = written, HAS_ADAPTER if live.asked.adapter else "" if is_whole else HAS_MEDIA
            check.parts, check.parts_line = batch.parts, line
            self._waiting.append(check)

    @functools.cached_property
    def _frozen(self) -> FrozenModel | str:
        """Or why there is none."""
        try:
            self._root = root = self._load()
            stack = decoders_in(root)[0].stack
            model = Model(stack, root, anatomy.find_layers(stack), library_of(stack))
        except Exception as error:
            return f"the reference could not be loaded: {reason_of(error)}"
        if len(model.layers) != self._layers:
            return f"the reference has {len(model.layers)} layers, where the engine's model has {self._layers}"
        return freeze(root, model)

    def _answer(self, checks: list[PendingCheck]) -> list[Attachment]:
        try:
            if isinstance(frozen := self._frozen, str):
                raise NoReference(frozen)
            if not frozen.is_intact():
                raise NoReference(CHANGED)
            for check in checks:
                check.frozen = frozen
            return list(Plan(frozen, self._budget).answer(checks, set()))
        except Exception as error:
            return [check.declined(reason_of(error)) for check in checks]

    def answer(self) -> list[Attachment]:
        checks, self._waiting = self._waiting, []
        found = [check.declined(check.problem) for check in checks if check.problem]
        if open_checks := [check for check in checks if not check.problem]:
            with torch.inference_mode(False), torch.no_grad():
                found += self._answer(open_checks)
        return sorted(found, key=place_of)


class OwnReference(EngineReference):
    """For an engine that runs the program's own model, which may be changed or dropped whenever no request waits."""

    def __init__(self, root: nn.Module, model: Model, hint: Reference | None) -> None:
        super().__init__(weakref.ref(root), len(model.layers))  # type: ignore[arg-type]
        self._model, self._hint = model, hint

    def add(self, record: StepRecord, batch: Batch, lives: list[LiveRequest]) -> None:
        if not self._waiting:
            try:
                self._frozen = freeze(self._load(), self._model)
                self._frozen.reference = self._hint
            except Exception as error:
                self._frozen = f"the model could not be copied: {reason_of(error)}"
        super().add(record, batch, lives)

    def answer(self) -> list[Attachment]:
        try:
            return super().answer()
        finally:
            vars(self).pop("_frozen", None)  # it holds the weights
