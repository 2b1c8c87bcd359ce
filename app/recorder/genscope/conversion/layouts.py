"""What a right conversion does to a tensor's values, for each architecture."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from .settings import head_size
from .stored import Array

# Each architecture here was held to llama.cpp's own converter. For any other, a tensor that differs may be right.
PAIRED_ROTARY = {"llama", "granite", "granitemoe", "smollm3", "arcee", "mistral3", "olmo"}
OFFSET_NORMS = {"gemma", "gemma2", "gemma3", "nemotron", "qwen35", "qwen35moe"}
KNOWN = {
    *PAIRED_ROTARY,
    *OFFSET_NORMS,
    *"qwen2 qwen2moe qwen3 qwen3moe phi2 phi3 gpt2 starcoder2 stablelm olmo2 olmoe".split(),
    *"command-r cohere2 exaone4 seed_oss mamba mamba2 lfm2".split(),
}


@dataclass(frozen=True)
class Step:
    """One change that a converter makes."""

    name: str  # with its article
    reason: str  # a sentence on why llama.cpp needs it
    apply: Callable[[Array], Array]
    undo: Callable[[Array], Array]


def regrouping(name: str, reason: str, outer: int, inner: int, size: int, start: int = 0, axis: int = 0) -> Step:
    """From row `start` on, each run of [outer, inner, size] rows is put in the order [inner, outer, size]."""

    def order(values: Array) -> Any:
        places = np.arange(values.shape[axis])
        return np.r_[places[:start], places[start:].reshape(-1, outer, inner, size).swapaxes(1, 2).ravel()]

    return Step(name, reason, lambda x: x.take(order(x), axis), lambda x: x.take(np.argsort(order(x)), axis))


def rotary_pairs(size: int) -> Step:
    return regrouping(
        "the rotary permutation of the rows",
        "For this architecture llama.cpp rotates neighbouring channels, where transformers rotates the two halves of "
        "a head.",
        2,
        size // 2,
        1,
    )


OFFSET = Step(
    "the offset of +1",
    "The checkpoint's norm multiplies by 1 + weight, and llama.cpp's by the weight alone.",
    lambda x: x + 1,
    lambda x: x - 1,
)
DECAY = Step(
    "the step from A_log to -exp(A_log)",
    "The checkpoint stores the logarithm of the state's decay, and llama.cpp expects the decay itself.",
    lambda x: -np.exp(x),
    lambda x: np.log(-x),
)
TRANSPOSE = Step(
    "the transposition",
    "The checkpoint stores this matrix with its inputs first, and llama.cpp expects its outputs first.",
    lambda x: x.T,
    lambda x: x.T,
)


def value_heads(role: str, config: Any) -> Iterator[Step]:
    keys, values, size = config.linear_num_key_heads, config.linear_num_value_heads, config.linear_value_head_dim
    start = 2 * keys * config.linear_key_head_dim
    places = {"attn_qkv": (size, start), "ssm_conv1d": (size, start), "attn_gate": (size,), "ssm_out": (size, 0, 1)}
    places |= dict.fromkeys(("ssm_a", "ssm_alpha", "ssm_beta", "ssm_dt"), (1,))
    if role in places and 1 < keys < values:
        yield regrouping(
            "the reordering of the value heads",
            "The checkpoint keeps each key head's value heads together, and llama.cpp expects them to alternate.",
            keys,
            values // keys,
            *places[role],
        )


def role_of(name: str) -> str:
    """`attn_q` for blk.3.attn_q.weight"""
    return re.sub(r"^blk\.\d+\.", "", name).split(".")[0]


def steps_for(name: str, architecture: str, config: Any) -> list[Step]:
    role, steps = role_of(name), []
    if architecture in PAIRED_ROTARY and role in ("attn_q", "attn_k"):
        steps.append(rotary_pairs(head_size(config)))
    if architecture in OFFSET_NORMS and role.endswith("norm") and role != "ssm_norm" and name.endswith(".weight"):
        steps.append(OFFSET)
    if role == "ssm_a":
        steps.append(DECAY)
    if architecture in ("qwen35", "qwen35moe"):
        steps += value_heads(role, config)
    if architecture == "gpt2" and re.search(r"(attn_qkv|attn_output|ffn_up|ffn_down)\.weight", name):
        steps.append(TRANSPOSE)
    return steps


def usual_steps(name: str, size: int | None) -> list[Step]:
    """Those that some architecture has for this tensor, given the size of a head."""
    role = role_of(name)
    if role in ("attn_q", "attn_k", "attn_v", "attn_q_norm", "attn_k_norm") and size:
        return [rotary_pairs(size), OFFSET, TRANSPOSE]
    return [DECAY] if role == "ssm_a" else [OFFSET] if "norm" in role else [TRANSPOSE]
