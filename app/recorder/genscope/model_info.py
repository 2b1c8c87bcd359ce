"""A decoder stack as the trace describes it."""

import contextlib
import re
import weakref
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from . import anatomy
from .embeddings import TokenTable
from .tensors import byte_count, device_name, dtype_name
from .tokens import checkpoint_folder
from .writer import Info

FULL, SLIDING, RECURRENT = "full_attention", "sliding_attention", "linear_attention"
WINDOW_NAMES = ("sliding_window", "attention_window_size", "window_size")


def setting(config: Any, *names: str) -> int | None:
    """The first that is a size. Asking for one that varies by layer throws."""
    for name in names:
        with contextlib.suppress(Exception):
            value = getattr(config, name)
            if type(value) is int and 0 < value < 1 << 31:
                return value
    return None


def home(module: nn.Module) -> str | None:
    """Where a module runs. Offloaded weights wait on the meta device."""
    for part in module.modules():
        device = getattr(vars(part).get("_hf_hook"), "execution_device", None)
        if device is not None:
            return device_name(torch.device(device))
        for weight in part.parameters(recurse=False):
            return device_name(weight.device)
    return None


def arithmetic(layers: nn.Module) -> tuple[torch.dtype, str]:
    """The type that the layers compute in, and the kind of device."""
    floats = (each for each in layers.parameters() if each.is_floating_point() and each.element_size() > 1)
    weight = next(floats, None)
    if weight is None:
        return torch.float32, "cpu"
    kind = weight.device.type
    casts = torch.amp.autocast_mode.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if casts else weight.dtype, kind


def holdings(module: Any) -> list[Info]:
    held: Counter[str] = Counter()
    for weight in module.parameters() if isinstance(module, nn.Module) else ():
        held[device_name(weight.device)] += byte_count(weight)
    return [{"device": device, "bytes": size} for device, size in held.items()]


def context_of(config: Any) -> int | None:
    length = setting(config, "max_position_embeddings", "n_positions", "max_target_positions", "block_size")
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None)
    if length is None or not isinstance(rope, dict):
        return length
    for scaling in [each for each in rope.values() if isinstance(each, dict)] or [rope]:
        if scaling.get("rope_type", scaling.get("type")) == "dynamic":
            return None
        original = scaling.get("original_max_position_embeddings") or config.max_position_embeddings
        length = max(length, int(original * (scaling.get("factor") or 1)))
    return length


def own_config(config: Any, index: int) -> Any:
    return config.per_layer_config[index] if getattr(config, "is_heterogeneous", False) else config


def attention_kind(config: Any, index: int) -> tuple[str, int | None]:
    window = setting(config, *WINDOW_NAMES) or setting(own_config(config, index), *WINDOW_NAMES)
    kinds = getattr(config, "layer_types", None) or getattr(config, "attention_layers", None)
    if not kinds or index >= len(kinds):
        slides = window is not None and getattr(config, "use_sliding_window", True)
        return (SLIDING, window) if slides else (FULL, None)
    kind = str(kinds[index])
    if window is not None and re.search("sliding|local", kind):
        return SLIDING, window
    # The checker asks less of a kind that it does not know, such as chunked or sparse attention.
    return (FULL if kind in ("attention", "global", "hybrid", RECURRENT) else kind), None


def sizes_of(config: Any, **sources: tuple[str, ...]) -> dict[str, int]:
    return {name: size for name, names in sources.items() if (size := setting(config, *names)) is not None}


def layer_info(config: Any, index: int, name: str, layer: nn.Module) -> Info:
    info: Info = {"name": name, "mask": "", "blocks": [], "weights": holdings(layer)}
    for kind, part, module in anatomy.mixers(layer):
        if kind == "recurrent":
            family = re.search("mamba2?", type(module).__name__.lower())
            info["blocks"].append({"kind": family[0] if family else kind, "name": part})
            info["mask"] = info["mask"] or RECURRENT
        elif kind == "attention":
            sizes = sizes_of(
                config, heads=("num_attention_heads",), kv_heads=("num_key_value_heads",), head_dim=("head_dim",)
            )
            info["blocks"].append({"kind": kind, "name": part, "sizes": sizes})
            info["mask"], info["window"] = attention_kind(config, index)
    for part, module in layer.named_children():
        if any("experts" in key for key, _ in module.named_modules()):
            info["blocks"].append({"kind": "moe", "name": part})
        elif re.search("MLP|FeedForward|FFN", type(module).__name__):
            info["blocks"].append({"kind": "mlp", "name": part})
    return info


def position_kind(stack: nn.Module, layers: nn.Module) -> str:
    """Empty where it is not certain."""
    config = getattr(stack, "config", None)
    if any(map(anatomy.is_rotary, stack.modules())) or setting(config, "rotary_dim"):
        return "rotary"
    for name, part in anatomy.outside_layers(stack, layers):
        if anatomy.is_position_table(name, part):
            plain = type(part) is nn.Embedding and part.padding_idx is None
            return "learned" if plain or "Learned" in type(part).__name__ else ""
    names = [name for name, _ in (*stack.named_modules(), *stack.named_buffers(), *stack.named_parameters())]
    may_use = any(re.search(r"pos(?!t)|rope|rotary|freq", name) for name in names)
    return "" if may_use or not hasattr(config, "model_type") else "none"


def describe_devices(names: Iterable[str]) -> list[Info]:
    return [
        {"name": name, "description": torch.cuda.get_device_name(name) if name.startswith("cuda") else ""}
        for name in sorted(set(names))
    ]


class Model:
    """It holds the modules weakly. A stack that is converted, moved or pruned becomes another model."""

    def __init__(self, stack: nn.Module, owner: nn.Module) -> None:
        layers = anatomy.layer_list(stack)
        assert layers is not None
        self.stack = weakref.ref(stack)
        self._layers = weakref.ref(layers)
        self._build = self._current_build()
        self.config = config = getattr(stack, "config", None)
        self.number: int | None = None  # given when it is first written
        self.takes_use_cache = "use_cache" in anatomy.parameters(stack)
        self.adds_positions = False  # it has been seen to run more positions than it was given
        self.leaves_outputs_alone = False
        self.table = TokenTable(anatomy.token_table(stack, layers))
        blocks = list(layers._modules.values())
        self.homes = [home(block) for block in blocks if block is not None]
        self.indices: dict[int, list[int]] = {}
        for index, block in enumerate(blocks):
            self.indices.setdefault(id(block), []).append(index)

        prefix = next((name for name, part in owner.named_modules() if part is layers), "layers")
        infos = [layer_info(config, i, f"{prefix}.{i}", block) for i, block in enumerate(blocks) if block is not None]
        self.has_mixers = [bool(anatomy.mixers(block)) for block in blocks if block is not None]
        self.has_only_states = {info["mask"] for info in infos} - {""} == {RECURRENT}
        outer = getattr(owner, "config", config)
        name = str(getattr(outer, "_name_or_path", ""))
        folder = checkpoint_folder(name)
        eos = getattr(getattr(owner, "generation_config", None) or config, "eos_token_id", None)
        rotary = [part for part in stack.children() if anatomy.is_rotary(part)]
        self.info: Info = {
            "name": (folder.name if folder and folder.name == name.rstrip("/").rpartition("/")[2] else name)
            or type(owner).__name__,
            "path": str(folder or ""),
            "family": str(getattr(outer, "model_type", type(owner).__name__)),
            "dtype": dtype_name(arithmetic(layers)[0]),
            "positions": position_kind(stack, layers),
            "position_axes": 3 if any(hasattr(part, "mrope_section") for part in rotary) else 1,
            "width": setting(config, "hidden_size") or self.table.shape[1],
            "vocabulary": self.table.shape[0],
            "context": context_of(config),
            "parameters": sum(weight.numel() for weight in owner.parameters()),
            "embedding_norm": self.table.usual_norm(),
            "eos_ids": [token for token in (eos if isinstance(eos, list) else [eos]) if isinstance(token, int)],
            "embedding_weights": holdings(self.table.module()),
            "head_weights": holdings(getattr(owner, "lm_head", None)),
            "layers": infos,
        }
        held = [self.info["embedding_weights"], self.info["head_weights"], *(info["weights"] for info in infos)]
        devices = [each["device"] for some in held for each in some]
        self.info["devices"] = describe_devices([*devices, *filter(None, self.homes)])

    @property
    def layers(self) -> nn.Module:
        layers = self._layers()
        assert layers is not None
        return layers

    def _current_build(self) -> tuple[Any, ...] | None:
        layers = self._layers()
        if layers is None:
            return None
        return tuple(map(id, layers._modules.values())), arithmetic(layers), home(layers)

    def is_current(self) -> bool:
        return self._current_build() == self._build
