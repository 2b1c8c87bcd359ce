"""A request of an engine, from its arrival to its end."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ..observe.tensors import Integers, digest_sums, format_digests
from ..records.attachments import Prompt, Request
from ..records.pool import TableChange
from ..records.steps import NO_TOKEN
from .batch import Asked


def digests_of(rows: list[Tensor]) -> list[str]:
    return format_digests(digest_sums(torch.stack(rows).float())) if rows else []


@dataclass(eq=False)
class Live:
    asked: Asked
    record: Request
    produced: list[int] = field(default_factory=list)
    tables: dict[int, Integers] = field(default_factory=dict)  # by group of layers, as the trace last had them

    @staticmethod
    def of(asked: Asked, number: int, source: str) -> "Live":
        given = dict(zip(asked.rows, digests_of(list(asked.rows.values())), strict=True)) | asked.media
        digests = [given[position] for position, token in enumerate(asked.ids) if token == NO_TOKEN]
        record = Request(number, source, prompts=[Prompt(asked.ids, digests or None)], name=asked.name)
        record.attachments = None if asked.adapter is None else [asked.adapter]
        # Its EOS ids are left out: an engine that schedules ahead rightly runs one step past them.
        record.given, record.max_new_tokens = asked.settings or None, asked.max_new_tokens
        return Live(asked, record)

    @property
    def is_answered(self) -> bool:
        """As far as its tokens show. A stop string or its client can end it sooner."""
        limit, stops = self.asked.max_new_tokens, self.asked.stop_ids
        return (limit is not None and len(self.produced) >= limit) or any(each in stops for each in self.produced[-8:])

    def changes(self, group: int, index: int, table: Integers) -> list[TableChange]:
        """`table` reaches only as far as the keys do, since its tail holds other requests' old blocks."""
        known = self.tables.get(group, table[:0])
        shared = min(len(known), len(table))
        places = np.flatnonzero(known[:shared] != table[:shared]).tolist()
        found = [TableChange(index, place, [int(table[place])]) for place in places]
        if len(table) > shared:
            found.append(TableChange(index, shared, table[shared:].tolist()))
        if found:
            self.tables[group] = np.concatenate([table, known[len(table) :]])
        return found
