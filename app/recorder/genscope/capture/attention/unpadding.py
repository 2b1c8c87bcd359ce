"""Puts the padding back into a batch that a kernel got without it, so that each key lies at its slot."""

import functools
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...records.schema import Runs
from ..taps.methods import Arguments
from ..tensors import local
from .call import AttentionCall, LayerAttention
from .masks import BOTTOM_RIGHT, Reach, VisibleKeys, runs_of, within


@dataclass
class Entry:
    """One sequence of a call. The tensors are [length, heads, width]."""

    query: Tensor
    key: Tensor
    value: Tensor
    used: int  # of the queries. The kernel leaves out the rest
    read: range  # of the keys

    def visible(self, reach: Reach) -> VisibleKeys:
        first = self.read.start
        lines = [
            [[first + begin, first + end] for begin, end in runs] for runs in reach.runs(self.used, len(self.read))
        ]
        lines += [[] for _ in range(self.used, len(self.query))]
        return VisibleKeys(1, len(self.query), len(self.key), lines, BOTTOM_RIGHT)


@dataclass
class Layout:
    """Where the queries and the keys of all the entries lie, as rows and places in them."""

    queries: Tensor  # [2, all queries]
    keys: Tensor  # [2, all keys]
    visible: VisibleKeys


def key_slots(real: NDArray[np.bool_], count: int) -> list[int]:
    """The latest real slots. More keys than there are of those take in the padding, or what lies past the mask."""
    slots: list[int] = np.flatnonzero(real).tolist()
    first = max(len(real) - count, 0)
    return slots[len(slots) - count :] if count <= len(slots) else list(range(first, first + count))


def indices_of(places: list[list[int]], device: torch.device) -> Tensor:
    rows = np.repeat(np.arange(len(places)), list(map(len, places)))
    return torch.tensor(np.stack([rows, np.concatenate(places)]), dtype=torch.int64, device=device)


def layout_of(
    mask: Tensor, fed: int, sizes: list[tuple[int, int]], reach: Reach, device: torch.device
) -> Layout | None:
    """`sizes` are each row's counts of queries and keys. None if the mask does not account for the queries."""
    real = (mask != 0).cpu().numpy()
    queries, keys, lines = [], [], []
    for row, (query_count, key_count) in zip(real, sizes, strict=True):
        queries.append(list(range(fed)) if query_count == fed else np.flatnonzero(row[-fed:]).tolist())
        if len(queries[-1]) != query_count:
            return None
        keys.append(slots := key_slots(row, key_count))
        held = runs_of(slots)
        seen: list[Runs] = [[] for _ in range(fed)]
        for query, runs in zip(queries[-1], reach.runs(query_count, key_count), strict=True):
            seen[query] = [part for begin, end in runs for part in within(held, slots[begin], slots[end - 1] + 1)]
        lines += seen
    if not any(count <= row.sum() for row, (_, count) in zip(real, sizes, strict=True)) and not real[:, -1].any():
        return None  # it marks what is hidden, and not what is real
    visible = VisibleKeys(len(real), fed, max(real.shape[1], *map(len, keys)), lines)
    return Layout(indices_of(queries, device), indices_of(keys, device), visible)


def padded(parts: list[Tensor], indices: Tensor, length: int, stored: Tensor | None = None) -> Tensor:
    """[rows, heads, length, width]. What the kernel did not get is as the cache has it in the first head, or zero."""
    flat = torch.cat(parts)
    whole = flat.new_zeros(len(parts), length, *flat.shape[1:])
    if stored is not None:
        first = local(stored)[:, 0, :length, : flat.shape[2]]
        whole[:, : first.shape[1], 0, : first.shape[2]] = first
    whole[indices[0], indices[1]] = flat
    return whole.transpose(1, 2)


def padding_masks(attention: LayerAttention) -> list[Tensor]:
    return [
        each
        for name, each in attention.masks.arguments.items()
        if "mask" in name and isinstance(each, Tensor) and each.dim() == 2
        if len(each) == attention.rows and each.shape[1] >= attention.fed
    ]


def add_padded(attention: LayerAttention, entries: list[Entry], reach: Reach, given: Arguments) -> bool:
    """There is an entry for each row. Gives False if no mask says where their padding was."""
    if any(each.used != len(each.query) or len(each.read) != len(each.key) for each in entries):
        return False
    is_stored = attention.stored is not None and len(attention.stored[0]) == attention.rows
    keys, values = attention.stored if attention.stored is not None and is_stored else (None, None)
    sizes, fed = [(each.used, len(each.read)) for each in entries], attention.fed
    # A cache with a window keeps fewer keys than the mask may cover.
    most = 0 if keys is None else max(keys.shape[2], fed)
    device = entries[0].key.device
    for mask in padding_masks(attention):
        read = functools.partial(layout_of, mask[:, -most:], fed, sizes, reach, device)
        if (layout := attention.masks.once((id(mask), sizes, reach, most, device), mask, read)) is not None:
            query = padded([each.query for each in entries], layout.queries, fed)
            key = padded([each.key for each in entries], layout.keys, layout.visible.keys, keys)
            value = padded([each.value for each in entries], layout.keys, layout.visible.keys, values)
            attention.add(query, key, value, layout.visible, given)
            return True
    return False


def rows_padded(attention: LayerAttention, mask: Tensor) -> AttentionCall | None:
    calls, fed, real = attention.calls, attention.fed, (mask != 0).cpu().numpy()
    queries, keys, lines = [], [], []
    for row, call in zip(real, calls, strict=True):
        queries.append(list(range(fed)) if call.queries == fed else np.flatnonzero(row[-fed:]).tolist())
        keys.append(slots := key_slots(row, call.visible.keys))
        if len(queries[-1]) != call.queries or call.visible.keys > row.sum():
            return None
        seen: list[Runs] = [[] for _ in range(fed)]
        for index, place in enumerate(queries[-1]):
            seen[place] = runs_of([slot for begin, end in call.visible.of(0, index) for slot in slots[begin:end]])
        lines += seen

    def spread(parts: list[Tensor | None], places: list[list[int]], length: int) -> Tensor | None:
        held = [each[0, :, None] for each in parts if each is not None]
        return padded(held, indices_of(places, held[0].device), length)[:, 0] if len(held) == len(parts) else None

    length = real.shape[1]
    samples, query = (
        spread([each.samples for each in calls], keys, length),
        spread([each.query for each in calls], queries, fed),
    )
    return AttentionCall(
        len(calls), fed, VisibleKeys(len(calls), fed, length, lines), samples, query, calls[0].value_width
    )


def whole_of(attention: LayerAttention) -> AttentionCall | None:
    """Also where it was called once for each row, without that row's padding."""
    calls = attention.calls
    is_by_row = 1 < attention.rows == len(calls) and all(
        each.batch == 1 and each.visible.queries == each.queries for each in calls
    )
    masks = [mask for mask in padding_masks(attention) if not mask.all()] if is_by_row else []
    return next(filter(None, (rows_padded(attention, mask) for mask in masks)), None) or attention.whole()
