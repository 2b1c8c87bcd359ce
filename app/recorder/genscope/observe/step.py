"""Watches one call of a decoder stack."""

import functools
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import Remarks
from ..records.schema import KvRecord, RequestAttachment, ShardRecord, StateRecord, TransferRecord
from .attention import WATCHED, AttentionCall, LayerAttention, Noted, sample_of
from .cross import CrossVisit, source_among
from .inputs import Call, Given, Inputs, cache_among, hidden_among
from .kept import KeptTensors
from .kernels import KERNELS
from .library import CacheView
from .masks import MaskReader, VisibleKeys, runs_in
from .media import kind_of
from .model import Model
from .outputs import LayerOutputs
from .outside import Outside
from .parts import PartReader
from .positions import positions_among, start_among
from .products import ProductMode
from .projections import Capture
from .readback import Copies, Count, counts_later, has_gpu, later, then
from .routine import DecodePattern
from .states import StateFinder, reach, set_digests
from .taps import Arguments, Proceed
from .tensors import ZERO_DIGEST, by_position, byte_count, device_name, dtype_name, local
from .unpadding import whole_of
from .visit import LayerVisit

FEW_POSITIONS = 16  # up to here, the layers' arguments are small enough to keep until the step ends


class Step:
    def __init__(
        self,
        model: Model,
        calls: tuple[Call, ...],
        tap_cache: Callable[[Any], None],
        reads_parts: bool,
        kept: KeptTensors | None = None,
    ) -> None:
        """`calls` has the outermost first, and the stack's last."""
        self.model, self.calls, self._tap_cache = model, calls, tap_cache
        self.arguments, self.ids, self.embeddings = calls[-1].arguments, calls[-1].ids, calls[-1].embeddings
        if self.embeddings is not None:
            shape = self.embeddings.shape[:-1]
        else:
            assert self.ids is not None
            shape = self.ids.shape
        self.rows, self.fed = (1, 1, *shape)[-2:] if len(shape) < 2 else shape[:2]
        if self._holds_one_token_a_row(shape):
            self.rows, self.fed = self.fed, 1
        self._given_fed = self.fed
        self.is_reshaped = False  # the layers ran other positions than the stack was given
        self._has_streams = False
        self.remarks = Remarks()
        self.inputs, self.kept = Inputs(), kept
        self.inputs.keep = None if kept is None else kept.add_input
        self.masks, self.copies = MaskReader(self.arguments), Copies()
        self.uses_gpu = has_gpu()
        self.embedded_tokens: list[int] = []  # if a GPU was asked for them
        self.outputs = LayerOutputs(self.remarks, model.leaves_outputs_alone)
        self.visits: dict[int, LayerVisit] = {}
        self.visit: LayerVisit | None = None  # the layer that is running, or that threw
        self.transfers: list[TransferRecord] = []
        self.reads_parts = reads_parts
        self.parts: PartReader | None = None
        self.crossings: list[CrossVisit] = []
        self.attachments: list[RequestAttachment] = []
        self.positions: Tensor | None = None
        self.cache_positions: Tensor | None = None
        self.first_hidden: Tensor | None = None
        self.start: int | None = None  # as the caller says
        self.cache: Any = None
        self.view: CacheView | None = None
        self.past = 0  # as the view says
        self.pruned_to: int | None = None  # as it says in the end, if a hook has dropped keys since they were stored
        self.lacks_state = True
        self._finder: StateFinder | None = None
        self._last_device = ""
        self.routine: DecodePattern | None = None
        self.outside: Outside | None = None
        self.trail: Outside | None = None  # by which a compiled step can tell that it goes on from this one
        self.is_verified = self.ran_compiled = False
        self.skipped = ""  # why the reference leaves it out
        self._needs_mode = model.library.needs_mode(calls[-1].module)
        self.declares_masks = model.library.declares_masks(calls[-1].module)
        with self.remarks:
            self._ask_for_inputs()
            given, adapters = calls[0].digests, model.library.adapters_of(calls[0].module)
            then(lambda: self._attach(given, adapters))
            self.inputs.add_callers(calls[-1], calls[0], model.library.is_input)
            self.remarks.add(model.library.remark_on(calls[-1]))
        with self.remarks:
            if not model.library.is_regular and (start := start_among(self.arguments)) is not None:
                counts_later(lambda found: setattr(self, "start", found[0]), [start])
            self._meet_cache(self.arguments)
            routine, model.routine = model.routine, None
            is_plain = self._needs_mode is False and not self.declares_masks and not reads_parts and kept is None
            if (
                is_plain
                and self.view is not None
                and routine is not None
                and routine.begin(self.view, self.rows, self.fed)
            ):
                self.routine = routine
        self.started = time.perf_counter()

    def _ask_for_inputs(self) -> None:
        """Before the model runs, since a GPU that fails in it gives nothing more."""
        for call in self.calls if self.uses_gpu else ():
            mask = call.arguments.get("attention_mask")
            for tensor in (call.ids, call.arguments.get("input_pos"), mask if getattr(mask, "ndim", 0) == 2 else None):
                self.copies.ask(tensor)

    def _attach(self, given: list[Given], adapters: list[RequestAttachment]) -> None:
        self.attachments = [
            RequestAttachment(each.path, each.tensor.shape, each.digest, kind)
            for each in given
            if each.tensor.is_floating_point() and (kind := kind_of(each.path, each.tensor))
        ] + adapters

    def leave_trail(self) -> None:
        self.trail = Outside(self.model, self.calls[-1], self.cache, self.rows, self.fed)

    def watch_from_outside(self) -> None:
        """In place of its layers, which are compiled."""
        self.leave_trail()
        self.routine, self.outside = None, self.trail

    def running_layer(self) -> int | None:
        return None if self.visit is None else self.visit.index

    def _holds_one_token_a_row(self, shape: torch.Size) -> bool:
        """Flat ids are one row, unless a recurrent model steps a batch with them."""
        attends = self.model.attending or any("attention" in kinds for kinds in self.model.kinds)
        if len(shape) != 1 or attends:
            return False
        states: dict[str, Tensor] = {}
        reach(self.arguments, "", shape[0], states)
        return bool(states) or not self.calls[-1].is_forward

    def _meet_cache(self, arguments: Arguments) -> None:
        if self.cache_positions is None and isinstance(arguments.get("cache_position"), Tensor):
            self.cache_positions = arguments["cache_position"].clone()
            self.copies.ask(self.cache_positions)
        if self.view is None and (view := self.model.library.view_cache(arguments)) is not None:
            counts_later(lambda found: setattr(self, "past", next(filter(None, found), 0)), view.pasts())
            self.cache, self.view = view.cache, view
            self._tap_cache(view.cache)
        elif self.cache is None and arguments is self.arguments:
            self.cache = cache_among(arguments)

    def end(self) -> None:
        with self.remarks:
            if self.routine is not None and self.view is not None:
                self.routine.read_cache(self.visits.values(), self.view)
        for visit in self.visits.values():
            with self.remarks:
                self._read_arguments(visit)
                if visit.shard.kv is not None and self.view is not None:
                    self.view.describe(visit.cache_index, visit.shard.kv)
                if self.routine is not None and self.view is not None:
                    self.routine.read(visit, self.masks, self.remarks)
                if visit.attention is not None and visit.attended is None:
                    visit.attended = whole_of(visit.attention)
                if visit.found is not None and visit.found.grows and not self.model.library.is_regular:
                    self.model.give_up_on(visit.index)
                is_followed = visit.index not in self.model.unfollowed
                if visit.found is not None and visit.found.written and self._finder is not None and is_followed:
                    visit.shard.state = visit.shard.state or StateRecord(length=self.fed)
                    state = self._finder.describe(visit.found, visit.shard.state)
                    if self.kept is not None:
                        self.kept.add_state(visit.index, state)
        self._finder = None
        with self.remarks:
            if (
                self.view is not None
                and (first := self.visits.get(0)) is not None
                and (kv := first.shard.kv) is not None
            ):
                left = (
                    self.view.length(first.cache_index, True) if self.routine is None and kv.kind == "dynamic" else None
                )
                self.pruned_to = left if isinstance(left, int) and left < kv.length_after else None
        with self.remarks:
            if not self.is_reshaped and self.rows and self.fed:
                self.meet_positions(positions_among(self.arguments))
        with self.remarks:
            is_whole = self.visit is None and self.outside is None
            if self.fed == 1 and self.view is not None and is_whole and self.view.counts_layers():
                model = self.model
                model.routine = DecodePattern.after(
                    self.visits.values(), self.cache, self.rows, model.info.width, model.kinds
                )

    def meet_positions(self, positions: Any) -> None:
        if self.positions is None and isinstance(positions, Tensor) and not positions.is_floating_point():
            self.positions = positions.clone()
            self.copies.ask(self.positions)

    def around_layer(self, layer: nn.Module, arguments: Arguments, proceed: Proceed) -> Any:
        indices, routine = self.model.indices.get(id(layer)), self.routine
        if routine is not None and indices and indices[0] in routine.waiting and indices[0] not in self.visits:
            return self._around_routine_layer(indices[0], arguments, proceed)
        if indices is None or self.visit is not None or (hidden := hidden_among(arguments)) is None:
            return proceed()
        waiting = [each for each in indices if each not in self.visits]
        if not waiting:
            self.remarks.add("a layer ran more than once in one call, and only its first run is recorded")
            return proceed()
        visit = LayerVisit(waiting[0], ShardRecord(), arguments)
        with self.remarks:
            self._enter_layer(visit, layer, arguments, hidden)
        self.visits[visit.index] = self.visit = visit
        if self.parts is not None:
            proceed = functools.partial(self.parts.around, visit.index, layer, hidden, proceed)
        output = proceed() if visit.attention is None else self._attend(visit, visit.attention, proceed)
        self.visit = None
        with self.remarks:
            self.outputs.add(visit.index, output, self.rows, self.fed)
            if self.kept is not None:
                self.kept.add_output(visit.index, output)
            if visit.found is not None and self._finder is not None:
                attends = visit.attention is not None and visit.attention.calls
                if visit.shard.state is not None and visit.shard.state.shape:
                    self.model.cache_shows_states, visit.found = True, None
                elif not attends:
                    self._finder.leave(visit.found, layer, arguments, hidden, output)
        return output

    def _around_routine_layer(self, index: int, arguments: Arguments, proceed: Proceed) -> Any:
        noted: list[Noted] = []
        self.visits[index] = self.visit = LayerVisit(index, ShardRecord(), arguments, noted)
        outer = WATCHED.noted
        try:
            WATCHED.noted = (*outer, noted)
            output = proceed()
        finally:
            WATCHED.noted = outer
        self.visit = None
        with self.remarks:
            self.outputs.add(index, output, self.rows, self.fed)
        return output

    def _enter_layer(self, visit: LayerVisit, layer: nn.Module, arguments: Arguments, hidden: Tensor) -> None:
        model, index = self.model, visit.index
        if not self.visits:
            model.is_seen_inside = True
            model.probes.follow_layers()
            self._meet_layout(hidden)
            self.parts = PartReader(self.rows, self.fed) if self.reads_parts and not model.is_delicate else None
            if self.kept is not None:
                self.kept.rows, self.kept.fed = self.rows, self.fed
        if self.rows * self.fed > FEW_POSITIONS:
            self._read_arguments(visit)
        if self.positions is None:
            self.meet_positions(arguments.get("position_ids"))
        if self.view is None or not self.visits:
            self._meet_cache(arguments)
        kinds, is_regular = model.kinds[index], model.library.is_regular
        if "attention" in kinds or not kinds or (not is_regular and kinds != {"cross"}):
            query, values = model.probes.of_query.get(index), model.probes.of_values.get(index)
            wants_query = query is not None and query.is_useful()
            visit.attention = LayerAttention(self.rows, self.fed, self.masks, self.remarks, wants_query)
            visit.attention.parts, visit.attention.row_calls = self.parts, model.row_calls
            visit.attention.keep = None if self.kept is None else functools.partial(self.kept.add_attention, index)
            if query is not None and wants_query:
                visit.query = Capture(query, visit.attention, self.remarks)
            if (key := model.probes.of_key.get(index)) is not None and wants_query and key.is_useful():
                visit.key, visit.attention.wants_key = Capture(key, visit.attention, self.remarks), True
            if values is not None and values.is_useful():
                visit.values = Capture(values, visit.attention, self.remarks)
        is_unread = self.view is None or not model.cache_shows_states
        if is_unread and ("recurrent" in kinds if is_regular else index not in model.attending):
            self._finder = self._finder or StateFinder(self.rows)
            visit.found = self._finder.enter(layer, arguments, hidden)

    def _keeps_last_token(self, hidden: Tensor) -> bool:
        """Some models are given the whole sequence at every step, and leave out what their cache holds."""
        is_cut = self.fed > 1 and hidden.dim() == 3 and hidden.shape[:2] == (self.rows, 1) != (self.fed, self.rows)
        return is_cut and self.ids is not None and self.ids.dim() == 2 and not self.model.library.is_regular

    def _meet_layout(self, hidden: Tensor) -> None:
        if self.ids is not None and self.ids.dim() == 1 and self.fed > 1 and hidden.shape[:2] == (self.fed, 1):
            self.rows, self.fed = self.fed, 1  # one token for each row
        elif self._keeps_last_token(hidden):
            assert self.ids is not None
            self.ids, self.fed = self.ids[:, -1:], 1
            self.positions = None if self.positions is None or not self.positions.dim() else self.positions[..., -1:]
            self.copies.ask(self.ids)
            self.copies.ask(self.positions)
        elif hidden.dim() == 3 and by_position(hidden, self.rows, self.fed) is None:
            # One token with too many learned positions is broadcast over them, which is a mistake.
            positions = self.arguments.get("position_ids")
            if not (self.fed == 1 and isinstance(positions, Tensor) and positions.shape[-1:] == hidden.shape[1:2]):
                self.rows, self.fed = hidden.shape[:2]
                self.is_reshaped = True
        if self.positions is None and self.model.probes.wants_hidden():
            self.first_hidden = local(hidden).clone()

    def _attend(self, visit: LayerVisit, attention: LayerAttention, proceed: Proceed) -> Any:
        model, route = self.model, (visit.index, self.fed == 1)
        needs_mode = not model.is_delicate and model.needs_mode.get(route, self._needs_mode) is not False
        outer = WATCHED.attention
        try:
            WATCHED.enter(attention)
            for capture in (visit.values, visit.query, visit.key):
                if capture is not None:
                    capture.start()
            output = ProductMode(attention).around(proceed) if needs_mode else proceed()
        finally:
            WATCHED.attention = outer
            attention.stored = None
            for capture in (visit.values, visit.query, visit.key):
                if capture is not None:
                    capture.stop()
        if attention.calls:
            model.attending.add(visit.index)
            model.needs_mode[route] = not attention.was_patched
        elif attention.was_patched and not attention.is_open:  # by a kernel whose arguments cannot be followed
            model.attending.add(visit.index)
            model.learn(visit.index, attends=True)
            visit.found = None
        elif visit.index in model.attending or "attention" in model.kinds[visit.index]:
            model.needs_mode[route] = visit.attended is None
        elif self.fed == 1:
            model.needs_mode[route] = False
        return output

    def _read_arguments(self, visit: LayerVisit) -> None:
        arguments, visit.arguments = visit.arguments, None
        if arguments is None or (hidden := hidden_among(arguments)) is None:
            return
        device = device_name(hidden.device)
        visit.shard.device = self.model.homes[visit.index] or device
        visit.shard.inputs = self.inputs.add_layers(arguments)
        if self._last_device not in ("", device):
            self.transfers.append(
                TransferRecord("hidden_states", self._last_device, device, byte_count(hidden), visit.index)
            )
        self._last_device = device

    def around_attention(self, module: nn.Module, arguments: Arguments, proceed: Proceed) -> Any:
        """For a kernel that cannot be watched, the library says what the module does with its arguments."""
        visit = self.visit
        if visit is None or (attention := visit.attention) is None or not attention.is_open:
            return proceed()
        # A library binds its kernel when a model is loaded, or else in the first call that needs it.
        is_first = not any(each.attention for each in self.visits.values() if each is not visit)
        homes = self.model.library.kernel_homes(module) if is_first else []
        with self.remarks:
            if homes:
                KERNELS.search_in(homes)
        try:
            self.masks.arguments = arguments
            return proceed()
        finally:
            self.masks.arguments = self.arguments
            with self.remarks:
                if homes:
                    KERNELS.search_in(homes)
                if attention.is_open and not attention.calls and not self._has_streams:
                    self._declare(visit, attention, module, arguments)

    def _declare(self, visit: LayerVisit, attention: LayerAttention, module: nn.Module, arguments: Arguments) -> None:
        attention.is_open, stored = False, attention.stored
        window, keys = self.model.info.layers[visit.index].window, visit.key_count or self.past + self.fed
        visible = self.model.library.declared_mask(self.masks, module, arguments, self.fed, keys, window)
        if visible is not None:
            visit.attended = AttentionCall(self.rows, self.fed, visible)
            if stored is not None and len(stored[0]) == self.rows and visible.keys == keys and not stored[0].is_meta:
                visit.attended.samples, visit.attended.value_width = sample_of(*stored), stored[1].shape[3]

    def around_cross(self, module: nn.Module, arguments: Arguments, proceed: Proceed) -> Any:
        visit, model = self.visit, self.model
        # Self-attention is often of the same class, and so passes through the same tap.
        if visit is None or model.is_delicate or id(module) not in model.crossers:
            return proceed()
        attention, outer = LayerAttention(self.rows, self.fed, self.masks, self.remarks, False), WATCHED.attention
        attention.is_cross = True
        try:
            WATCHED.enter(attention)
            output = ProductMode(attention).around(proceed) if model.cross_needs_mode else proceed()
        finally:
            WATCHED.attention = outer
        with self.remarks:
            model.cross_needs_mode = not attention.was_patched
            if (attended := attention.whole()) is not None:
                self.crossings.append(crossing := CrossVisit(visit.index, attended))
                crossing.meet_source(source_among(arguments, self.rows))
        return output

    def around_recurrence(self, module: nn.Module, arguments: Arguments, proceed: Proceed) -> Any:
        visit = self.visit
        if visit is None or visit.shard.state is not None:
            return proceed()
        index = vars(module).get("layer_idx")
        index = index if isinstance(index, int) else visit.index
        visit.shard.state = state = StateRecord(length=self.fed)
        before = None
        with self.remarks:
            self._meet_cache(arguments)
            self._read_padding(visit, state, arguments)
            before = self._read_state(state, index)
        try:
            return proceed()
        finally:
            with self.remarks:
                if self.view is not None:
                    held = self.view.state(index, self.rows)
                    held.describe(state, before, self.rows)
                    if self.parts is not None:
                        self.parts.add_state(held.convolution, held.recurrent)
                    if self.kept is not None:
                        self.kept.add_state(visit.index, held)

    def _read_padding(self, visit: LayerVisit, state: StateRecord, arguments: Arguments) -> None:
        mask = next((value for name, value in arguments.items() if "mask" in name and isinstance(value, Tensor)), None)
        if mask is None:
            state.padding = [0] * self.rows
        elif mask.dim() == 2 and len(mask) == self.rows:

            def receive(lines: Tensor) -> None:
                real = lines.numpy()
                state.padding = (~real).sum(1).tolist()
                visit.entering = VisibleKeys(self.rows, 1, real.shape[1], runs_in(real))

            later(receive, mask[:, -self.fed :] != 0)

    @functools.cached_property
    def _starts_anew(self) -> bool:
        """As its `cache_position` says. The model itself waits for a GPU to learn that."""
        return self.cache_positions is not None and not self.cache_positions.flatten()[0]

    def _read_state(self, state: StateRecord, index: int) -> Tensor | None:
        if self.view is None:
            return None
        state.before = [ZERO_DIGEST] * self.rows
        if not self.view.has_state(index):
            return None
        held = self.view.state(index, self.rows)
        if self._starts_anew:
            if self.model.has_only_states:
                later(lambda sums: setattr(state, "dropped", bool(sums.any())), held.sums(self.rows))
            return None
        self.lacks_state = False
        set_digests(state, "before", held.sums(self.rows))
        return None if (main := held.main()) is None else main.clone()

    def around_update(self, cache: Any, arguments: Arguments, proceed: Proceed) -> Any:
        """A layer hands its keys and values to a cache that can be read."""
        visit, view = self.visit, self.view
        if (
            visit is None
            or view is None
            or cache is not view.cache
            or visit.shard.kv is not None
            or visit.attention is None
        ):
            return proceed()
        with self.remarks:
            keys, values = [value for value in arguments.values() if isinstance(value, Tensor)][:2]
            visit.cache_index = arguments.get("layer_idx", visit.index)
            if self.is_reshaped and keys.shape[-2] == self._given_fed != self.fed:
                self.fed, self.is_reshaped = self._given_fed, False  # the rest are streams of queries, never cached
                self._has_streams, visit.attention.is_open = True, False
            kv = KvRecord(
                "dynamic",
                dtype_name(keys.dtype),
                by_head(keys.shape),
                by_head(values.shape),
                length_before=0,
                length_after=0,
            )
            length = view.length(visit.cache_index, False) if view.counts_layers() else self.past
            set_length(kv, length, "length_before", "length_after")
            visit.shard.kv = kv
        output = proceed()
        with self.remarks:
            if visit.shard.kv is not None:
                length = view.length(visit.cache_index, True) if view.counts_layers() else self.past + self.fed
                set_length(visit.shard.kv, length, "length_after")
            if isinstance(output[0], Tensor) and output[0].dim() == output[1].dim() == 4:
                visit.key_count, visit.attention.stored = output[0].shape[2], (output[0], output[1])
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
