"""A request of an engine, from its arrival to its end."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..observe.tensors import digest_sums, format_digests
from ..records.attachments import Prompt, Request
from ..records.steps import NO_TOKEN
from .batch import Asked


def digests_of(rows: list[Tensor]) -> list[str]:
    return format_digests(digest_sums(torch.stack(rows).float())) if rows else []


@dataclass(eq=False)
class Live:
    asked: Asked
    record: Request
    number: int
    length: int  # of its prompt
    seat: int  # its line in the block tables, which a later request takes over
    produced: list[int] = field(default_factory=list)

    @staticmethod
    def of(asked: Asked, number: int, seat: int, source: str) -> "Live":
        given = dict(zip(asked.rows, digests_of(list(asked.rows.values())), strict=True)) | asked.media
        digests = [given[position] for position, token in enumerate(asked.ids) if token == NO_TOKEN]
        record = Request(number, source, prompts=[Prompt(asked.ids, digests or None)], name=asked.name)
        record.attachments = None if asked.adapter is None else [asked.adapter]
        # Its EOS ids are left out: an engine that schedules ahead rightly runs one step past them.
        record.given, record.max_new_tokens = asked.settings or None, asked.max_new_tokens
        return Live(asked, record, number, len(asked.ids), seat)

    @property
    def is_answered(self) -> bool:
        """As far as its tokens show. A stop string or its client can end it sooner."""
        limit, stops = self.asked.max_new_tokens, self.asked.stop_ids
        return (limit is not None and len(self.produced) >= limit) or any(each in stops for each in self.produced[-8:])
