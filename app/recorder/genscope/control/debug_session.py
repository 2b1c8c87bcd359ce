"""Follows a program's steps: it enters each in the journal, has it verified, and holds the program at the gate."""

import time
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from ..base.errors import Remarks
from ..base.identity import ByIdentity
from ..capture.model.inputs import Call
from ..capture.model.model import Model
from ..capture.step.evidence import Step
from ..capture.step.kept import KeptTensors
from ..recording.calls.listener import StepListener
from ..records.rows import StepRecord
from ..records.schema import NO_TOKEN, Request, SequenceRecord
from ..reference.arguments import FirstCall
from ..reference.changes import Snapshot
from .following import Following
from .gate import Gate
from .journal import EMBEDDING, FILLER, GENERATED, PADDING, PROMPT, Counts, Entry, Item, Keeping, Line, Place, Row
from .live_model import LiveModel
from .own_cache import OwnCache
from .server import Server

# A pass costs the whole sequence, so after the first steps the reference gets only so much of the time.
ALWAYS_VERIFIED = 4
SPARE_SECONDS = 3
TIMES_THE_PROGRAM = 2


def obstacle_in(record: StepRecord, live: LiveModel) -> str:
    """What a step had that genscope's own loop could not give again."""
    details, info = record.details, live.info
    reasons = (
        (info.has_encoder, "the model attends to an encoder's output"),
        (info.ranks, "the model is sharded over several processes"),
        (len(details.sequences) != record.rows, "a row holds several sequences"),
        (not record.ids or not isinstance(record.ids[0][0], int), "its input is not one token per position"),
        (details.side_inputs, f"the decoder was also given {', '.join(details.side_inputs)}"),
        (details.sees_ahead, f"some positions attend to later ones, because {details.sees_ahead}"),
        (info.position_axes > 1 and details.attachments, "an image's positions have three axes"),
        (any(each.guessed for each in details.sequences), "genscope could not see which sequence the step continues"),
        (len({each.past for each in details.sequences}) > 1, "its rows have different numbers of cached positions"),
    )
    return next((reason for holds, reason in reasons if holds), "")


class DebugSession(StepListener):
    def __init__(self, server: Server, gate: Gate, keeping: Keeping) -> None:
        self._server, self._gate, self._keeping = server, gate, keeping
        self._following = Following(keeping.paths, keeping.everything, has_stack=True)
        self._models: ByIdentity[LiveModel] = ByIdentity()
        self._held: nn.Module | None = None  # so that it can be looked at once the program has ended
        self._before_steps: ByIdentity[tuple[Snapshot, dict[int, FirstCall]]] = ByIdentity()
        self._lines: dict[tuple[int | None, int], tuple[Row, str]] = {}  # by model and sequence, with any obstacle
        self._embeddings: dict[str, bytes] = {}
        self._requests: dict[int, Request] = {}
        self._counts = Counts()
        self._spare, self._resumed = float(SPARE_SECONDS), time.monotonic()

    def on_model(self) -> None:
        self._held = None  # the program may have dropped the last one to make room

    def around_model(self, module: nn.Module, proceed: Callable[[], Any]) -> Any:
        return self._following.around_model(module, proceed) if self._keeping.is_on else proceed()

    def on_step(self, step: Step) -> None:
        if self._keeping.is_on:
            self._following.wanted = self._keeping.paths
            self._following.on_step(step)

    def release(self) -> None:
        """Before the program goes on, all that branches have made is taken away."""
        self._server.loop.cache = OwnCache()
        for live in self._models.values():
            live.release()

    def _live(self, model: Model) -> LiveModel:
        if (live := self._models.get(model)) is None:
            self._models[model] = live = LiveModel(model)
        return live

    def before_step(self, model: Model, calls: tuple[Call, ...]) -> KeptTensors:
        self._server.live = live = self._live(model)
        self._held = calls[0].module
        if not self._gate.has_arrived:
            self._server.output.add_model(model.record)
        self._gate.pass_through()
        self._resumed, kept, library = time.monotonic(), KeptTensors(), model.library
        with Remarks():  # a branch then says that it cannot call the model
            firsts = {}
            if live.first is None and not library.has_standard_arguments and (ids := calls[-1].ids) is not None:
                rows, fed = (1, 1, *ids.shape)[-2:]
                firsts = {id(call.module): FirstCall.of(call, rows, fed) for call in calls}
            self._before_steps[kept] = (
                live.changes.before_step(calls[-1].module, not library.has_explicit_cache),
                firsts,
            )
        return kept

    def _items(self, record: StepRecord, row: int) -> list[Item]:
        items = [
            Item(PROMPT if origin == EMBEDDING else origin, token)
            for origin, token in zip(record.origins[row], record.ids[row], strict=True)
        ]
        for each in record.details.embeddings:
            if each.row == row and (item := items[each.index]).token == NO_TOKEN:
                origin = PADDING if item.origin == PADDING else EMBEDDING
                items[each.index] = Item(
                    origin, NO_TOKEN, self._embeddings[each.digest], each.segment, each.segment_row
                )
        return items

    def _due(self, record: StepRecord, sequence: SequenceRecord, last: Item) -> list[Item]:
        """A hand-written loop shows its choice only at its next step, and until then the likeliest stands for it."""
        request, end = (
            self._requests.get(-1 if sequence.request is None else sequence.request),
            sequence.past + sequence.fed,
        )
        if (token := record.chosen[sequence.row]) != NO_TOKEN:
            return [Item(GENERATED, token)]
        if request is not None and not request.inferred and request.prompts:
            prompt = request.prompts[sequence.row * len(request.prompts) // record.rows]
            padding = {index for run in prompt.padding for index in range(*run)}
            rest = [Item(PADDING if index in padding else PROMPT, each) for index, each in enumerate(prompt.ids)]
            if (rest := rest[max(end - (prompt.past or 0), 0) :]) and not prompt.digests:
                return rest
        top = record.details.row_records[sequence.row].top
        return [last] if last.origin == FILLER else [] if top is None else [Item(GENERATED, top.ids[0])]

    def _enter_rows(self, entry: Entry, record: StepRecord, model: int | None) -> None:
        sequences = record.details.sequences
        sources = [self._lines.get((model, each.id if each.parent is None else each.parent)) for each in sequences]
        for sequence, source in zip(sequences, sources, strict=True):
            if sequence.past and not entry.obstacle:
                is_seen = source is not None and (source[1] or source[0].line.length >= sequence.past)
                entry.obstacle = (
                    source[1] if source and is_seen else "its cache was filled where genscope did not see it"
                )
        for sequence, source in zip(sequences, sources, strict=True):
            row = Row(Line(None, 0, []), sequence.id, sequence.parent)
            if not entry.obstacle:
                earlier, items = source[0] if source and sequence.past else None, self._items(record, sequence.row)
                row.line = Line(earlier.line if earlier else None, sequence.past, [] if entry.has_failed else items)
                row.due = items if entry.has_failed else self._due(record, sequence, items[-1])
                outcome = record.details.row_records[sequence.row]
                row.top, row.has_stopped = outcome.top, bool(outcome.stop) or items[-1].origin == FILLER
                if earlier and earlier.line.length == sequence.past and items[0].origin == GENERATED:
                    earlier.due = items[:1]
                entry.rows.append(row)
            self._lines[model, sequence.id] = row, entry.obstacle

    def _enter(self, step: Step, record: StepRecord, head: nn.Module | None) -> None:
        assert record.number is not None
        live, has_failed = self._live(step.model), record.details.error is not None
        live.head = live.head if head is None else weakref.ref(head)
        self._embeddings |= record.new_embeddings
        self._requests |= {each.id: each for each in record.requests}
        self._counts = self._counts.after(record, self._server.output.segment_count())
        entry = Entry(Place(0, record.number), live, self._counts, has_failed=has_failed, cache=record.cache)
        entry.kept, entry.end, remarks = step.kept, record.past + record.fed, Remarks()
        with remarks:
            if (before := self._before_steps.get(step.kept)) is not None:
                live.changes.after_step(step.calls[-1].module, before[0])
                live.first = live.first or (before[1].get(id(head)) if record.past == 0 else None)
                self._before_steps = ByIdentity()
            entry.obstacle = obstacle_in(record, live)
            self._enter_rows(entry, record, step.model.record.number)
        entry.obstacle = entry.obstacle or "".join(remarks.notes)
        self._server.journal.add(entry)

    def after_step(self, step: Step, record: StepRecord, head: nn.Module | None, verify: Callable[[], None]) -> None:
        if record.number is None:
            return
        self._enter(step, record, head)
        now = time.monotonic()
        self._spare += TIMES_THE_PROGRAM * (now - self._resumed)
        if self._spare > 0 or record.number < ALWAYS_VERIFIED:
            verify()
            self._spare -= time.monotonic() - now
        self._gate.pass_through(record.number + 1)
        self._resumed = time.monotonic()
