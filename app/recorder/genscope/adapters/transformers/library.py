"""The adapter itself."""

import copy
import itertools
import json
import re
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from ...base.errors import attempt
from ...capture.attention.masks import MaskReader, VisibleKeys
from ...capture.model import anatomy
from ...capture.model.inputs import Call, is_cache_name, is_slight
from ...capture.model.library import CacheView, Library, WholeCall, flat_settings
from ...capture.taps.methods import Arguments
from ...records.schema import LayerInfo, ModelContents, ModelInfo, RequestAttachment
from .. import peft
from . import caches, config, masks
from .asked import attachments_of, has_encoder
from .tokens import LAST_USE, TokenPieces, stages_of, tokenizer_for

# What a cache-free pass makes for itself, or has no need of.
REPLAYED = re.compile(
    r"(attention_mask|position_ids|cache_position|labels|logits_to_keep|num_items_in_batch"
    r"|cu_seq_lens_[qk]|(write|read)_index|logits_indices|block_table|logits_processor_args)\b"
)
OF_ONE_CALL = re.compile(
    r"use_cache|return_dict|output_|.*logits_to_keep|max_(length|seqlen)|num_items|.*cache|past|args\["
)
UNKNOWN_BATCHING = "continuous batching was recorded without its requests and blocks, so slot ownership was not checked"

NO_CONTENT = re.compile(
    r"(decoder_|negative_)|.*(rope_deltas|_config$|_criteria$|_processor$|token_id$|_tokens$|_ids_to)"
)


def implementation_of(stack: nn.Module) -> str:
    """Continuous batching marks the name of the one that it wraps."""
    return str(stack.config._attn_implementation).removeprefix("paged|").removesuffix("_paged")  # type: ignore[union-attr]


def has_config(module: nn.Module) -> bool:
    settings = vars(module).get("config")
    return hasattr(settings, "model_type") and hasattr(settings, "_attn_implementation")


def is_stock(module: nn.Module) -> bool:
    return type(module).__module__.startswith("transformers.")


def parameters_behind(module: nn.Module) -> dict[str, Any]:
    """A wrapper that takes only `*args` and `**kwargs` hands them to the model in it."""
    found = map(anatomy.parameters, itertools.chain([module], filter(Transformers.has, module.modules())))
    return next((each for each in found if any(one.kind is one.POSITIONAL_OR_KEYWORD for one in each.values())), {})


class Transformers(Library):
    has_known_layers = has_explicit_cache = has_standard_arguments = True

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
            # One that is given its whole mask has no causal part, but it has a cache.
            is_masked = generates and "use_cache" in anatomy.parameters(stack) and set(flags[1::2]) == {None}
            return any(flags) or is_masked
        is_half = getattr(stack.config, "is_encoder_decoder", False)
        return "use_cache" in anatomy.parameters(stack) or (generates and not is_half)

    def describe(self, info: ModelInfo, stack: nn.Module, owner: nn.Module) -> None:
        config.describe(info, stack, owner)

    def describe_contents(self, contents: ModelContents, owner: nn.Module) -> None:
        if (holder := next(filter(has_config, owner.modules()), None)) is not None:
            contents.config = flat_settings(attempt(lambda: holder.config.to_dict()) or {})  # type: ignore[union-attr,operator]
            contents.config["attn_implementation"] = json.dumps(implementation_of(holder))
        if (used := LAST_USE.tokenizer()) is not None:
            contents.tokenizer = attempt(lambda: stages_of(used)) or {}
            contents.chat_template = template if isinstance(template := vars(used).get("chat_template"), str) else ""

    def describe_attention(self, info: LayerInfo, stack: nn.Module, index: int, layer: nn.Module) -> None:
        info.mask, info.window = config.attention_kind(stack.config, index, layer)
        info.chunk = config.setting(stack.config, "attention_chunk_size") if info.mask == "chunked_attention" else None
        info.may_have_window = info.window is None and not is_stock(stack)
        info.blocks[-1].sizes = config.attention_sizes(stack.config)

    def token_pieces(self, info: ModelInfo) -> Callable[[Iterable[int]], dict[int, bytes]]:
        return TokenPieces(tokenizer_for(info)).take

    def needs_mode(self, stack: nn.Module) -> bool | None:
        name = implementation_of(stack)
        return None if name == "eager" or (name == "sdpa" and not is_stock(stack)) else False

    def declares_masks(self, stack: nn.Module) -> bool:
        return implementation_of(stack) != "sdpa"

    def kernel_homes(self, mixer: nn.Module) -> list[dict[str, Any]]:
        return masks.kernel_homes(mixer)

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

    def remark_on(self, call: Call) -> str:
        return UNKNOWN_BATCHING if "write_index" in call.arguments else ""

    def adapters_of(self, module: nn.Module) -> list[RequestAttachment]:
        return peft.adapters_of(peft.wrapper_of(module))

    def media_of(self, call: Call) -> list[RequestAttachment]:
        return [each for each in attachments_of(call) if each.kind]

    def configured_frequencies(self, module: nn.Module, name: str) -> Tensor | None:
        settings, kind = vars(module).get("config"), str(vars(module).get("rope_type"))
        stock = next((base for base in type(module).__mro__ if base.__module__.startswith("transformers.")), None)
        if stock is None or settings is None or re.search("dynamic|longrope", kind):
            return None
        fresh = attempt(lambda: getattr(stock(config=settings), name))
        return fresh if isinstance(fresh, Tensor) and not fresh.is_meta else None

    def pad_of(self, module: nn.Module) -> int | None:
        pad, eos = (getattr(getattr(module, "config", None), f"{name}_token_id", None) for name in ("pad", "eos"))
        return pad if type(pad) is int and pad not in (eos if isinstance(eos, list) else [eos]) else None

    def whole_call(self, call: Call, info: ModelInfo) -> WholeCall | None:
        module, given = peft.wrapper_of(call.module), dict(call.arguments)
        takes = parameters_behind(call.module)
        if "inputs" not in takes and "inputs" in given:
            given[getattr(call.module, "main_input_name", "input_ids")] = given.pop("inputs")
        is_encoded = has_encoder(module) and "decoder_input_ids" in takes
        ids, mask = (None, None) if is_encoded else (given.pop("input_ids", None), given.pop("attention_mask", None))
        is_fitting = (
            isinstance(ids, Tensor) and ids.dim() == 2 and (mask is None or getattr(mask, "shape", 0) == ids.shape)
        )
        if not is_encoded and (not is_fitting or call.embeddings is not None):
            return None
        kept = {
            name: value
            for name, value in given.items()
            if (isinstance(value, Tensor) or (name in takes and value is not None and not isinstance(value, bool)))
            and not is_cache_name(name)
            and not NO_CONTENT.match(name)
            and (REPLAYED.match(name) is None or name == "attention_mask")
        }
        learned = [each for each in peft.adapters_of(module) if each.shape]
        prefix = sum(each.shape[0] for each in learned if each.kind == "prefix")
        is_plain = not (
            learned or is_encoded or any(not isinstance(value, int | float | str) for value in kept.values())
        )
        takes_positions = "position_ids" in takes and info.position_axes == 1
        name = "decoder_input_ids" if is_encoded else "input_ids"
        return WholeCall(module, name, ids, mask, kept | {"use_cache": False}, takes_positions, prefix, is_plain)

    def settings_of(self, stack: nn.Module) -> tuple[Any, ...]:
        fractions = [each for each in vars(stack.config).values() if type(each) is float and each == each]
        return config.setting(stack.config, "num_hidden_layers"), implementation_of(stack), fractions

    def code_of(self, stack: nn.Module) -> list[Any]:
        return [masks.registered_as(implementation_of(stack))]

    def is_carried(self, name: str, value: Any) -> bool:
        return value is not None and is_slight(value) and not isinstance(value, Tensor) and not OF_ONE_CALL.match(name)

    def for_whole_row(self, name: str, value: Any, later: int) -> Any:
        return peft.for_whole_row(name, value, later)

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


LIBRARY = Transformers()
