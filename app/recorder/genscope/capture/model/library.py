"""What an adapter can tell of the models of one library. The defaults are for a model that belongs to none."""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor, nn

from ...records.schema import FULL_ATTENTION, KvRecord, LayerInfo, ModelContents, ModelInfo, RequestAttachment
from ..attention.masks import MaskReader, VisibleKeys
from ..readback import Count
from ..taps.methods import Arguments
from ..tensors import MOST_NESTING
from . import anatomy
from .inputs import Call, tensors_among
from .positions import TENSOR_NAMES
from .states import State

MOST_SETTINGS = 256  # an object with more is a table, such as that of a classifier's labels

ATTENTION_SIZES = {
    "heads": "(n|num)_(attention_|q_|query_)?heads?",
    "kv_heads": "(n|num)_(kv|key_value)_heads?",
    "head_dim": "head_(dim|size)",
}


class CacheView(Protocol):
    """A cache whose layout is known."""

    cache: Any

    def pasts(self) -> list[Count]:
        """The first of these that is not 0 is how many positions it holds."""

    def counts_layers(self) -> bool:
        """Whether each layer has a length of its own."""

    def length(self, index: int, is_written: bool) -> Count: ...

    def describe(self, index: int, record: KvRecord) -> None: ...

    def has_state(self, index: int) -> bool:
        """False if the layer will start from nothing, whatever the tensors hold."""

    def state(self, index: int, rows: int) -> State: ...


@dataclass
class WholeCall:
    """A call that is given a whole prompt with all that goes with it."""

    module: nn.Module
    name: str  # of the argument for the decoder's ids
    ids: Tensor | None  # None if the other arguments are an encoder's, and do not depend on them
    mask: Tensor | None
    arguments: Arguments  # the others
    takes_positions: bool
    prefix: int  # the slots that an adapter fills first
    is_plain: bool  # it holds nothing but the ids


def flat_settings(settings: dict[Any, Any], prefix: str = "") -> dict[str, str]:
    """The plain values, as JSON."""
    found: dict[str, str] = {}
    for name, value in settings.items():
        if isinstance(value, dict) and len(value) <= MOST_SETTINGS and prefix.count(".") < MOST_NESTING:
            found |= flat_settings(value, f"{prefix}{name}.")
        elif all(isinstance(each, int | float | str) for each in (value if type(value) in (list, tuple) else [value])):
            found[f"{prefix}{name}"] = json.dumps(value, ensure_ascii=False)
        elif value is None:
            found[f"{prefix}{name}"] = "null"
    return {name: value for name, value in found.items() if name[:1] != "_" and "._" not in name}


class Library:
    has_known_layers = False  # they are called through `forward` alone, and their names say what they compute
    has_explicit_cache = False  # a model has no cache unless it is given one, which holds its keys in order
    has_standard_arguments = False  # `attention_mask`, `position_ids` and their kin mean what they do in transformers

    def has(self, module: nn.Module) -> bool:
        """Whether that is one of its models."""
        return False

    def is_input(self, path: str, tensor: Tensor) -> bool:
        """Whether a step should leave it as it is. Anything else that is passed in may be a cache by another name."""
        names = (*anatomy.ID_NAMES, *anatomy.EMBEDDING_NAMES, *TENSOR_NAMES)
        return path in names or path.endswith("mask")

    def is_content(self, path: str, tensor: Tensor, rows: int, fed: int) -> bool:
        """Whether it says something of the sequence that the tokens do not, so that a pass without it would differ."""
        if re.search(r"pos|mask|freq|rope|^cos|^sin|^labels$|^targets?$|index|indices|slot|table|[.[]", path):
            return False
        return tensor.dim() > 2 if tensor.is_floating_point() else tensor.shape == (rows, fed)

    def is_decoder(self, stack: nn.Module, generates: bool) -> bool:
        return True

    def describe(self, info: ModelInfo, stack: nn.Module, owner: nn.Module) -> None:
        """Adds what the configuration says."""

    def describe_contents(self, contents: ModelContents, owner: nn.Module) -> None:
        """Adds the configuration and the tokenizer."""
        for name in ("config", "cfg", "args", "params"):
            if hasattr(settings := vars(owner).get(name), "__dict__"):
                contents.config = flat_settings(vars(settings))

    def describe_attention(self, info: LayerInfo, stack: nn.Module, index: int, layer: nn.Module) -> None:
        """A number called a window may count the query's own key or not, or hold for some layers: none is read."""
        spaces = [vars(part) for part in layer.modules()] + [getattr(getattr(stack, "config", None), "__dict__", {})]
        names = [name for space in spaces for name, value in space.items() if isinstance(value, int) and value]
        is_sparse = any(re.search("chunk|sparse|dilat|index_topk", name) for name in names)
        info.mask, info.may_have_window = "sparse_attention" if is_sparse else FULL_ATTENTION, True
        for name, value in [each for space in spaces for each in space.items() if type(each[1]) is int]:
            for size in [size for size, spelling in ATTENTION_SIZES.items() if re.fullmatch(spelling, name)]:
                info.blocks[-1].sizes.setdefault(size, value)

    def token_pieces(self, info: ModelInfo) -> Callable[[Iterable[int]], dict[int, bytes]]:
        return lambda tokens: {}

    def methods_of(self, module: nn.Module) -> list[str]:
        return ["forward"] if self.has_known_layers else anatomy.entry_points(module)

    def needs_mode(self, stack: nn.Module) -> bool | None:
        """Whether its attention is written out as products. None if that has to be found out."""
        return None

    def declares_masks(self, stack: nn.Module) -> bool:
        """Whether `declared_mask` may be needed, for attention that cannot be seen as it is computed."""
        return False

    def kernel_homes(self, mixer: nn.Module) -> list[dict[str, Any]]:
        """The namespaces from which such an attention may take a kernel that can be watched after all."""
        return []

    def declared_mask(
        self, reader: MaskReader, mixer: nn.Module, arguments: Arguments, fed: int, keys: int, window: int | None
    ) -> VisibleKeys | None:
        return None

    def view_cache(self, arguments: Arguments) -> CacheView | None:
        return None

    def reason_to_see_ahead(self, calls: tuple[Call, ...]) -> str:
        """Empty unless the model is built to let some queries see later keys."""
        own = vars(calls[-1].module)
        for name, value in [
            each for key in ("cfg", "config") for each in getattr(own.get(key), "__dict__", {}).items()
        ]:
            if (type(value) is str and value == "bidirectional") or ("bidirectional" in name and value is True):
                return f"the config sets {name}"
        # torch's own encoder is also the usual way to write a decoder.
        for holder in calls[-1].module.children():
            kind = type(holder)
            if (
                kind.__name__.endswith("Encoder")
                and not kind.__module__.startswith("torch")
                and self._is_only(holder, calls[-1].module)
            ):
                return f"its layers are those of an encoder, {kind.__name__}"
        return ""

    @staticmethod
    def _is_only(holder: nn.Module, stack: nn.Module) -> bool:
        """Whether all the stack's attention lies in it."""
        return len(anatomy.mixers(holder)) == len(anatomy.mixers(stack)) > 0

    def remark_on(self, call: Call) -> str:
        """What a step of that call leaves out."""
        return ""

    def adapters_of(self, module: nn.Module) -> list[RequestAttachment]:
        return []

    def media_of(self, call: Call) -> list[RequestAttachment]:
        return []

    def configured_frequencies(self, module: nn.Module, name: str) -> Tensor | None:
        """What a rotary module's table of that name should hold, if the configuration fixes it."""
        return None

    def pad_of(self, module: nn.Module) -> int | None:
        """The token that pads an encoder's input, unless it also ends one."""
        return None

    def whole_call(self, call: Call, info: ModelInfo) -> WholeCall | None:
        """What a pass would need of a call of `forward` or of `generate`. None if it cannot be made again."""
        sources = [
            each
            for name, each in tensors_among(call.arguments)
            if each.dim() == 3 and self.is_content(name, each, 0, 0)
        ]
        if not info.has_encoder or not call.is_forward or call.names[0] is None or len(sources) != 1:
            return None
        (source,) = sources
        # The source, and its mask.
        kept = {
            name: value
            for name, value in call.arguments.items()
            if value is source
            or (
                isinstance(value, Tensor)
                and "mask" in name
                and value.shape[-1:] == source.shape[1:2]
                and len(value) == len(source)
            )
        }
        return WholeCall(call.module, call.names[0], None, None, kept, False, 0, is_plain=False)

    def settings_of(self, stack: nn.Module) -> tuple[Any, ...]:
        """Those that change what the model computes, and that are kept outside its modules."""
        return ()

    def code_of(self, stack: nn.Module) -> list[Any]:
        """The functions that the model finds in a registry, where the program may have put its own."""
        return []

    def is_carried(self, name: str, value: Any) -> bool:
        """Whether a pass takes this argument over from the call that began its sequence."""
        return True

    def prepare_reference(self, parts: list[nn.Module]) -> dict[int, Any]:
        """What to put in place of some objects, by their id, in the copy of a model that runs the reference."""
        return {}

    def for_whole_row(self, name: str, value: Any, later: int) -> Any:
        """What one of the library's hooks gave a row's first step, for a pass with `later` more slots at its end."""
        return value

    def reference_arguments(self, module: nn.Module) -> Arguments:
        return {}
