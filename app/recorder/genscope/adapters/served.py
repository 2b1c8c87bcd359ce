"""A checkpoint that an engine serves with its own code, and that transformers' configuration describes."""

import hashlib
import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..observe import anatomy
from ..observe.embeddings import TokenTable
from ..observe.model import holdings
from ..observe.tensors import dtype_name
from ..records.session import RECURRENT, Device, LayerInfo, ModelInfo, ModelRecord, ModuleInfo
from .transformers import config as settings
from .transformers import loading
from .transformers.special_tokens import special_tokens
from .transformers.tokens import TokenPieces, checkpoint_folder, tokenizer_for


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
    """`config` is the engine's, which holds transformers'. `sizes` are the width, vocabulary and context."""
    text, folder = config.hf_text_config, checkpoint_folder(checkpoint)
    prefix, layers = layers_around(model, parts[0].name)
    info = ModelInfo(loading.name_of(folder) if folder else checkpoint, text.model_type, str(folder or ""))
    info.dtype, info.parameters = dtype_name(config.dtype), sum(each.numel() for each in model.parameters())
    counted: set[Hashable] = set()
    info.layers = [LayerInfo(f"{prefix}.{index}", holdings(layer, counted)) for index, layer in enumerate(layers)]
    for part in parts:
        layer = info.layers[part.layer]
        if part.is_recurrent:
            layer.blocks.append(ModuleInfo("recurrent", part.name))
            layer.mask = layer.mask or RECURRENT
        else:
            layer.blocks.append(ModuleInfo("attention", part.name, settings.attention_sizes(text)))
            # By the configuration, and not by the engine's layer, which is what is being judged.
            layer.mask, layer.window = settings.attention_kind(text, part.layer, nn.Module())
    outside = anatomy.outside_layers(model, list(layers))
    table = next(
        (part for name, part in outside if anatomy.is_table(part) and "pos" not in name and "wpe" not in name), None
    )
    info.embedding_weights, info.embedding_norm = holdings(table, counted), TokenTable(table).usual_norm()
    info.positions = "rotary" if any(map(anatomy.is_rotary, model.modules())) else ""
    names = {each.device for layer in info.layers for each in layer.weights}
    info.devices = [Device(name, "") for name in sorted(names)]
    info.width, info.vocabulary, info.context = sizes
    tokenizer = tokenizer_for(info)
    info.tokens = special_tokens([config.hf_config, text], tokenizer)
    return ModelRecord(info, TokenPieces(tokenizer).take)


def reference_loader(checkpoint: str, dtype: torch.dtype, trusts: bool) -> Callable[[], nn.Module]:
    folder = checkpoint_folder(checkpoint)

    def load() -> nn.Module:
        if folder is None:
            raise LookupError(f"{checkpoint} is not a folder of this machine")
        with torch.random.fork_rng(devices=[]):
            model, missing = loading.load_model(folder, dtype, ["cpu"], trusts)
        if missing:
            raise LookupError(f"transformers does not find {missing[0]} in the checkpoint")
        return model  # type: ignore[no-any-return]

    return load
