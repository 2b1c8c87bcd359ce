"""The uses of SGLang that are not followed. Judged as plain ones, they would raise false alarms."""

import sys
from typing import Any

# These fill or move slots outside any step, so that a slot's last writer is not known.
MOVING_SLOTS = (
    "enable_hierarchical_cache",
    "enable_unified_cache_external_linker",
    "enable_unified_memory",
    "enable_hisparse",
    "enable_lmcache",
    "enable_flexkv",
)


def context() -> Any:
    """It holds the options as SGLang has resolved them."""
    return sys.modules["sglang.srt.runtime_context"]


def unfollowed_setup(worker: Any) -> str | None:
    runner, options = worker.model_runner, context()
    uses = {
        "speculation": not runner.spec_algorithm.is_none(),
        "a diffusion model": worker.is_dllm(),
        "a model with an encoder": runner.model_config.is_encoder_decoder,
        "a model with recurrent states": getattr(runner.req_to_token_pool, "mamba_pool", None) is not None,
        "pipeline parallelism": options.get_parallel().pp_size > 1,
        "prefill and decode on separate servers": options.get_disagg().disaggregation_mode != "null",
    }
    uses |= {f"--{name.replace('_', '-')}": getattr(options.get_memory(), name, False) for name in MOVING_SLOTS}
    return next((use for use, is_used in uses.items() if is_used), None)


def unfollowed_request(request: Any) -> str | None:
    uses = {
        "a request with images or audio": request.multimodal_inputs is not None,
        "beam search": request.beam_group is not None,
        "a prompt whose tokens attend to later tokens": request.bidir_prefix_len >= 0,
        "a request that scores several items": request.multi_item_delimiter_indices is not None,
    }
    return next((use for use, is_used in uses.items() if is_used), None)
