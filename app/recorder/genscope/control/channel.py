"""The messages between a child and whoever drives it. docs/architecture.md describes them."""

import enum
import json
import os
import select
import socket
import struct
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..base.errors import InputError, describe_error
from ..records.encoding import encode

DESCRIPTOR = 3
SIZE = struct.Struct("=Q")
# Those that a target answers about the trace that it has begun.
QUESTIONS = (
    "prepare",
    "step",
    "logits",
    "inspect",
    "values",
    "attach",
    "items",
    "tensor",
    "read",
    "figures",
    "nearest",
    "embed",
    "pieces",
)


class End(enum.IntEnum):
    """Of a step, as core/target/target.h has them."""

    NONE, FAILED, EOS, LIMIT, EXIT = range(5)


class Cancelled(BaseException):
    """The question in hand has been given up. No `except Exception` of a library's stops it."""


class Untrusted(InputError):
    """A checkpoint needs its own code to be run, and the user has not agreed to that."""


@dataclass
class Message:
    """JSON, whose fields hold the numbers of blobs for what need not be text."""

    fields: dict[str, Any] = field(default_factory=dict)
    blobs: list[bytes] = field(default_factory=list)

    def __getitem__(self, name: str) -> Any:
        return self.fields[name]

    def put(self, blob: bytes) -> int:
        self.blobs.append(blob)
        return len(self.blobs) - 1

    def put_record(self, record: object) -> list[int]:
        """In the form that it has in a trace."""
        text, floats = encode(record)
        return [self.put(text.encode()), self.put(floats)]

    def put_records(self, records: Iterable[object]) -> list[list[int]]:
        return [self.put_record(each) for each in records]

    def path(self, name: str) -> str:
        return os.fsdecode(self.blobs[self[name]])

    def put_paths(self, paths: Iterable[str | os.PathLike[str]]) -> list[int]:
        return [self.put(os.fsencode(each)) for each in paths]

    def paths(self, name: str) -> list[str]:
        return [os.fsdecode(self.blobs[number]) for number in self[name]]

    def record_at(self, pair: list[int]) -> tuple[Any, bytes]:
        """Its JSON, in which empty fields are absent, and the floats that it points into."""
        return json.loads(self.blobs[pair[0]]), self.blobs[pair[1]]

    def array_at(self, pair: list[int]) -> Any:
        import numpy as np  # a script's target starts without it

        info, floats = self.record_at(pair)
        return np.frombuffer(floats, np.float32).reshape(info["shape"])


Handler = Callable[[Message, Message], None]  # takes a question, and fills in the answer


def read_message(read_some: Callable[[int], bytes]) -> Message | None:
    """None once the other end is gone, or has sent what is no message."""

    def read(count: int) -> bytes:
        parts = []
        while count:
            if not (part := read_some(min(count, 1 << 20))):
                raise EOFError
            parts.append(part)
            count -= len(part)
        return b"".join(parts)

    def read_size() -> int:
        return int(SIZE.unpack(read(SIZE.size))[0])

    try:
        text, *blobs = (read(read_size()) for _ in range(read_size() + 1))
        return Message(json.loads(text), blobs)
    except (EOFError, OSError, ValueError):
        return None


def frame_of(message: Message) -> bytes:
    text = json.dumps(message.fields, ensure_ascii=False).encode(errors="replace")
    parts = [SIZE.pack(len(part)) + part for part in (text, *message.blobs)]
    return b"".join([SIZE.pack(len(message.blobs)), *parts])


class Channel:
    def __init__(self, end: socket.socket) -> None:
        self._socket = end

    @classmethod
    def inherited(cls) -> "Channel":
        # A copy, which the program's own children do not inherit.
        end = socket.socket(fileno=os.dup(DESCRIPTOR))
        os.close(DESCRIPTOR)
        os.register_at_fork(after_in_child=end.close)
        return cls(end)

    def receive(self) -> Message | None:
        return read_message(self._socket.recv)

    def send(self, message: Message) -> None:
        try:
            self._socket.sendall(frame_of(message), socket.MSG_NOSIGNAL)
        except OSError:
            return  # the next `receive` says so

    def report(self, share: float | None = None) -> None:
        """For a long job. All that can come during one is a cancellation, or the channel's end."""
        if select.select([self._socket], [], [], 0)[0]:
            raise Cancelled
        if share is not None:
            self.send(Message({"is": "progress", "share": share}))

    def answer_all(self, handlers: Mapping[str, Handler]) -> None:
        """Until the channel closes."""
        while (question := self.receive()) is not None:
            if question["do"] != "cancel":
                self.send(answer_to(question, handlers))


def answer_to(question: Message, handlers: Mapping[str, Handler]) -> Message:
    answer = Message({"is": "answer"})
    try:
        handlers[question["do"]](question, answer)
    except Cancelled:
        return Message({"is": "cancelled"})
    except MemoryError:
        return Message({"is": "no_memory"})
    except InputError as error:
        kind = "untrusted" if isinstance(error, Untrusted) else "refusal"
        return Message({"is": kind, "subject": error.subject, "cause": error.cause})
    except Exception as error:
        return Message({"is": "error", "text": describe_error(error)})
    return answer
