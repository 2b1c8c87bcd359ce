"""What a model's configuration says."""

import re
import sys
from typing import Any

from torch import Tensor, nn

from ...base.errors import attempt
from ...capture.model import anatomy
from ...records.schema import FULL_ATTENTION, RECURRENT, SLIDING_ATTENTION, ModelInfo
from .checkpoint import head_record
from .special_tokens import special_tokens
from .tokens import checkpoint_folder, tokenizer_for

WINDOW_NAMES = ("sliding_window", "attention_window_size", "window_size")


def setting(config: Any, *names: str) -> int | None:
    """The first that is a size. Asking for one that varies by layer throws."""
    for name in names:
        value = attempt(lambda: getattr(config, name, None))  # noqa: B023 (it is called at once)
        if type(value) is int and 0 < value < 1 << 31:
            return value
    return None


def bidirectional_setting(config: Any) -> str:
    for name in ("use_bidirectional_attention", "prefix_lm"):
        if getattr(config, name, None):
            return name
    if getattr(config, "attn_type", None) == "bi":
        return "attn_type"
    return "is_causal" if getattr(config, "is_causal", None) is False else ""


def context_of(config: Any) -> int | None:
    length = setting(config, "max_position_embeddings", "n_positions", "max_target_positions", "block_size")
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None)
    if length is None or not isinstance(rope, dict):
        return length
    for scaling in [each for each in rope.values() if isinstance(each, dict)] or [rope]:
        if scaling.get("rope_type", scaling.get("type")) == "dynamic":
            return None
        original = scaling.get("original_max_position_embeddings") or config.max_position_embeddings
        length = max(length, int(original * (scaling.get("factor") or 1)))
    return length


def attention_kind(config: Any, index: int, layer: nn.Module) -> tuple[str, int | None]:
    own = config.per_layer_config[index] if getattr(config, "is_heterogeneous", False) else config
    window = setting(config, *WINDOW_NAMES) or setting(own, *WINDOW_NAMES)
    kinds = getattr(config, "layer_types", None) or getattr(config, "attention_layers", None)
    if not kinds or index >= len(kinds):
        # Before configurations listed their layers' kinds, a layer knew its own.
        flags = [vars(part)["is_sliding"] for part in layer.modules() if "is_sliding" in vars(part)]
        slides = window is not None and getattr(config, "use_sliding_window", True) and all(flags)
        return (SLIDING_ATTENTION, window) if slides else (FULL_ATTENTION, None)
    kind = str(kinds[index])
    if window is not None and re.search("sliding|local", kind):
        return SLIDING_ATTENTION, window
    # The checker asks less of a kind that it does not know, such as chunked or sparse attention.
    return (FULL_ATTENTION if kind in ("attention", "global", "hybrid", RECURRENT) else kind), None


def attention_sizes(config: Any) -> dict[str, int]:
    names = {"heads": "num_attention_heads", "kv_heads": "num_key_value_heads", "head_dim": "head_dim"}
    return {key: size for key, name in names.items() if (size := setting(config, name)) is not None}


def image_marker(owner: nn.Module, config: Any) -> str:
    """The argument from which a model makes the mask that lets an image's tokens see one another."""
    code = vars(sys.modules[type(owner).__module__])
    is_made = code.keys() & {"token_type_ids_mask_function", "get_block_sequence_ids_for_mask"}
    # A family that has the code for it may leave it to each checkpoint.
    if not is_made or getattr(config, "use_bidirectional_attention", False) not in (False, "vision"):
        return ""
    return next((name for name in ("token_type_ids", "mm_token_type_ids") if name in anatomy.parameters(owner)), "")


def describe(info: ModelInfo, stack: nn.Module, owner: nn.Module) -> None:
    config = stack.config
    outer = getattr(owner, "config", config)
    name = str(getattr(outer, "_name_or_path", ""))
    folder = checkpoint_folder(name)
    info.name = (folder.name if folder and folder.name == name.rstrip("/").rpartition("/")[2] else name) or info.name
    info.path, info.family = str(folder or ""), str(getattr(outer, "model_type", info.family))
    info.width, info.context = setting(config, "hidden_size") or info.width, context_of(config)
    eos = getattr(getattr(owner, "generation_config", None) or config, "eos_token_id", None)
    info.eos_ids = [token for token in (eos if isinstance(eos, list) else [eos]) if isinstance(token, int)]
    info.tokens = special_tokens([outer, config, getattr(owner, "generation_config", None)], tokenizer_for(info))
    info.has_encoder = bool(
        getattr(outer, "is_encoder_decoder", False) or getattr(config, "add_cross_attention", False)
    )
    info.image_marker = image_marker(owner, config)
    info.head = attempt(lambda: head_record(owner, folder)) if folder else None
    rotary = [part for part in stack.modules() if anatomy.is_rotary(part)]
    scaling = getattr(config, "rope_scaling", None)
    has_sections = any(hasattr(part, "mrope_section") for part in rotary) or "mrope_section" in (scaling or ())
    info.position_axes = 3 if has_sections else 1
    if setting(config, "rotary_dim"):
        info.positions = "rotary"
    elif not info.positions:
        names = [name for name, _ in (*stack.named_modules(), *stack.named_buffers(), *stack.named_parameters())]
        names += [name for name, value in vars(stack).items() if isinstance(value, Tensor)]
        info.positions = "" if any(re.search(r"pos(?!t)|rope|rotary|freq|wpe", name) for name in names) else "none"
