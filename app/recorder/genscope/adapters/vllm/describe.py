"""vLLM's model and requests, in the trace's terms."""

import hashlib
import re
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import nn

from ...observe import anatomy
from ...observe.embeddings import TokenTable
from ...observe.model import holdings
from ...observe.tensors import dtype_name
from ...records.attachments import RequestAttachment
from ...records.session import RECURRENT, BlockInfo, Device, LayerInfo, ModelInfo, ModelRecord
from ...records.steps import NO_TOKEN
from ...serving.batch import Asked
from ..transformers import config as settings
from ..transformers import loading
from ..transformers.special_tokens import special_tokens
from ..transformers.tokens import TokenPieces, checkpoint_folder, tokenizer_for

SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed")


def layers_of(runner: Any) -> tuple[str, nn.ModuleList]:
    """The list that holds the layers with a cache, and its name."""
    names = [name for group in runner.kv_cache_config.kv_cache_groups for name in group.layer_names]
    prefix = re.split(r"\.\d+(?:\.|$)", names[0])[0]
    return prefix, runner.model.get_submodule(prefix)


def index_of(name: str, prefix: str) -> int | None:
    """None for a layer of another model, such as one that drafts."""
    found = re.match(rf"{re.escape(prefix)}\.(\d+)", name)
    return None if found is None else int(found[1])


def is_recurrent(part: Any) -> bool:
    return isinstance(part.kv_cache, tuple | list) and len(part.kv_cache) > 1 and not hasattr(part, "impl")


def describe(runner: Any) -> ModelRecord:
    config, (prefix, layers) = runner.model_config, layers_of(runner)
    text, folder = config.hf_text_config, checkpoint_folder(config.model)
    info = ModelInfo(loading.name_of(folder) if folder else config.model, text.model_type, str(folder or ""))
    info.dtype, info.width, info.vocabulary = (
        dtype_name(config.dtype),
        config.get_hidden_size(),
        config.get_vocab_size(),
    )
    info.context, info.parameters = config.max_model_len, sum(each.numel() for each in runner.model.parameters())
    counted: set[Hashable] = set()
    info.layers = [LayerInfo(f"{prefix}.{index}", holdings(layer, counted)) for index, layer in enumerate(layers)]
    for name, part in runner.compilation_config.static_forward_context.items():
        if (index := index_of(name, prefix)) is None or index >= len(layers) or not hasattr(part, "kv_cache"):
            continue
        layer = info.layers[index]
        if is_recurrent(part):
            layer.blocks.append(BlockInfo("recurrent", name))
            layer.mask = layer.mask or RECURRENT
        else:
            layer.blocks.append(BlockInfo("attention", name, settings.attention_sizes(text)))
            # By the configuration, and not by vLLM's layer, which is what is being judged.
            layer.mask, layer.window = settings.attention_kind(text, index, nn.Module())
    outside = anatomy.outside_layers(runner.model, list(layers))
    table = next(
        (part for name, part in outside if anatomy.is_table(part) and "pos" not in name and "wpe" not in name), None
    )
    info.embedding_weights, info.embedding_norm = holdings(table, counted), TokenTable(table).usual_norm()
    info.positions = "rotary" if any(map(anatomy.is_rotary, runner.model.modules())) else ""
    names = {each.device for layer in info.layers for each in layer.weights}
    info.devices = [Device(name, "") for name in sorted(names)]
    tokenizer = tokenizer_for(info)
    info.tokens = special_tokens([config.hf_config, text], tokenizer)
    return ModelRecord(info, TokenPieces(tokenizer).take)


def digest_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def asked_of(request: Any, dtype: torch.dtype) -> Asked:
    rows = request.prompt_embeds
    ids = [NO_TOKEN] * len(rows) if request.prompt_token_ids is None else list(request.prompt_token_ids)
    asked = Asked(request.req_id, ids)
    if rows is not None:
        are_tokens = getattr(request, "prompt_is_token_ids", None) or [False] * len(ids)
        asked.rows = {at: rows[at].to("cpu", dtype) for at, is_token in enumerate(are_tokens) if not is_token}
    for feature in request.mm_features or ():
        place = feature.mm_position
        offsets = range(place.length) if place.is_embed is None else place.is_embed.nonzero().flatten().tolist()
        asked.media |= {
            place.offset + at: digest_of(feature.identifier, at)
            for at in offsets
            if place.offset + at not in asked.rows
        }
    for position in (*asked.rows, *asked.media):
        ids[position] = NO_TOKEN
    if (lora := request.lora_request) is not None:
        asked.adapter = RequestAttachment(lora.lora_name, (), digest_of(lora.lora_name, lora.lora_path), "adapter")
    if (sampling := request.sampling_params) is not None:
        asked.settings = {name: str(value) for name in SAMPLING if (value := getattr(sampling, name, None)) is not None}
        asked.max_new_tokens = sampling.max_tokens
        asked.stop_ids = list(sampling.stop_token_ids or () if sampling.ignore_eos else sampling.all_stop_token_ids)
    return asked


def reference_loader(runner: Any) -> Callable[[], nn.Module]:
    config = runner.model_config
    folder, dtype, trusts = checkpoint_folder(config.model), config.dtype, config.trust_remote_code

    def load() -> nn.Module:
        if folder is None:
            raise LookupError(f"{config.model} is not a folder of this machine")
        with torch.random.fork_rng(devices=[]):
            model, missing = loading.load_model(folder, dtype, ["cpu"], trusts)
        if missing:
            raise LookupError(f"transformers does not find {missing[0]} in the checkpoint")
        return model  # type: ignore[no-any-return]

    return load
