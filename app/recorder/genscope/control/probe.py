"""Says which modules this Python lacks and where it has one, and imports none of them."""

import importlib.util
import os

from .channel import Channel, Message


def lacks(question: Message, answer: Message) -> None:
    answer.fields["modules"] = [name for name in question["modules"] if importlib.util.find_spec(name) is None]


def locate(question: Message, answer: Message) -> None:
    spec = importlib.util.find_spec(question["module"])
    answer.fields["file"] = answer.put(os.fsencode(getattr(spec, "origin", None) or ""))


def serve(channel: Channel) -> None:
    channel.answer_all({"lacks": lacks, "locate": locate})
