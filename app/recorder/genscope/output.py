"""The trace of one recording, shared by its threads."""

import ctypes
import itertools
import os
import sqlite3
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from . import process
from .errors import is_interrupt, warn
from .records.attachments import Attachment, Request
from .records.locks import BeingWritten, WriterLock
from .records.session import ModelRecord
from .records.steps import NO_TOKEN, SequenceRecord, StepError, StepRecord
from .records.writer import OwnStep, TraceWriter, clear, idle_mark, refusing_unwritable

COARSEST_CLOCK = 0.02  # seconds, of a file's time


class Sink:
    """Takes what a recording gives, and keeps none of it."""

    def __init__(self) -> None:
        self.request_numbers = itertools.count()

    def is_open(self) -> bool:
        return True

    def add_model(self, model: ModelRecord) -> None: ...
    def add_note(self, note: str) -> None: ...
    def add_step(self, model: ModelRecord | None, record: StepRecord) -> None: ...
    def add_exception(
        self, error: StepError, source: str, model: ModelRecord | None, request: Request | None
    ) -> None: ...
    def update_request(self, request: Request) -> None: ...
    def attach(self, attachments: Sequence[Attachment]) -> None: ...
    def close(self) -> None: ...


class Output(Sink):
    """The file is made once there is a model to describe. If it cannot be written, the program goes on without it."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        command: list[str] | None = None,
        script: str | None = None,
        may_be_empty: bool = False,
        began: float | None = None,
        most_bytes: int | None = None,
    ) -> None:
        """A worker of an engine gives the time at which its program `began`.

        An older trace is replaced. Raises InputError for one that another run is writing, or is about to.
        """
        super().__init__()
        self.rank = process.rank()
        self.path = process.path_of_rank(Path(path).absolute(), self.rank)
        self._has_path, self.began = False, began or time.time() - COARSEST_CLOCK
        self._is_workers, self._is_idle = began is not None, False
        self._command = list(sys.argv if command is None else command)
        self._script, self._may_be_empty, self._most_bytes = script, may_be_empty, most_bytes
        self._process = os.getpid()
        self._lock = threading.RLock()
        self._writer: TraceWriter | None = None
        self._is_closed = False
        self._notes: list[str] = []
        self._is_early = False  # it was opened before the program had imported its libraries
        self.judgements = 0  # the times that a reference's figures or a request's answer were written
        self._writer_locks: dict[Path, WriterLock] = {}
        if began is None:
            try:
                self._take_writer_lock()
                clear(self.path)
            except BaseException:
                self._release_writer_locks()
                raise

    def _take_writer_lock(self) -> None:
        if self.path not in self._writer_locks:
            with refusing_unwritable(self.path):
                self._writer_locks[self.path] = WriterLock(self.path, str(self.began))

    def _release_writer_locks(self) -> None:
        for each in self._writer_locks.values():
            each.release()

    def is_ours(self) -> bool:
        """A forked child must keep off the file."""
        return os.getpid() == self._process

    def is_open(self) -> bool:
        return not self._is_closed and self.is_ours()

    def step_count(self) -> int:
        return 0 if self._writer is None else self._writer.steps

    def segment_count(self) -> int:
        return 0 if self._writer is None else self._writer.segments

    def open(self) -> None:
        """Makes the file at once, for a reader that follows it."""
        self._write(lambda writer: None)
        self._is_early = True

    def _is_anothers(self, path: Path) -> bool:
        return path.exists() and path.stat().st_mtime >= self.began

    def _take_free_path(self) -> None:
        """Takes the first of NAME.gstrace, NAME.2.gstrace and so on that no other process has."""
        first, numbers = self.path, itertools.count(2)
        while not self._has_path:
            try:
                self._take_writer_lock()
                if not self._is_anothers(self.path):
                    clear(self.path)
                self.path.touch(exist_ok=False)
                self._has_path = True
            except (FileExistsError, BeingWritten):
                self.path = first.with_name(f"{first.stem}.{next(numbers)}{first.suffix}")
        if self.path != first:
            warn(f"{first} is another process's, so this one writes {self.path}")
        self._writer_locks[self.path].sign()  # a worker may be on another machine than its program
        clear(self.path, keeps_name=True)  # of what an interrupted start left

    def _write(self, work: Callable[[TraceWriter], object]) -> None:
        if not self.is_open():
            return
        with self._lock:
            try:
                if self._writer is None:
                    self._take_free_path()
                    session = process.session_record(self._command, self._script, self.rank)
                    self._writer = TraceWriter(self.path, session, self._most_bytes)
                    # A forked child that freed its copy of the connection would fold and delete the parent's log.
                    ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._writer.connection))
                if self.is_open():
                    work(self._writer)
            except (sqlite3.Error, OSError, ValueError) as error:
                if is_interrupt(error):
                    raise
                warn(f"{self.path}: {error}; the trace ends here, and the program goes on")
                self._finish()

    def mark_idle(self, is_idle: bool) -> None:
        """An engine kills its workers, so one says beforehand when its trace is whole. Its program then closes it."""
        if self._is_workers and self._writer is not None and is_idle != self._is_idle:
            self._is_idle = is_idle
            idle_mark(self.path).touch() if is_idle else idle_mark(self.path).unlink(missing_ok=True)

    def add_model(self, model: ModelRecord) -> None:
        if self._is_early:
            session, self._is_early = process.session_record(self._command, self._script, self.rank), False
            self._write(lambda writer: writer.replace_session(session))
        self._write(lambda writer: writer.add_model(model))

    def add_note(self, note: str, is_told: bool = True) -> None:
        """For a failure that belongs to no step. It is told once, and kept in the trace's ending."""
        if note not in self._notes:
            self._notes.append(note)
            if is_told:
                warn(note)

    def add_step(self, model: ModelRecord | None, record: StepRecord, own: OwnStep | None = None) -> None:
        self._write(lambda writer: writer.add_step(model, record, own))

    def add_exception(self, error: StepError, source: str, model: ModelRecord | None, request: Request | None) -> None:
        """For one outside the decoder, in the service of `request` if that is known."""
        record = StepRecord(rows=1, fed=0, origins=[""], chosen=[NO_TOKEN])
        record.requests = [request] if request is not None and request.step is None else []
        record.details.sequences = [
            SequenceRecord(id=0, row=0, begin=0, fed=0, past=0, request=None if request is None else request.id)
        ]
        record.details.error, record.details.source = error, source
        self.add_step(model, record)

    def update_request(self, request: Request) -> None:
        self._write(lambda writer: writer.update_request(request))
        self.judgements += 1

    def attach(self, attachments: Sequence[Attachment]) -> None:
        self._write(lambda writer: writer.attach(attachments))
        self.judgements += 1

    def pin(self, model: ModelRecord, place: tuple[int, int], info: dict[str, Any], floats: bytes) -> None:
        self._write(lambda writer: writer.pin(model, place, info, floats))

    def _finish(self) -> None:
        self._is_closed = True
        try:
            self.mark_idle(False)
            if self._writer is not None:
                self._writer.close()
        finally:
            self._release_writer_locks()

    def close(self) -> None:
        def end(writer: TraceWriter) -> None:
            if writer.steps == 0 and not self._may_be_empty and not self._notes:
                warn(
                    f"{self.path}: no call of a decoder was seen, so the trace has no steps. If there was one, name "
                    "its layers: genscope.record(model, path, layers=...)"
                )
            writer.end(self._notes)
            self._finish()

        if self._writer is None and self.is_ours() and (written := self.written_by_workers()):
            self.path, self._is_closed = written[0], True
        try:
            self._write(end)
        finally:
            self._release_writer_locks()

    def written_by_workers(self) -> list[Path]:
        """The trace of an engine that ran in another process, or of its first rank."""
        return (
            [] if self._has_path else list(filter(self._is_anothers, (self.path, process.path_of_rank(self.path, 0))))
        )
