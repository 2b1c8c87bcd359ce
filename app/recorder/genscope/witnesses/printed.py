"""Finds a reply among what the program prints. Nothing else that it prints is kept in the trace."""

import contextlib
import itertools
import sys
from collections import OrderedDict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ..records.rows import StepRecord
from ..records.schema import PRINTED_TEXT, PrintedReply, Request, Testimony
from .prompts import Encoding

MOST_WRITES = 4096
MOST_CHARACTERS = 1 << 14
MOST_REPLIES = 8
MOST_TOKENS = 256  # of a reply
LEAST_MATCH = 8  # bytes


@dataclass
class Reply:
    encoding: Encoding  # that made its prompt
    prompt: list[int]
    step: int
    row: int
    request: Request
    tokens: list[int] = field(default_factory=list)  # that a hand-written loop has fed since


def squeezed(text: str) -> str:
    return " ".join(text.split())


def streamed(growing: list[str]) -> str:
    return "".join(now[len(before) :] for before, now in itertools.pairwise(growing))


def misreadings(reply: Reply, tokens: list[int]) -> Iterator[tuple[str, str]]:
    """What each of the usual mistakes would make of the tokens."""
    backend, tidy = reply.encoding.backend, reply.encoding.tidy
    decode = backend.decode
    pieces = [decode([each]) for each in tokens]
    growing = [decode(tokens[:count]) for count in range(len(tokens) + 1)]
    yield "streamed", streamed(growing)
    if tidy is not None and streamed(tidied := list(map(tidy, growing))) != tidied[-1]:
        yield "tidied", streamed(tidied)
    yield "alone", "".join(pieces)
    yield "alone", "".join(map(str.strip, pieces))
    yield "spaced", " ".join(pieces)
    yield "spelled", "".join(backend.id_to_token(each) or "" for each in tokens)
    whole = decode(reply.prompt + tokens)
    if len(reply.encoding.text) > len(decode(reply.prompt)):
        yield "cut", whole[len(reply.encoding.text) :]


class Printed:
    def __init__(self) -> None:
        self._writes = deque[str](maxlen=MOST_WRITES)
        self._replies = OrderedDict[tuple[int, int], Reply]()  # by request and row
        self._stream: Any = None

    def _listen(self, undo: contextlib.ExitStack) -> None:
        """The stream stays the object that it is, and only gets a `write` of its own."""
        stream = sys.stdout
        own = getattr(stream, "__dict__", None)
        if stream is self._stream or own is None or "write" in own:
            return
        self._stream, proceed = stream, stream.write

        def write(text: Any, /) -> Any:
            count = proceed(text)
            if type(text) is str:
                self._writes.append(text[-MOST_CHARACTERS:])
            return count

        own["write"] = write
        undo.callback(lambda: own.get("write") is write and own.pop("write"))

    def expect(self, reply: Reply, undo: contextlib.ExitStack) -> None:
        self._listen(undo)
        self._replies[reply.request.id, reply.row] = reply
        while len(self._replies) > MOST_REPLIES:
            self._replies.popitem(last=False)

    def on_step(self, record: StepRecord) -> None:
        for sequence in record.details.sequences if self._replies and record.ids else ():
            reply = self._replies.get((sequence.request or 0, sequence.row))
            is_new = sequence.fed == 1 or record.origins[sequence.row].endswith("g")
            if reply is not None and reply.step != record.number and is_new and len(reply.tokens) < MOST_TOKENS:
                reply.tokens.append(record.ids[sequence.row][-1])

    def hear(self) -> Iterator[Testimony]:
        printed = squeezed("".join(list(self._writes))[-MOST_CHARACTERS:])
        for reply in list(self._replies.values()) if printed else ():
            returned, decode = reply.request.returned, reply.encoding.backend.decode
            tokens = returned[reply.row][:MOST_TOKENS] if reply.row < len(returned) else reply.tokens
            tokens = [each for each in tokens if type(each) is int and each >= 0]
            start, whole = decode(reply.prompt), decode(reply.prompt + tokens)
            text = squeezed(whole[len(start) :].rstrip("\ufffd"))
            if len(text.encode()) < LEAST_MATCH or not whole.startswith(start):
                continue
            if text in printed or (reply.encoding.tidy or str)(text) in printed:
                yield Testimony(reply.step, PRINTED_TEXT, reply.row)
                continue
            for mistake, made in misreadings(reply, tokens):
                if len((shown := squeezed(made)).encode()) >= LEAST_MATCH and shown in printed:
                    yield Testimony(
                        reply.step,
                        PRINTED_TEXT,
                        reply.row,
                        reply=PrintedReply(
                            (reply.encoding.tidy or str)(text) if mistake == "tidied" else text, shown, mistake
                        ),
                    )
                    break
