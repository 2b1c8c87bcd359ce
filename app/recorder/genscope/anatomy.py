"""Finds the parts of a model by their shape, so that no family has to be known by name."""

import functools
import inspect
import re
from collections.abc import Iterator
from typing import Any

from torch import nn

ID_NAMES = ("input_ids", "idx", "in_idx", "ids", "token_ids", "tokens", "x", "input", "inputs")
EMBEDDING_NAMES = ("inputs_embeds", "input_embeds")
POSITION_TABLE = re.compile(r"wpe|(^|_)pos(itions?|itional)?(_|$)")
CROSS_ATTENTION = re.compile(r"cross|encoder_attn|encdec", re.IGNORECASE)
RECURRENT_PARTS = ("A_log", "slope_rate", "time_decay", "rg_lru", "L_cache", "mlstm_backend", "dt_proj_weight")


@functools.cache
def parameters_of(kind: type[nn.Module]) -> tuple[str, ...]:
    try:
        return tuple(inspect.signature(kind.forward).parameters)[1:]
    except (TypeError, ValueError, AttributeError):
        return ()


def parameters(module: nn.Module) -> tuple[str, ...]:
    kind: Any = type(module)
    return parameters_of(kind)


def names_its_tokens(module: nn.Module) -> bool:
    return any(name == "input_ids" or name in EMBEDDING_NAMES for name in parameters(module))


def holds_embedding(module: nn.Module) -> bool:
    return any(isinstance(part, nn.Embedding) for part in module.modules())


def takes_tokens(module: nn.Module, part: nn.Module | None = None) -> bool:
    """A hand-written model may call its ids `x`, and is then known by the embedding table in it, or in `part`."""
    if isinstance(module, nn.Embedding | nn.Sequential):
        return False
    first = next(iter(parameters(module)), None)
    return names_its_tokens(module) or (first in ID_NAMES and holds_embedding(module if part is None else part))


def block_lists(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(child, nn.ModuleList | nn.Sequential):
            if len(child) and all(next(block.children(), None) is not None for block in child):
                yield child
        else:
            yield from block_lists(child)


def layer_list(module: nn.Module) -> nn.Module | None:
    lists = list(block_lists(module))
    named = [each for each in lists if each is getattr(module, "layers", None)]
    return max(named or lists, key=lambda each: sum(weight.numel() for weight in each.parameters()), default=None)


def is_stack(module: nn.Module) -> bool:
    """Whether it is the innermost module that takes tokens and runs a list of layers."""
    if not takes_tokens(module) or layer_list(module) is None:
        return False
    counts = names_its_tokens if names_its_tokens(module) else takes_tokens
    return not any(part is not module and counts(part) and layer_list(part) is not None for part in module.modules())


def bidirectional_setting(config: Any) -> str:
    for name in ("use_bidirectional_attention", "prefix_lm"):
        if getattr(config, name, None):
            return name
    return "is_causal" if getattr(config, "is_causal", None) is False else ""


def is_decoder(stack: nn.Module, generates: bool) -> bool:
    config = getattr(stack, "config", None)
    if not hasattr(config, "model_type") or bidirectional_setting(config):
        return True
    flags = [vars(part).get(name) for part in stack.modules() for name in ("is_causal", "is_decoder")]
    if any(flag is not None for flag in flags):
        return any(flags)
    return "use_cache" in parameters(stack) or (generates and not getattr(config, "is_encoder_decoder", False))


def is_recurrent(module: nn.Module) -> bool:
    return any(hasattr(module, name) for name in RECURRENT_PARTS) and next(module.children(), None) is not None


def is_attention(module: nn.Module) -> bool:
    if "is_causal" in vars(module):
        return True
    named = re.search(r"(Attention|Attn|MHA|MLA)(\d*|Module|Block|Layer)$", type(module).__name__)
    return named is not None and next(module.parameters(), None) is not None


def mixers(module: nn.Module, name: str = "") -> list[tuple[str, str, nn.Module]]:
    """The kind, name and module of each part of a layer that mixes positions."""
    if CROSS_ATTENTION.search(name.rpartition(".")[2] + type(module).__name__):
        return [("cross", name, module)]
    if is_recurrent(module):
        return [("recurrent", name, module)]
    inner = [found for key, child in module.named_children() for found in mixers(child, f"{name}.{key}".lstrip("."))]
    if "is_causal" in vars(module) or (not inner and is_attention(module)):
        return [("attention", name, module)]
    return inner


def outside_layers(stack: nn.Module, layers: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    for key, child in stack.named_children():
        if child is not layers and not re.search("vis(ion|ual)|image|audio", key):
            yield f"{name}{key}", child
            yield from outside_layers(child, layers, f"{name}{key}.")


def is_position_table(name: str, module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding) and POSITION_TABLE.search(name.rpartition(".")[2]) is not None


def is_rotary(module: nn.Module) -> bool:
    return re.search("Rotary|RoPE|Rope", type(module).__name__) is not None


def token_table(stack: nn.Module, layers: nn.Module) -> nn.Module | None:
    try:
        table = stack.get_input_embeddings()  # type: ignore[operator]
    except Exception:
        others = outside_layers(stack, layers)
        tables = (part for name, part in others if isinstance(part, nn.Embedding) and not is_position_table(name, part))
        table = next(tables, None)
    return table if isinstance(table, nn.Module) else None
