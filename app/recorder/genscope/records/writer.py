"""Writes a .gstrace."""

import contextlib
import itertools
import json
import sqlite3
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..base import masking
from ..base.errors import warn
from .encoding import encode
from .limit import SizeLimit
from .locks import BeingWritten, LockedFile, WriterLock, back_up_sqlite_locks
from .rows import Attachment, ModelRecord, PlacedFloats, StepRecord
from .schema import Ending, ModelContents, ModelInfo, Request, Segment, SessionInfo

CHECKPOINT_SECONDS = 0.5
INTERRUPTED = "a step was interrupted while it was written, and may be missing"


@dataclass
class OwnStep:
    """Where a step of genscope's own loop goes. A program's steps follow one another on branch 0."""

    branch: int
    step: int
    parent: int | None  # if it starts its branch
    label: str
    segments: list[tuple[str, bytes]] = field(default_factory=list)
    repeats: int | None = None  # the branch whose segments at this step it takes


def fold_if_left(path: Path, run: str, own: WriterLock | None = None) -> None:
    """For the trace of a process that was killed, as workers are. One that is still being written is left alone."""
    if not Path(f"{path}-wal").exists() and (own is not None or not Path(f"{path}-lock").exists()):
        return
    with contextlib.suppress(BeingWritten), contextlib.ExitStack() as held:
        if (lock := own) is None:
            held.callback((lock := WriterLock(path, run)).release)
        if lock.is_alone():  # the processes of a run can share one
            fold_log(held.enter_context(contextlib.closing(sqlite3.connect(path, isolation_level=None))), path)


def encode_masked(record: object) -> tuple[str, bytes]:
    info, floats = encode(record)
    return masking.masked_json(info), floats


def mask_texts(record: StepRecord) -> None:
    """The rest of a step is too long to search at each step, and holds no text of the program's."""
    details = record.details
    details.source = details.source and masking.masked(details.source)
    details.remarks[:] = map(masking.masked, details.remarks)
    if (error := details.error) is not None:
        masking.learn()
        error.message = masking.masked(error.message)
        error.statement = masking.masked(error.statement)
        for place in error.places:
            place.file = masking.masked(place.file)


def fold_log(connection: sqlite3.Connection, path: Path, spare_locks: Sequence[LockedFile] = ()) -> None:
    """Makes the trace one whole file. That cannot be done while a reader is connected."""
    try:
        connection.rollback()
        connection.executescript("PRAGMA busy_timeout = 0; PRAGMA synchronous = FULL; PRAGMA wal_checkpoint(TRUNCATE)")
        # Closing these would drop SQLite's own locks too, and a reader that came now would then reset the log's index.
        for each in spare_locks:
            each.unlock()
        for _ in range(10):
            with contextlib.suppress(sqlite3.OperationalError):
                if connection.execute("PRAGMA journal_mode = DELETE").fetchone() == ("delete",):
                    break
            time.sleep(0.01)
    except sqlite3.Error as error:
        warn(f"{path}: {error}; keep its -wal file beside it")


def put_attachment(connection: sqlite3.Connection, place: tuple[int, int], kind: str, info: str, floats: bytes) -> None:
    """`place` is a branch and a step."""
    statement = "INSERT INTO attachments SELECT NULL, id, ?, ?, ? FROM steps WHERE branch = ? AND step = ?"
    connection.execute(statement, (kind, info, floats, *place))


def tokens_of(record: StepRecord) -> list[int]:
    outcomes = [*record.details.row_records, *(each.outcome for each in record.details.sequences if each.outcome)]
    tops = [top.ids for outcome in outcomes for top in (outcome.top, outcome.processed) if top]
    asked = [prompt.ids for request in record.requests for prompt in request.prompts]
    # A step with several codebooks has lists of ids.
    fed = [token for token in itertools.chain(*record.ids) if isinstance(token, int)]
    return [*itertools.chain(record.chosen, record.tokens, fed, *tops, *asked)]


class TraceWriter:
    """The program's exceptions can land anywhere in here, so after one the file says what was written."""

    def __init__(self, path: Path, session: SessionInfo, most_bytes: int | None = None) -> None:
        self.path = path
        self.steps = 0
        self.segments = 0
        self._models: list[ModelRecord] = []
        self._last_model = 0
        self._stored: dict[str, tuple[int, int]] = {}  # each embedding row's segment and place in it, by digest
        self._is_writing = False
        self._lost: list[str] = []
        self._is_idle = False
        self.connection = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        schema = Path(__file__).with_name("schema.sql").read_text(encoding="utf-8")
        self.connection.executescript(f"PRAGMA synchronous = OFF; BEGIN; {schema}")
        self._insert("session", encode(session)[0])
        self._insert("branches", 0, None, 0, "main")
        self._insert("models", 0, encode(ModelInfo("no model"))[0])
        self.connection.commit()
        self.connection.executescript("PRAGMA journal_mode = WAL; SELECT count(*) FROM steps")
        self._spare_locks = back_up_sqlite_locks(path)
        self._next_checkpoint = 0.0
        self._limit = None if most_bytes is None else SizeLimit(self.connection, most_bytes)

    def _insert(self, table: str, *values: Any) -> int | None:
        marks = ",".join("?" * len(values))
        return self.connection.execute(f"INSERT OR REPLACE INTO {table} VALUES ({marks})", values).lastrowid

    def replace_session(self, session: SessionInfo) -> None:
        self._transact(lambda: self.connection.execute("UPDATE session SET info = ?", encode(session)[:1]))

    def _recover(self) -> None:
        self.connection.rollback()
        counts = (
            "SELECT (SELECT coalesce(max(step) + 1, 0) FROM steps WHERE branch = 0),"
            " (SELECT count(*) FROM segments WHERE branch = 0)"
        )
        self.steps, self.segments = self.connection.execute(counts).fetchone()
        self._stored = {key: place for key, place in self._stored.items() if place[0] < self.segments}
        for model in self._models:
            model.is_written = False
        self._lost, self._is_idle = [INTERRUPTED], True

    def _transact(self, work: Callable[[], object]) -> None:
        if self._is_writing:
            self._recover()
        self._is_writing = True
        self.connection.execute("BEGIN")
        if self._is_idle:
            self.connection.execute("DELETE FROM ending")
        self._is_idle = False
        work()
        if self._limit is not None:
            self._limit.trim()
        self.connection.commit()
        self._is_writing = False

    def _put_model(self, model: ModelRecord) -> int:
        if model not in self._models:
            self._models.append(model)
        model.number = self._models.index(model)
        if not model.is_written:
            self._insert("models", model.number, encode_masked(model.info)[0])
            model.is_written = True
        return model.number

    def add_model(self, model: ModelRecord) -> None:
        self._transact(lambda: self._put_model(model))

    def _put_embeddings(self, record: StepRecord) -> None:
        for row, fed in itertools.groupby(record.details.embeddings, lambda each: each.row):
            fresh: list[bytes] = []
            for each in fed:
                if each.digest not in self._stored and each.digest in record.new_embeddings:
                    self._stored[each.digest] = (self.segments, len(fresh))
                    fresh.append(record.new_embeddings[each.digest])
                each.segment, each.segment_row = self._stored.get(each.digest, (None, None))
            if fresh:
                segment = Segment("embeddings", row, embeddings=PlacedFloats(0, (len(fresh), len(fresh[0]) // 4)))
                self._insert("segments", None, 0, self.steps, *encode(segment, b"".join(fresh)))
                self.segments += 1

    def _put_pieces(self, model: ModelRecord, tokens: Iterable[int]) -> None:
        for token, piece in model.pieces_of(tokens).items():
            self._insert("tokens", model.number, token, piece)

    def _put_own(self, own: OwnStep) -> None:
        if own.parent is not None:
            self._insert("branches", own.branch, own.parent, own.step, own.label)
        query = "SELECT info, floats FROM segments WHERE branch = ? AND step = ? ORDER BY id"
        for segment in own.segments or self.connection.execute(query, (own.repeats, own.step)).fetchall():
            self._insert("segments", None, own.branch, own.step, *segment)

    def _put_step(self, model: ModelRecord | None, record: StepRecord, own: OwnStep | None) -> None:
        if record.details.batch is not None and self.steps == 0:
            # A model that was described beforehand gives its number up, since commands take model 0 for the trace's.
            while self._models:
                self._models.pop().is_written = False
        if model is not None:
            self._last_model = self._put_model(model)
            self._put_pieces(model, tokens_of(record))
        branch, step = (0, self.steps) if own is None else (own.branch, own.step)
        if self._limit is not None:
            self._limit.note(step, record)  # and no embeddings, which are numbered in order and could not be dropped
        else:
            self._put_embeddings(record) if own is None else self._put_own(own)
        for request in record.requests:
            request.step = step
            self._put_request(request, branch)
        mask_texts(record)
        lists = (record.origins, record.ids, record.positions, record.slots, record.chosen)
        sizes = (record.rows, record.past, record.fed, record.details.error is not None, record.seconds)
        outline = (self._last_model, record.cache, *sizes, *[json.dumps(each) if each else "[]" for each in lists])
        self._insert(
            "details", self._insert("steps", None, branch, step, *outline), *encode(record.details, record.floats)
        )
        self.steps += branch == 0

    def add_step(self, model: ModelRecord | None, record: StepRecord, own: OwnStep | None = None) -> None:
        """Without a model, the step is put down to that of the last one."""
        self._transact(lambda: self._put_step(model, record, own))
        record.number = self.steps - 1 if own is None else own.step
        # Keeps the file itself nearly whole, for whoever copies it without its log.
        if record.details.error is not None or time.monotonic() >= self._next_checkpoint:
            self._next_checkpoint = time.monotonic() + CHECKPOINT_SECONDS
            with contextlib.suppress(sqlite3.Error):  # the steps are safe in the log
                self.connection.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()

    def _put_request(self, request: Request, branch: int = 0) -> None:
        self._insert("requests", branch, request.id, request.step, encode_masked(request)[0])

    def update_request(self, request: Request) -> None:
        def put() -> None:
            self._put_request(request)
            if request.returned:
                self._put_pieces(self._models[self._last_model], itertools.chain(*request.returned))

        if request.step >= 0 and (self._limit is None or self._limit.holds(request.id)):
            self._transact(put)

    def attach(self, attachments: Sequence[Attachment | ModelContents], branch: int = 0) -> None:
        def put() -> None:
            for each in attachments:
                put_attachment(self.connection, (branch, each.step), each.KIND, *encode_masked(each))

        self._transact(put)

    def attach_row(
        self, place: tuple[int, int], row: tuple[str, str, bytes], model: ModelRecord | None, tokens: list[int]
    ) -> None:
        def put() -> None:
            if model is not None:
                self._put_pieces(model, tokens)
            put_attachment(self.connection, place, *row)

        self._transact(put)

    def _put_ending(self, ending: Ending) -> None:
        masking.learn()
        self._insert("ending", encode_masked(replace(ending, lost=[*ending.lost, *self._lost]))[0])
        self._is_idle = bool(ending.idle)

    def rest(self, ending: Ending) -> None:
        """The next thing that is written takes this ending back."""
        if not self._is_idle:
            self._transact(lambda: self._put_ending(ending))

    def wake(self) -> None:
        if self._is_idle:
            self._transact(lambda: None)

    def end(self, ending: Ending) -> None:
        self._transact(lambda: self._put_ending(ending))
        if self._limit is not None:
            self._limit.shrink()

    def close(self) -> None:
        try:
            fold_log(self.connection, self.path, self._spare_locks)
            self.connection.close()
        finally:
            for each in self._spare_locks:
                each.close()
