"""The settings that llama.cpp takes from a GGUF file, and what a checkpoint's configuration means for each."""

import math
from typing import Any

import numpy as np

from .gguf_file import GgufFile
from .report import Report

# Each key of a file, after its architecture, with the names that transformers' families have for it.
NAMES = {
    "block_count": ("num_hidden_layers",),
    "embedding_length": ("hidden_size",),
    "attention.head_count": ("num_attention_heads",),
    "attention.head_count_kv": ("num_key_value_heads",),
    "attention.layer_norm_rms_epsilon": ("rms_norm_eps", "norm_eps", "layer_norm_epsilon"),
    "attention.layer_norm_epsilon": ("layer_norm_eps", "layer_norm_epsilon", "norm_epsilon", "norm_eps"),
    "attention.scale": ("attention_multiplier",),
    "attention.clamp_kqv": ("clip_qkv",),
    "attn_logit_softcapping": ("attn_logit_softcapping",),
    "final_logit_softcapping": ("final_logit_softcapping",),
    "embedding_scale": ("embedding_multiplier",),
    "residual_scale": ("residual_multiplier",),
    "logit_scale": ("logits_scaling", "logit_scale"),
    "expert_count": ("num_local_experts", "num_experts", "n_routed_experts"),
    "expert_used_count": ("num_experts_per_tok",),
    "expert_weights_scale": ("routed_scaling_factor",),
    "use_parallel_residual": ("use_parallel_residual",),
    "ssm.group_count": ("n_groups", "linear_num_key_heads"),
}
WINDOW, BASE, LOCAL_BASE = "attention.sliding_window", "rope.freq_base", "rope.freq_base_swa"
SCALING, FACTOR, TRAINED = "rope.scaling.type", "rope.scaling.factor", "rope.scaling.original_context_length"
ROTATED, SECTIONS = "rope.dimension_count", "rope.dimension_sections"
# llama.cpp applies no window to any other architecture, whatever the file says.
WINDOWED = {"gemma2", "gemma3", "gemma3n", "gemma4", "cohere2", "olmo2", "exaone4", "gpt-oss"}
MEANINGS = {BASE: "RoPE base", LOCAL_BASE: "RoPE base of the sliding layers", WINDOW: "sliding window"}
MEANINGS |= {SCALING: "RoPE scaling", FACTOR: "RoPE scaling factor", ROTATED: "number of rotated channels"}

Settings = dict[str, Any]


def setting(config: Any, *names: str) -> Any:
    return next((value for name in names if (value := getattr(config, name, None)) is not None), None)


def head_size(config: Any) -> int:
    heads = setting(config, "num_attention_heads")
    return int(setting(config, "head_dim") or (config.hidden_size // heads if heads else 0))


def rope_of(config: Any, layers: str = "full_attention") -> dict[str, Any]:
    """Empty if it has none. Before transformers 5, these lay among the other settings."""
    given = setting(config, "rope_parameters", "rope_scaling") or {}
    older = {
        "rope_theta": setting(config, *["rope_local_base_freq"][: layers != "full_attention"], "rope_theta"),
        "partial_rotary_factor": setting(config, "partial_rotary_factor", "rotary_pct"),
        "rope_type": given.get("type"),
    }
    rope = {name: value for name, value in older.items() if value} | given.get(layers, given)
    return rope if "rope_theta" in rope else {}


def frequency_factors(config: Any) -> dict[str, Any] | None:
    """The tensors in which a file keeps a scaling that has a factor for each frequency."""
    rope = rope_of(config)
    if "long_factor" in rope:
        return {f"rope_factors_{reach}.weight": rope[f"{reach}_factor"] for reach in ("long", "short")}
    if rope.get("rope_type") != "llama3":
        return None
    size = head_size(config)
    turns = rope["original_max_position_embeddings"] / math.tau / rope["rope_theta"] ** (np.arange(0, size, 2) / size)
    kept = np.clip((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"]), 0, 1)
    return {"rope_freqs.weight": 1 / (kept + (1 - kept) / rope["factor"])}


def window_of(config: Any) -> int | None:
    kinds = setting(config, "layer_types")
    slides = "sliding_attention" in kinds if kinds else getattr(config, "use_sliding_window", True)
    return setting(config, "sliding_window") if slides else None


def settings_of_config(config: Any, file: GgufFile) -> Settings:
    """What the file should say. A key that the configuration has no word on is left out."""
    due = {key: setting(config, *names) for key, names in NAMES.items()}
    if setting(config, "num_attention_heads") and not setting(config, "kv_lora_rank"):
        due["attention.key_length"] = head_size(config)
    else:
        del due["attention.head_count"], due["attention.head_count_kv"]
    if (rope := rope_of(config)) and "attention.key_length" in due:
        due |= {BASE: rope["rope_theta"], ROTATED: int(head_size(config) * rope.get("partial_rotary_factor", 1))}
        kind = rope.get("rope_type", "default")
        if kind in ("default", "linear", "yarn", "llama3"):
            factor = (rope.get("factor") or 1) if kind in ("linear", "yarn") else 1
            due |= {SCALING: kind if factor != 1 else "none", FACTOR: factor}
            due[TRAINED] = rope.get("original_max_position_embeddings") if due[SCALING] == "yarn" else None
        due[SECTIONS] = rope.get("mrope_section") and [*rope["mrope_section"], 0][:4]
        due[LOCAL_BASE] = window_of(config) and rope_of(config, "sliding_attention").get("rope_theta")
    if file.architecture in WINDOWED:
        due[WINDOW] = window_of(config) or "none"
    return {key: value for key, value in due.items() if value is not None}


def settings_of_file(file: GgufFile) -> Settings:
    """With llama.cpp's defaults in the place of those that it lacks."""
    prefix = f"{file.architecture}."
    given = {key.removeprefix(prefix): value for key, value in file.values.items() if key.startswith(prefix)}
    given = {key: value for key, value in given.items() if value != 0 or key == "use_parallel_residual"}
    heads = given.get("attention.head_count")
    size = given.get("attention.key_length") or (given.get("embedding_length", 0) // heads if type(heads) is int else 0)
    usual = {"attention.head_count_kv": heads, "attention.key_length": size, ROTATED: size, BASE: 10000, FACTOR: 1}
    usual |= {SCALING: "linear", TRAINED: given.get("context_length"), WINDOW: "none"}
    usual |= {LOCAL_BASE: 10000 if file.architecture.startswith("gemma3") else given.get(BASE, 10000)}
    usual |= dict.fromkeys(("embedding_scale", "residual_scale", "expert_weights_scale", "ssm.group_count"), 1)
    usual |= {"attn_logit_softcapping": "none", "final_logit_softcapping": "none", "attention.clamp_kqv": "none"}
    if file.architecture == "gemma2":
        usual |= {WINDOW: 4096, "attn_logit_softcapping": 50, "final_logit_softcapping": 30}
    used = usual | given
    used["block_count"] = file.layers - given.get("nextn_predict_layers", 0)
    if used[FACTOR] == 1 or used[SCALING] == "none":
        used |= {SCALING: "none", FACTOR: 1}
    if used[SCALING] != "yarn":
        del used[TRAINED]
    return used


def is_same(a: Any, b: Any) -> bool:
    if isinstance(a, list) != isinstance(b, list):  # one for each layer, which is 0 where the layer has no such part
        each, one = (a, b) if isinstance(a, list) else (b, a)
        return all(is_same(value, one) for value in each if value)
    return math.isclose(a, b, rel_tol=1e-5) if {type(a), type(b)} <= {int, float} else bool(a == b)


def shown(value: Any) -> str:
    return f"{value:.10g}" if isinstance(value, float) else str(value)


def compare_settings(due: Settings, file: GgufFile, report: Report) -> None:
    used = settings_of_file(file)
    for key, value in due.items():
        if key not in used or is_same(value, used[key]):
            continue
        name, is_given = f"{file.architecture}.{key}", file.own(key) is not None
        report.differ("config", name, shown(value), shown(used[key]) if is_given else None)
        if key == "context_length":  # it only sets the default size of the cache
            continue
        state = f"sets {name} to" if is_given else f"has no {name}, so llama.cpp uses"
        report.blame(
            f"The {MEANINGS.get(key, f'setting {key}')} is {shown(value)} in {report.source}, but the file {state} "
            f"{shown(used[key])}.",
            fix=f"Convert the model again. To try the right value first, give llama.cpp --override-kv for {name}.",
        )


def note_ignored_window(config: Any, file: GgufFile, report: Report) -> None:
    window = window_of(config)
    if window and file.architecture not in WINDOWED and window < (setting(config, "max_position_embeddings") or 0):
        report.notes.append(
            f"The checkpoint has a sliding window of {window}, which llama.cpp may not apply to the architecture "
            f"{file.architecture}. Longer sequences can then differ."
        )
