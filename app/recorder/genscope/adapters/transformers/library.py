"""The adapter itself."""

import copy
import re
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from ...observe import anatomy
from ...observe.inputs import Call
from ...observe.library import CacheView, Library
from ...observe.masks import MaskReader, VisibleKeys
from ...observe.taps import Arguments
from ...records.session import LayerInfo, ModelInfo
from . import caches, config, masks
from .tokens import TokenPieces

# What a cache-free pass makes for itself, or has no need of.
REPLAYED = re.compile(
    r"(attention_mask|position_ids|cache_position|labels|logits_to_keep|num_items_in_batch"
    r"|cu_seq_lens_[qk]|(write|read)_index|logits_indices|block_table|logits_processor_args)\b"
)


def implementation_of(stack: nn.Module) -> str:
    """Continuous batching marks the name of the one that it wraps."""
    return str(stack.config._attn_implementation).removeprefix("paged|").removesuffix("_paged")  # type: ignore[union-attr]


def has_config(module: nn.Module) -> bool:
    settings = vars(module).get("config")
    return hasattr(settings, "model_type") and hasattr(settings, "_attn_implementation")


def is_stock(module: nn.Module) -> bool:
    return type(module).__module__.startswith("transformers.")


class Transformers(Library):
    is_regular = True

    @staticmethod
    def has(module: nn.Module) -> bool:
        return is_stock(module) or has_config(module)

    def is_input(self, path: str, tensor: Tensor) -> bool:
        return True

    def is_content(self, path: str, tensor: Tensor, rows: int, fed: int) -> bool:
        return REPLAYED.match(path) is None

    def is_decoder(self, stack: nn.Module, generates: bool) -> bool:
        if not has_config(stack) or (is_stock(stack) and not anatomy.names_its_tokens(stack)):
            return False
        if config.bidirectional_setting(stack.config):
            return True
        flags = [vars(part).get(name) for part in stack.modules() for name in ("is_causal", "is_decoder")]
        if any(flag is not None for flag in flags):
            return any(flags)
        is_half = getattr(stack.config, "is_encoder_decoder", False)
        return "use_cache" in anatomy.parameters(stack) or (generates and not is_half)

    def describe(self, info: ModelInfo, stack: nn.Module, owner: nn.Module) -> None:
        config.describe(info, stack, owner)

    def describe_attention(self, info: LayerInfo, stack: nn.Module, index: int, layer: nn.Module) -> None:
        info.mask, info.window = config.attention_kind(stack.config, index, layer)
        info.may_have_window = (info.window is None and not is_stock(stack)) or None
        info.blocks[-1].sizes = config.attention_sizes(stack.config)

    def token_pieces(self, info: ModelInfo) -> Callable[[Iterable[int]], dict[int, bytes]]:
        return TokenPieces(info.path).take

    def needs_mode(self, stack: nn.Module) -> bool | None:
        name = implementation_of(stack)
        return None if name == "eager" or (name == "sdpa" and not is_stock(stack)) else False

    def declares_masks(self, stack: nn.Module) -> bool:
        return implementation_of(stack) != "sdpa"

    def declared_mask(
        self, reader: MaskReader, mixer: nn.Module, arguments: Arguments, fed: int, keys: int, window: int | None
    ) -> VisibleKeys | None:
        return masks.declared_mask(reader, mixer, arguments, fed, keys, window)

    def view_cache(self, arguments: Arguments) -> CacheView | None:
        return caches.view_of(arguments)

    def reason_to_see_ahead(self, calls: tuple[Call, ...]) -> str:
        own = calls[-1]
        if name := config.bidirectional_setting(own.module.config):
            return f"the config sets {name}"
        mask = own.arguments.get("attention_mask")
        for call in calls[:-1]:
            for name in ("token_type_ids", "mm_token_type_ids"):
                if call.arguments.get(name) is not None and own.arguments.get(name) is None:
                    return f"{name} mark an image or a prefix"
            is_whole = isinstance(mask, dict) or getattr(mask, "ndim", 0) == 4
            if is_whole and is_stock(call.module) and call.arguments.get("attention_mask") is not mask:
                return f"{type(call.module).__name__} built the mask"
        return ""

    def settings_of(self, stack: nn.Module) -> tuple[Any, ...]:
        return config.setting(stack.config, "num_hidden_layers"), implementation_of(stack)

    def prepare_reference(self, parts: list[nn.Module]) -> dict[int, Any]:
        """Drafting by early exit and continuous batching both change the configuration for a while."""
        copies = {}
        for part in filter(has_config, parts):
            if id(part.config) not in copies:
                copies[id(part.config)] = kept = copy.copy(part.config)
                if (name := implementation_of(part)) != str(kept._attn_implementation):  # type: ignore[union-attr]
                    vars(kept)["_attn_implementation_internal"] = name
        return copies

    def reference_arguments(self, module: nn.Module) -> Arguments:
        names = anatomy.parameters(module)
        return {
            name: value
            for name, value in {"use_cache": False, "return_dict": True, "input_ids": None}.items()
            if name in names
        }
