"""Reads the lengths, shapes and recurrent states of its caches. Which keys they hold is seen in attention itself."""

from typing import Any

from torch import Tensor

from ...capture.model.inputs import is_cache_name
from ...capture.model.states import State
from ...capture.readback import Count, count_of
from ...capture.taps.methods import Arguments
from ...capture.tensors import byte_count, dtype_name, local, tensors_in
from ...records.schema import KvRecord


def item(container: Any, index: int) -> Any:
    try:
        return container[index]
    except (LookupError, TypeError):
        return None


def view_of(arguments: Arguments) -> "Cache | None":
    for name, cache in arguments.items():
        if cache is not None and is_cache_name(name):
            cache = getattr(cache, "self_attention_cache", cache)
            own = getattr(cache, "__dict__", {})
            if "num_blocks" in own:
                continue  # a pool of pages, which has no one length
            if "key_cache" in own or "ssm_states" in own:
                return ListCache(cache, arguments.get("cache_position"))
            if "layers" in own:
                return Cache(cache)
    return None


class Cache:
    """One with an entry for each layer."""

    def __init__(self, cache: Any) -> None:
        self.cache = cache
        self._fields: dict[str, Any] = vars(cache)

    def _entry(self, index: int) -> Any:
        return item(self._fields["layers"], index)

    def tensors(self, index: int) -> tuple[Any, Any]:
        entry = self._entry(index)
        return getattr(entry, "keys", None), getattr(entry, "values", None)

    def _count(self) -> int:
        return len(self._fields["layers"])

    def length(self, index: int, is_written: bool) -> Count:
        entry = self._entry(index)
        return count_of(entry.get_seq_length()) if hasattr(entry, "get_seq_length") else 0

    def counts_layers(self) -> bool:
        return True

    def pasts(self) -> list[Count]:
        lengths = []
        for index in range(self._count()):
            lengths.append(length := self.length(index, False))
            if isinstance(length, int) and length:
                break
        return lengths

    def _layout(self, index: int) -> tuple[bool, int | None]:
        """Whether it slides, and else its capacity."""
        entry = self._entry(index)
        return getattr(entry, "is_sliding", False), getattr(entry, "max_cache_len", None)

    def describe(self, index: int, record: KvRecord) -> None:
        slides, capacity = self._layout(index)
        if slides:
            record.kind = "ring"
        elif capacity is not None:
            record.kind, record.capacity = "static", capacity
        keys, values = self.tensors(index)
        if isinstance(keys, Tensor) and keys.dim() == 4 and isinstance(values, Tensor):
            record.dtype, record.shape, record.bytes = (
                dtype_name(keys.dtype),
                keys.shape,
                byte_count(keys) + byte_count(values),
            )

    def has_state(self, index: int) -> bool:
        flag = getattr(self._entry(index), "has_previous_state", self._fields.get("has_previous_state", True))
        return any(flag.values()) if isinstance(flag, dict) else bool(flag)

    def state(self, index: int, rows: int) -> State:
        entry = self._entry(index)

        def parts(*names: str) -> list[Tensor]:
            places = [getattr(entry, name, None) for name in names] + [item(self._fields.get(n), index) for n in names]
            found = [local(tensor) for _, tensor in tensors_in(places, "")]
            return [tensor for tensor in found if tensor.dim() > 1 and len(tensor) == rows and tensor.numel()]

        windows = parts("conv_states", "conv_cache")
        # While a draft may yet be cropped, the cache keeps more columns than the convolution reads.
        kernels = getattr(entry, "conv_kernel_size", None)
        if isinstance(kernels, dict):
            sizes = [size for size in kernels.values() if size]
            windows = [window[..., -size:] for window, size in zip(windows, sizes, strict=False)]
        return State(parts("recurrent_states", "ssm_states", "linear_cache"), windows)


class ListCache(Cache):
    """An older one, with a list for each kind of tensor. Those of a fixed size do not count what they hold."""

    def __init__(self, cache: Any, slots: Tensor | None) -> None:
        super().__init__(cache)
        self._capacity: int | None = self._fields.get("max_cache_len") or self._fields.get("_max_cache_len")
        self._slots = slots.tolist() if self._capacity and slots is not None and slots.numel() else None

    def _entry(self, index: int) -> Any:
        return None

    def tensors(self, index: int) -> tuple[Any, Any]:
        return item(self._fields.get("key_cache"), index), item(self._fields.get("value_cache"), index)

    def _count(self) -> int:
        return len(self._fields.get("key_cache", ()))

    def length(self, index: int, is_written: bool) -> Count:
        if self._slots is not None:
            return int(self._slots[0]) + (len(self._slots) if is_written else 0)
        keys = self.tensors(index)[0]
        if self._capacity or "_quantized_key_cache" in self._fields:
            # These count for all their layers at once, which holds only between steps.
            return int(self.cache.get_seq_length()) if index < self._count() else 0
        return keys.shape[2] if isinstance(keys, Tensor) and keys.dim() == 4 else 0

    def counts_layers(self) -> bool:
        return self._slots is not None or not (
            self._capacity or self._fields.keys() & {"_quantized_key_cache", "window_length"}
        )

    def _layout(self, index: int) -> tuple[bool, int | None]:
        keys = self.tensors(index)[0]
        slides = "Sliding" in type(self.cache).__name__ or bool(item(self._fields.get("is_sliding"), index))
        return slides or (bool(self._capacity) and keys is not None and keys.shape[2] != self._capacity), self._capacity
