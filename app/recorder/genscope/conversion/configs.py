"""The configuration under which transformers computes what llama.cpp does with a GGUF file."""

import math
from typing import Any

from ..base.errors import InputError, describe_error
from .gguf_file import GgufFile
from .links import EMBEDDING, HEAD
from .report import Report
from .settings import (
    BASE,
    FACTOR,
    LOCAL_BASE,
    NAMES,
    ROTATED,
    SCALING,
    SECTIONS,
    TRAINED,
    WINDOW,
    Settings,
    compare_settings,
    settings_of_config,
    settings_of_file,
)

# The architectures whose files say all that transformers needs, with its name for each.
FAMILIES = {name: name for name in "llama qwen2 qwen3 gemma gemma2 phi3 gpt2 granite olmo2 mamba mamba2".split()}
FAMILIES |= {"gemma3": "gemma3_text", "qwen3moe": "qwen3_moe", "qwen35": "qwen3_5_text", "smollm3": "smollm3"}
SIZES = {
    "feed_forward_length": ("intermediate_size", "n_inner"),
    "expert_feed_forward_length": ("moe_intermediate_size",),
    "context_length": ("max_position_embeddings",),
    "ssm.conv_kernel": ("conv_kernel", "linear_conv_kernel_dim"),
    "ssm.state_size": ("state_size", "linear_key_head_dim"),
    "ssm.time_step_rank": ("linear_num_value_heads", "num_heads", "time_step_rank"),
}
PERIODS = {"gemma2": 2, "gemma3": 6, "olmo2": 4, "qwen35": 4}  # every so many layers, one attends to everything


def rope_in(file: GgufFile, used: Settings) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": float(used[BASE])}
    if used[SCALING] != "none":
        rope |= {"rope_type": used[SCALING], "factor": float(used[FACTOR])}
    if TRAINED in used:
        rope["original_max_position_embeddings"] = used[TRAINED]
    if (factors := file.tensors.get("rope_freqs.weight")) is not None:
        # Only the factor can be read back. The rest are Llama 3's, and the result is held to the tensor afterwards.
        rope |= {"rope_type": "llama3", "factor": round(float(factors.read().max()), 4), "low_freq_factor": 1.0}
        rope |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    if "rope_factors_long.weight" in file.tensors:
        rope |= {"rope_type": "longrope", "original_max_position_embeddings": file.own(TRAINED)}
        for reach in ("long", "short"):
            rope[f"{reach}_factor"] = file.tensors[f"rope_factors_{reach}.weight"].read().ravel().tolist()
    if used[ROTATED] != used["attention.key_length"]:
        rope["partial_rotary_factor"] = used[ROTATED] / used["attention.key_length"]
    return rope | ({"mrope_section": used[SECTIONS][:3]} if SECTIONS in used else {})


def attention_in(file: GgufFile, used: Settings, usual: Any) -> dict[str, Any]:
    size, rope = used["attention.key_length"], rope_in(file, used)
    given: dict[str, Any] = {"head_dim": size, "attention_bias": "blk.0.attn_q.bias" in file.tensors}
    if hasattr(usual, "rope_parameters"):
        local = {"rope_type": "default", "rope_theta": float(used[LOCAL_BASE])}
        is_split = file.architecture == "gemma3"
        given["rope_parameters"] = {"full_attention": rope, "sliding_attention": local} if is_split else rope
    elif hasattr(usual, "rope_theta"):
        given |= {"rope_theta": rope.pop("rope_theta"), "rope_local_base_freq": float(used[LOCAL_BASE])}
        given["partial_rotary_factor"] = rope.pop("partial_rotary_factor", 1.0)
        given["rope_scaling"] = None if rope["rope_type"] == "default" else rope
    if file.architecture in PERIODS:
        period = used.get("full_attention_interval") or PERIODS[file.architecture]
        other = "linear_attention" if "ssm.inner_size" in used else "sliding_attention"
        is_mixed = other == "linear_attention" or used[WINDOW] != "none"
        kinds = (other if is_mixed and (layer + 1) % period else "full_attention" for layer in range(file.layers))
        given |= {"layer_types": list(kinds), "sliding_window": None if used[WINDOW] == "none" else used[WINDOW]}
    if file.architecture in ("gemma2", "gemma3"):  # llama.cpp knows the 27B models by their layers
        is_large = file.layers == {"gemma2": 46, "gemma3": 62}[file.architecture]
        given["query_pre_attn_scalar"] = used["embedding_length"] // used["attention.head_count"] if is_large else size
    if file.architecture == "granite":
        given["attention_multiplier"] = used.get("attention.scale", 1 / math.sqrt(size))
    return given


def arguments_of(file: GgufFile, usual: Any) -> dict[str, Any]:
    used = settings_of_file(file)
    given: dict[str, Any] = {"vocab_size": file.tensors[EMBEDDING].rows, "pad_token_id": None, "norm_topk_prob": True}
    given |= {f"{name}_token_id": file.of_tokenizer(f"{name}_token_id") for name in ("bos", "eos")}
    given["tie_word_embeddings"] = HEAD not in file.tensors
    for key, names in (NAMES | SIZES).items():
        name = next((each for each in names if hasattr(usual, each)), None)
        if name is not None and used.get(key) is not None:
            value = None if used[key] == "none" else used[key]
            given[usual.attribute_map.get(name, name)] = float(value) if value and "softcap" in key else value
    if used["attention.key_length"] and hasattr(usual, "num_attention_heads"):
        given |= attention_in(file, used, usual)
    if inner := used.get("ssm.inner_size"):
        given["expand"] = inner // used["embedding_length"]
        if file.architecture != "mamba":
            name = "head_dim" if file.architecture == "mamba2" else "linear_value_head_dim"
            given[name] = inner // used["ssm.time_step_rank"]
    return given


def config_of(file: GgufFile) -> Any:
    import transformers

    family = "mixtral" if file.architecture == "llama" and file.own("expert_count") else FAMILIES.get(file.architecture)
    if family is None:
        raise InputError(
            file.path,
            f"genscope cannot step a GGUF file of the architecture {file.architecture} by itself. Step llama.cpp on "
            f"it instead, or open its checkpoint. It steps these: {', '.join(sorted(FAMILIES))}",
        )
    try:
        config = transformers.AutoConfig.for_model(family, **arguments_of(file, transformers.CONFIG_MAPPING[family]()))
    except Exception as error:
        cause = describe_error(error).splitlines()[0]
        raise InputError(file.path, f"its settings make no {family} model in this transformers: {cause}") from None
    report = Report("the model that transformers would make")
    compare_settings(settings_of_config(config, file), file, report)
    if report.faults:
        raise InputError(file.path, f"genscope cannot step it. {report.faults[0].facts}")
    return config
