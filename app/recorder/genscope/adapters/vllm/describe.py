"""vLLM's model and requests, in the trace's terms."""

import re
import sys
from typing import Any

import torch
from torch import Tensor, nn

from ...records.rows import ModelRecord
from ...records.schema import NO_TOKEN, RequestAttachment
from ..servers import served_model as served
from ..servers.batch import ArrivedRequest
from ..servers.outside.handover import LoadedCheckpoint
from ..servers.served_model import digest_of

SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed")


def layers_of(runner: Any) -> tuple[str, nn.ModuleList]:
    """The list that holds the layers with a cache, and its name."""
    names = [name for group in runner.kv_cache_config.kv_cache_groups for name in group.layer_names]
    return served.layers_around(runner.model, names[0])


def index_of(name: str, prefix: str) -> int | None:
    """None for a layer of another model, such as one that drafts."""
    found = re.match(rf"{re.escape(prefix)}\.(\d+)", name)
    return None if found is None else int(found[1])


def is_recurrent(part: Any) -> bool:
    return any(base.__name__ == "MambaBase" for base in type(part).__mro__)


def describe(runner: Any) -> ModelRecord:
    config, (prefix, layers) = runner.model_config, layers_of(runner)
    parts = [
        served.CachedPart(index, name, is_recurrent(part))
        for name, part in runner.compilation_config.static_forward_context.items()
        if (index := index_of(name, prefix)) is not None and index < len(layers) and hasattr(part, "kv_cache")
    ]
    sizes = config.get_hidden_size(), config.get_vocab_size(), config.max_model_len
    return served.describe_served(runner.model, config.model, config, sizes, parts)


def asked_of(request: Any, original: Any, dtype: torch.dtype) -> ArrivedRequest:
    """A worker is not sent the rows that a prefix hit covers. `original` is the scheduler's request, which has them."""
    source, first = request, getattr(request, "prompt_embeds_offset", 0)
    if first and getattr(original, "prompt_embeds", None) is not None:
        source, first = original, 0
    rows = source.prompt_embeds
    ids = [NO_TOKEN] * (first + len(rows)) if request.prompt_token_ids is None else list(request.prompt_token_ids)
    asked = ArrivedRequest(request.req_id, ids, is_whole=not first)
    if rows is not None:
        are_tokens = getattr(source, "prompt_is_token_ids", None) or [False] * len(rows)
        asked.rows = {
            first + at: rows[at].to("cpu", dtype, copy=True) for at, is_token in enumerate(are_tokens) if not is_token
        }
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


def checkpoint_of(runner: Any) -> LoadedCheckpoint:
    config = runner.model_config
    is_overridden = bool(config.hf_overrides or config.hf_config_path or getattr(config, "model_weights", None))
    problem = served.why_incomparable(config, runner.load_config.load_format, is_overridden, runner.model)
    if getattr(runner.cache_config, "kv_sharing_fast_prefill", False):
        problem = served.incomparable("the server skips its last layers for most of a prompt")
    is_first = sys.modules["vllm.distributed.parallel_state"].get_tensor_model_parallel_rank() == 0
    folder = served.snapshot_of(config.model, config.revision)
    return LoadedCheckpoint(folder, config.dtype, config.trust_remote_code, is_first, problem)


def cache_dtypes(runner: Any) -> set[torch.dtype]:
    caches = [getattr(part, "kv_cache", ()) for part in runner.compilation_config.static_forward_context.values()]
    tensors = [each for cache in caches for each in (cache if isinstance(cache, tuple | list) else [cache])]
    return {each.dtype for each in tensors if isinstance(each, Tensor) and each.numel()}
