"""A checkpoint that a server serves with its own code, and that transformers' configuration describes."""

import hashlib
import re
import sys
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...base.errors import Remarks
from ...base.identity import ByIdentity
from ...capture.model import anatomy
from ...capture.model.embeddings import TokenTable
from ...capture.model.model import holdings
from ...capture.tensors import dtype_name
from ...records.output import Output
from ...records.rows import ModelRecord
from ...records.schema import RECURRENT, DeviceInfo, LayerInfo, ModelInfo, ModuleInfo
from ..transformers import config as settings
from ..transformers import loading
from ..transformers.special_tokens import special_tokens
from ..transformers.tokens import TokenPieces, checkpoint_folder, tokenizer_for
from .outside.handover import Handover, LoadedCheckpoint

# The formats in which a server reads the checkpoint's own weights.
FROM_FILES = ("auto", "hf", "pt", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer", "mistral")


@dataclass
class CachedPart:
    """A part of a layer that reads the pool."""

    layer: int
    name: str
    is_recurrent: bool = False


def layers_around(model: nn.Module, part: str) -> tuple[str, Any]:
    """The list of layers that the part of this name lies in, and the list's name."""
    prefix = re.split(r"\.\d+(?:\.|$)", part)[0]
    return prefix, model.get_submodule(prefix)


def digest_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def describe_served(
    model: nn.Module, checkpoint: str, config: Any, sizes: tuple[int, int, int], parts: list[CachedPart]
) -> ModelRecord:
    """`config` is the server's, which holds transformers'. `sizes` are the width, vocabulary and context."""
    text, folder = config.hf_text_config, checkpoint_folder(checkpoint)
    prefix, layers = layers_around(model, parts[0].name)
    info = ModelInfo(loading.name_of(folder) if folder else checkpoint, family=text.model_type, path=str(folder or ""))
    info.dtype, info.parameters = dtype_name(config.dtype), sum(each.numel() for each in model.parameters())
    counted: set[Hashable] = set()
    info.layers = [
        LayerInfo(f"{prefix}.{index}", weights=holdings(layer, counted)) for index, layer in enumerate(layers)
    ]
    for part in parts:
        layer = info.layers[part.layer]
        if part.is_recurrent:
            layer.blocks.append(ModuleInfo("recurrent", part.name))
            layer.mask = layer.mask or RECURRENT
        else:
            layer.blocks.append(ModuleInfo("attention", part.name, settings.attention_sizes(text)))
            # By the configuration, and not by the server's layer, which is what is being judged.
            layer.mask, layer.window = settings.attention_kind(text, part.layer, nn.Module())
    for layer, module in zip(info.layers, layers, strict=True):
        # The checker then allows for a near tie in the routing.
        experts = [name for name, part in module.named_modules() if re.search("Mo[Ee]|Experts", type(part).__name__)]
        layer.blocks += [ModuleInfo("moe", f"{layer.name}.{name}") for name in experts if name][:1]
    outside = anatomy.outside_layers(model, list(layers))
    table = next(
        (part for name, part in outside if anatomy.is_table(part) and "pos" not in name and "wpe" not in name), None
    )
    info.embedding_weights, info.embedding_norm = holdings(table, counted), TokenTable(table).usual_norm()
    info.positions = "rotary" if any(map(anatomy.is_rotary, model.modules())) else ""
    names = {each.device for layer in info.layers for each in layer.weights}
    info.devices = [DeviceInfo(name, "") for name in sorted(names)]
    info.width, info.vocabulary, info.context = sizes
    tokenizer = tokenizer_for(info)
    info.tokens = special_tokens([config.hf_config, text], tokenizer)
    return ModelRecord(info, TokenPieces(tokenizer).take)


def snapshot_of(checkpoint: str, revision: str | None) -> Path | None:
    """Looks only on this machine."""
    if revision is None or Path(checkpoint).is_dir():
        return checkpoint_folder(checkpoint)
    found = sys.modules["huggingface_hub"].try_to_load_from_cache(checkpoint, "config.json", revision=revision)
    return Path(found).parent if isinstance(found, str) else None


def incomparable(setting: str) -> str:
    return f"{setting}, so a pass over the checkpoint in transformers is not comparable"


def why_incomparable(config: Any, load_format: Any, is_overridden: bool, model: nn.Module) -> str:
    """Empty if the server was asked to compute just what its checkpoint says. `config` is the server's."""
    rope = getattr(config.hf_text_config, "rope_parameters", None) or getattr(config.hf_text_config, "rope_scaling", {})
    source = str(getattr(load_format, "value", load_format))
    has_bytes = any(each.element_size() == 1 and each.dim() > 1 for each in model.parameters())
    settings = {
        "the server's weights or activations are quantised": config.quantization or has_bytes,
        f"the server loads its weights as '{source}'": source not in FROM_FILES,
        "the program overrides the checkpoint's configuration": is_overridden,
        "the server scales RoPE for its longest request instead of for each request": re.search(
            "longrope|dynamic", str(rope)
        ),
    }
    return next((incomparable(setting) for setting, is_set in settings.items() if is_set), "")


class References:
    """Of the model runners of one process."""

    def __init__(self, output: Output) -> None:
        self._output = output
        self._loaded: ByIdentity[Handover] = ByIdentity()

    def on_loaded(self, runner: Any, checkpoint: Callable[[], LoadedCheckpoint | None]) -> None:
        if self._output.order.verify is not False:
            with Remarks():  # it then counts as loaded unseen
                self._loaded[runner] = Handover(self._output, runner.model, checkpoint())

    def of(self, runner: Any, cache_dtypes: set[torch.dtype], dtype: torch.dtype) -> Handover | None:
        """At its first step, when it has its pool."""
        if self._output.order.verify is False:
            return None
        handover = self._loaded.get(runner) or Handover(self._output, runner.model, None)
        if any(each != dtype and each != torch.float32 for each in cache_dtypes):
            handover.rule_out(incomparable("the server's cache is quantised, or rounds what it stores"))
        return handover
