"""The rows that have columns of their own, with what the writer needs beside their records."""

import struct
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from .schema import (
    Diagnosis,
    ModelContents,
    ModelInfo,
    OperationSlice,
    ReferenceGap,
    ReferenceOutput,
    Request,
    Rounding,
    RowRecord,
    SequenceRecord,
    Shape,
    StepDetails,
    Testimony,
)

Attachment = ReferenceGap | ReferenceOutput | Rounding | Diagnosis | OperationSlice | Testimony


def packed(integers: list[int]) -> "array[int]":
    """They are then stored as they lie in memory, which is quicker than writing them out."""
    return array("i", struct.pack(f"{len(integers)}i", *integers))  # quicker than giving the list to `array`


@dataclass
class PlacedFloats:
    """A float field that points into `StepRecord.floats`."""

    at: int
    shape: Shape


@dataclass(eq=False)
class ModelRecord:
    """A row of `models`, with the source of its rows of `tokens`."""

    info: ModelInfo
    pieces_of: Callable[[Iterable[int]], dict[int, bytes]] = lambda tokens: {}
    contents: Callable[[], ModelContents | None] = lambda: None  # it reads the weights, so it is asked once
    number: int | None = None  # given when it is first written
    is_written: bool = False  # as `info` now stands


@dataclass(eq=False)
class StepRecord:
    """A row of `steps`, with its details and with the requests and embedding rows that it is the first to meet."""

    rows: int
    fed: int
    origins: list[str]
    chosen: list[int]
    details: StepDetails = field(default_factory=StepDetails)
    cache: int | None = None
    past: int = 0
    seconds: float = 0
    ids: list[list[Any]] = field(default_factory=list)  # an id, or one for each codebook
    positions: list[Any] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)
    floats: bytes = b""
    requests: list[Request] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)  # that only `details.batch` mentions
    new_embeddings: dict[str, bytes] = field(default_factory=dict)  # float32, by digest
    number: int | None = None  # given when it is written

    def outcome_of(self, sequence: SequenceRecord) -> RowRecord | None:
        outcome = sequence.outcome or self.details.row_records[sequence.row]
        index = outcome.choice_index
        return outcome if index is not None and 0 <= index - sequence.begin < sequence.fed else None
