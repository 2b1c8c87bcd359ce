"""Answers questions about GGUF files. Each handler imports what it needs, since a refusal should come at once."""

import dataclasses
import os
from pathlib import Path

from ..conversion.gguf_file import GgufFile
from .channel import Channel, Message


def serve(channel: Channel) -> None:
    def inspect(question: Message, answer: Message) -> None:
        from ..conversion.outline import outline_of

        answer.fields["model"] = answer.put_record(outline_of(GgufFile(Path(question.path("file")))))

    def compare(question: Message, answer: Message) -> None:
        from ..conversion.comparison import compare

        report = compare(Path(question.path("source")), Path(question.path("file")), channel.report)
        answer.fields.update(dataclasses.asdict(report))

    def unpack(question: Message, answer: Message) -> None:
        from ..conversion.cache import unpacked

        source = Path(question.path("source")) if question.path("source") else None
        folder = unpacked(GgufFile(Path(question.path("file"))), source, channel.report)
        answer.fields["folder"] = answer.put(os.fsencode(folder))

    channel.answer_all({"inspect": inspect, "compare": compare, "unpack": unpack})
