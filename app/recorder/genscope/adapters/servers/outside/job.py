"""What one worker asks of the reference, and what the reference answers. Both travel in files that have no name."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

from ....records.encoding import encode
from ....records.rows import Attachment
from ....records.schema import ReferenceOutput, Rounding
from ...outside.checkpoint import Checkpoint


def add_note(notes: IO[bytes], **fields: Any) -> None:
    """Sets those fields of the job, in one write, since the worker may be killed at any moment."""
    os.write(notes.fileno(), json.dumps(fields).encode() + b"\n")


@dataclass
class Job(Checkpoint):
    """Only the first of a model's ranks lists the files."""

    parts: int | None = None  # the descriptor of the layers' parts, which are pickled step by step
    trace: str = ""  # from its first step on
    model: int = 0  # its number in the trace
    server: str = ""  # the same in all the ranks of one model
    end: int | None = None  # the first step that the checkpoint cannot speak for
    why_it_ends: str = ""
    has_hooks: bool = False  # of the program's, which may change the result

    @classmethod
    def received(cls, descriptors: list[int]) -> "Job":
        """From its notes, its parts, and the checkpoint's files if they are held."""
        notes, parts, *held = descriptors
        fields: dict[str, Any] = {"parts": parts}
        for line in os.pread(notes, os.fstat(notes).st_size, 0).split(b"\n")[:-1]:
            fields |= json.loads(line)
        job = cls.of(fields)
        for file, descriptor in zip(job.files, held, strict=False):
            file.descriptor = descriptor
        return job

    def descriptors(self) -> list[int]:
        return super().descriptors() + ([] if self.parts is None else [self.parts])


@dataclass
class Result:
    """An attachment, as the trace stores it."""

    step: int
    index: int  # in the step's row
    kind: str
    info: str
    floats: bytes

    @classmethod
    def of(cls, attachment: Attachment) -> "Result":
        index = attachment.indices[0][0] if isinstance(attachment, ReferenceOutput) else 0
        return cls(attachment.step, index, attachment.KIND, *encode(attachment))

    def place(self) -> tuple[bool, int, int]:
        """The tolerances go first, since no figure may be kept without them."""
        return self.kind != Rounding.KIND, self.step, self.index

    def write_to(self, file: IO[bytes]) -> None:
        head = json.dumps([self.step, self.index, self.kind, self.info, len(self.floats)])
        file.write(head.encode() + b"\n" + self.floats)

    @classmethod
    def read_from(cls, file: IO[bytes]) -> Iterator["Result"]:
        """Up to the first that was cut short."""
        while (head := file.readline()).endswith(b"\n"):
            step, index, kind, info, size = json.loads(head)
            if len(floats := file.read(size)) == size:
                yield cls(step, index, kind, info, floats)
