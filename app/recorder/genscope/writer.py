"""Writes a .gstrace. In an `info`, a tensor or an array stands for a float field."""

import contextlib
import ctypes
import json
import os
import sqlite3
import time
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .session import InputError, warn

Info = dict[str, Any]
NO_TOKEN = -1
CHECKPOINT_SECONDS = 0.5


@dataclass
class StepRecord:
    """A row of `steps`, with its details and the segments that it is the first to feed."""

    model: int
    rows: int
    fed: int
    origins: list[str]
    chosen: list[int]
    details: Info
    cache: int | None = None
    past: int = 0
    seconds: float = 0
    ids: list[Any] = field(default_factory=list)
    positions: list[Any] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)
    floats: bytes = b""  # the layers' summaries
    logits: dict[str, Tensor] = field(default_factory=dict)  # [rows, vocabulary] by field, until they are ranked
    new_embeddings: dict[str, Tensor] = field(default_factory=dict)  # by digest
    number: int | None = None  # given when it is written


def bytes_of(tensor: Tensor) -> bytes:
    values = tensor.to("cpu", torch.float32).contiguous()
    return ctypes.string_at(values.data_ptr(), 4 * values.numel())


def encode(value: Any, placed: bytes = b"") -> tuple[str, bytes]:
    """`placed` are floats that the value already points into."""
    floats = bytearray(placed)

    def refer(values: "Tensor | array[float]") -> Info:
        at = len(floats) // 4
        floats.extend(bytes_of(values) if isinstance(values, Tensor) else values.tobytes())
        return {"at": at, "shape": values.shape if isinstance(values, Tensor) else [len(values)]}

    text = json.dumps(value, default=refer, separators=(",", ":"), ensure_ascii=False, check_circular=False)
    return text.encode(errors="replace").decode(), bytes(floats)  # a file's name may not be valid Unicode


def clear(path: Path) -> None:
    """Makes way for a trace, and fails now if one could not be written there later."""
    try:
        if path.exists():
            if not path.is_file():
                raise InputError(path, "not a regular file")
            with path.open("rb") as file:
                header = file.read(72)
            if header and header[68:] != b"GSTR":
                raise InputError(path, "it exists and is not a trace, so it is left alone; choose another name")
        for suffix in ("", "-wal", "-shm", "-journal"):
            Path(f"{path}{suffix}").unlink(missing_ok=True)
        path.touch()
        path.unlink()
    except OSError as error:
        raise InputError(path, f"cannot be written: {error.strerror}") from None


class TraceWriter:
    def __init__(self, path: Path, session: Info, first_model: Info) -> None:
        self.path = path
        self.steps = 0
        self._segments = 0
        self._stored: dict[str, tuple[int, int]] = {}  # each embedding row's segment and place in it, by digest
        self._database = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        schema = resources.files(__package__).joinpath("schema.sql").read_text(encoding="utf-8")
        self._database.executescript(f"PRAGMA synchronous = OFF; BEGIN; {schema}")
        self._insert("session", encode(session)[0])
        self._insert("branches", 0, None, 0, "main")
        self.add_model(0, first_model)
        self._database.commit()
        self._database.executescript("PRAGMA journal_mode = WAL; SELECT count(*) FROM steps")
        self._next_checkpoint = 0.0

    def _insert(self, table: str, *values: Any) -> None:
        self._database.execute(f"INSERT INTO {table} VALUES ({','.join('?' * len(values))})", values)

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        self._database.execute("BEGIN")
        with self._database:
            yield

    def add_model(self, number: int, info: Info) -> None:
        self._insert("models", number, encode(info)[0])

    def _store_embeddings(self, record: StepRecord) -> None:
        fresh: dict[int, dict[str, Tensor]] = {}
        for fed in record.details.get("embeddings", ()):
            key = fed["digest"]
            if key not in self._stored and key in record.new_embeddings:
                rows = fresh.setdefault(fed["row"], {})
                self._stored[key] = (self._segments + len(fresh) - 1, len(rows))
                rows[key] = record.new_embeddings[key]
            if key in self._stored:
                fed["segment"], fed["segment_row"] = self._stored[key]
        for row, rows in fresh.items():
            info = {"kind": "embeddings", "row": row, "embeddings": torch.stack(list(rows.values()))}
            self._insert("segments", None, 0, self.steps, *encode(info))
        self._segments += len(fresh)

    def add_step(self, record: StepRecord, tokens: dict[int, bytes]) -> None:
        lists = (record.origins, record.ids, record.positions, record.slots, record.chosen)
        sizes = (record.rows, record.past, record.fed, "error" in record.details, record.seconds)
        with self._transaction():
            self._store_embeddings(record)
            for token, piece in tokens.items():
                self._insert("tokens", record.model, token, piece)
            outline = (record.model, record.cache, *sizes, *map(json.dumps, lists))
            self._insert("steps", self.steps + 1, 0, self.steps, *outline)
            self._insert("details", self.steps + 1, *encode(record.details, record.floats))
        record.number = self.steps
        self.steps += 1
        # Keeps the file itself nearly whole, for whoever copies it without its log.
        if "error" in record.details or time.monotonic() >= self._next_checkpoint:
            self._next_checkpoint = time.monotonic() + CHECKPOINT_SECONDS
            with contextlib.suppress(sqlite3.Error):  # the steps are safe in the log
                self._database.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()

    def add_references(self, gaps: list[Info]) -> None:
        with self._transaction():
            for gap in gaps:
                self._insert("attachments", None, gap["step"] + 1, "reference", *encode(gap))

    def close(self) -> None:
        """Makes the trace one whole file. That cannot be done while a reader is connected."""
        try:
            self._database.executescript(
                "PRAGMA busy_timeout = 0; PRAGMA synchronous = FULL; PRAGMA wal_checkpoint(TRUNCATE)"
            )
            for _ in range(10):
                with contextlib.suppress(sqlite3.OperationalError):
                    if self._database.execute("PRAGMA journal_mode = DELETE").fetchone() == ("delete",):
                        break
                time.sleep(0.01)
        except sqlite3.Error as error:
            warn(f"{os.fspath(self.path)}: {error}; keep its -wal file beside it")
        self._database.close()
