"""What one layer's attention was handed, wherever and however it is computed."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...base.errors import Remarks
from ...records.schema import Runs
from ..tensors import Floats, local, on_host
from .masks import MaskReader, VisibleKeys
from .parts import PartReader

# Of the first head's key and value. A key's first channels are those that turn fastest with its position.
CHANNELS = 4
MOST_STACKED = 1 << 15  # up to here, copying whole keys in one operation is quicker than slicing each


def sample_of(key: Tensor, value: Tensor) -> Tensor:
    """[batch, keys, 2 × CHANNELS], from [batch, heads, keys, width]."""
    key, value = local(key), local(value)
    batch, _, keys, width = key.shape
    if min(width, value.shape[3]) < CHANNELS:
        key, value = (nn.functional.pad(each[:, :1], (0, CHANNELS)) for each in (key, value))
    if value.shape[::2] != (batch, keys):
        raise ValueError("attention was given values whose shape does not match the keys")
    shape, by_key, by_value = (batch, keys, CHANNELS), key.stride(), value.stride()
    parts = key.as_strided(shape, by_key[:1] + by_key[2:]), value.as_strided(shape, by_value[:1] + by_value[2:])
    return torch.cat(parts, 2)


def samples_of(pairs: list[tuple[Tensor, Tensor]]) -> Floats:
    """[layers, batch, keys, 2 x CHANNELS], from each layer's keys and values."""
    key = pairs[0][0]
    sizes = {(each.shape, each.dtype, each.device) for pair in pairs for each in pair}
    if len(sizes) > 1 or key.numel() > MOST_STACKED or key.shape[3] < CHANNELS:
        return on_host(torch.stack([sample_of(*pair).cpu() for pair in pairs]))
    both = torch.stack([each for pair in pairs for each in pair])[:, :, 0, :, :CHANNELS]
    return on_host(both.unflatten(0, (-1, 2)).permute(0, 2, 3, 1, 4).flatten(3))


@dataclass(slots=True)
class AttentionCall:
    """One call of attention, or several that together cover a step."""

    batch: int
    queries: int
    visible: VisibleKeys
    samples: Tensor | None = None
    query: Tensor | None = None  # [batch, queries, width] of the first head, if it was asked for
    value_width: int = 0
    key: Tensor | None = None  # [batch, keys, width], likewise
    unsampled: tuple[Tensor, Tensor] | None = None  # the keys and values, in place of `samples`


def join(calls: list[AttentionCall], rows: int, fed: int) -> AttentionCall | None:
    """Lays the keys of calls for single sequences side by side, as if each row had been one call with a block mask."""
    by_row: list[list[Tensor]] = [[] for _ in range(rows)]
    runs: list[Runs] = []
    for call in calls:
        if call.samples is None or call.visible.queries != call.queries:
            return None
        for entry in range(call.batch):
            held: list[Tensor] | None = None
            for query in range(call.queries):
                if held is not by_row[len(runs) // fed]:
                    held = by_row[len(runs) // fed]
                    first = sum(map(len, held))
                    held.append(call.samples[entry % len(call.samples)])
                runs.append([[first + begin, first + end] for begin, end in call.visible.of(entry, query)])
    samples = nn.utils.rnn.pad_sequence([torch.cat(held) for held in by_row], batch_first=True)
    queries = [call.query.flatten(0, 1) for call in calls if call.query is not None]
    query_rows = torch.cat(queries).view(rows, fed, -1) if len(queries) == len(calls) else None
    visible = VisibleKeys(rows, fed, samples.shape[1], runs, calls[0].visible.implied)
    return AttentionCall(rows, fed, visible, samples, query_rows, calls[0].value_width)


@dataclass
class RowCalls:
    """Tells a call of attention for the heads of one row from a call for all rows, where both have three axes."""

    width: int
    were_seen: bool = False

    def holds_one_row(self, query: Tensor, rows: int) -> bool:
        count, length, channels = query.shape
        if rows == 1 or 4 * count * channels >= 3 * rows * self.width:
            return False
        # With as many heads as rows it may be one head of each row, unless the heads lie side by side in memory.
        self.were_seen |= count != rows or (length > 1 and query.stride(0) < query.stride(1))
        return self.were_seen


class LayerAttention:
    """Gathers a layer's calls of attention until they cover the step. Later ones are other heads, or an encoder's."""

    __slots__ = (
        "calls",
        "fed",
        "is_cross",
        "is_open",
        "keep",
        "masks",
        "missing",
        "outer",
        "parts",
        "remarks",
        "row_calls",
        "rows",
        "stored",
        "wants_key",
        "wants_query",
        "was_patched",
    )

    def __init__(self, rows: int, fed: int, masks: MaskReader, remarks: Remarks, wants_query: bool) -> None:
        self.rows, self.fed, self.masks, self.remarks, self.wants_query = rows, fed, masks, remarks, wants_query
        self.calls: list[AttentionCall] = []
        self.missing = rows * fed
        self.is_open, self.wants_key = True, False
        self.parts: PartReader | None = None
        self.keep: Callable[[Tensor, Tensor, Tensor, VisibleKeys, dict[str, Any]], None] | None = None
        self.is_cross = False
        self.row_calls: RowCalls | None = None
        self.outer: LayerAttention | None = None  # the same attention, as a recording around this one watches it
        self.was_patched = False  # it was seen without a mode
        self.stored: tuple[Tensor, Tensor] | None = None  # what a cache that can be read gave back

    def canonical(self, tensor: Tensor, queries: int, batch: int) -> Tensor:
        """[batch, heads, length, width], given the first size of the query."""
        if tensor.dim() >= 4:
            return tensor if tensor.dim() == 4 else tensor.flatten(1, -3)
        rows = self.rows if tensor.dim() == 3 and queries == self.fed and batch % self.rows == 0 else 1
        return tensor.reshape(rows, -1, *tensor.shape[-2:])

    def add(self, query: Tensor, key: Tensor, value: Tensor, visible: VisibleKeys, given: dict[str, Any]) -> None:
        """The tensors are [batch, heads, length, width]. `given` are a kernel's arguments, or else the `scores`."""
        batch, _, queries, _ = query.shape
        if not 0 < batch * queries <= self.missing:
            return
        self.missing -= batch * queries
        self.is_open = self.missing > 0
        call = AttentionCall(batch, queries, visible, value_width=value.shape[3])
        self.calls.append(call)
        if self.parts is not None:
            self.parts.add_operands(query, key, value, visible)
        if self.wants_query:
            call.query = local(query)[:, 0].clone()
            call.key = local(key)[:, 0].clone() if self.wants_key else None
        if visible.keys == key.shape[2] == value.shape[2] and len(key) == len(value) and not key.is_meta:
            call.samples = sample_of(key, value)
        if self.keep is not None:
            self.keep(query, key, value, visible, given)

    def whole(self) -> AttentionCall | None:
        if self.missing or not self.calls:
            return None
        first = self.calls[0]
        return first if (first.batch, first.queries) == (self.rows, self.fed) else join(self.calls, self.rows, self.fed)


# A call of a kernel, to be read later: its reader, the names of its arguments, and those arguments.
Noted = tuple[Callable[[LayerAttention, dict[str, Any]], None], list[str], tuple[Any, ...], dict[str, Any]]


class CurrentAttention(threading.local):
    noted: tuple[list[Noted], ...] = ()  # one for each recording
    attention: LayerAttention | None = None

    def enter(self, attention: LayerAttention) -> None:
        outer, self.attention = self.attention, attention
        attention.outer = outer if outer is not None and outer.is_cross == attention.is_cross else None

    def all(self) -> list[LayerAttention]:
        found = [self.attention] if self.attention is not None else []
        while found and (outer := found[-1].outer) is not None:
            found.append(outer)
        return found


WATCHED = CurrentAttention()  # the attention that this thread is in, if it is being recorded
