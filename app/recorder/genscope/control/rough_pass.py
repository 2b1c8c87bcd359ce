"""Makes a model round as llama.cpp does, to measure how far that alone moves its results."""

import functools
import json
import re
from typing import Any

import torch
from torch import Tensor, nn

# Each is one bit coarser than ggml's, which also rounds while it adds up.
MANTISSAS = {"float16": 9, "bfloat16": 6}
ACTIVATION_LEVELS = 63
MAKES_CACHE = {kind: re.compile(rf"({kind}_proj|qkv\w*|c_attn|query_key_value)$") for kind in "kv"}
HAS_LONG_BLOCKS = re.compile(r"_K|iq(?!4_nl)|tq")  # of 256 values, and not of 32


def to_float(values: Tensor, bits: int) -> Tensor:
    mantissa, exponent = torch.frexp(values)
    return torch.ldexp((mantissa * 2 ** (bits + 1)).round() / 2 ** (bits + 1), exponent).to(values.dtype)


def to_integers(values: Tensor, levels: int, block: int) -> Tensor:
    """Each block has a scale of its own."""
    size = next((each for each in (block, 32) if values.shape[-1] % each == 0), values.shape[-1])
    blocks = torch.unflatten(values, -1, (-1, size))
    step = blocks.abs().amax(-1, keepdim=True).clamp_min(1e-30) / levels
    return ((blocks / step).round() * step).flatten(-2)


def round_input(dtype: str, block: int, module: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    if not arguments or not isinstance(arguments[0], Tensor) or not arguments[0].is_floating_point():
        return arguments
    values = arguments[0]
    rounded = to_integers(values, ACTIVATION_LEVELS, block) if dtype == "int8" else to_float(values, MANTISSAS[dtype])
    return rounded, *arguments[1:]


def round_output(cache: str, module: nn.Module, arguments: Any, output: Any) -> Any:
    if not isinstance(output, Tensor):
        return output
    if bits := re.match(r"i?q(\d)", cache):
        return to_integers(output, 2 ** (int(bits[1]) - 1) - 1, 32)
    return to_float(output, MANTISSAS["bfloat16" if cache == "bf16" else "float16"])


def roughen(model: nn.Module, dtype: str, config: dict[str, str]) -> None:
    """`config` is that of llama.cpp's trace, which names the types that it used."""
    block = 256 if HAS_LONG_BLOCKS.search(config.get("used.weight_types", "")) else 32
    caches = {kind: json.loads(config.get(f"used.cache_type_{kind}", '"f16"')) for kind in "kv"}
    for name, module in model.named_modules():
        multiplies = any(each.ndim > 1 for each in module.parameters(recurse=False))
        if not multiplies or isinstance(module, nn.Embedding | nn.Conv1d):
            continue
        module.register_forward_pre_hook(functools.partial(round_input, dtype, block))
        for kind in [kind for key, kind in caches.items() if MAKES_CACHE[key].search(name)] or ["f16"]:
            module.register_forward_hook(functools.partial(round_output, kind))
