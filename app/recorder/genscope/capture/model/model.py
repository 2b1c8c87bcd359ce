"""A decoder stack: how the trace describes it, and how to watch it."""

import functools
import re
import weakref
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from ...records.rows import ModelRecord
from ...records.schema import RECURRENT, DeviceInfo, Holding, LayerInfo, ModelContents, ModelInfo, ModuleInfo
from ..attention.call import RowCalls
from ..attention.probes import Probes
from ..taps.widening import Widening, wide_type
from ..tensors import byte_count, device_name, dtype_name
from . import anatomy
from .embeddings import TokenTable
from .frequencies import FrequencyTables
from .library import Library
from .weights import fingerprints

POINTWISE = "MLP|FeedForward|FFN"


def home(module: nn.Module) -> str | None:
    """Where its weights are. None for offloaded ones, which wait on the meta device and run wherever their input is."""
    weight = next(module.parameters(), None)
    return None if weight is None or weight.is_meta else device_name(weight.device)


def arithmetic(layers: list[nn.Module]) -> tuple[torch.dtype, str]:
    """The type that the layers compute in, and the kind of device."""
    for layer in layers:
        for weight in layer.parameters():
            if weight.is_floating_point() and weight.element_size() > 1:
                kind = weight.device.type
                casts = torch.amp.autocast_mode.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
                dtype = torch.get_autocast_dtype(kind) if casts else weight.dtype
                return wide_type(dtype) if Widening.covers_process else dtype, kind
    return torch.float32, "cpu"


def holdings(module: nn.Module | None, counted: set[Hashable]) -> list[Holding]:
    """A tied weight counts only for the first module that has it. `counted` gathers those that have been met."""
    held: Counter[str] = Counter()
    for weight in () if module is None else module.parameters():
        # Two parameters can be tied through their data. A subclass, or one on the meta device, may have no address.
        address = weight.data_ptr() if type(weight) is nn.Parameter and weight.layout == torch.strided else 0
        key = (weight.device, address, weight.numel()) if address else id(weight)
        held[device_name(weight.device)] += 0 if key in counted else byte_count(weight)
        counted.add(key)
    return [Holding(device, size) for device, size in held.items()]


def position_kind(parts: anatomy.Named, outside: anatomy.Named) -> str:
    """Empty where it is not certain."""
    if any(anatomy.is_rotary(part) for _, part in parts):
        return "rotary"
    for name, part in outside:
        if anatomy.is_position_table(name, part):
            plain = type(part) is nn.Embedding and part.padding_idx is None
            return "learned" if plain or "Learned" in type(part).__name__ else ""
    return ""


def contents_of(owner: "weakref.ref[nn.Module]", library: Library) -> ModelContents | None:
    if (model := owner()) is None:
        return None
    contents = ModelContents(weights=fingerprints(model))
    library.describe_contents(contents, model)
    return contents


@dataclass
class Behaviour:
    """What a model's steps have shown of how to watch it."""

    needs_mode: dict[tuple[int, bool], bool] = field(default_factory=dict)  # by layer, and by whether one token is fed
    attending: set[int] = field(default_factory=set)  # the layers that have been seen to
    unfollowed: set[int] = field(default_factory=set)  # the layers whose state cannot be followed
    cross_needs_mode: bool = True
    is_seen_inside: bool = False  # a server's model is not, nor one that may be compiled
    cache_shows_states: bool = False  # through its view, so that they need not be searched for
    leaves_outputs_alone: bool = False
    leaves_parts_alone: bool = False

    def copy(self) -> "Behaviour":
        return replace(
            self, needs_mode=dict(self.needs_mode), attending=set(self.attending), unfollowed=set(self.unfollowed)
        )

    def merge(self, step: "Behaviour") -> None:
        """Another thread's step may have added to this one since that copy was taken."""
        self.needs_mode |= step.needs_mode
        self.attending |= step.attending
        self.unfollowed |= step.unfollowed
        self.cross_needs_mode = step.cross_needs_mode
        self.is_seen_inside |= step.is_seen_inside
        self.cache_shows_states |= step.cache_shows_states


class Model:
    """It holds the modules weakly. A stack that is converted, moved or pruned becomes another model."""

    def __init__(self, stack: nn.Module, owner: nn.Module, named: anatomy.Named, library: Library) -> None:
        layers = [layer for _, layer in named]
        self.stack, self.owner, self.library = weakref.ref(stack), weakref.ref(owner), library
        self._layers = [weakref.ref(layer) for layer in layers]
        outside = anatomy.outside_layers(stack, layers)
        parts = [("", stack), *outside, *layers[0].named_modules(), *layers[-1].named_modules()]
        self._holders = [
            weakref.ref(part) for _, part in (parts[0], *outside) if any(layers[0] is each for each in part.children())
        ]
        self._build = self._current_build()
        self.table = TokenTable(anatomy.token_table(stack, outside), anatomy.bare_table(stack, outside))
        self.homes = [home(layer) for layer in layers]
        self.indices: dict[int, list[int]] = {}
        for index, layer in enumerate(layers):
            self.indices.setdefault(id(layer), []).append(index)
        mixers = [anatomy.mixers(layer) for layer in layers]
        self.is_pointwise = [bool(re.search(POINTWISE + "|Sequential", type(layer).__name__)) for layer in layers]
        self.kinds = [{kind for kind, _, _ in each} for each in mixers]
        self.mixers = [(kind, weakref.ref(module)) for each in mixers for kind, _, module in each]
        self.cross_attentions = {
            id(part): weakref.ref(part)
            for each in mixers
            for kind, _, part in each
            if kind == "cross" and part._modules
        }
        self.encoders = [
            weakref.ref(part)
            for name, part in outside
            if anatomy.is_rotary(part) or anatomy.is_position_table(name, part)
        ]
        # These take another path, which rounds differently, under a mode or with a hook.
        self.has_fused_attention = any(
            isinstance(part, nn.MultiheadAttention) for layer in layers for part in layer.modules()
        )

        added = [[] if self.has_fused_attention else anatomy.added_parts(layer) for layer in layers]
        self.parts = [weakref.ref(part) for each in added for _, part in each]
        self.part_layers = [index for index, each in enumerate(added) for _ in each]
        self.part_numbers = {(self.part_layers[number], id(part())): number for number, part in enumerate(self.parts)}

        self.behaviour = Behaviour()
        self.has_named_layers = False  # by the user
        self.frequencies = FrequencyTables(
            parts[: 1 + len(outside)] + list(layers[0].named_modules(prefix=named[0][0])),
            library.configured_frequencies,
        )

        prefix = next((name for name, part in anatomy.parts_of(owner, seen=set(self.indices)) if part is stack), "")
        self.info = info = ModelInfo(
            type(owner).__name__, family=type(owner).__name__, dtype=dtype_name(arithmetic(layers)[0])
        )
        counted: set[Hashable] = set()
        info.embedding_weights = holdings(self.table.module(), counted)
        info.layers = [
            self._layer_info(
                index, LayerInfo(f"{prefix}.{name}".lstrip("."), weights=holdings(layer, counted)), mixers[index]
            )
            for index, (name, layer) in enumerate(named)
        ]
        for layer_info, each in zip(info.layers, added, strict=True):
            layer_info.parts = [name for name, _ in each]
        info.vocabulary, info.width = self.table.shape
        self.row_calls = RowCalls(info.width)
        info.positions, info.embedding_norm = position_kind(parts, outside), self.table.usual_norm()
        info.parameters = sum([weight.numel() for weight in owner.parameters()])
        info.head_weights = holdings(self.head_of(owner), counted)
        held = [*info.embedding_weights, *info.head_weights, *(each for layer in info.layers for each in layer.weights)]
        names = sorted({each.device for each in held})
        info.devices = [
            DeviceInfo(name, torch.cuda.get_device_name(name) if name.startswith("cuda") else "") for name in names
        ]
        info.has_encoder = bool(self.cross_attentions)
        library.describe(info, stack, owner)
        self.record = ModelRecord(info, library.token_pieces(info), functools.partial(contents_of, self.owner, library))
        self.probes = Probes(layers, info, self.has_fused_attention, watches_keys=not library.has_known_layers)

    @property
    def layers(self) -> list[nn.Module]:
        return [layer for reference in self._layers if (layer := reference()) is not None]

    @property
    def has_only_states(self) -> bool:
        return {layer.mask for layer in self.info.layers} - {""} == {RECURRENT}

    def head_of(self, owner: nn.Module) -> nn.Module | None:
        heads = {
            name: part
            for name, part in anatomy.outside_layers(owner, self.layers)
            if getattr(part, "out_features", None) == self.table.shape[0] != self.table.shape[1]
        }
        # An adapter wraps the head, and holds two more of its size.
        outermost = [part for name, part in heads.items() if not name.startswith(tuple(f"{each}." for each in heads))]
        return outermost[-1] if outermost else None

    def _layer_info(self, index: int, info: LayerInfo, mixers: list[tuple[str, str, nn.Module]]) -> LayerInfo:
        layer = self._layers[index]()
        assert layer is not None
        for kind, part, module in mixers:
            if kind == "recurrent":
                family = re.search("mamba2?", type(module).__name__.lower())
                info.blocks.append(ModuleInfo(family[0] if family else kind, part))
                info.mask = info.mask or RECURRENT
            elif kind == "attention":
                self._describe_attention(info, index, part)
        for part, module in layer.named_children():
            if any("experts" in key for key in module._modules) or any(
                "experts" in key for each in module.children() for key in each._modules
            ):
                info.blocks.append(ModuleInfo("moe", part))
            elif re.search(POINTWISE, type(module).__name__):
                info.blocks.append(ModuleInfo("mlp", part))
        return info

    def _describe_attention(self, info: LayerInfo, index: int, part: str) -> None:
        stack = self.stack()
        layer = self._layers[index]()
        assert stack is not None
        assert layer is not None
        info.blocks.append(ModuleInfo("attention", part))
        self.library.describe_attention(info, stack, index, layer)

    def learn(self, index: int, attends: bool) -> None:
        """What a layer was seen to do counts for more than its names."""
        info = self.info.layers[index]
        if attends and info.mask in ("", RECURRENT):
            self._describe_attention(info, index, "")
        elif not attends and info.mask != RECURRENT and not (info.mask and self.library.has_known_layers):
            info.mask, info.may_have_window = RECURRENT, False
            info.blocks = [ModuleInfo("recurrent", ""), *(block for block in info.blocks if block.kind != "attention")]
        else:
            return
        self.record.is_written = False

    def give_up_on(self, index: int) -> None:
        """What looked like a layer's state has changed its size."""
        layer = self.info.layers[index]
        layer.mask = ""
        layer.blocks = []
        self.revise_positions("" if self.info.positions == "none" else self.info.positions)

    def revise_positions(self, kind: str) -> None:
        self.info.positions = kind
        self.record.is_written = False

    def _current_build(self) -> tuple[Any, ...]:
        layers, holders = self.layers, [each() for each in self._holders]
        held = [tuple(map(id, holder._modules.values())) for holder in holders if holder is not None]
        return len(layers), held, arithmetic(layers), layers and home(layers[0])

    def forget(self) -> None:
        """Its next call makes another model of it."""
        self._build = ()

    def is_current(self) -> bool:
        return self._current_build() == self._build
