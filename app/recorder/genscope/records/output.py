"""The trace of one recording, shared by its threads."""

import ctypes
import itertools
import os
import sqlite3
import threading
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import ClassVar, Protocol

from ..base import masking, process
from ..base.errors import Remarks, is_interrupt, warn
from . import files
from .locks import BeingWritten, WriterLock
from .order import Order
from .rows import Attachment, ModelRecord, StepRecord
from .schema import NO_TOKEN, Ending, Request, SequenceRecord, StepError
from .writer import OwnStep, TraceWriter


class Claim(Protocol):
    """A run's hold on the name that it writes under."""

    def forgo_references(self) -> None: ...
    def close(self) -> None: ...


class Sink:
    """Takes what a recording gives, and keeps none of it."""

    is_worker = False  # of a program, which has started this process

    def __init__(self) -> None:
        self.request_numbers = itertools.count()

    def is_open(self) -> bool:
        return True

    def add_model(self, model: ModelRecord) -> None: ...
    def add_note(self, note: str) -> None: ...
    def lose(self, why: str) -> None: ...
    def mark_idle(self, is_idle: bool) -> None: ...
    def add_step(self, model: ModelRecord | None, record: StepRecord) -> None: ...
    def add_exception(
        self, error: StepError, source: str, model: ModelRecord | None, request: Request | None
    ) -> None: ...
    def update_request(self, request: Request) -> None: ...
    def attach(self, attachments: Sequence[Attachment]) -> None: ...
    def close(self) -> None: ...


class Output(Sink):
    """The file is made once there is a model to describe. If it cannot be written, the program goes on without it."""

    _all: ClassVar["weakref.WeakSet[Output]"] = weakref.WeakSet()

    def __init__(self, order: Order, destination: Claim | None = None, is_worker: bool = False) -> None:
        """It closes the `destination` when it is closed itself."""
        super().__init__()
        self.order, self.destination, self.is_worker = order, destination, is_worker
        self._script = order.read_script()
        self._is_closed = False
        self.judgements = 0  # the times that a reference's figures or a request's answer were written
        self._start_afresh()
        self._all.add(self)

    def _start_afresh(self) -> None:
        self.path, self._rank = self.order.first_path, self.order.rank
        self._part: int | None = None
        self._lock = threading.RLock()
        self._writer: TraceWriter | None = None
        self._writer_lock: WriterLock | None = None
        self._ending = Ending([], [])
        self._described: weakref.WeakSet[ModelRecord] = weakref.WeakSet()
        self._is_early = False  # it was opened before the program had imported its libraries

    @classmethod
    def after_fork(cls) -> None:
        """A child keeps off its parent's file, and makes its own if it calls a model."""
        for output in cls._all:
            output.destination, output.is_worker = None, True
            output._start_afresh()

    def is_open(self) -> bool:
        return not self._is_closed

    def step_count(self) -> int:
        return 0 if self._writer is None else self._writer.steps

    def segment_count(self) -> int:
        return 0 if self._writer is None else self._writer.segments

    def open(self) -> None:
        """Makes the file at once, for a reader that follows it."""
        self._write(lambda writer: None)
        self._is_early = True

    def _claim(self, path: Path) -> bool:
        """The program has cleared its own first path, and shares the lock of that. Any other has one owner."""
        order = self.order
        is_first = path == order.first_path
        try:
            lock = WriterLock(path, order.run if is_first else f"{order.run} {os.getpid()}")
        except BeingWritten:
            return False
        try:
            mode = order.mode if is_first else files.mode_of(path)
            if not is_first and files.glance_at(path).session.get("run_id") != order.run:
                own = files.program_of(masking.masked_command(order.command), self._part)
                if (earlier := files.set_aside(path)) is not None and earlier[1] == own:
                    files.remove(earlier[0])
            files.create(path, mode)
            self.path, self._writer_lock = path, lock
            lock.sign()  # a worker may be on another machine than its program
        except FileExistsError:
            return False
        finally:
            if self._writer_lock is None:
                lock.release()
        return True

    def _take_free_path(self) -> None:
        """Takes the first of NAME.gstrace, NAME.2.gstrace and so on that no other process of the run has."""
        self._rank = process.rank() if self.is_worker else self.order.rank
        first = process.path_of_rank(Path(self.order.trace), self._rank)
        # A rank's own trace must have the plain name, since its absence is noticed.
        for number in itertools.count(2 if self.is_worker and self.order.rank is not None else 1):
            self._part = number if number > 1 else None
            if self._claim(first.with_name(f"{first.stem}.{number}{first.suffix}") if self._part else first):
                return

    def _make_writer(self) -> TraceWriter:
        if self._writer_lock is None:
            self._take_free_path()
        else:  # an interrupt has left half a file
            files.remove(self.path)
            files.create(self.path, self.order.mode)
        writer = TraceWriter(self.path, self.order.session(self._script, self._rank, self._part), self.order.most_bytes)
        # A forked child that freed its copy of the connection would fold and delete the parent's log.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(writer.connection))
        return writer

    def _write(self, work: Callable[[TraceWriter], object]) -> None:
        if not self.is_open():
            return
        with self._lock:
            try:
                if self.is_open():
                    self._writer = self._writer or self._make_writer()
                    work(self._writer)
            except (sqlite3.Error, OSError, ValueError) as error:
                if is_interrupt(error):
                    raise
                warn(f"{self.path}: {error}; the trace ends here, and the program continues")
                self._finish()

    def mark_idle(self, is_idle: bool) -> None:
        """Programs kill their workers, so one says beforehand when its trace is whole."""
        if self.is_worker and self._writer is not None:
            ending = Ending(self._ending.remarks, self._ending.lost, idle=True)
            self._write(lambda writer: writer.rest(ending) if is_idle else writer.wake())

    def add_model(self, model: ModelRecord) -> None:
        if self._is_early:
            session, self._is_early = self.order.session(self._script, self._rank, self._part), False
            self._write(lambda writer: writer.replace_session(session))
        self._write(lambda writer: writer.add_model(model))

    def _keep(self, notes: list[str], note: str, is_told: bool) -> None:
        if note not in notes:
            notes.append(note)
            if is_told:
                warn(masking.masked(note))

    def add_note(self, note: str) -> None:
        """For a failure that belongs to no step. It is told once, and kept in the trace's ending."""
        self._keep(self._ending.remarks, note, True)

    def lose(self, why: str, is_told: bool = True) -> None:
        """The same, where steps are missing for it, which makes the verdict incomplete."""
        self._keep(self._ending.lost, why, is_told)
        self._write(TraceWriter.wake)

    def add_step(self, model: ModelRecord | None, record: StepRecord, own: OwnStep | None = None) -> None:
        self._write(lambda writer: writer.add_step(model, record, own))
        if model is not None and model not in self._described and record.number is not None:
            self._described.add(model)
            with Remarks():  # a comparison then lacks this model's weights
                if (contents := model.contents()) is not None:
                    contents.step = record.number
                    self._write(lambda writer: writer.attach([contents], own.branch if own else 0))

    def add_exception(self, error: StepError, source: str, model: ModelRecord | None, request: Request | None) -> None:
        """For one outside the decoder, in the service of `request` if that is known."""
        record = StepRecord(rows=1, fed=0, origins=[""], chosen=[NO_TOKEN])
        record.requests = [request] if request is not None and request.step < 0 else []
        record.details.sequences = [
            SequenceRecord(id=0, row=0, begin=0, fed=0, past=0, request=None if request is None else request.id)
        ]
        record.details.error, record.details.source = error, source
        self.add_step(model, record)

    def update_request(self, request: Request) -> None:
        if self._writer is None:
            return
        self._write(lambda writer: writer.update_request(request))
        self.judgements += 1

    def attach(self, attachments: Sequence[Attachment], branch: int = 0) -> None:
        self._write(lambda writer: writer.attach(attachments, branch))
        self.judgements += 1

    def attach_row(
        self, place: tuple[int, int], row: tuple[str, str, bytes], model: ModelRecord | None, tokens: list[int]
    ) -> None:
        """The kind, the JSON and the floats of one that the debugger has made, and the tokens that it mentions."""
        self._write(lambda writer: writer.attach_row(place, row, model, tokens))

    def _finish(self) -> None:
        self._is_closed = True
        try:
            if self._writer is not None:
                self._writer.close()
        finally:
            if self._writer_lock is not None:
                self._writer_lock.release()

    def _others(self) -> list[Path]:
        paths = [each for each in files.namesakes_of(Path(self.order.trace)) if not self._writer or each != self.path]
        return [each for each in paths if files.glance_at(each).session.get("run_id") == self.order.run]

    def close(self) -> None:
        def end(writer: TraceWriter) -> None:
            self._ending.traces = len(others) + 1 if others else None
            writer.end(self._ending)
            self._finish()

        try:
            others = [] if self.is_worker else self._others()
            # A program whose workers have made all the steps leaves the plain name to the first of them.
            if self._writer or (not self.is_worker and (not others or self.order.rank is not None)):
                self._write(end)
            self._is_closed = True
        finally:
            if self._writer_lock is not None:
                self._writer_lock.release()
            if self.destination is not None:
                self.destination.close()


os.register_at_fork(after_in_child=Output.after_fork)
