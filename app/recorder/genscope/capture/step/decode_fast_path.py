"""A decode step that follows another on the same cache, as nearly every step does, is read when it has ended.

Between two layers the processor's caches are cold, and the same work takes three times as long.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ...records.schema import KvRecord, ShardRecord
from ..attention.call import WATCHED, AttentionCall, LayerAttention, Noted
from ..attention.kernels import read_sdpa
from ..readback import after_sync, counts_later
from ..taps.methods import Arguments, Proceed, by_name
from .evidence import Step
from .layer_watcher import LayerWatcher
from .visit import LayerVisit

MOST_HELD = 1 << 19  # values of a layer's keys that may wait until the step ends


@dataclass
class DecodePattern:
    """How a decode step went."""

    cache: "weakref.ref[Any]"
    rows: int
    updates: dict[int, tuple[int, KvRecord]] = field(default_factory=dict)  # by layer: its entry, and what it stored
    deferred: set[int] = field(default_factory=set)  # the layers whose calls need only be noted

    @staticmethod
    def of(step: Step) -> "DecodePattern | None":
        view, model = step.cache.view, step.model
        if step.fed != 1 or view is None or step.visit is not None or step.is_compiled or not view.counts_layers():
            return None
        pattern = DecodePattern(weakref.ref(view.cache), step.rows)
        for index, visit in step.visits.items():
            if visit.shard.kv is None:
                continue
            if visit.attended is None or visit.key_count not in (None, visit.attended.visible.keys):
                return None
            pattern.updates[index] = visit.cache_index, visit.shard.kv
            is_plain = index > 0 and model.kinds[index] == {"attention"} and visit.values is visit.query is None
            if is_plain and step.rows * visit.attended.visible.keys * model.info.width <= MOST_HELD:
                pattern.deferred.add(index)
        return pattern

    def fits(self, step: Step) -> bool:
        """Whether a step that has just begun is another like it, with attention that a patched kernel shows."""
        library, stack, view = step.model.library, step.calls[-1].module, step.cache.view
        is_alike = step.fed == 1 and step.rows == self.rows and view is not None and self.cache() is view.cache
        return is_alike and library.needs_mode(stack) is False and not library.declares_masks(stack)


class FastDecodeWatcher(LayerWatcher):
    reads_cache_updates = False

    def __init__(self, step: Step, tap_cache: Callable[[Any], None], pattern: DecodePattern) -> None:
        super().__init__(step, tap_cache, reads_parts=False)
        assert step.cache.view is not None
        self._view = step.cache.view
        self._pattern = pattern
        self._lengths: dict[int, int] = {}  # by layer, before the step
        self._last: tuple[Any, AttentionCall] | None = None
        lengths = [self._view.length(entry, False) for entry, _ in pattern.updates.values()]
        counts_later(lambda found: self._lengths.update(zip(pattern.updates, found, strict=True)), lengths)

    def around_layer(self, layer: nn.Module, arguments: Arguments, proceed: Proceed) -> Any:
        step = self.step
        indices = step.model.indices.get(id(layer))
        if not indices or (index := indices[0]) not in self._pattern.deferred or index in step.visits:
            return super().around_layer(layer, arguments, proceed)
        noted: list[Noted] = []
        step.visits[index] = step.visit = LayerVisit(index, ShardRecord(), arguments, noted)
        outer = WATCHED.noted
        try:
            WATCHED.noted = (*outer, noted)
            output = proceed()
        finally:
            WATCHED.noted = outer
        step.visit = None
        with step.remarks:
            step.outputs.add(index, output, step.rows, step.fed)
        return output

    def end(self) -> None:
        with self.step.remarks:
            self._read_cache()
        super().end()

    def _read_cache(self) -> None:
        updates, records = self._pattern.updates, {}
        for index, visit in self.step.visits.items():
            if index in updates:
                visit.cache_index, last = updates[index]
                records[index] = KvRecord("dynamic", last.dtype, last.key_projection, last.value_projection)
                visit.shard.kv = records[index]

        def set_before() -> None:
            for index, record in records.items():
                record.length_before = record.length_after = self._lengths[index]

        def set_after(lengths: list[int]) -> None:
            for record, length in zip(records.values(), lengths, strict=True):
                record.length_after = length

        # Apart, since a GPU that fails in the step gives only the first.
        after_sync(set_before)
        lengths = [self._view.length(updates[index][0], True) for index in records]
        counts_later(lambda found: after_sync(lambda: set_after(found)), lengths)

    def _end_visit(self, visit: LayerVisit) -> None:
        noted, visit.noted = visit.noted, None
        super()._end_visit(visit)
        if not noted:
            return
        read, names, args, kwargs = noted[0]
        is_plain = read is read_sdpa and len(args) == 3
        form = is_plain and (id(kwargs.get("attn_mask")), kwargs.get("is_causal"), args[1].shape, args[2].shape)
        if self._last is not None and form == self._last[0]:
            visit.attended = AttentionCall(self.step.rows, 1, self._last[1].visible, unsampled=args[1:])
            return
        attention = LayerAttention(self.step.rows, 1, self._masks, self.step.remarks, wants_query=False)
        read(attention, by_name(names, args, kwargs))
        visit.attended = attended = attention.whole()
        if is_plain and attended is not None and attended.samples is not None and args[1].dim() == 4:
            self._last = form, attended

    def _read_pruning(self) -> None:
        """The lengths were read after any pruning."""

    def _read_side_inputs(self) -> None:
        """The step that set the pattern has told them."""
