"""genscope's own small loop: it takes one step from any place of a trace, and writes it."""

import json
import math
from dataclasses import dataclass, replace

import torch

from ..base.errors import InputError
from ..capture.attention.masks import runs_of
from ..capture.step.logits import top_k
from ..capture.tensors import digest_sums, format_digests
from ..records.edits import Edit
from ..records.output import Output
from ..records.rows import StepRecord
from ..records.schema import NO_TOKEN, EditValues, FedEmbedding, Prompt, Request, SequenceRecord
from ..records.writer import OwnStep
from .following import Following
from .inputs import Segment, items_of
from .journal import FILLER, GENERATED, PADDING, Counts, Edited, Entry, Item, Journal, Line, Place, Row
from .live_model import LiveModel
from .own_cache import OwnCache, Report, feed_of, is_recurrent
from .plan import Plan, from_the_start, going_on, is_ragged, repeating
from .sampling import RunOptions, draw, processed
from .watcher import UnwrittenStep


@dataclass
class StepRequest:
    """What the user asks of one step."""

    place: Place  # that it goes on from
    options: RunOptions
    inputs: list[Segment]
    edits: list[Edit]
    label: str


def embeddings_of(rows: list[list[Item]]) -> list[FedEmbedding]:
    given = feed_of(rows, torch.zeros(len(rows), 0), ()).embeddings
    values = torch.stack(list(given.values())) if given else torch.zeros(0, 1)
    digests, norms = format_digests(digest_sums(values)), values.norm(dim=1).numpy()
    return [
        FedEmbedding(
            row,
            index,
            digest=digest,
            norm=norm,
            computed=False,
            segment=rows[row][index].segment,
            segment_row=rows[row][index].segment_row,
        )
        for (row, index), digest, norm in zip(given, digests, norms, strict=True)
    ]


def request_of(number: int, plan: Plan, live: LiveModel, options: RunOptions) -> Request:
    """Without new input, nobody has made a call."""
    request = Request(number, source="", inferred=not plan.has_input, max_new_tokens=options.max_new_tokens)
    for row in plan.rows:
        items = row.line.items() + row.due
        padding = runs_of([index for index, item in enumerate(items) if item.origin == PADDING])
        digests = [each.digest for each in embeddings_of([items])]
        request.prompts.append(Prompt([item.token for item in items], digests, padding))
    request.given = request.settings = options.sampling.settings()
    request.eos_ids = () if options.ignore_eos else live.info.eos_ids
    return request


def pad_of(live: LiveModel) -> int:
    tokens = live.info.tokens
    known = [tokens.pad if tokens else None, *live.info.eos_ids]
    return next((token for token in known if token is not None and 0 <= token < live.info.vocabulary), 0)


def choose(taken: UnwrittenStep, rows: list[Row], live: LiveModel, order: StepRequest) -> None:
    """Gives each row that has fed all that was due its next token."""
    record, logits, options = taken.record, taken.kept.logits, order.options
    assert logits is not None
    forced = {
        each.index("row", len(rows)): each.index("token", logits.shape[1])
        for each in order.edits
        if each.kind == "choose"
    }
    for index, (row, outcome) in enumerate(zip(rows, record.details.row_records, strict=True)):
        row.top = outcome.top
        if row.due or row.has_stopped:
            row.due = row.due or [Item(FILLER, pad_of(live))]
            continue
        sampling, is_plain = options.sampling, not options.sampling.settings()
        earlier = [] if is_plain else [each for each in row.line.items() if each.origin != PADDING]
        tokens, length = [each.token for each in earlier if each.token != NO_TOKEN], row.line.past + len(row.line.fed)
        produced = next((age for age, each in enumerate(reversed(earlier)) if each.origin != GENERATED), 0)
        banned = sampling.limits.ruled_out(tokens, length, produced, live.info.eos_ids)
        scores = processed(logits[index], sampling, tokens, banned)
        ordinal = sum(each.origin == GENERATED for each in earlier)
        record.chosen[index] = token = forced.get(index, draw(scores, sampling, index, ordinal))
        outcome.processed = None if is_plain else top_k(scores[None])[0]
        row.due, row.produced = [Item(GENERATED, token)], row.produced + 1
        is_eos = token in live.info.eos_ids and not options.ignore_eos
        is_long = row.produced >= options.max_new_tokens or length + 1 >= (options.max_length or math.inf)
        outcome.stop = "eos" if is_eos else "length" if is_long else ""
        row.has_stopped = bool(outcome.stop)


def note_rebuilt(record: StepRecord, rebuilt: StepRecord) -> None:
    """The states that the cache was filled with round differently from those in the trace."""
    for layer, earlier in zip(record.details.layers, rebuilt.details.layers, strict=False):
        if layer.shards[0].state is not None and earlier.shards[0].state is not None:
            layer.shards[0].state.rebuilt = earlier.shards[0].state.after


class Loop:
    def __init__(self, output: Output, journal: Journal) -> None:
        self._output, self._journal, self.cache = output, journal, OwnCache()
        self.last_record: StepRecord | None = None

    def _last_with_rows(self, place: Place) -> Entry | None:
        """An exception outside the model is a step that fed nothing."""
        entries = (self._journal.at(Place(place.branch, step)) for step in range(place.step, -1, -1))
        return next((each for each in entries if each.rows or not each.has_failed), None)

    def _plan(self, order: StepRequest, usual: LiveModel | None) -> tuple[Plan, LiveModel, Entry | None]:
        """With the step that it repeats, if there is nothing new to feed and the old line went on."""
        before, following = self._last_with_rows(order.place), self._journal.after(order.place)
        repeated = following if following and (following.rows or following.obstacle) and not order.inputs else None
        basis = repeated or before
        live = basis.live if basis else following.live if following and following.live else usual
        if live is None:
            raise InputError("the program", "it has not called a model")
        if basis is not None and basis.obstacle:
            raise live.refusal(f"genscope's own loop cannot take over at step {basis.place.step}: {basis.obstacle}")
        segments = self._counts(order.place).segments
        lengths = [row.line.length for row in before.rows] if before else []
        plan = (
            repeating(repeated, before)
            if repeated
            else going_on(before, items_of(order.inputs, live, lengths, segments))
        )
        is_cached = live.driver.has_cache and order.options.cache != "none"
        would_scan = plan.has_input and not repeated and plan.past > 0 and plan.waiting > 1 and is_recurrent(live)
        if all(row.has_stopped for row in plan.rows):
            plan.rows = [replace(row, produced=0, has_stopped=row.due[0].origin == FILLER) for row in plan.rows]
            plan.request = None
        if is_ragged(plan) or would_scan or not is_cached:
            plan = from_the_start(plan, pad_of(live))
        return plan, live, repeated

    def _counts(self, place: Place) -> Counts:
        return Counts() if place.step < 0 else self._journal.at(place).counts

    def step(self, order: StepRequest, usual: LiveModel | None, must_fork: bool, report: Report) -> Entry:
        plan, live, repeated = self._plan(order, usual)
        options, counts = order.options, self._counts(order.place)
        is_cached = live.driver.has_cache and options.cache != "none"
        count = min(plan.waiting, options.prefill_chunk or plan.waiting) if is_cached else plan.waiting
        count = len(repeated.rows[0].line.fed) or count if repeated and not plan.was_padded_anew else count
        fed = [row.due[:count] for row in plan.rows]

        rebuilt = self.cache.prepare(live, plan, options, report)
        taken = self.cache.run(live, fed, order.edits, report)
        record, has_failed = taken.record, taken.record.details.error is not None
        if rebuilt is not None:
            note_rebuilt(record, rebuilt.record)
        if plan.request is None or plan.settings != options:
            plan.rows = [replace(row, produced=0) for row in plan.rows]
            plan.request = counts.requests
            record.requests = [request_of(plan.request, plan, live, options)]
        else:
            record.requests = []
        record.cache = None if not is_cached else counts.caches if plan.cache is None or plan.is_anew else plan.cache
        record.details.sequences = [
            SequenceRecord(
                counts.sequences + index if plan.is_anew else row.sequence,
                row=index,
                begin=0,
                fed=count,
                past=plan.past,
                parent=row.parent,
                request=plan.request,
            )
            for index, row in enumerate(plan.rows)
        ]
        describe_feed(record, fed, plan, order)

        rows = [
            replace(row, line=Line(row.line, plan.past, []), top=None)
            if has_failed
            else replace(row, line=Line(row.line, plan.past, items), sequence=sequence.id, due=row.due[count:])
            for row, items, sequence in zip(plan.rows, fed, record.details.sequences, strict=True)
        ]
        if not has_failed:
            choose(taken, rows, live, order)
        changes = [each for each in order.edits if each.kind != "choose" and not has_failed]
        entry = Entry(
            self._write(order, live, record, repeated, must_fork),
            live,
            counts.after(record, repeated.counts.segments if repeated else counts.segments + len(order.inputs)),
            rows,
            has_failed=has_failed,
            is_own=True,
            has_input=plan.has_input,
            end=plan.past + count,
            request=plan.request,
            settings=options,
            cache=record.cache,
            edited=(*plan.edited, Edited(plan.past, plan.past + count, changes)) if changes else plan.edited,
            kept=taken.kept,
            stops=[each.stop for each in record.details.row_records],
        )
        self._journal.add(entry)
        self.last_record = record
        self.cache.holds = None if has_failed else entry
        return entry

    def _write(
        self, order: StepRequest, live: LiveModel, record: StepRecord, repeated: Entry | None, must_fork: bool
    ) -> Place:
        (parent, step), journal = order.place, self._journal
        forks = must_fork or bool(order.label) or journal.after(order.place) is not None
        own = OwnStep(journal.fork(order.place) if forks else parent, step + 1, parent if forks else None, order.label)
        own.segments = [(json.dumps(each.info), each.floats) for each in order.inputs]
        own.repeats = None if repeated is None else repeated.place.branch
        self._output.add_step(live.model.record, record, own)
        if record.number is None:
            raise InputError(self._output.path, "it can no longer be written")
        return Place(own.branch, own.step)

    def repeat_for_numbers(self, entry: Entry, report: Report, following: Following | None = None) -> None:
        """For one of its own steps that has given them up, or that is to be followed inside."""
        assert entry.live is not None
        assert isinstance(entry.settings, RunOptions)
        plan = repeating(entry, None)
        self.cache.prepare(entry.live, plan, entry.settings, report)
        edits = [edit for each in entry.edited if each.past == plan.past for edit in each.edits]
        fed = [row.line.fed or row.due for row in entry.rows]
        entry.kept = self.cache.run(entry.live, fed, edits, report, following).kept
        self._journal.note_numbers(entry)


def describe_feed(record: StepRecord, fed: list[list[Item]], plan: Plan, order: StepRequest) -> None:
    """The loop knows what the recorder can only infer."""
    record.ids = [[item.token for item in row] for row in fed]
    record.origins = ["".join(item.origin for item in row) for row in fed]
    details = record.details
    details.embeddings, record.new_embeddings = embeddings_of(fed), {}
    details.edits, details.source = [each.text for each in order.edits], ""
    details.edit_values = [
        EditValues(index, each.tensor) for index, each in enumerate(order.edits) if each.tensor is not None
    ]
    details.remarks += plan.remarks
    for outcome in details.row_records:
        outcome.parent = None
