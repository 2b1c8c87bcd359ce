"""Turns what a step was seen to do into its record, and adds it to the model's history."""

import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from ..base.errors import attempt
from ..capture.model.model import Model
from ..capture.step.cross import Encodings
from ..capture.step.evidence import Step
from ..capture.step.failure import error_of, is_stop
from ..capture.step.gathering import drop_lost
from ..capture.taps.effects import Effects
from ..capture.tensors import ZERO_DIGEST, Floats, Integers, Padding
from ..records.rows import StepRecord
from ..records.schema import NO_TOKEN, Dropout, MaskRecord, RowRecord, SequenceRecord
from .attention import reads
from .attention.cross import CrossKeys, add_cross
from .attention.groups import key_groups
from .attention.layers import add_layers, add_summaries, add_unwatched_layers, remark_on_layers, sees_ahead
from .keys import KeyGroup
from .positions.applied import AppliedPositions, told_slots
from .positions.rotation import UNKNOWN
from .sequences.compiled import CompiledSpans
from .sequences.history import PADDING, History, Sequence, States
from .sequences.origins import add_origins, add_tokens, name_choices, padding_of
from .sequences.spans import Row, RowEvidence, Span


@dataclass
class Context:
    """What the calls around a step know of it."""

    request: int | None
    given_embeddings: bool
    padding_mask: Tensor | None  # as it was before a 4D mask was made of it
    caches: Iterator[int]
    encodings: Encodings
    effects: Effects
    has_drafts: bool


class ModelMemory:
    """What analysis remembers of one model's earlier steps. Threads share it."""

    def __init__(self, model: Model) -> None:
        self.lock = threading.RLock()
        self.history = History(len(model.kinds))
        self.positions = AppliedPositions(model)
        self.cross_keys = CrossKeys()


class Assembly:
    """A stage that fails leaves a remark, and the others do what they can without it."""

    def __init__(self, step: Step, memory: ModelMemory, context: Context, error: BaseException | None) -> None:
        self._step = step
        self._model = step.model
        self._memory = memory
        self._history = memory.history
        self._context = context
        rows, fed = (step.rows, step.fed) if step.rows else (1, 0)
        self.record = record = StepRecord(rows, fed, ["?" * fed] * rows, [NO_TOKEN] * rows)
        details = record.details
        details.row_records, details.remarks = [RowRecord() for _ in range(rows)], step.remarks.notes
        details.inputs, details.transfers = step.inputs.records, step.transfers
        if error is not None:
            details.error = error_of(error, step.running_layer())
            details.error.is_stop = bool(attempt(lambda: is_stop(error)))
        self.spans: list[Span] = []
        self.layers: list[int] = []
        self.summaries: Floats = np.zeros((0, rows, fed, 6), np.float32)
        self._groups: list[KeyGroup] = []
        self._widest: KeyGroup | None = None
        self._compiled_spans: list[Span] = []
        self._padding: Padding | None = None
        self._positions: Integers = np.full((rows, fed), UNKNOWN)
        self._masks: dict[int, MaskRecord] = {}
        self._sees_ahead = False
        self._earlier: list[Sequence] = []

    def fill(self, loss: Exception | None) -> None:
        """Once the evidence is on the host. `loss` is the failure of a GPU that kept some of it from arriving."""
        step, record, context = self._step, self.record, self._context
        rows, fed, details = record.rows, record.fed, record.details
        record.past, record.seconds = step.cache.past, time.perf_counter() - step.started
        self._earlier = self._history.last_step
        if step.uses_gpu:
            drop_lost(step)
        if loss is not None and details.error is None:
            details.error = error_of(loss)
        stages = (
            self._add_tokens,
            self._revise_layers,
            self._group_keys,
            self._add_positions,
            self._add_sequences,
            self._read_masks,
            self._add_layers,
            self._add_origins,
            self._add_extras,
        )
        for stage in stages if fed else ():
            with step.remarks:
                stage()
        if not details.sequences:
            details.sequences = [
                SequenceRecord(
                    -1 - row, row=row, begin=0, fed=fed, past=record.past, request=context.request, guessed=True
                )
                for row in range(rows)
            ]

    def _add_tokens(self) -> None:
        add_tokens(self._step, self._history, self.record, self._context.given_embeddings)

    def _revise_layers(self) -> None:
        for index, visit in self._step.visits.items():
            if visit.has_false_state:
                self._model.give_up_on(index)
            attends = visit.attended is not None or visit.has_opaque_kernel
            if attends or (visit.shard.state is not None and visit.shard.state.after):
                self._model.learn(index, attends)

    def _group_keys(self) -> None:
        step, record = self._step, self.record
        record.slots = told_slots(step)
        self._groups = key_groups(step, self._history, record.slots)
        self._widest = next(iter(self._groups), None)
        if step.cache.view is None and self._widest is not None:
            record.past = max(int(self._widest.own[0][0]), 0)
        if step.is_compiled:
            held = None if self._model.has_only_states and step.cache.holder is not None else self._held()
            self._compiled_spans = CompiledSpans(step, self._history).spans(
                held, self._context.request is not None, self._context.has_drafts
            )
            record.past = max(span.past for span in self._compiled_spans)
        self._padding = padding_of(step, self._history, record, self._widest, self._context.padding_mask)

    def _add_positions(self) -> None:
        self._positions = self._memory.positions.add_positions(self._step, self.record, self._padding)
        self._memory.positions.add_key_positions(self._step, self.record, self._groups, self._positions)

    def _states(self, are_new: bool) -> list[States]:
        """For each row."""
        states = [visit.shard.state for visit in self._step.visits.values() if visit.shard.state is not None]
        return list(zip(*filter(None, [each.after if are_new else each.before for each in states]), strict=True))

    def _held(self) -> int | None:
        """How many positions the cache or the caller says that there are."""
        step = self._step
        if step.cache.view is not None:
            return (
                (None if step.cache.has_state else 0)
                if not step.cache.past and self._model.has_only_states
                else step.cache.past
            )
        is_inside = any(visit.found is not None and visit.found.is_inside for visit in step.visits.values())
        if self._model.library.has_explicit_cache and step.cache.holder is None and not is_inside:
            return 0
        return self.record.slots[0] if self.record.slots else step.positions.start

    def _find_spans(self) -> list[Span]:
        step, record, held = self._step, self.record, self._held()
        if self._padding is not None:
            self._positions = np.where(self._padding, PADDING, self._positions)
        if step.is_compiled:
            return self._compiled_spans
        first_ids, states = [row[0] for row in record.ids] or [NO_TOKEN] * step.rows, self._states(are_new=False)
        evidence = RowEvidence(
            step.fed, self._positions, first_ids, self._widest, states, step.cache.holder, held, self._context.request
        )
        kinds = {visit.shard.kv.kind for visit in step.visits.values() if visit.shard.kv is not None}
        evidence.counted = step.cache.past if kinds and "static" not in kinds and self._was_given_zeros() else 0
        spans = [span for row in range(step.rows) for span in Row(self._history, evidence, row).spans()]
        for visit in step.visits.values() if states else ():
            found, state = visit.found, visit.shard.state
            if found is None or state is None or not state.before or set(state.before) == {ZERO_DIGEST}:
                continue
            # A model that keeps its state may well ignore it at a prompt, and that cannot be seen from outside.
            if found.is_inside and held is None and step.fed > 1 and self._widest is None:
                spans = [Span(row, 0, step.fed, guessed=True) for row in range(step.rows)]
            if all(span.past == 0 for span in spans) and (held == 0 or found.is_inside):
                state.before = [ZERO_DIGEST] * step.rows
        if step.cache.view is None or (self._widest is None and self._model.has_only_states):
            past = max(span.past for span in spans)
            record.past = past if self._widest is None else max(min(past, self._widest.visible.keys - step.fed), 0)
            if step.cache.view is not None and self._padding is not None:
                self._padding = padding_of(step, self._history, record, None, self._context.padding_mask)
        return spans

    def _was_given_zeros(self) -> bool:
        """Whether any zeros among its keys came with the cache. In one that steps have filled, they were wiped."""
        step, own = self._step, self._history.by_cache.get(self._step.cache.holder)
        is_unrolled = self._widest is not None and self._widest.visible.keys == step.cache.past + step.fed
        return is_unrolled and (own is None or not np.nan_to_num(own[0].rows[:, 0]).any())

    def _cache_number(self, first: Span) -> int | None:
        step = self._step
        if known := self._history.by_cache.get(step.cache.holder):
            return known[0].cache
        if first.parent is not None and (step.cache.view is None or first.past == first.parent.length):
            return first.parent.cache
        is_absent = (
            self._model.library.has_explicit_cache and step.cache.holder is None and not step.arguments.get("use_cache")
        )
        return None if is_absent and not first.past and not self._states(are_new=True) else next(self._context.caches)

    def _is_sent_to_slots(self) -> bool:
        """Whether the caller says where to write, so that going back takes no crop."""
        step = self._step
        if step.cache.view is None:
            return step.positions.start is not None or "input_pos" in step.arguments
        return any(visit.shard.kv is not None and visit.shard.kv.kind == "static" for visit in step.visits.values())

    def _add_sequences(self) -> None:
        step, record, spans = self._step, self.record, self._find_spans()
        record.cache = self._cache_number(spans[0])
        if not record.slots and record.cache is not None:
            own = None if self._widest is None or step.cache.view is not None else self._widest.own[0].tolist()
            record.slots = own if own and min(own) >= 0 else list(range(record.past, record.past + record.fed))
        were_cut = [span.parent is not None and span.past < span.parent.length for span in spans]
        for span in spans:
            parent = span.parent
            if parent is not None and span.begin == 0 and parent.row != span.row and parent.cache == record.cache:
                record.details.row_records[span.row].parent = parent.row
        states = self._states(are_new=True) or [()] * step.rows
        fields = [self._extend(span, states[span.row]) for span in spans]
        for each, was_cut in zip(fields, were_cut, strict=True):
            each.overwrites = was_cut and self._is_sent_to_slots()
        self.spans, record.details.sequences = spans, fields

    def _extend(self, span: Span, states: States) -> SequenceRecord:
        parent = span.parent if span.earlier is None else span.earlier.sequence
        # A failed step leaves what it went on from as it was.
        may_go_on = span.earlier is None and self.record.details.error is None
        goes_on = parent is not None and may_go_on and span.past == parent.length
        sequence = parent if parent is not None and goes_on else self._history.start(parent, span.past)
        span.sequence = sequence
        sequence.grow(span.fed)
        marks = sequence.marks[span.past : sequence.length]
        marks[:, 0], marks[-1, 2] = self._positions[span.row, span.places], hash(states)
        sequence.states, sequence.guessed = states, sequence.guessed or span.guessed
        sequence.row, sequence.cache = span.row, self.record.cache
        sequence.pruned_to = self._step.cache.pruned_to
        if self._step.cache.digests is not None:
            sequence.cache_digests |= dict.fromkeys(self._step.cache.digests.left_by(span.row), sequence.length)
        for group in self._groups:
            reads.store(group, span)
        source = None if parent is None or goes_on else parent.id
        return SequenceRecord(
            sequence.id,
            row=span.row,
            begin=span.begin,
            fed=span.fed,
            past=span.past,
            parent=source,
            guessed=sequence.guessed,
        )

    def _read_masks(self) -> None:
        step, history, infos = self._step, self._history, self._model.info.layers
        for group in self._groups if self.spans else ():
            kinds = [infos[layer].mask for layer in group.layers]
            masks = reads.masks_of(history, group, kinds, self.spans, self.record.past + step.fed)
            self._masks.update(zip(group.layers, masks, strict=True))
        if self.spans and self.record.details.error is None:
            fed: list[Sequence] = [span.sequence for span in self.spans if span.sequence is not None]
            history.keep(fed)
            history.by_cache[step.cache.holder] = fed

    def _add_layers(self) -> None:
        step = self._step
        if step.is_compiled:
            add_unwatched_layers(step, self.record)
            return
        layers = add_layers(step, self.record, self._masks)
        self.layers, self.summaries = step.outputs.summaries()
        for index, shape in step.outputs.misfits.items():
            layers[index].output_shape = shape
        if step.outputs.are_left_alone is not None:
            self._model.behaviour.leaves_outputs_alone = step.outputs.are_left_alone
        if self.layers:
            add_summaries(self.record, [layers[index] for index in self.layers], self.summaries)
        self.record.details.parts = step.added.table(len(self._model.parts), step.rows, step.fed)
        if step.added.are_left_alone is not None:
            self._model.behaviour.leaves_parts_alone = step.added.are_left_alone
        if self.record.details.error is None:
            remark_on_layers(step)

    def _add_origins(self) -> None:
        if self.spans:
            add_origins(self.record, self._padding)
        if self.spans and self._context.request is None:
            name_choices(self.record, self.spans, self._history, self._earlier)
        self._sees_ahead = sees_ahead(self.record)
        if self._sees_ahead:
            reason = "the model added positions of its own" if self._step.is_reshaped else ""
            self.record.details.sees_ahead = self._model.library.reason_to_see_ahead(self._step.calls) or reason

    def _add_extras(self) -> None:
        """What reaches the decoder besides its tokens, and what it does besides computing."""
        step, model, details, effects = self._step, self._model, self.record.details, self._context.effects
        details.attachments, details.frequencies = step.attachments, model.frequencies.changes()
        details.side_inputs = step.side_inputs
        if step.crossings:
            add_cross(self.record, step.crossings, self._memory.cross_keys, self._context.encodings)
            step.crossings = []
        if effects.dropout is not None:
            details.dropout = Dropout(*effects.dropout, any(part.training for part in step.calls[-1].module.modules()))
        if effects.ranks and len(effects.ranks) > 1 and effects.ranks != model.info.ranks:
            model.info.ranks, model.record.is_written = effects.ranks, False

    def conclude(self, has_logits: bool) -> None:
        """Once the calls around the step have returned."""
        details = self.record.details
        for span, sequence in zip(self.spans, details.sequences, strict=False):
            outcome = self.record.outcome_of(sequence)
            if span.sequence is not None:
                span.sequence.likely = outcome.top.ids if outcome is not None and outcome.top is not None else []
        if self._sees_ahead and not has_logits and not self._model.library.has_known_layers and not details.sees_ahead:
            details.sees_ahead = "the model returns no logits, and may be an encoder"

    def note_number(self) -> None:
        """Once the step has been written: a finding on a key names the step that wrote it."""
        if self.record.number is not None:
            self._memory.cross_keys.note_number(self.record.number)
        for span in self.spans:
            if span.sequence is not None and self.record.number is not None:
                span.sequence.marks[span.past : span.past + span.fed, 1] = self.record.number
