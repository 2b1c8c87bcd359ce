"""SGLang's model and requests, in the trace's terms."""

import re
from collections.abc import Callable, Hashable
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from ...observe import anatomy
from ...observe.embeddings import TokenTable
from ...observe.model import holdings
from ...observe.tensors import dtype_name
from ...records.attachments import RequestAttachment
from ...records.session import BlockInfo, Device, LayerInfo, ModelInfo, ModelRecord
from ...records.steps import NO_TOKEN
from ...serving.batch import Asked
from ..transformers import config as settings
from ..transformers import loading
from ..transformers.special_tokens import special_tokens
from ..transformers.tokens import TokenPieces, checkpoint_folder, tokenizer_for
from ..vllm import describe as vllm

SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def is_attention(part: nn.Module) -> bool:
    return any(base.__name__ == "RadixAttention" for base in type(part).__mro__)


def attention_in(module: nn.Module) -> list[tuple[str, Any]]:
    """The parts that read the cache, and their names."""
    return [(name, part) for name, part in module.named_modules() if is_attention(part)]


def layers_of(runner: Any) -> tuple[str, nn.ModuleList]:
    """The list that holds the layers with a cache, and its name."""
    prefix = re.split(r"\.\d+(?:\.|$)", attention_in(runner.model)[0][0])[0]
    return prefix, runner.model.get_submodule(prefix)


def describe(runner: Any) -> ModelRecord:
    config, (prefix, layers) = runner.model_config, layers_of(runner)
    text, folder = config.hf_text_config, checkpoint_folder(config.model_path)
    info = ModelInfo(loading.name_of(folder) if folder else config.model_path, text.model_type, str(folder or ""))
    info.dtype, info.width, info.vocabulary = dtype_name(config.dtype), config.hidden_size, config.vocab_size
    info.context, info.parameters = config.context_len, sum(each.numel() for each in runner.model.parameters())
    counted: set[Hashable] = set()
    info.layers = [LayerInfo(f"{prefix}.{index}", holdings(layer, counted)) for index, layer in enumerate(layers)]
    for index, (layer, module) in enumerate(zip(info.layers, layers, strict=True)):
        for name, _ in attention_in(module):
            layer.blocks.append(BlockInfo("attention", f"{layer.name}.{name}", settings.attention_sizes(text)))
            # By the configuration, and not by SGLang's layer, which is what is being judged.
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


def asked_of(request: Any, name: str, dtype: torch.dtype) -> Asked:
    asked = Asked(name, list(request.origin_input_ids))
    if request.input_embeds is not None:
        asked.rows = dict(enumerate(torch.tensor(request.input_embeds).to(dtype)))
    if (overrides := request.positional_embed_overrides) is not None:
        asked.rows |= dict(zip(overrides.positions, overrides.embeds.to("cpu", dtype, copy=True), strict=True))
    asked.rows = dict(sorted(asked.rows.items()))
    for position in asked.rows:
        asked.ids[position] = NO_TOKEN
    if request.lora_id is not None:
        asked.adapter = RequestAttachment(request.lora_id, (), vllm.digest_of(request.lora_id), "adapter")
    sampling = request.sampling_params
    asked.settings = {each: str(getattr(sampling, each)) for each in SAMPLING}
    if sampling.sampling_seed is not None:
        asked.settings["seed"] = str(sampling.sampling_seed)
    asked.max_new_tokens = sampling.max_new_tokens
    if not sampling.ignore_eos:
        asked.stop_ids = [*(sampling.stop_token_ids or ()), *(request.eos_token_ids or ())]
    return asked


def reference_loader(runner: Any, trusts: bool) -> Callable[[], nn.Module]:
    config = runner.model_config
    checkpoint = SimpleNamespace(model=config.model_path, dtype=config.dtype, trust_remote_code=trusts)
    return vllm.reference_loader(SimpleNamespace(model_config=checkpoint))
