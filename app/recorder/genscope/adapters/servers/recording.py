"""Turns a server's batches into the steps of a trace."""

import threading
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Protocol

import numpy as np

from ...analyse.attention.layers import add_summaries
from ...base.errors import Remarks
from ...base.process import calling_line
from ...capture.tensors import Integers, on_host
from ...records.output import Output
from ...records.rows import ModelRecord, StepRecord, packed
from ...records.schema import (
    FULL_ATTENTION,
    NO_TOKEN,
    BatchColumns,
    FedEmbedding,
    KernelMask,
    LayerRecord,
    PagedKeys,
    PoolRecord,
    Request,
    ShardRecord,
)
from .batch import ArrivedRequest, Batch
from .requests import LiveRequest, LiveRequests, digests_of
from .tables import Tables

NO_MASK = -1


class BatchReference(Protocol):
    def wants_parts(self) -> bool: ...
    def add(self, model: ModelRecord, record: StepRecord, batch: Batch, live: LiveRequests) -> None: ...
    def forget(self, live: LiveRequest) -> None: ...
    def rest(self) -> None: ...


class ServerRecording:
    """Of one model in one process."""

    def __init__(self, output: Output, model: ModelRecord, device: str, reference: BatchReference | None) -> None:
        self._output, self._model, self._device, self._reference = output, model, device, reference
        self._live = LiveRequests()
        self._numbers: Callable[[], int] = output.request_numbers.__next__
        self._unwritten: dict[str, Request] = {}
        self._released: list[int] = []
        self._ended: list[int] = []
        self._tables: defaultdict[int, Tables] = defaultdict(Tables)  # by group of layers
        self._is_mentioned = np.zeros(model.info.vocabulary + 1, bool)  # the last stands for all outside it
        self._lock = threading.RLock()
        self._has_lost_pool = False

    def wants_parts(self) -> bool:
        return self._reference is not None and self._reference.wants_parts()

    def on_request(self, asked: ArrivedRequest) -> None:
        """One that was preempted is met again, and goes on as the same request.

        One whose input is streamed comes back with a longer prompt. That is a new request, with a prefix hit.
        """
        self._output.mark_idle(False)
        known = self._live.named(asked.name).asked if asked.name in self._live.seats else None
        if known is not None and (len(known.ids) != len(asked.ids) or not known.is_whole):
            self.release([asked.name], has_ended=True)
        if asked.name not in self._live.seats:
            # A worker is started by `python -c`, which is no line of the user's.
            line = calling_line()[0]
            self._live.add(live := LiveRequest.of(asked, self._numbers(), "" if line.startswith("<string>") else line))
            self._unwritten[asked.name] = live.record

    def release(self, names: Iterable[str], has_ended: bool) -> None:
        for name in sorted(self._live.seats.keys() & set(names)):
            live = self._live.named(name)
            self._released.append(live.record.id)
            for tables in self._tables.values():
                tables.clear(self._live.seats[name])
            if has_ended:
                self._live.remove(name)
                self._unwritten.pop(name, None)
                self._ended.append(live.record.id)
                if self._reference is not None:
                    self._reference.forget(live)

    def _add_inputs(self, record: StepRecord, columns: BatchColumns, batch: Batch, seats: Integers) -> None:
        origins, rows = bytearray(b"g" * record.fed), []
        for index in (self._live.prompt_lengths[seats] > columns.pasts).nonzero()[0].tolist():
            live, past, begin = self._live.named(batch.names[index]), batch.pasts[index], batch.starts[index]
            asked = live.asked.ids[past : past + batch.starts[index + 1] - begin]
            origins[begin : begin + len(asked)] = b"p" * len(asked)
            if NO_TOKEN in asked:
                rows += [(live, begin + at, past + at) for at, token in enumerate(asked) if token == NO_TOKEN]
        for _, index, _ in rows:
            origins[index] = ord("e")
        columns.origins = origins.decode()
        if not rows or batch.embeddings is None:
            return  # then the model was given those ids, which is a finding
        fed = batch.embeddings[[index for _, index, _ in rows]].float().cpu()
        record.details.embeddings, norms = [], on_host(fed.norm(dim=1))
        for (live, index, position), values, digest, norm in zip(rows, fed, digests_of(list(fed)), norms, strict=True):
            columns.ids[index], made = NO_TOKEN, live.asked.media.get(position)
            record.details.embeddings.append(
                FedEmbedding(0, index, digest=made or digest, norm=norm, computed=made is not None)
            )
            if made is None:
                record.new_embeddings[digest] = on_host(values).tobytes()

    def _add_pool(self, record: StepRecord, columns: BatchColumns, batch: Batch, seats: Integers) -> None:
        infos = self._model.info.layers
        record.details.pool = pool = PoolRecord([], batch.states, self._released, self._ended)
        self._released, self._ended = [], []
        starts = np.asarray(columns.starts)
        lasts = starts[1:] - starts[:-1] + columns.pasts - 1
        for group, attention in enumerate(batch.attention):
            indices: dict[str, int] = {}  # by kind of layer
            for layer in attention.layers if attention.has_plain_mask else ():
                if (kind := infos[layer].mask) not in indices:
                    indices[kind] = len(columns.masks)
                    columns.masks.append(
                        KernelMask(kind or FULL_ATTENTION, packed(attention.lengths), attention.window)
                    )
                columns.layer_masks[layer] = indices[kind]
            size = attention.block_size
            changes = self._tables[group].changes(seats, attention.tables[: len(seats)], lasts // size + 1)
            pool.keys.append(
                PagedKeys(attention.layers, size, packed(attention.slots), changes, attention.copies, attention.loaded)
            )
        if batch.summaries is not None:
            record.details.layers = layers = [
                LayerRecord(index, shards=[ShardRecord(self._device)], mask=None if mask == NO_MASK else mask)
                for index, mask in enumerate(columns.layer_masks)
            ]
            add_summaries(record, [layers[index] for index in batch.layers], batch.summaries[:, None])

    def _add_outcomes(self, record: StepRecord, columns: BatchColumns, batch: Batch, seats: Integers) -> None:
        columns.chosen = packed([tokens[-1] if tokens else NO_TOKEN for tokens in batch.chosen])
        self._live.note_answers(batch)
        tops = [] if batch.tops is None else [batch.tops.ids.ravel()]
        ids = np.concatenate([columns.ids, columns.chosen, *tops], dtype=int, casting="unsafe")
        if not (are_mentioned := self._is_mentioned.take(ids, mode="clip")).all():
            record.tokens = (fresh := ids[~are_mentioned]).tolist()
            self._is_mentioned.put(fresh[fresh >= 0], True, mode="clip")

    def _drop_unread_pool(self, batch: Batch) -> None:
        """After a step whose writes are not known, later reads would be blamed for them."""
        if batch.pool_failure and not self._has_lost_pool:
            self._has_lost_pool = True
            self._output.lose(
                f"the server's pool was not checked from step {self._output.step_count()} on: {batch.pool_failure}"
            )
        if self._has_lost_pool:
            batch.attention, batch.states = [], []

    def add(self, batch: Batch) -> None:
        self._drop_unread_pool(batch)
        seats, fed, remarks = self._live.seats_of(batch.names), batch.starts[-1], Remarks()
        record = StepRecord(1, fed, [], [NO_TOKEN], cache=0, seconds=batch.seconds)
        details = record.details
        details.error, details.source = batch.error, self._live.named(batch.names[0]).record.source
        details.batch = columns = BatchColumns(
            ids=packed(batch.ids),
            positions=packed(batch.positions),
            origins="?" * fed,
            requests=array("i", self._live.numbers[seats].tobytes()),
            starts=packed(batch.starts),
            pasts=packed(batch.pasts),
            chosen=packed([]),
            top=batch.tops,
            masks=[],
            layer_masks=[NO_MASK] * len(self._model.info.layers),
            device=self._device,
        )
        record.requests = [self._unwritten.pop(each) for each in [*self._unwritten] if each in batch.names]
        for stage in (self._add_inputs, self._add_pool, self._add_outcomes):
            with remarks:
                stage(record, columns, batch, seats)
        details.remarks = batch.remarks + remarks.notes
        with self._lock:
            self._output.add_step(self._model, record)
            if self._reference is not None and record.number is not None and batch.error is None:
                self._reference.add(self._model, record, batch, self._live)
            self.rest_if_idle()

    def rest_if_idle(self) -> None:
        """A worker is killed when it is told to end, so its trace is marked as whole whenever no request waits."""
        if self._live.are_answered():
            self.run_pending_checks()
            self._output.mark_idle(True)

    def run_pending_checks(self) -> None:
        with self._lock:
            if self._reference is not None and self._output.is_open():
                self._reference.rest()
