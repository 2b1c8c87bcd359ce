"""The requests of a server, from their arrival to their end."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...capture.tensors import Integers, digest_sums, format_digests
from ...records.rows import packed
from ...records.schema import NO_TOKEN, Prompt, Request
from .batch import ArrivedRequest, Batch


def digests_of(rows: list[Tensor]) -> list[str]:
    return format_digests(digest_sums(torch.stack(rows).float())) if rows else []


@dataclass(eq=False)
class LiveRequest:
    asked: ArrivedRequest
    record: Request
    is_answered: bool = False

    @staticmethod
    def of(asked: ArrivedRequest, number: int, source: str) -> "LiveRequest":
        given = dict(zip(asked.rows, digests_of(list(asked.rows.values())), strict=True)) | asked.media
        record = Request(number, source=source, name=asked.name)
        if asked.is_whole:
            digests = [given[position] for position, token in enumerate(asked.ids) if token == NO_TOKEN]
            record.prompts = [Prompt(asked.ids, digests)]
        record.attachments = () if asked.adapter is None else [asked.adapter]
        # Its EOS ids are left out: a server that schedules ahead rightly runs one step past them.
        record.given, record.max_new_tokens = asked.settings, asked.max_new_tokens
        return LiveRequest(asked, record)

    def ends_in(self, batch: Batch, index: int) -> bool:
        """As far as its tokens show. A stop string or its client can end it sooner."""
        past, begin, length = batch.pasts[index], batch.starts[index], len(self.asked.ids)
        chosen = batch.chosen[index] if index < len(batch.chosen) else []
        # All that is fed after the prompt, but for the first, may be drafts.
        generated = max(past + 1 - length, 0) + len(chosen)
        # A server that schedules ahead feeds the token that ends it.
        latest = [batch.ids[begin], *chosen] if past >= length else chosen
        limit = self.asked.max_new_tokens
        return (limit is not None and generated >= limit) or any(each in self.asked.stop_ids for each in latest)


class LiveRequests:
    """Each live request has a seat, which a later one takes over. What each step needs of them all lies in arrays."""

    def __init__(self) -> None:
        self.seats: dict[str, int] = {}  # by name
        self.lives: dict[int, LiveRequest] = {}  # by seat
        self.numbers, self.prompt_lengths = np.zeros(0, np.int32), np.zeros(0, np.int32)
        self._free: list[int] = []

    def add(self, live: LiveRequest) -> None:
        seat = self._free.pop() if self._free else len(self.seats)
        if seat == len(self.numbers):
            self.numbers, self.prompt_lengths = (
                np.pad(each, (0, seat + 1)) for each in (self.numbers, self.prompt_lengths)
            )
        self.seats[live.asked.name], self.lives[seat] = seat, live
        self.numbers[seat], self.prompt_lengths[seat] = live.record.id, len(live.asked.ids)

    def remove(self, name: str) -> None:
        self._free.append(seat := self.seats.pop(name))
        del self.lives[seat]

    def named(self, name: str) -> LiveRequest:
        return self.lives[self.seats[name]]

    def are_answered(self) -> bool:
        return all(live.is_answered for live in self.lives.values())

    def seats_of(self, names: list[str]) -> Integers:
        return np.asarray(packed([*map(self.seats.__getitem__, names)]), int)

    def note_answers(self, batch: Batch) -> None:
        """Only up to the first that goes on, since the server is then not idle, and will say which have ended."""
        for index, live in enumerate(map(self.named, batch.names)):
            live.is_answered = live.is_answered or live.ends_in(batch, index)
            if not live.is_answered:
                return
