"""The uses of vLLM that are not followed. Judged as plain ones, they would raise false alarms."""

from typing import Any

from torch import nn


def unfollowed_setup(runner: Any) -> str | None:
    parallel, parts = runner.parallel_config, runner.compilation_config.static_forward_context.values()
    kinds = {str(getattr(kind, "value", kind)) for part in parts if (kind := getattr(part, "attn_type", None))}
    shards = (getattr(parallel, f"{phase}_context_parallel_size", 1) for phase in ("prefill", "decode"))
    uses = {
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "context parallelism": max(shards) > 1,
        "micro-batches": getattr(runner, "ubatch_runner", None) is not None,
        "cross-attention": "encoder_decoder" in kinds,
        "attention that is not causal": "encoder_only" in kinds,
        "a diffusion model": getattr(runner.model_config, "is_diffusion", False),
        "a model without a cache": not runner.kv_cache_config.kv_cache_groups,
    }
    return next((use for use, is_used in uses.items() if is_used), None)


def is_plain_attention(part: nn.Module) -> bool:
    """Its subclasses rework the tables or the mask: for chunks, sinks, a prefix, or keys that an index picks."""
    return type(part).__name__ in ("Attention", "MLAAttention")
