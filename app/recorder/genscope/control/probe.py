"""Says which modules this Python lacks, and imports none of them."""

import importlib.util

from .channel import Channel, Message


def lacks(question: Message, answer: Message) -> None:
    answer.fields["modules"] = [name for name in question["modules"] if importlib.util.find_spec(name) is None]


def serve(channel: Channel) -> None:
    channel.answer_all({"lacks": lacks})
