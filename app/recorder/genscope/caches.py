"""Reads the caches of transformers 4.57 and 5, without importing either."""

import functools
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .taps import Arguments
from .tensors import byte_count, digest_sums, dtype_name, format_digests, local, tensors_in
from .writer import Info

MOST_BANDS = 64
SAMPLED_COLUMNS = 8


@functools.cache
def is_cache_name(name: str) -> bool:
    named = re.search(r"cache|past|mems|memory|(^|_)kvs?($|_)|^states?$", name)
    return named is not None and re.search("position|len|use_|mask", name) is None


def cache_among(arguments: Arguments) -> Any:
    found = [
        value
        for name, value in arguments.items()
        if value is not None and is_cache_name(name) and not isinstance(value, int | str)
    ]
    return next((cache for cache in found if CacheView.of(cache)), found[0]) if found else None


@dataclass
class KeySample:
    """A few values of each key that one layer holds: enough to tell rows and slots apart."""

    layer: int
    first: int  # the slot of the oldest key
    values: Tensor  # [rows, slots, columns]

    @staticmethod
    def of(layer: int, keys: Tensor, length: int) -> "KeySample":
        held = min(length, keys.shape[2])
        return KeySample(layer, length - held, local(keys)[:, 0, :held, :SAMPLED_COLUMNS].nan_to_num())


@dataclass
class State:
    recurrent: list[Tensor]
    convolution: list[Tensor]

    def digests(self, rows: int) -> list[str]:
        total = torch.zeros(rows, dtype=torch.int64, device="cpu")
        for part in (*self.recurrent, *self.convolution):
            total += digest_sums(part.flatten(1)).cpu()
        return format_digests(total)

    def main(self) -> Tensor | None:
        return next(iter(self.recurrent or self.convolution), None)

    def describe(self, before: Tensor | None) -> Info:
        after = self.main()
        if after is None:
            return {}
        change = after.float() if before is None or before.shape != after.shape else after.float() - before.float()
        return {
            "dtype": dtype_name(after.dtype),
            "shape": after.shape,
            "conv_shape": self.convolution[0].shape if self.convolution else (),
            "norm": head_norms(after.float()),
            "change": head_norms(change),
            "bytes": sum(map(byte_count, (*self.recurrent, *self.convolution))),
        }


def whole_digests(cache: Any, rows: int) -> dict[int, list[str]]:
    """Of recurrent state whose layers cannot be told apart, as if it were all one layer's."""
    parts = [local(tensor) for _, tensor in tensors_in(cache, "") if tensor.dim() > 1 and len(tensor) == rows]
    return {-1: State(parts, []).digests(rows)} if parts else {}


def head_norms(state: Tensor) -> Tensor:
    """[rows, heads]. Where there are channels and no heads, they are summed up in bands."""
    heads = state.shape[1]
    if state.dim() < 4:
        heads = max(bands for bands in range(1, MOST_BANDS + 1) if heads % bands == 0)
    norms: Tensor = torch.linalg.vector_norm(state.reshape(len(state), heads, -1), dim=2)
    return norms


def item(container: Any, index: int) -> Any:
    try:
        return container[index]
    except (LookupError, TypeError):
        return None


class CacheView:
    """A cache with an entry for each layer in `layers`, or with a list for each kind of tensor."""

    def __init__(self, cache: Any) -> None:
        self.cache = cache
        self._lists: dict[str, Any] = vars(cache)

    @staticmethod
    def of(cache: Any) -> "CacheView | None":
        cache = getattr(cache, "self_attention_cache", cache)
        own = getattr(cache, "__dict__", {})
        return CacheView(cache) if any(name in own for name in ("layers", "key_cache", "ssm_states")) else None

    def _entry(self, index: int) -> Any:
        return None if "key_cache" in self._lists else item(self._lists.get("layers"), index)

    def keys_and_values(self, index: int) -> tuple[Tensor, Tensor] | None:
        entry = self._entry(index)
        if entry is None:
            keys, values = item(self._lists.get("key_cache"), index), item(self._lists.get("value_cache"), index)
        else:
            keys, values = getattr(entry, "keys", None), getattr(entry, "values", None)
        return (keys, values) if isinstance(keys, Tensor) and keys.dim() == 4 and isinstance(values, Tensor) else None

    def length(self, index: int) -> int:
        entry = self._entry(index)
        if hasattr(entry, "get_seq_length"):
            return int(entry.get_seq_length())
        held = self.keys_and_values(index)
        return 0 if held is None else held[0].shape[2]

    def _indices(self) -> range:
        return range(len(self._lists.get("key_cache") or self._lists.get("layers") or ()))

    def past(self) -> int:
        return next(filter(None, map(self.length, self._indices())), 0)

    def sample(self) -> KeySample | None:
        """Of the deepest layer, whose keys depend most on what came before them."""
        for index in reversed(self._indices()):
            held = self.keys_and_values(index)
            if held is not None and held[0].numel() and (length := self.length(index)):
                return KeySample.of(index, held[0], length)
        return None

    def describe(self, index: int) -> Info:
        entry = self._entry(index)
        capacity = getattr(entry, "max_cache_len", None)
        kind = "ring" if getattr(entry, "is_sliding", False) else "dynamic" if capacity is None else "static"
        info: Info = {"kind": kind}
        if kind == "static":
            info["capacity"] = capacity
        if (held := self.keys_and_values(index)) is not None:
            keys, values = held
            info.update(dtype=dtype_name(keys.dtype), shape=keys.shape, bytes=byte_count(keys) + byte_count(values))
        return info

    def has_state(self, index: int) -> bool:
        """False if the model will start from nothing, whatever the tensors hold."""
        flag = getattr(self._entry(index), "has_previous_state", self._lists.get("has_previous_state", True))
        return any(flag.values()) if isinstance(flag, dict) else bool(flag)

    def state(self, index: int, rows: int) -> State:
        entry = self._entry(index)

        def parts(*names: str) -> list[Tensor]:
            places = [getattr(entry, name, None) for name in names] + [item(self._lists.get(n), index) for n in names]
            found = (local(tensor) for _, tensor in tensors_in(places, ""))
            return [tensor for tensor in found if tensor.dim() > 1 and len(tensor) == rows and tensor.numel()]

        windows = parts("conv_states", "conv_cache")
        # While a draft may yet be cropped, the cache keeps more columns than the convolution reads.
        kernels = getattr(entry, "conv_kernel_size", None)
        if isinstance(kernels, dict):
            sizes = [size for size in kernels.values() if size]
            windows = [window[..., -size:] for window, size in zip(windows, sizes, strict=False)]
        return State(parts("recurrent_states", "ssm_states", "linear_cache"), windows)
