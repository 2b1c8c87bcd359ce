"""Watches each layer of a step as it runs: its arguments, attention, cache, state and output."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...records.schema import KvRecord, ShardRecord, StateRecord, TransferRecord
from ..attention.call import WATCHED, AttentionCall, LayerAttention, sample_of
from ..attention.kernels import KERNELS
from ..attention.masks import MaskReader
from ..attention.parts import PartReader
from ..attention.products import ProductMode
from ..attention.projections import Capture
from ..attention.unpadding import whole_of
from ..model.inputs import hidden_among
from ..model.states import StateFinder
from ..readback import Count, later
from ..taps.methods import Arguments, Proceed
from ..tensors import by_position, byte_count, device_name, dtype_name, local
from .cross import CrossVisit, source_among
from .evidence import Step
from .outputs import stream_of, terms_of_stream
from .recurrence import read_padding, read_state_after, read_state_before
from .visit import LayerVisit
from .watcher import StepWatcher

FEW_POSITIONS = 16  # up to here, the layers' arguments are small enough to keep until the step ends


class LayerWatcher(StepWatcher):
    reads_cache_updates = True

    def __init__(self, step: Step, tap_cache: Callable[[Any], None], reads_parts: bool) -> None:
        super().__init__(step)
        self._tap_cache = tap_cache
        self._reads_parts = reads_parts
        self._needs_mode = step.model.library.needs_mode(step.calls[-1].module)
        self._masks = MaskReader(step.arguments)
        self._finder: StateFinder | None = None
        self._given_fed = step.fed
        self._has_streams = False
        self._last_device = ""
        if step.cache.view is not None:
            with step.remarks:
                tap_cache(step.cache.holder)

    def _note_cache(self, arguments: Arguments) -> None:
        """A stack that was given no cache may have made one."""
        cache, known = self.step.cache, self.step.cache.view
        self.step.note_cache(arguments)
        if cache.view is not known:
            self._tap_cache(cache.holder)

    def end(self) -> None:
        step = self.step
        for visit in step.visits.values():
            with step.remarks:
                self._end_visit(visit)
        self._finder = None
        with step.remarks:
            self._read_pruning()
        super().end()

    def _end_visit(self, visit: LayerVisit) -> None:
        step, found, unfollowed = self.step, visit.found, self.step.behaviour.unfollowed
        self._read_arguments(visit)
        if visit.shard.kv is not None and step.cache.view is not None:
            step.cache.view.describe(visit.cache_index, visit.shard.kv)
        if visit.attention is not None and visit.attended is None:
            visit.attended = whole_of(visit.attention)
        if found is None or visit.index in unfollowed:
            return
        if found.grows and not step.model.library.has_known_layers:
            visit.has_false_state = True
            unfollowed.add(visit.index)
        elif found.written and self._finder is not None:
            visit.shard.state = visit.shard.state or StateRecord(length=step.fed)
            state = self._finder.describe(found, visit.shard.state)
            if step.kept is not None:
                step.kept.add_state(visit.index, state)

    def _read_pruning(self) -> None:
        cache, first = self.step.cache, self.step.visits.get(0)
        if cache.view is None or first is None or (kv := first.shard.kv) is None or kv.kind != "dynamic":
            return
        left = cache.view.length(first.cache_index, True)
        if isinstance(left, int) and left < kv.length_after:
            cache.pruned_to = left

    def around_layer(self, layer: nn.Module, arguments: Arguments, proceed: Proceed) -> Any:
        step = self.step
        indices = step.model.indices.get(id(layer))
        if indices is None or step.visit is not None or (hidden := hidden_among(arguments)) is None:
            return proceed()
        waiting = [each for each in indices if each not in step.visits]
        if not waiting:
            step.remarks.add("a layer ran more than once in one call, and only its first run is recorded")
            return proceed()
        visit = LayerVisit(waiting[0], ShardRecord(), arguments)
        with step.remarks:
            self._enter_layer(visit, layer, arguments, hidden)
        step.visits[visit.index] = step.visit = visit
        if step.parts is not None:
            proceed = functools.partial(step.parts.around, visit.index, layer, hidden, proceed)
        output = proceed() if visit.attention is None else self._attend(visit, visit.attention, proceed)
        step.visit = None
        with step.remarks:
            step.outputs.add(visit.index, stream_of(layer, output), step.rows, step.fed)
            if step.on_value is not None:
                step.on_value(visit.index, terms_of_stream(layer, output))
            if step.kept is not None:
                step.kept.add_output(visit.index, output)
            if visit.found is not None and self._finder is not None:
                if visit.shard.state is not None and visit.shard.state.shape:
                    step.behaviour.cache_shows_states = True
                    visit.found = None
                elif visit.attention is None or not visit.attention.calls:
                    self._finder.leave(visit.found, layer, arguments, hidden, output)
        return output

    def _enter_layer(self, visit: LayerVisit, layer: nn.Module, arguments: Arguments, hidden: Tensor) -> None:
        step = self.step
        if not step.visits:
            self._enter_first_layer(hidden)
        if step.rows * step.fed > FEW_POSITIONS:
            self._read_arguments(visit)
        if step.positions.ids is None:
            step.note_positions(arguments.get("position_ids"))
        if step.cache.view is None or not step.visits:
            self._note_cache(arguments)
        kinds, are_known = step.model.kinds[visit.index], step.model.library.has_known_layers
        if "attention" in kinds or not kinds or (not are_known and kinds != {"cross"}):
            self._prepare_attention(visit)
        is_unread = step.cache.view is None or not step.behaviour.cache_shows_states
        if is_unread and ("recurrent" in kinds if are_known else visit.index not in step.behaviour.attending):
            self._finder = self._finder or StateFinder(step.rows)
            visit.found = self._finder.enter(layer, arguments, hidden)

    def _enter_first_layer(self, hidden: Tensor) -> None:
        step, model = self.step, self.step.model
        step.behaviour.is_seen_inside = True
        model.probes.follow_layers()
        self._correct_layout(hidden)
        if step.positions.ids is None and model.probes.wants_hidden:
            step.positions.first_hidden = local(hidden).clone()
        if self._reads_parts and not model.has_fused_attention:
            step.parts = PartReader(step.rows, step.fed)
        if step.kept is not None:
            step.kept.rows, step.kept.fed = step.rows, step.fed

    def _prepare_attention(self, visit: LayerVisit) -> None:
        step, index, probes = self.step, visit.index, self.step.model.probes
        query, key, values = probes.of_query.get(index), probes.of_key.get(index), probes.of_values.get(index)
        wants_query = query is not None and query.is_useful()
        visit.attention = attention = LayerAttention(step.rows, step.fed, self._masks, step.remarks, wants_query)
        attention.parts = step.parts
        attention.row_calls = step.model.row_calls
        attention.keep = None if step.kept is None else functools.partial(step.kept.add_attention, index)
        if query is not None and wants_query:
            visit.query = Capture(query, attention, step.remarks)
        if key is not None and wants_query and key.is_useful():
            visit.key = Capture(key, attention, step.remarks)
            attention.wants_key = True
        if values is not None and values.is_useful():
            visit.values = Capture(values, attention, step.remarks)

    def _keeps_last_token(self, hidden: Tensor) -> bool:
        """Some models are given the whole sequence at every step, and leave out what their cache holds."""
        step = self.step
        is_cut = step.fed > 1 and hidden.dim() == 3 and hidden.shape[:2] == (step.rows, 1) != (step.fed, step.rows)
        return is_cut and step.ids is not None and step.ids.dim() == 2 and not step.model.library.has_standard_arguments

    def _correct_layout(self, hidden: Tensor) -> None:
        """The first layer's input shows which positions really run."""
        step, given = self.step, self.step.positions
        if step.ids is not None and step.ids.dim() == 1 and step.fed > 1 and hidden.shape[:2] == (step.fed, 1):
            step.rows, step.fed = step.fed, 1  # one token for each row
        elif self._keeps_last_token(hidden):
            assert step.ids is not None
            step.ids, step.fed = step.ids[:, -1:], 1
            given.ids = None if given.ids is None or not given.ids.dim() else given.ids[..., -1:]
            step.copies.ask(step.ids)
            step.copies.ask(given.ids)
        elif hidden.dim() == 3 and by_position(hidden, step.rows, step.fed) is None:
            # One token with too many learned positions is broadcast over them, which is a mistake.
            positions = step.arguments.get("position_ids")
            if not (step.fed == 1 and isinstance(positions, Tensor) and positions.shape[-1:] == hidden.shape[1:2]):
                step.rows, step.fed = hidden.shape[:2]
                step.is_reshaped = True

    def _attend(self, visit: LayerVisit, attention: LayerAttention, proceed: Proceed) -> Any:
        step, behaviour = self.step, self.step.behaviour
        route = visit.index, step.fed == 1
        needs_mode = (
            not step.model.has_fused_attention and behaviour.needs_mode.get(route, self._needs_mode) is not False
        )
        captures = [each for each in (visit.values, visit.query, visit.key) if each is not None]
        outer = WATCHED.attention
        try:
            WATCHED.enter(attention)
            for capture in captures:
                capture.start()
            output = ProductMode(attention).around(proceed) if needs_mode else proceed()
        finally:
            WATCHED.attention = outer
            attention.stored = None
            for capture in captures:
                capture.stop()
        if attention.calls:
            behaviour.attending.add(visit.index)
            behaviour.needs_mode[route] = not attention.was_patched
        elif attention.was_patched and not attention.is_open:
            behaviour.attending.add(visit.index)
            visit.has_opaque_kernel = True
            visit.found = None
        elif visit.index in behaviour.attending or "attention" in step.model.kinds[visit.index]:
            behaviour.needs_mode[route] = visit.attended is None
        elif step.fed == 1:
            behaviour.needs_mode[route] = False
        return output

    def _read_arguments(self, visit: LayerVisit) -> None:
        step = self.step
        arguments, visit.arguments = visit.arguments, None
        if arguments is None or (hidden := hidden_among(arguments)) is None:
            return
        device = device_name(hidden.device)
        visit.shard.device = step.model.homes[visit.index] or device
        visit.shard.inputs = step.inputs.add_layers(arguments)
        if self._last_device not in ("", device):
            size = byte_count(hidden)
            step.transfers.append(TransferRecord("hidden_states", self._last_device, device, size, visit.index))
        self._last_device = device

    def around_attention(self, module: nn.Module, arguments: Arguments, proceed: Proceed) -> Any:
        """For a kernel that cannot be watched, the library says what the module does with its arguments."""
        step, visit = self.step, self.step.visit
        if visit is None or (attention := visit.attention) is None or not attention.is_open:
            return proceed()
        # A library binds its kernel when a model is loaded, or else in the first call that needs it.
        is_first = not any(each.attention for each in step.visits.values() if each is not visit)
        homes = step.model.library.kernel_homes(module) if is_first else []
        with step.remarks:
            if homes:
                KERNELS.search_in(homes)
        try:
            self._masks.arguments = arguments
            return proceed()
        finally:
            self._masks.arguments = step.arguments
            with step.remarks:
                if homes:
                    KERNELS.search_in(homes)
                if attention.is_open and not attention.calls and not self._has_streams:
                    self._declare(visit, attention, module, arguments)

    def _declare(self, visit: LayerVisit, attention: LayerAttention, module: nn.Module, arguments: Arguments) -> None:
        step, stored = self.step, attention.stored
        attention.is_open = False
        window = step.model.info.layers[visit.index].window
        keys = visit.key_count or step.cache.past + step.fed
        visible = step.model.library.declared_mask(self._masks, module, arguments, step.fed, keys, window)
        if visible is not None:
            visit.attended = AttentionCall(step.rows, step.fed, visible)
            if stored is not None and len(stored[0]) == step.rows and visible.keys == keys and not stored[0].is_meta:
                visit.attended.samples = sample_of(*stored)
                visit.attended.value_width = stored[1].shape[3]

    def around_cross(self, module: nn.Module, arguments: Arguments, proceed: Proceed) -> Any:
        step, visit = self.step, self.step.visit
        # Self-attention is often of the same class, and so passes through the same tap.
        if visit is None or id(module) not in step.model.cross_attentions:
            return proceed()
        attention = LayerAttention(step.rows, step.fed, self._masks, step.remarks, wants_query=False)
        attention.is_cross = True
        outer = WATCHED.attention
        try:
            WATCHED.enter(attention)
            needs_mode = step.behaviour.cross_needs_mode and not step.model.has_fused_attention
            output = ProductMode(attention).around(proceed) if needs_mode else proceed()
        finally:
            WATCHED.attention = outer
        with step.remarks:
            step.behaviour.cross_needs_mode = not attention.was_patched
            if (attended := attention.whole()) is not None:
                step.crossings.append(crossing := CrossVisit(visit.index, attended))
                crossing.on_source(source_among(arguments, step.rows))
        return output

    def around_recurrence(self, module: nn.Module, arguments: Arguments, proceed: Proceed) -> Any:
        step, visit = self.step, self.step.visit
        if visit is None or visit.shard.state is not None:
            return proceed()
        entry = vars(module).get("layer_idx")
        entry = entry if isinstance(entry, int) else visit.index
        visit.shard.state = state = StateRecord(length=step.fed)
        before = None
        with step.remarks:
            self._note_cache(arguments)
            read_padding(step, visit, state, arguments)
            before = read_state_before(step, state, entry, lambda: self._starts_anew)
        try:
            return proceed()
        finally:
            with step.remarks:
                read_state_after(step, visit, state, entry, before)

    @functools.cached_property
    def _starts_anew(self) -> bool:
        """As its `cache_position` says. The model itself waits for a GPU to learn that."""
        slots = self.step.positions.slots
        return slots is not None and not slots.flatten()[0]

    def around_update(self, cache: Any, arguments: Arguments, proceed: Proceed) -> Any:
        """A layer hands its keys and values to a cache that can be read."""
        step, visit, view = self.step, self.step.visit, self.step.cache.view
        if visit is None or visit.attention is None or visit.shard.kv is not None:
            return proceed()
        if view is None or cache is not view.cache:
            return proceed()
        with step.remarks:
            keys, values = [value for value in arguments.values() if isinstance(value, Tensor)][:2]
            visit.cache_index = arguments.get("layer_idx", visit.index)
            if step.is_reshaped and keys.shape[-2] == self._given_fed != step.fed:
                # The other positions are streams of queries, which are never cached.
                step.fed = self._given_fed
                step.is_reshaped = visit.attention.is_open = False
                self._has_streams = True
            kv = KvRecord("dynamic", dtype_name(keys.dtype), by_head(keys.shape), by_head(values.shape))
            length = view.length(visit.cache_index, False) if view.counts_layers() else step.cache.past
            set_length(kv, length, "length_before", "length_after")
            visit.shard.kv = kv
        output = proceed()
        with step.remarks:
            if visit.shard.kv is not None:
                length = view.length(visit.cache_index, True) if view.counts_layers() else step.cache.past + step.fed
                set_length(visit.shard.kv, length, "length_after")
            if isinstance(output[0], Tensor) and output[0].dim() == output[1].dim() == 4:
                visit.key_count = output[0].shape[2]
                visit.attention.stored = output[0], output[1]
        return output


def set_length(record: KvRecord, length: Count, *names: str) -> None:
    if isinstance(length, Tensor):
        later(lambda found: set_length(record, int(found), *names), length)
        return
    for name in names:
        setattr(record, name, length)


def by_head(shape: torch.Size) -> tuple[int, ...]:
    """[rows, fed, heads, width], from [rows, heads, fed, width]."""
    return (shape[0], shape[2], shape[1], shape[3]) if len(shape) == 4 else ()
