"""Finds a reply among what the program prints. Nothing else that it prints is kept in the trace."""

import contextlib
import difflib
import sys
from collections import OrderedDict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ..records.rows import StepRecord
from ..records.schema import PRINTED_TEXT, PrintedReply, Request, Testimony

MOST_WRITES = 4096
MOST_CHARACTERS = 1 << 14
MOST_REPLIES = 8
MOST_TOKENS = 256  # of a reply
LEAST_MATCH = 8  # characters
MARGIN = 12


@dataclass
class Reply:
    backend: Any  # the tokenizer that made its prompt
    prompt: list[int]
    step: int
    row: int
    request: Request
    tokens: list[int] = field(default_factory=list)  # that a hand-written loop has fed since


def squeezed(text: str) -> str:
    return " ".join(text.split())


def likest_part(text: str, printed: str) -> tuple[int, int] | None:
    """Its beginning and its end, if it has at least half of the text."""
    longest = difflib.SequenceMatcher(None, printed, text, autojunk=False).find_longest_match()
    offset = max(longest.a - longest.b - len(text) // 4 - MARGIN, 0)
    around = printed[offset : longest.a + 2 * (len(text) - longest.b) + MARGIN]
    blocks = [
        each
        for each in difflib.SequenceMatcher(None, around, text, autojunk=False).get_matching_blocks()
        if each.size > 1
    ]
    if sum(each.size for each in blocks) < max(len(text) // 2, LEAST_MATCH):
        return None
    return offset + blocks[0].a, offset + blocks[-1].a + blocks[-1].size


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
        printed = "".join(list(self._writes)[-MOST_WRITES:])[-MOST_CHARACTERS:]
        for reply in list(self._replies.values()) if printed else ():
            returned, decode = reply.request.returned, reply.backend.decode
            tokens = returned[reply.row][:MOST_TOKENS] if reply.row < len(returned) else reply.tokens
            tokens = [each for each in tokens if type(each) is int and each >= 0]
            start = decode(reply.prompt)
            whole = decode(reply.prompt + tokens)
            text = whole[len(start) :].rstrip("\ufffd").rstrip()
            if len(text) < LEAST_MATCH or not whole.startswith(start):
                continue
            if squeezed(text) in squeezed(printed):
                yield Testimony(reply.step, PRINTED_TEXT, reply.row)
            elif (span := likest_part(text, printed)) is not None:
                lead = printed[printed.rfind("\n", 0, span[0]) + 1 : span[0]]
                stray = len(lead) - len(lead.rstrip("\ufffd\u0120\u2581"))
                end = span[1] + len(rest := printed[span[1] :]) - len(rest.lstrip("\ufffd "))
                specials = len(decode(reply.prompt, skip_special_tokens=False)) - len(start)
                found = PrintedReply(
                    text, printed[span[0] - stray : end], not lead.strip() or lead.rstrip().endswith(":"), specials
                )
                yield Testimony(reply.step, PRINTED_TEXT, reply.row, reply=found)
