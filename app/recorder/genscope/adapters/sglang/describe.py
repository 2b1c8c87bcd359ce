"""SGLang's model and requests, in the trace's terms."""

from typing import Any

import torch
from torch import nn

from ...records.rows import ModelRecord
from ...records.schema import NO_TOKEN, RequestAttachment
from ..servers import served_model as served
from ..servers.batch import ArrivedRequest
from ..servers.outside.handover import LoadedCheckpoint
from .limits import context

SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def is_attention(part: nn.Module) -> bool:
    return any(base.__name__ == "RadixAttention" for base in type(part).__mro__)


def attention_in(module: nn.Module) -> list[tuple[str, Any]]:
    """The parts that read the cache, and their names."""
    return [(name, part) for name, part in module.named_modules() if is_attention(part)]


def layers_of(runner: Any) -> tuple[str, nn.ModuleList]:
    """The list that holds the layers with a cache, and its name."""
    return served.layers_around(runner.model, attention_in(runner.model)[0][0])


def describe(runner: Any) -> ModelRecord:
    config, (prefix, layers) = runner.model_config, layers_of(runner)
    parts = [
        served.CachedPart(index, f"{prefix}.{index}.{name}")
        for index, layer in enumerate(layers)
        for name, _ in attention_in(layer)
    ]
    sizes = config.hidden_size, config.vocab_size, config.context_len
    return served.describe_served(runner.model, config.model_path, config, sizes, parts)


def asked_of(request: Any, name: str, dtype: torch.dtype) -> ArrivedRequest:
    asked = ArrivedRequest(name, list(request.origin_input_ids))
    if request.input_embeds is not None:
        asked.rows = dict(enumerate(torch.tensor(request.input_embeds).to(dtype)))
    if (overrides := request.positional_embed_overrides) is not None:
        asked.rows |= dict(zip(overrides.positions, overrides.embeds.to("cpu", dtype, copy=True), strict=True))
    asked.rows = dict(sorted(asked.rows.items()))
    for position in asked.rows:
        asked.ids[position] = NO_TOKEN
    if request.lora_id is not None:
        asked.adapter = RequestAttachment(request.lora_id, (), served.digest_of(request.lora_id), "adapter")
    sampling = request.sampling_params
    asked.settings = {each: str(getattr(sampling, each)) for each in SAMPLING}
    if sampling.sampling_seed is not None:
        asked.settings["seed"] = str(sampling.sampling_seed)
    asked.max_new_tokens = sampling.max_new_tokens
    if not sampling.ignore_eos:
        asked.stop_ids = [*(sampling.stop_token_ids or ()), *(request.eos_token_ids or ())]
    return asked


def checkpoint_of(runner: Any) -> LoadedCheckpoint:
    config, options = runner.model_config, context()
    problem = served.why_incomparable(
        config, runner.load_config.load_format, bool(config.model_override_args), runner.model
    )
    folder, is_first = served.snapshot_of(config.model_path, config.revision), options.get_parallel().attn_tp_rank == 0
    return LoadedCheckpoint(folder, config.dtype, options.get_model().trust_remote_code, is_first, problem)
