"""The trace of one recording, shared by its threads."""

import itertools
import os
import sqlite3
import sys
import threading
from collections.abc import Callable
from pathlib import Path

from . import session
from .model_info import Model
from .tokens import TokenPieces
from .writer import NO_TOKEN, Info, StepRecord, TraceWriter, clear


def tokens_of(record: StepRecord) -> list[int]:
    tops = (outcome.get(name) for outcome in record.details.get("rows", ()) for name in ("top", "processed"))
    lists = (record.chosen, *record.ids, *(top["ids"] for top in tops if top))
    return [token for token in itertools.chain(*lists) if isinstance(token, int)]


class Output:
    """The file is made once there is a model to describe. If it cannot be written, the program goes on without it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = session.path_of_rank(Path(path).absolute())
        clear(self.path)
        self._command, self._rank = list(sys.argv), session.rank()
        self._process = os.getpid()
        self._lock = threading.RLock()
        self._writer: TraceWriter | None = None
        self._pieces: list[TokenPieces] = []  # for each model
        self._last_model = 0
        self._is_closed = False
        self._notes: set[str] = set()
        self._untold: list[str] = []

    def is_open(self) -> bool:
        return not self._is_closed and os.getpid() == self._process  # a forked child must keep off the file

    def steps(self) -> int:
        return 0 if self._writer is None else self._writer.steps

    def _write(self, work: Callable[[], object]) -> None:
        if not self.is_open():
            return
        with self._lock:
            try:
                if self.is_open():
                    work()
            except (sqlite3.Error, OSError) as error:
                session.warn(f"{self.path}: {error}; the trace ends here, and the program goes on")
                self._finish()

    def _open(self, first_model: Info) -> TraceWriter:
        if self._writer is None:
            self._writer = TraceWriter(self.path, session.session_info(self._command, self._rank), first_model)
            self._pieces.append(TokenPieces(first_model.get("path", "")))
        return self._writer

    def _number_of(self, model: Model) -> int:
        if model.number is None:
            number = len(self._pieces)
            if self._writer is None:
                self._open(model.info)
            else:
                self._writer.add_model(number, model.info)
                self._pieces.append(TokenPieces(model.info["path"]))
            model.number = number
        return model.number

    def add_model(self, model: Model) -> None:
        self._write(lambda: self._number_of(model))

    def add_note(self, note: str) -> None:
        """For a failure that belongs to no step. It is told once, and kept with the next step."""
        if note not in self._notes:
            self._notes.add(note)
            self._untold.append(note)
            session.warn(note)

    def add_step(self, model: Model | None, record: StepRecord) -> None:
        def work() -> None:
            record.details["remarks"], self._untold = [*self._untold, *record.details.get("remarks", ())], []
            record.model = self._last_model = self._last_model if model is None else self._number_of(model)
            self._open({"name": "no model"}).add_step(record, self._pieces[record.model].take(tokens_of(record)))

        self._write(work)

    def add_exception(self, error: BaseException) -> None:
        details = {"error": {"message": session.describe_error(error)}, "source": session.raising_line(error)}
        self.add_step(None, StepRecord(0, rows=1, fed=0, origins=[""], chosen=[NO_TOKEN], details=details))

    def add_references(self, gaps: list[Info]) -> None:
        self._write(lambda: self._open({}).add_references(gaps))

    def _finish(self) -> None:
        self._is_closed = True
        if self._writer is not None:
            self._writer.close()

    def close(self) -> None:
        def work() -> None:
            if self._open({"name": "no model"}).steps == 0:
                session.warn(f"{self.path}: no decoder was called, so the trace has no steps")
            self._finish()

        self._write(work)
