"""Watches one call of a decoder stack."""

import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .caches import CacheView, KeySample, cache_among, whole_digests
from .inputs import Call, Inputs, embeddings_among, hidden_among, ids_among
from .masks import MaskReader, Sight, sight_of
from .model_info import Model
from .remarks import Remarks
from .taps import Arguments, Proceed, Tap
from .tensors import ZERO_DIGEST, by_position, byte_count, device_name, dtype_name, first_tensor, local, summarize
from .writer import Info

BATCHED_BELOW = 1 << 16  # smaller outputs are kept, and summarised together when the step ends
FEW_POSITIONS = 16  # up to here, the layers' arguments are small enough to keep as well


class Update(NamedTuple):
    """A layer's call that stored its keys and values."""

    layer: int
    length_before: int
    keys: torch.Size
    values: torch.Size
    dtype: torch.dtype


@dataclass
class LayerVisit:
    index: int
    shard: Info
    arguments: Arguments | None  # until they are read
    mixer: str = ""  # the kind that is running
    sight: Sight | None = None
    recurrent_sight: Sight | None = None
    key_count: int | None = None  # how many keys attention had
    output: Tensor | None = None
    original: tuple[Tensor, int] | None = None  # the output itself, and its version then
    summary: Tensor | None = None  # [rows, fed, 6]
    attended: bool = False
    update: Update | None = None
    state_before: Tensor | None = None


class Step:
    """Between two layers the processor's caches are cold, so whatever can wait is left for `end`."""

    def __init__(self, model: Model, calls: list[Call]) -> None:
        """`calls` has the outermost first, and the stack's last."""
        self.model, self.calls = model, calls
        self.arguments = arguments = calls[-1].arguments
        self.ids, self.embeddings = ids_among(arguments), embeddings_among(arguments)
        if self.embeddings is not None:
            shape = self.embeddings.shape[:-1]
        else:
            assert self.ids is not None
            shape = self.ids.shape
        self.rows, self.fed = (1, 1, *shape)[-2:] if len(shape) < 2 else shape[:2]
        self._given_fed = self.fed
        self.is_reshaped = False  # the layers ran other positions than the stack was given
        self._has_streams = False
        self.remarks = Remarks()
        self.inputs = Inputs()
        self.masks = MaskReader()
        self.visits: dict[int, LayerVisit] = {}
        self.visit: LayerVisit | None = None  # the layer that is running, or that threw
        self.transfers: list[Info] = []
        self.positions: Tensor | None = None
        self.cache_positions: Tensor | None = None
        self.cache: Any = None
        self.view: CacheView | None = None
        self.past = 0
        self.keys_before: KeySample | None = None
        self.attended_keys: KeySample | None = None  # stands in for a cache that cannot be read
        self.whole_state: dict[int, list[str]] = {}  # likewise
        self.lacks_state = True
        self._update_tap: Tap | None = None
        self._last_device = ""
        with self.remarks:
            self.inputs.add_callers(calls[-1], calls[0])
        with self.remarks:
            self._meet_cache(arguments)
        self.started = time.perf_counter()

    def _meet_cache(self, arguments: Arguments) -> None:
        if self.cache_positions is None and isinstance(arguments.get("cache_position"), Tensor):
            self.cache_positions = arguments["cache_position"].clone()
        if self.view is not None or (cache := cache_among(arguments)) is None:
            return
        view = CacheView.of(cache)
        if view is None:
            if self.cache is None:
                self.cache = cache
                self.whole_state = whole_digests(cache, self.rows) if self.model.has_only_states else {}
            return
        self.cache = view.cache
        self.past, self.keys_before, self.view = view.past(), view.sample(), view
        if hasattr(view.cache, "update"):
            self._update_tap = Tap(view.cache, "update", self._around_update)

    def end(self) -> None:
        if self._update_tap is not None:
            self._update_tap.remove()
            self._update_tap = None
        for visit in self.visits.values():
            with self.remarks:
                self._read_arguments(visit)
                self._describe_update(visit)

    def meet_positions(self, positions: Any) -> None:
        if self.positions is None and isinstance(positions, Tensor) and not positions.is_floating_point():
            self.positions = positions.clone()

    def around_layer(self, layer: nn.Module, arguments: Arguments, proceed: Proceed) -> Any:
        waiting = [each for each in self.model.indices.get(id(layer), ()) if each not in self.visits]
        if not waiting or self.visit is not None:
            return proceed()
        index = waiting[0]
        visit = LayerVisit(index, {}, arguments)
        with self.remarks:
            self._enter_layer(visit, arguments)
        self.visits[index] = self.visit = visit
        output = proceed()
        self.visit = None
        with self.remarks:
            self._leave_layer(visit, output)
        return output

    def _enter_layer(self, visit: LayerVisit, arguments: Arguments) -> None:
        if not self.visits and (hidden := hidden_among(arguments)) is not None and self._is_expanded(hidden):
            self.rows, self.fed = hidden.shape[:2]
            self.is_reshaped = True
        if self.rows * self.fed > FEW_POSITIONS:
            self._read_arguments(visit)
        if self.positions is None:
            self.meet_positions(arguments.get("position_ids"))
        self._meet_cache(arguments)

    def _read_arguments(self, visit: LayerVisit) -> None:
        arguments, visit.arguments = visit.arguments, None
        if arguments is None:
            return
        visit.shard["device"] = self.model.homes[visit.index] or self._last_device
        visit.shard["inputs"] = self.inputs.add_layers(arguments)
        if (hidden := hidden_among(arguments)) is not None:
            device = device_name(hidden.device)
            if self._last_device not in ("", device):
                moved = {"what": "hidden_states", "from": self._last_device, "to": device}
                self.transfers.append(moved | {"bytes": byte_count(hidden), "layer": visit.index})
            self._last_device = device

    def _is_expanded(self, hidden: Tensor) -> bool:
        if hidden.dim() != 3 or by_position(hidden, self.rows, self.fed) is not None:
            return False
        # One token with too many learned positions is broadcast over them, which is a mistake.
        positions = self.arguments.get("position_ids")
        return not (self.fed == 1 and isinstance(positions, Tensor) and positions.shape[-1:] == hidden.shape[1:2])

    def _leave_layer(self, visit: LayerVisit, output: Any) -> None:
        hidden = output if isinstance(output, Tensor) else first_tensor(output)
        hidden = None if hidden is None else by_position(local(hidden), self.rows, self.fed)
        if hidden is None:
            self.remarks.add("a layer's output is not one vector for each position fed")
        elif hidden.is_meta:
            self.remarks.add("a layer's output is on the meta device, and has no values")
        elif hidden.numel() < BATCHED_BELOW:
            # The next layer may add to it in place, so it is copied until a decode step has shown that none does.
            can_tell = self.fed == 1 and not hidden.is_inference()
            visit.output = hidden if can_tell and self.model.leaves_outputs_alone else hidden.clone()
            visit.original = (hidden, hidden._version) if can_tell else None
        else:
            visit.summary = summarize(hidden)

    def _check_outputs(self) -> None:
        intact = []
        for visit in self.visits.values():
            if visit.original is None or visit.output is None:
                continue
            (original, version), visit.original = visit.original, None
            is_copy = visit.output is not original
            intact.append(torch.equal(original, visit.output) if is_copy else original._version == version)
            if not is_copy and not intact[-1]:
                visit.output = None
                self.remarks.add("a layer's output was changed in place before it was read")
        if intact:
            self.model.leaves_outputs_alone = all(intact)

    def summarize_layers(self) -> tuple[list[int], Tensor]:
        """The layers whose output could be read, and their summaries [layers, rows, fed, 6]."""
        self._check_outputs()
        visits = [visit for visit in self.visits.values() if visit.output is not None or visit.summary is not None]
        outputs = [visit.output for visit in visits if visit.output is not None]
        if not visits:
            return [], torch.zeros(0, self.rows, self.fed, 6, device="cpu")
        if len(outputs) == len(visits) and len({(each.device, each.shape) for each in outputs}) == 1:
            return [visit.index for visit in visits], summarize(torch.stack(outputs))
        summaries: list[Any] = [visit.summary if visit.output is None else summarize(visit.output) for visit in visits]
        return [visit.index for visit in visits], torch.stack(summaries)

    def summaries(self) -> dict[int, Tensor]:
        return dict(zip(*self.summarize_layers(), strict=True))

    def around_mixer(self, kind: str, module: nn.Module, arguments: Arguments, proceed: Proceed) -> Any:
        visit = self.visit
        if visit is None or visit.mixer or (visit.attended if kind == "attention" else "state" in visit.shard):
            return proceed()
        index = vars(module).get("layer_idx")
        index = index if isinstance(index, int) else visit.index
        with self.remarks:
            self._meet_cache(arguments)
            if kind == "recurrent":
                self._enter_recurrence(visit, index, arguments)
        visit.mixer = kind
        try:
            return proceed()
        finally:
            visit.mixer = ""
            with self.remarks:
                if kind == "recurrent":
                    self._leave_recurrence(visit, index)
                else:
                    self._leave_attention(visit, module, arguments)

    def _leave_attention(self, visit: LayerVisit, module: nn.Module, arguments: Arguments) -> None:
        visit.attended = True
        if visit.sight is None and not self._has_streams:
            window = self.model.info["layers"][visit.index].get("window")
            keys = visit.key_count or self.past + self.fed
            visit.sight = self.masks.of_module(module, arguments, self.fed, keys, window)

    def _enter_recurrence(self, visit: LayerVisit, index: int, arguments: Arguments) -> None:
        state: Info = {"length": self.fed}
        visit.shard["state"] = state
        mask = next((value for name, value in arguments.items() if "mask" in name and isinstance(value, Tensor)), None)
        if mask is None:
            state["padding"] = [0] * self.rows
        elif mask.dim() == 2 and len(mask) == self.rows:
            real = mask[:, -self.fed :] != 0
            state["padding"] = (~real).sum(1).tolist()
            visit.recurrent_sight = sight_of(real[:, None])
        if self.view is None:
            return
        starts = self.cache_positions is not None and not self.cache_positions.flatten()[0]
        state["before"] = [ZERO_DIGEST] * self.rows
        if self.view.has_state(index) and not starts:
            self.lacks_state = False
            held = self.view.state(index, self.rows)
            state["before"] = held.digests(self.rows)
            visit.state_before = None if (main := held.main()) is None else main.clone()

    def _leave_recurrence(self, visit: LayerVisit, index: int) -> None:
        state, before, visit.state_before = visit.shard["state"], visit.state_before, None
        if self.view is not None and (held := self.view.state(index, self.rows)).main() is not None:
            state.update(held.describe(before), after=held.digests(self.rows))
        else:
            state.pop("before", None)

    def _is_attending(self, visit: LayerVisit) -> bool:
        return visit.mixer == "attention" or not self.model.has_mixers[visit.index]

    def _around_update(self, cache: Any, arguments: Arguments, proceed: Proceed) -> Any:
        visit, view = self.visit, self.view
        if visit is None or view is None or visit.update is not None or not self._is_attending(visit):
            return proceed()
        with self.remarks:
            keys, values = [value for value in arguments.values() if isinstance(value, Tensor)][:2]
            index = arguments.get("layer_idx", visit.index)
            if self.is_reshaped and keys.shape[-2] == self._given_fed != self.fed:
                self.fed, self.is_reshaped = self._given_fed, False  # the rest are streams of queries, never cached
                self._has_streams = True
            visit.update = Update(index, view.length(index), keys.shape, values.shape, keys.dtype)
        if visit.update is None:
            return proceed()
        output = None
        try:
            output = proceed()
            return output
        finally:
            with self.remarks:
                visit.shard["kv"] = {"length_after": view.length(index)}
                if output is not None:
                    visit.key_count = output[0].shape[-2]

    def _describe_update(self, visit: LayerVisit) -> None:
        update, kv = visit.update, visit.shard.pop("kv", None)
        if update is None or kv is None or self.view is None:
            return
        kv.update(length_before=update.length_before, dtype=dtype_name(update.dtype))
        for name, shape in (("k_proj", update.keys), ("v_proj", update.values)):
            kv[name] = (shape[0], shape[2], shape[1], shape[3]) if len(shape) == 4 else ()
        visit.shard["kv"] = kv | self.view.describe(update.layer)

    def meet_sdpa(self, query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool) -> None:
        visit = self.visit
        if visit is None or visit.sight is not None or not self._is_attending(visit):
            return
        if query.dim() != 4 or (len(query), query.shape[2]) != (self.rows, self.fed):
            return
        visit.key_count = visit.key_count or key.shape[2]
        # Keys that were cut off before the call were there, and were not seen.
        keys = visit.key_count if is_causal and mask is None else key.shape[2]
        visit.sight = self.masks.of_sdpa(mask, self.fed, keys, is_causal)
        if self.view is None:
            self.attended_keys = KeySample.of(visit.index, key, key.shape[2])
