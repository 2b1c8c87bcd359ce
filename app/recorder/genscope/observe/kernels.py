"""Reads the arguments of the functions that compute attention whole: SDPA, flash attention and flex attention."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from .attention import WATCHED, LayerAttention
from .effects import CURRENT, stand_ins
from .masks import from_bottom_right, read_flex, within
from .taps import Arguments, by_name, positional_names

SDPA_NAMES = ["query", "key", "value", "attn_mask", "dropout_p", "is_causal"]
FLASH_MODULES = ("flash_attn", "flash_attn.flash_attn_interface", "flash_attn_interface")


def read_sdpa(attention: LayerAttention, given: Arguments) -> None:
    query, key, value = given["query"], given["key"], given["value"]
    mask, is_causal = given.get("attn_mask"), bool(given.get("is_causal"))
    if query.dim() != 4 or key.dim() != 4:
        sizes = query.shape[-2], len(query)
        if mask is not None and mask.dim() == query.dim() == 3 and len(mask) > 1:
            mask = attention.canonical(mask, *sizes)
        query, key, value = (attention.canonical(each, *sizes) for each in (query, key, value))
    stored = attention.stored
    if stored is not None and is_causal and mask is None and stored[0].shape[2] > key.shape[2]:
        key, value = stored  # those that were cut off before the call were there, and were not seen
    attention.add(query, key, value, attention.masks.of_sdpa(mask, query.shape[2], key.shape[2], is_causal), given)


def read_flex_call(attention: LayerAttention, given: Arguments) -> None:
    query, key, value, blocks = given["query"], given["key"], given["value"], given.get("block_mask")
    mask_mod = None if blocks is None else blocks[-1] if isinstance(blocks, tuple) else blocks.mask_mod
    score_mod, sizes = given.get("score_mod"), (len(query), query.shape[2], key.shape[2])
    read = functools.partial(read_flex, mask_mod, score_mod, *sizes, query.device)
    visible = attention.masks.once((id(mask_mod), id(score_mod), sizes), (mask_mod, score_mod), read)
    attention.add(query, key, value, visible, given)


def add_flash(
    attention: LayerAttention, given: Arguments, query: Tensor, key: Tensor, value: Tensor, first: int = 0
) -> None:
    """The tensors are [batch, length, heads, width]. Keys before `first` are padding."""
    left, right = given.get("window_size") or (-1, -1)
    visible = from_bottom_right(query.shape[1], key.shape[1], left, 0 if given.get("causal") else right)
    if first:
        visible.runs = [within(runs, first, visible.keys) for runs in visible.runs]
    attention.add(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), visible, given)


def pages_of(cache: Tensor, blocks: Tensor, length: int) -> Tensor:
    return cache[:, :, :1][blocks[: -(-length // cache.shape[1])].long()].flatten(0, 1)[None, :length]


def read_flash(attention: LayerAttention, given: Arguments) -> None:
    add_flash(attention, given, given["q"], given["k"], given["v"])


def read_flash_varlen(attention: LayerAttention, given: Arguments) -> None:
    queries, keys, table = given["cu_seqlens_q"].tolist(), given["cu_seqlens_k"].tolist(), given.get("block_table")
    if queries[-1] != attention.missing:
        return  # the padding was taken out, so which positions these are cannot be told
    for entry in range(len(queries) - 1):
        begin, end = keys[entry : entry + 2]
        held = [
            each[None, begin:end] if table is None else pages_of(each, table[entry], end - begin)
            for each in (given["k"], given["v"])
        ]
        add_flash(attention, given, given["q"][None, queries[entry] : queries[entry + 1]], held[0], held[1])


def read_flash_with_cache(attention: LayerAttention, given: Arguments) -> None:
    query, caches, table = given["q"], (given["k_cache"], given["v_cache"]), given.get("block_table")

    def entry_of(name: str, entry: int, default: int) -> int:
        values = given.get(name)
        return default if values is None else int(values[entry] if isinstance(values, Tensor) else values)

    appended = 0 if given.get("k") is None else given["k"].shape[1]
    for entry in range(len(query)):
        length, row = (
            entry_of("cache_seqlens", entry, caches[0].shape[1]) + appended,
            entry_of("cache_batch_idx", entry, entry),
        )
        held = [each[None, row, :length] if table is None else pages_of(each, table[entry], length) for each in caches]
        add_flash(attention, given, query[None, entry], held[0], held[1], entry_of("cache_leftpad", entry, 0))


Reader = Callable[[LayerAttention, Arguments], None]
READERS: dict[str, Reader] = {
    "scaled_dot_product_attention": read_sdpa,
    "flex_attention": read_flex_call,
    "flash_attn_func": read_flash,
    "flash_attn_varlen_func": read_flash_varlen,
    "flash_attn_with_kvcache": read_flash_with_cache,
}


def watched(kernel: Any, read: Reader) -> Callable[..., Any]:
    names = SDPA_NAMES if read is read_sdpa else positional_names(kernel)
    writes_cache = read is read_flash_with_cache

    @functools.wraps(kernel)
    def call(*args: Any, **kwargs: Any) -> Any:
        attention = WATCHED.attention
        if (kwargs.get("dropout_p") or len(args) > 4) and (effects := CURRENT.effects) is not None:
            effects.meet_dropout(by_name(names, args, kwargs).get("dropout_p"), in_kernel=True)
        for noted in WATCHED.noted if attention is None or not attention.is_cross else ():
            noted.append((read, names, args, kwargs))
        if attention is None or not (readers := [each for each in WATCHED.all() if each.is_open]):
            return kernel(*args, **kwargs)
        try:
            WATCHED.attention = None  # what a kernel does inside is not a second attention
            result = kernel(*args, **kwargs) if writes_cache else None
            for each in readers:
                each.was_patched = True
                with each.remarks:
                    read(each, by_name(names, args, kwargs))
            return result if writes_cache else kernel(*args, **kwargs)
        finally:
            WATCHED.attention = attention

    vars(call)["is_watched"] = True
    return call


class Kernels:
    """Replaces those functions under every name that a model's code has for them, while some thread is in a step."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._users: set[int] = set()
        self._hiding, self._recordings = set[object](), set[object]()
        self._places: dict[tuple[int, str], tuple[dict[str, Any], str, Any, Any]] = {}

    def search(self, parts: Iterable[nn.Module]) -> None:
        modules = {type(part).__module__ for part in parts}
        spaces = [vars(sys.modules[name]) for name in (*modules, *FLASH_MODULES) if name in sys.modules]
        with self._lock:
            for space in (vars(nn.functional), *spaces):
                for name, value in list(space.items()):
                    is_function = callable(value) and not isinstance(value, type | nn.Module)
                    read = READERS.get(getattr(value, "__name__", "")) if is_function else None
                    is_torchs = read is not read_sdpa or type(value).__name__ == "builtin_function_or_method"
                    if read is not None and is_torchs and not hasattr(value, "is_watched"):
                        self._places[id(space), name] = space, name, value, watched(value, read)
            for home, name, value, watch in stand_ins():
                for space in (home, *spaces):
                    if (id(space), name) not in self._places and space.get(name) is value:
                        self._places[id(space), name] = space, name, value, watch(value)

    def _update(self) -> None:
        is_on = bool(self._users) and not self._hiding
        for space, name, kernel, stand_in in self._places.values():
            if space.get(name) is (kernel if is_on else stand_in):
                space[name] = stand_in if is_on else kernel

    def enter(self) -> None:
        with self._lock:
            self._users.add(threading.get_ident())
            self._update()

    def leave(self) -> None:
        with self._lock:
            self._users.discard(threading.get_ident())
            self._update()

    @contextlib.contextmanager
    def hidden(self) -> Iterator[None]:
        token = object()
        try:
            with self._lock:
                self._hiding.add(token)
                self._update()
            yield
        finally:
            with self._lock:
                self._hiding.discard(token)
                self._update()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """The last recording to end puts all back, though a thread may still be in a step."""
        token = object()
        try:
            self._recordings.add(token)
            yield
        finally:
            with self._lock:
                self._recordings.discard(token)
                self._users = self._users - {threading.get_ident()} if self._recordings else set()
                self._update()
                self._places = self._places if self._recordings else {}

    def after_fork(self) -> None:
        self._lock, self._users = threading.RLock(), self._users & {threading.get_ident()}


KERNELS = Kernels()  # one for all recordings, since they replace the same names
os.register_at_fork(after_in_child=KERNELS.after_fork)
