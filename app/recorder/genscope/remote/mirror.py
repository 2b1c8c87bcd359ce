"""Sends the rows of a run's traces as they are written. It only reads them, and for a moment at a time."""

import contextlib
import os
import sqlite3
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from ..base.errors import InputError, attempt
from ..control.channel import Message
from ..records import files
from ..records.locks import is_being_written, writer_elsewhere

FORMAT = 2
DAMAGED = object()
SMALL_TABLES = ("session", "models", "ending")  # their rows change, and are sent whole
GROWING_TABLES = ("branches", "segments", "requests", "steps", "details", "attachments")
MOST_BYTES = 1 << 22  # of one message


class Text(bytes):
    """A value of a TEXT column, which is passed on undecoded."""


def connect(path: Path) -> contextlib.closing[sqlite3.Connection]:
    # A trace at rest gets no side files from being read.
    is_at_rest = not os.path.exists(f"{path}-wal") and not is_being_written(path)
    uri = f"{path.as_uri()}?{'immutable=1' if is_at_rest else 'mode=ro'}"
    connection = sqlite3.connect(uri, uri=True, isolation_level=None)
    connection.text_factory = Text
    return contextlib.closing(connection)


def has_todays_format(path: Path) -> bool:
    header = attempt(lambda: files.start_of(path, 72)) or b""
    return header[68:] == b"GSTR" and int.from_bytes(header[60:64], "big") == FORMAT


class Batch:
    """Rows that the other side takes in as one transaction, in messages of a bounded size."""

    def __init__(self, send: Callable[[Message], None], suffix: str, starts: bool) -> None:
        self._send, self._suffix, self._starts = send, suffix, starts
        self._is_empty = True
        self._start_message()

    def _start_message(self) -> None:
        self._message, self._size = Message({"event": "rows", "suffix": self._suffix, "tables": []}), 0

    def _flush(self, commits: bool, closes: bool) -> None:
        self._message.fields.update(starts=self._starts, commits=commits, closes=closes)
        self._send(self._message)
        self._starts = False
        self._start_message()

    def _encoded(self, value: Any) -> Any:
        self._size += len(value) if isinstance(value, bytes) else 8
        if not isinstance(value, bytes):
            return value
        return {"text" if isinstance(value, Text) else "blob": self._message.put(value)}

    def add(self, table: str, rows: Iterable[tuple[Any, ...]], is_whole: bool = False) -> None:
        tables = self._message["tables"]
        tables.append({"name": table, "is_whole": is_whole, "rows": []})
        self._is_empty &= not is_whole
        for row in rows:
            tables[-1]["rows"].append([self._encoded(value) for value in row])
            self._is_empty = False
            if self._size > MOST_BYTES:
                self._flush(False, False)
                (tables := self._message["tables"]).append({"name": table, "is_whole": False, "rows": []})

    def finish(self, closes: bool) -> None:
        if closes or not self._is_empty:
            self._flush(True, closes)


class Original:
    """One trace, and how much of it has been sent."""

    def __init__(self, run: Path, path: Path, suffix: str, send: Callable[[Message], None]) -> None:
        self._run, self._path, self._suffix, self._send = run, path, suffix, send
        self._held = os.open(path, os.O_PATH)  # so that no later file is given its number
        self._small: dict[str, list[Any]] = {}
        self._last_rows = dict.fromkeys(GROWING_TABLES, -1)
        self._tokens: set[tuple[int, int]] = set()
        self._has_started = False
        self.is_closed = False

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if hasattr(self, "_held"):
            close(self._held)

    def is_replaced(self) -> bool:
        return not os.path.samestat(os.fstat(self._held), self._path.stat())

    def _new_tokens(self, trace: sqlite3.Connection) -> set[tuple[int, int]]:
        if trace.execute("SELECT count(*) FROM tokens").fetchone()[0] == len(self._tokens):
            return set()
        return set(trace.execute("SELECT model, id FROM tokens")) - self._tokens

    def _add_grown(self, trace: sqlite3.Connection, table: str, batch: Batch, is_final: bool) -> int:
        """A replaced request gets a new row. Where old rows are dropped, their numbers can come again."""
        last = trace.execute(f"SELECT coalesce(max(rowid), -1) FROM {table}").fetchone()[0]
        is_unsure = last < self._last_rows[table] or (is_final and table == "requests")
        after = -1 if is_unsure else self._last_rows[table]
        if last > after:
            batch.add(table, trace.execute(f"SELECT * FROM {table} WHERE rowid > ? ORDER BY rowid", (after,)))
        return int(last)

    def send_news(self, may_go_on: bool) -> None:
        """`may_go_on` is for a file system without locks, where only its ending shows that a trace is finished."""
        # A server's reference is added to its workers' traces after they have closed them, while the run has its lock.
        is_written = any(map(is_being_written, files.namesakes_of(self._run, "-lock")))
        batch = Batch(self._send, self._suffix, not self._has_started)
        with connect(self._path) as trace:
            trace.execute("BEGIN")
            small = {table: trace.execute(f"SELECT * FROM {table}").fetchall() for table in SMALL_TABLES}
            is_final = not is_written and (bool(small["ending"]) or not may_go_on)
            for table, rows in small.items():
                if rows != self._small.get(table):
                    batch.add(table, rows, is_whole=True)
            tokens = self._new_tokens(trace)
            query = "SELECT * FROM tokens WHERE model = ? AND id = ?"
            batch.add("tokens", (trace.execute(query, key).fetchone() for key in tokens))
            last_rows = {table: self._add_grown(trace, table, batch, is_final) for table in GROWING_TABLES}
        batch.finish(is_final)
        self._small, self._last_rows = small, last_rows
        self._tokens |= tokens
        self._has_started, self.is_closed = True, is_final


class Mirror:
    """The traces that are named as `run` is, with or without a rank and a number."""

    def __init__(self, run: Path, send: Callable[[Message], None], chosen: Path | None = None) -> None:
        """With `chosen`, the folder is the user's, and only the traces of that one's run count."""
        self._run, self._send, self._chosen = run, send, chosen
        self._originals: dict[Path, Original] = {}
        self._unreadable: set[Path] = set()
        self._lock = threading.Lock()

    def _paths(self) -> Iterator[Path]:
        """One that is too damaged to say which run it is of may be of this one."""

        def run_of(path: Path) -> Any:
            session = files.glance_at(path).session
            if not session and (attempt(lambda: files.start_of(path, 72)) or b"")[68:] in (b"", b"GSTR"):
                return DAMAGED
            return session.get("run_id") or session.get("group")

        wanted = self._chosen and run_of(self._chosen)
        for path in files.namesakes_of(self._run):
            if self._chosen in (None, path) or (wanted and run_of(path) in (wanted, DAMAGED)):
                yield path

    def _suffix_of(self, path: Path) -> str:
        return path.name.removeprefix(self._run.stem).removesuffix(self._run.suffix)

    def _tell_of(self, path: Path, trouble: InputError) -> None:
        is_half_made = is_being_written(path) and writer_elsewhere(path) is None
        if path != self._chosen and path not in self._unreadable and path.exists() and not is_half_made:
            self._unreadable.add(path)
            self._send(Message({"event": "rows", "suffix": self._suffix_of(path), "unreadable": str(trouble)}))

    def _send_news_of(self, path: Path, may_go_on: bool) -> None:
        if path not in self._originals or self._originals[path].is_replaced():
            if (host := writer_elsewhere(path)) is not None:
                raise InputError(path, f"it is being written on {host}, and a live trace can be read only there")
            self._originals[path] = Original(self._run, path, self._suffix_of(path), self._send)
        if not self._originals[path].is_closed:
            self._originals[path].send_news(may_go_on)

    def send_news(self, may_go_on: bool = False) -> InputError | None:
        """Gives what kept the chosen trace from being read. One that is only half made is tried again next time."""
        troubles: dict[Path, InputError] = {}
        with self._lock:
            for path in self._paths():
                try:
                    self._send_news_of(path, may_go_on)
                except InputError as error:
                    troubles[path] = error
                except (sqlite3.Error, OSError) as error:
                    troubles[path] = InputError(path, f"the trace cannot be read: {error}")
            for path, trouble in troubles.items():
                self._tell_of(path, trouble)
        return None if self._chosen is None else troubles.get(self._chosen)
