"""A decode step that follows another on the same cache, as nearly every step does, is read when it has ended.

Between two layers the processor's caches are cold, and the same work takes three times as long.
"""

import weakref
from collections.abc import Iterable
from typing import Any

from ..errors import Remarks
from ..records.schema import KvRecord
from .attention import AttentionCall, LayerAttention
from .kernels import read_sdpa
from .library import CacheView
from .masks import MaskReader
from .readback import counts_later, then
from .taps import by_name
from .visit import LayerVisit

MOST_HELD = 1 << 19  # values of a layer's keys that may wait until the step ends


class DecodePattern:
    """How the last decode step went."""

    def __init__(self, cache: Any, rows: int) -> None:
        self._cache, self._rows = weakref.ref(cache), rows
        self._updates: dict[int, tuple[int, KvRecord]] = {}  # by layer: its entry in the cache, and what it stored
        self._lengths: dict[int, int] = {}
        self._last: tuple[Any, AttentionCall] | None = None
        self.waiting: set[int] = set()  # the layers whose calls are only noted

    @staticmethod
    def after(
        visits: Iterable[LayerVisit], cache: Any, rows: int, width: int, kinds: list[set[str]]
    ) -> "DecodePattern | None":
        routine = DecodePattern(cache, rows)
        for visit in visits:
            index, kv, attended = visit.index, visit.shard.kv, visit.attended
            if kv is None:
                continue
            if attended is None or visit.key_count not in (None, attended.visible.keys):
                return None
            routine._updates[index] = visit.cache_index, kv
            is_plain = index > 0 and kinds[index] == {"attention"} and visit.values is None and visit.query is None
            if is_plain and rows * attended.visible.keys * width <= MOST_HELD:
                routine.waiting.add(index)
        return routine

    def begin(self, view: CacheView, rows: int, fed: int) -> bool:
        """Whether the step is another like it."""
        if fed != 1 or rows != self._rows or self._cache() is not view.cache:
            return False
        lengths = [view.length(entry, False) for entry, _ in self._updates.values()]
        counts_later(lambda found: self._lengths.update(zip(self._updates, found, strict=True)), lengths)
        return True

    def read_cache(self, visits: Iterable[LayerVisit], view: CacheView) -> None:
        records: dict[int, KvRecord] = {}
        for visit in visits:
            if visit.index in self._updates:
                visit.cache_index, last = self._updates[visit.index]
                visit.shard.kv = records[visit.index] = KvRecord(
                    "dynamic", last.dtype, last.key_projection, last.value_projection, length_before=0, length_after=0
                )

        def set_before() -> None:
            for index, record in records.items():
                record.length_before = record.length_after = self._lengths[index]

        def set_after(lengths: list[int]) -> None:
            for record, length in zip(records.values(), lengths, strict=True):
                record.length_after = length

        # Apart, since a GPU that fails in the step gives only the first.
        then(set_before)
        counts_later(
            lambda found: then(lambda: set_after(found)),
            [view.length(self._updates[index][0], True) for index in records],
        )

    def read(self, visit: LayerVisit, masks: MaskReader, remarks: Remarks) -> None:
        noted, visit.noted = visit.noted, None
        if not noted:
            return
        read, names, args, kwargs = noted[0]
        is_plain = read is read_sdpa and len(args) == 3
        form = is_plain and (id(kwargs.get("attn_mask")), kwargs.get("is_causal"), args[1].shape, args[2].shape)
        if self._last is not None and form == self._last[0]:
            visit.attended = AttentionCall(self._rows, 1, self._last[1].visible, unsampled=args[1:])
            return
        attention = LayerAttention(self._rows, 1, masks, remarks, wants_query=False)
        read(attention, by_name(names, args, kwargs))
        visit.attended = attended = attention.whole()
        if is_plain and attended is not None and attended.samples is not None and args[1].dim() == 4:
            self._last = form, attended
