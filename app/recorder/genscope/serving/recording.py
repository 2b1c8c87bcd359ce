"""Turns an engine's batches into the steps of a trace."""

import itertools
import threading
from collections.abc import Callable, Iterable

from ..errors import Remarks
from ..observe.layers import add_summaries
from ..observe.tensors import on_host
from ..output import Output
from ..process import calling_line
from ..records.pool import PagedKeys, PoolRecord
from ..records.session import FULL, ModelRecord
from ..records.steps import (
    NO_TOKEN,
    FedEmbedding,
    LayerRecord,
    MaskRecord,
    Outcome,
    SequenceRecord,
    ShardRecord,
    StepRecord,
)
from .batch import Asked, Attention, Batch
from .reference import EngineReference
from .requests import Live, digests_of


def mask_of(attention: Attention, kind: str, sequences: list[SequenceRecord]) -> MaskRecord:
    """The kernel aligns a request's queries with the last of the keys that it is told of."""
    ends = [
        end
        for each, length in zip(sequences, attention.lengths, strict=True)
        for end in range(length - each.fed + 1, length + 1)
    ]
    window = attention.window or max(ends)
    runs = [[[max(end - window, 0), end]] if end > 0 else [] for end in ends]
    return MaskRecord(kind, 1, len(ends), max(*ends, len(ends), *(each.past + each.fed for each in sequences)), runs)


class EngineRecording:
    """Of one model in one process."""

    def __init__(self, output: Output, model: ModelRecord, device: str, reference: EngineReference | None) -> None:
        self._output, self._model, self._device, self._reference = output, model, device, reference
        self._live: dict[str, Live] = {}
        self._numbers: Callable[[], int] = output.request_numbers.__next__
        self._released: list[int] = []
        self._lock = threading.RLock()

    def meet(self, asked: Asked) -> None:
        """One that was preempted is met again, and goes on as the same request."""
        self._output.mark_idle(False)
        if asked.name not in self._live:
            # A worker is started by `python -c`, which is no line of the user's.
            line = calling_line()
            self._live[asked.name] = Live.of(asked, self._numbers(), "" if line.startswith("<string>") else line)

    def release(self, names: Iterable[str], has_ended: bool) -> None:
        for live in filter(None, map(self._live.get, sorted(names))):
            self._released.append(live.record.id)
            live.tables = {}
            if has_ended:
                del self._live[live.asked.name]
                if self._reference is not None:
                    self._reference.forget(live)

    def _add_inputs(self, record: StepRecord, batch: Batch, lives: list[Live]) -> None:
        ids, origins, rows = list(batch.ids), "", []
        for live, each in zip(lives, record.details.sequences, strict=True):
            asked = live.asked.ids[each.past : each.past + each.fed]
            origins += "".join(["e" if token == NO_TOKEN else "p" for token in asked]).ljust(each.fed, "g")
            if NO_TOKEN in asked:
                rows += [(live, each.begin + at, each.past + at) for at, token in enumerate(asked) if token == NO_TOKEN]
        record.ids, record.origins = [ids], [origins]
        if not rows or batch.embeddings is None:
            return  # then the model was given those ids, which is a finding
        fed = batch.embeddings[[index for _, index, _ in rows]].float().cpu()
        record.details.embeddings, norms = [], on_host(fed.norm(dim=1))
        for (live, index, position), values, digest, norm in zip(rows, fed, digests_of(list(fed)), norms, strict=True):
            ids[index], made = NO_TOKEN, live.asked.media.get(position)
            record.details.embeddings.append(FedEmbedding(0, index, made or digest, norm, made is not None))
            if made is None:
                record.new_embeddings[digest] = on_host(values).tobytes()

    def _add_pool(self, record: StepRecord, batch: Batch, lives: list[Live]) -> None:
        details, infos = record.details, self._model.info.layers
        details.layers = [LayerRecord(index, [ShardRecord(self._device)]) for index in range(len(infos))]
        details.pool = PoolRecord([], batch.states, self._released or None)
        self._released = []
        for group, attention in enumerate(batch.attention):
            for kind, layers in itertools.groupby(
                sorted(attention.layers, key=lambda each: infos[each].mask), lambda each: infos[each].mask
            ):
                for layer in layers:
                    details.layers[layer].mask = len(details.masks)
                details.masks.append(mask_of(attention, kind or FULL, details.sequences))
            size, changes = attention.block_size, []
            for index, (live, each) in enumerate(zip(lives, details.sequences, strict=True)):
                changes += live.changes(group, index, attention.tables[index, : -(-(each.past + each.fed) // size)])
            details.pool.keys.append(
                PagedKeys(attention.layers, size, attention.slots, changes, attention.copies or None)
            )
        if batch.summaries is not None:
            add_summaries(record, [details.layers[index] for index in batch.layers], batch.summaries[:, None])

    def _add_outcomes(self, record: StepRecord, batch: Batch, lives: list[Live]) -> None:
        for each, top in zip(record.details.sequences, batch.tops, strict=False):
            record.details.rows[0] = each.outcome = Outcome(choice_index=each.begin + each.fed - 1, top=top)
        for live, each, tokens in zip(lives, record.details.sequences, batch.chosen, strict=False):
            live.produced += tokens
            record.chosen[0] = each.chosen = tokens[-1] if tokens else NO_TOKEN

    def add(self, batch: Batch) -> None:
        lives, fed, remarks = [self._live[name] for name in batch.names], batch.starts[-1], Remarks()
        record = StepRecord(
            1, fed, ["?" * fed], [NO_TOKEN], cache=0, seconds=batch.seconds, positions=[batch.positions]
        )
        details = record.details
        details.rows, details.error, details.source = [Outcome()], batch.error, lives[0].record.source
        details.sequences = [
            SequenceRecord(live.record.id, 0, begin, end - begin, past, request=live.record.id)
            for live, (begin, end), past in zip(lives, itertools.pairwise(batch.starts), batch.pasts, strict=True)
        ]
        record.requests = [live.record for live in lives if live.record.step is None]
        for stage in (self._add_inputs, self._add_pool, self._add_outcomes):
            with remarks:
                stage(record, batch, lives)
        details.remarks = batch.remarks + remarks.notes
        with self._lock:
            self._output.mark_idle(False)
            self._output.add_step(self._model, record)
            if self._reference is not None and record.number is not None and batch.error is None:
                self._reference.add(record, batch, lives)
                if self._reference.is_due():
                    self.settle()
            self.rest_if_idle()

    def rest_if_idle(self) -> None:
        """A worker is killed when it is told to end, so the passes run whenever no request waits."""
        if all(live.is_answered for live in self._live.values()):
            self.settle()
            self._output.mark_idle(True)

    def settle(self) -> None:
        with self._lock:
            if self._reference is not None and self._output.is_open() and (found := self._reference.answer()):
                self._output.attach(found)
