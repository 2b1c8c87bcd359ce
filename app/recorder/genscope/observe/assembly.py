"""Turns what a step was seen to do into its record."""

import functools
import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..errors import describe_error
from ..records.session import FULL, RECURRENT
from ..records.steps import (
    NO_TOKEN,
    LayerRecord,
    MaskRecord,
    Outcome,
    PlacedFloats,
    SequenceRecord,
    StepError,
    StepRecord,
)
from . import anatomy, reads
from .history import PADDING, Sequence, States
from .keys import KeyGroup, find_own
from .masks import VisibleKeys, runs_of
from .origins import Padding, add_origins, add_tokens, padding_of
from .positions import plain_positions, position_tables, positions_among, rows_added
from .rotation import UNKNOWN
from .sequences import Clues, Row, Span
from .step import LayerVisit, Step
from .tensors import ZERO_DIGEST, Floats, Integers, by_position, on_host


@dataclass
class Context:
    """What the calls around a step know of it."""

    number: int  # that the step will probably have
    request: int | None
    given_embeddings: bool
    padding_mask: Tensor | None  # as it was before a 4D mask was made of it
    caches: Iterator[int]


class Assembly:
    def __init__(self, step: Step, context: Context, error: BaseException | None) -> None:
        self._step, self._context, self._model = step, context, step.model
        rows, fed = step.rows, step.fed
        self.record = record = StepRecord(rows, fed, ["?" * fed] * rows, [NO_TOKEN] * rows, past=step.past)
        record.seconds = time.perf_counter() - step.started
        details = record.details
        details.rows, details.inputs, details.transfers = (
            [Outcome() for _ in range(rows)],
            step.inputs.records,
            step.transfers,
        )
        details.remarks = step.remarks.notes
        self._has_failed = error is not None
        if error is not None:
            details.error = StepError(describe_error(error), step.visit.index if step.visit else None)
        self.spans: list[Span] = []
        self.sees_ahead = False
        self.layers: list[int] = []
        self.summaries: Floats = np.zeros((0, rows, fed, 6), np.float32)
        self._groups: list[KeyGroup] = []
        self._widest: KeyGroup | None = None
        self._padding: Padding | None = None
        self._positions: Integers = np.full((rows, fed), UNKNOWN)
        self._masks: dict[int, MaskRecord] = {}

        stages = (self._add_tokens, self._group_keys, self._add_positions, self._find_spans, self._add_sequences)
        for stage in (*stages, self._read_masks, self._add_layers, self._add_origins) if rows and fed else ():
            with step.remarks:
                stage()
        if not rows:
            record.rows, record.fed, record.origins, record.chosen, details.rows = 1, 0, [""], [NO_TOKEN], [Outcome()]
        if not details.sequences:
            self.spans = []
            details.sequences = [
                SequenceRecord(-1 - row, row, 0, record.fed, record.past, guessed=True) for row in range(record.rows)
            ]

    def _add_tokens(self) -> None:
        add_tokens(self._step, self.record, self._context.given_embeddings)

    def _told_slots(self) -> list[int]:
        step = self._step
        if self._model.library.is_regular:
            return (
                []
                if step.cache_positions is None or self._model.has_only_states
                else step.cache_positions.flatten().tolist()
            )
        if step.start is not None:
            return list(range(step.start, step.start + step.fed))
        given = step.arguments.get("input_pos")
        return given.flatten().tolist() if isinstance(given, Tensor) and given.numel() == step.fed else []

    def _group_keys(self) -> None:
        step, history = self._step, self._model.history
        masks: list[VisibleKeys] = []
        alike: list[list[LayerVisit]] = []
        for visit in step.visits.values():
            if (attended := visit.attended) is not None or visit.shard.state is not None and visit.shard.state.after:
                self._model.learn(visit.index, attended is not None)
            if attended is None or attended.samples is None or len(attended.samples) != step.rows:
                continue
            if attended.visible.queries == step.fed and attended.visible.rows in (1, step.rows):
                if attended.visible not in masks:
                    masks.append(attended.visible)
                    alike.append([])
                alike[masks.index(attended.visible)].append(visit)
        self.record.slots = self._told_slots()
        for visits in alike:
            group = self._group_of(visits)
            probe, count = self._probe_of(visits), visits[-1].key_count or 0
            # A layer may attend to further keys of its own making, after those that its cache gave back.
            told = list(range(count - step.fed, count)) if 0 < count < group.visible.keys else self.record.slots
            earlier, is_known = (
                history.last_keys.get(group.layers[-1]),
                functools.partial(history.holds, group.layers[-1]),
            )
            is_same_batch = earlier is not None and len(earlier) == step.rows
            own = [
                find_own(
                    group, row, told, probe, earlier[row] if earlier is not None and is_same_batch else None, is_known
                )
                for row in range(step.rows)
            ]
            group.own = [each for each in own if each is not None]
            history.last_keys[group.layers[-1]] = group.samples[-1]
            if len(group.own) == step.rows:
                self._groups.append(group)

        def reach(group: KeyGroup) -> tuple[bool, int, int]:
            seen = sum(end - begin for begin, end in group.visible.of(0, step.fed - 1))
            return self._model.info.layers[group.layers[-1]].mask == FULL, seen, group.layers[-1]

        self._widest = max(self._groups, key=reach, default=None)
        if step.view is None and self._widest is not None:
            self.record.past = max(int(self._widest.own[0][0]), 0)
        self._padding = padding_of(step, self.record, self._widest, self._context.padding_mask)

    @staticmethod
    def _group_of(visits: list[LayerVisit]) -> KeyGroup:
        attended = [visit.attended for visit in visits if visit.attended is not None]
        samples = [each.samples for each in attended if each.samples is not None]
        if len({each.device for each in samples}) > 1:
            samples = [each.cpu() for each in samples]
        return KeyGroup([visit.index for visit in visits], attended[0].visible, on_host(torch.stack(samples)))

    def _probe_of(self, visits: list[LayerVisit]) -> tuple[int, Floats] | None:
        probes = self._model.probes
        for line in reversed(range(len(visits))):
            visit = visits[line]
            if (
                visit.values is not None
                and visit.attended is not None
                and (values := probes.values(visit.values, visit.attended)) is not None
            ):
                return line, values
        if visits[-1].index not in probes.of_values:
            probes.watch_values(visits[-1].index, self._model.layers[visits[-1].index])
        return None

    def _given_positions(self) -> list[object]:
        step, model = self._step, self._model
        if not step.is_reshaped:
            step.meet_positions(positions_among(step.arguments))
        given = step.positions
        if given is not None and 1 <= given.dim() <= 3 and given.numel():
            # Elsewhere, one number may stand for the start, or a whole table be handed in.
            must_fit = model.library.is_regular or self._has_failed
            if given.shape[-1] == step.fed or (must_fit and model.info.positions != "none" and not step.is_reshaped):
                return list(given.tolist())
        names = step.arguments.keys() & {"start_pos", "input_pos"}
        return [] if step.start is None or not names else list(range(step.start, step.start + step.fed))

    def _applied_positions(self, likely: Integers) -> Integers | None:
        step, probes = self._step, self._model.probes
        for visit in step.visits.values():
            if visit.query is not None and visit.attended is not None:
                if (found := probes.positions(visit.query, visit.attended, likely)) is not None:
                    return found
                break
        hidden = None if step.first_hidden is None else by_position(step.first_hidden, step.rows, step.fed)
        if hidden is None or step.ids is None or step.ids.numel() != step.rows * step.fed:
            return None
        stack, table = step.calls[-1].module, self._model.table
        embedded = table.rows_of(step.ids.reshape(step.rows, step.fed))
        if embedded is None or embedded.shape != hidden.shape:
            return None
        found = rows_added(
            position_tables(stack, anatomy.outside_layers(stack, self._model.layers), table), embedded, hidden
        )
        probes.table_misses = 0 if found is not None else probes.table_misses + 1
        return found

    def _add_positions(self) -> None:
        record, probes = self.record, self._model.probes
        record.positions = self._given_positions()
        if record.positions:
            self._positions = plain_positions(record.positions, record.rows, record.fed)
        given = self._positions
        likely = given if record.positions else np.tile(record.past + np.arange(record.fed), (record.rows, 1))
        applied = self._applied_positions(likely)
        if applied is None:
            if self._model.has_only_states and not record.positions and not self._model.info.positions:
                self._model.info.positions, self._model.record.is_written = "none", False
            return
        if not record.positions:
            self._positions = applied
            if (applied != UNKNOWN).all():
                record.positions = applied.tolist()
                return
            record.positions = np.maximum(applied, 0).tolist()
        else:
            differs = (applied != given) & (applied != UNKNOWN) & (given != UNKNOWN)
            probes.have_differed |= bool((differs if self._padding is None else differs & ~self._padding).any())
            if not probes.have_differed:
                return
            self._positions = applied
        record.details.applied_positions = applied.tolist()

    def _states(self, moment: str) -> list[States]:
        found = [getattr(visit.shard.state, moment, None) for visit in self._step.visits.values()]
        return list(zip(*filter(None, found), strict=True))

    def _held(self) -> int | None:
        step = self._step
        if step.view is not None:
            return (0 if step.lacks_state else None) if self._model.has_only_states and not step.past else step.past
        is_inside = any(visit.found is not None and visit.found.is_inside for visit in step.visits.values())
        if self._model.library.is_regular and step.cache is None and not is_inside:
            return 0
        return self.record.slots[0] if self.record.slots else step.start

    def _find_spans(self) -> None:
        step, record, held = self._step, self.record, self._held()
        if self._padding is not None:
            self._positions = np.where(self._padding, PADDING, self._positions)
        first_ids = [row[0] for row in record.ids] or [NO_TOKEN] * step.rows
        clues = Clues(
            step.fed,
            self._positions,
            first_ids,
            self._widest,
            self._states("before"),
            step.cache,
            held,
            self._context.request,
        )
        spans = [span for row in range(step.rows) for span in Row(self._model.history, clues, row).spans()]
        for visit in step.visits.values():
            found, state = visit.found, visit.shard.state
            if found is None or state is None or state.before is None or set(state.before) == {ZERO_DIGEST}:
                continue
            # A model that keeps its state may well ignore it at a prompt, and that cannot be seen from outside.
            is_unsure = found.is_inside and held is None and step.fed > 1 and self._widest is None
            if is_unsure:
                spans = [Span(row, 0, step.fed, guessed=True) for row in range(step.rows)]
            if is_unsure or (all(span.past == 0 for span in spans) and (held == 0 or found.is_inside)):
                state.before = [ZERO_DIGEST] * step.rows
        self.spans = spans
        if step.view is None or self._model.has_only_states:
            past = max(span.past for span in spans)
            record.past = past if self._widest is None else max(min(past, self._widest.visible.keys - step.fed), 0)
            if self._widest is None and step.view is not None and self._padding is not None:
                self._padding = padding_of(step, record, None, self._context.padding_mask)

    def _cache_number(self) -> int | None:
        step, first = self._step, self.spans[0]
        if known := self._model.history.by_cache.get(step.cache):
            return known[0].cache
        if first.parent is not None and (step.view is None or first.past == first.parent.length):
            return first.parent.cache
        is_absent = (
            self._model.library.is_regular
            and step.cache is None
            and not first.past
            and not step.arguments.get("use_cache")
        )
        return None if is_absent and not self._states("after") else next(self._context.caches)

    def _add_sequences(self) -> None:
        step, record, history = self._step, self.record, self._model.history
        record.cache = self._cache_number()
        if not record.slots and record.cache is not None:
            own = None if self._widest is None or step.view is not None else self._widest.own[0].tolist()
            record.slots = own if own and min(own) >= 0 else list(range(record.past, record.past + record.fed))
        is_sent = step.view is None and (step.start is not None or "input_pos" in step.arguments)
        is_sent = is_sent or any(
            visit.shard.kv is not None and visit.shard.kv.kind == "static" for visit in step.visits.values()
        )
        states, sequences = self._states("after"), []
        for span in self.spans:
            parent = span.parent if span.earlier is None else span.earlier.sequence
            goes_on = (
                parent is not None and span.earlier is None and span.past == parent.length and not self._has_failed
            )
            was_cut = (
                parent is not None
                and span.past < parent.length
                and parent not in [each.sequence for each in self.spans]
            )
            if parent is not None and span.begin == 0 and parent.row != span.row and parent.cache == record.cache:
                record.details.rows[span.row].parent = parent.row
            span.sequence = sequence = parent if parent is not None and goes_on else history.start(parent, span.past)
            sequence.grow(span.fed)
            marks = sequence.marks[span.past : sequence.length]
            marks[:, 0], marks[:, 1] = self._positions[span.row, span.places], self._context.number
            sequence.states, sequence.guessed = states[span.row] if states else (), sequence.guessed or span.guessed
            marks[-1, 2] = hash(sequence.states)
            for group in self._groups:
                reads.store(group, span)
            fields = SequenceRecord(sequence.id, span.row, span.begin, span.fed, span.past)
            fields.parent = None if parent is None or goes_on else parent.id
            fields.guessed, fields.overwrites = sequence.guessed or None, (was_cut and is_sent) or None
            sequences.append(fields)
        fed: list[Sequence] = [span.sequence for span in self.spans if span.sequence is not None]
        for span, sequence in zip(self.spans, fed, strict=True):
            sequence.row, sequence.cache = span.row, record.cache
        record.details.sequences = sequences

    def _read_masks(self) -> None:
        step, history, infos = self._step, self._model.history, self._model.info.layers
        for group in self._groups if self.record.details.sequences else ():
            kinds = [infos[layer].mask for layer in group.layers]
            masks = reads.masks_of(history, group, kinds, self.spans, self.record.past + step.fed)
            self._masks.update(zip(group.layers, masks, strict=True))
        if not self._has_failed:
            fed = [span.sequence for span in self.spans if span.sequence is not None]
            history.keep(fed)
            history.by_cache[step.cache] = fed

    def _mask_as_given(self, visit: LayerVisit) -> MaskRecord | None:
        """Where the keys could not be told apart, a cache that can be read is taken to hold them in order."""
        step, layer = self._step, self._model.info.layers[visit.index]
        if visit.attended is None:
            seen = visit.entering if layer.mask == RECURRENT else None
            return None if seen is None else MaskRecord(RECURRENT, seen.rows, 1, seen.keys, seen.runs)
        if len(self.spans) > step.rows or not (self._model.library.is_regular or self._has_failed):
            return None
        seen, end = visit.attended.visible, self.record.past + step.fed
        # A layer that borrows another's keys does not show how many it has, but its mask was made for them.
        keys = visit.key_count or (seen.keys if layer.mask != FULL else end)
        first = 0 if visit.shard.kv is not None and visit.shard.kv.kind != "ring" else max(end - keys, 0)
        return MaskRecord(layer.mask or FULL, seen.rows, seen.queries, seen.keys, seen.runs, seen.implied, first)

    def _add_layers(self) -> None:
        step, record, details = self._step, self.record, self.record.details
        self.layers, self.summaries = step.outputs.summaries()
        if step.outputs.are_left_alone is not None:
            self._model.leaves_outputs_alone = step.outputs.are_left_alone
        layers = {index: LayerRecord(index, [visit.shard]) for index, visit in step.visits.items()}
        if self.layers:
            record.floats = self.summaries[..., :4].tobytes() + self.summaries[..., 4].tobytes()
            count, shape = record.rows * record.fed, (record.rows, record.fed)
            for place, (index, bad) in enumerate(
                zip(self.layers, self.summaries[..., 5].sum((1, 2)).tolist(), strict=True)
            ):
                layer = layers[index]
                layer.projection, layer.non_finite = PlacedFloats(4 * place * count, (*shape, 4)), int(bad)
                layer.norm = PlacedFloats((4 * len(self.layers) + place) * count, shape)
        written = runs_of(record.slots)
        for index, visit in step.visits.items():
            if (kv := visit.shard.kv) is not None and kv.length_after != kv.length_before:
                is_told = kv.kind == "static" and step.cache_positions is not None
                kv.written = written if is_told else [sorted((kv.length_before, kv.length_after))]
            if (mask := self._masks.get(index) or self._mask_as_given(visit)) is not None:
                if mask not in details.masks:
                    details.masks.append(mask)
                layers[index].mask = details.masks.index(mask)
        details.layers = list(layers.values())
        self._remark_on_layers()

    def _remark_on_layers(self) -> None:
        step, infos = self._step, self._model.info.layers
        if self._has_failed:
            return
        if not step.visits:
            step.remarks.add("none of the model's layers was seen to run; name them with record(..., layers=...)")
        elif not self._model.library.is_regular and any(not infos[index].mask and not self._model.is_pointwise[index] for index in step.visits):
            step.remarks.add(
                "some layers showed neither attention nor a state, so how they mix positions is not judged"
            )

    def _add_origins(self) -> None:
        record = self.record
        if record.details.sequences:
            add_origins(record, self._padding)
        masks = [mask for mask in record.details.masks if mask.kind != RECURRENT and mask.queries == record.fed]
        for mask in masks if record.fed > 1 else ():
            for sequence in record.details.sequences:
                first = (sequence.row if mask.rows > 1 else 0) * mask.queries + sequence.begin
                lines = enumerate(mask.runs[first : first + sequence.fed], sequence.past + 1 - mask.first_key)
                origins = record.origins[sequence.row][sequence.begin :]
                if any(
                    runs and runs[-1][1] > end and origin != "_"
                    for (end, runs), origin in zip(lines, origins, strict=False)
                ):
                    reason = "the model added positions of its own" if self._step.is_reshaped else ""
                    record.details.sees_ahead = (
                        self._model.library.reason_to_see_ahead(self._step.calls) or reason or None
                    )
                    self.sees_ahead = True
                    return

    def conclude(self, has_logits: bool) -> None:
        """Once the calls around the step have returned."""
        details = self.record.details
        for span, sequence in zip(self.spans, details.sequences, strict=False):
            outcome = self.record.outcome_of(sequence)
            if span.sequence is not None:
                span.sequence.likely = outcome.top.ids if outcome is not None and outcome.top is not None else []
        if self.sees_ahead and not has_logits and not self._model.library.is_regular and not details.sees_ahead:
            details.sees_ahead = "the model returns no logits, and may be an encoder"
