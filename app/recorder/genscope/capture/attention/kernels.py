"""Watches the functions that compute attention whole: SDPA, flex attention and flash attention."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from types import BuiltinFunctionType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from torch import nn

from ..taps.effects import CURRENT, stand_ins
from ..taps.methods import Arguments, by_name, positional_names
from .call import WATCHED, LayerAttention
from .flash import KERNEL_NAMES, FlashReader
from .folding import add_call, folded_heads, unfolded
from .masks import read_flex

SDPA_NAMES = ["query", "key", "value", "attn_mask", "dropout_p", "is_causal"]
FLASH_MODULES = (
    "flash_attn",
    "flash_attn.flash_attn_interface",
    "flash_attn_interface",
    "flash_attn.cute",
    "flash_attn.cute.interface",
    "torch.nn.attention.varlen",
)

Namespace = dict[str, Any]


def read_sdpa(attention: LayerAttention, given: Arguments) -> None:
    query, key, value = given["query"], given["key"], given["value"]
    mask, is_causal = given.get("attn_mask"), bool(given.get("is_causal"))
    if (
        query.dim() == key.dim() == 3
        and attention.row_calls
        and attention.row_calls.holds_one_row(query, attention.rows)
    ):
        query, key, value = query[None], key[None], value[None]
    if query.dim() != 4 or key.dim() != 4:
        # The queries of a flattened batch are as many as its rows, and any other number of them are folded heads.
        sizes = (
            attention.fed if attention.fed == 1 and query.shape[-2] != attention.rows else query.shape[-2],
            len(query),
        )
        if mask is not None and mask.dim() == query.dim() == 3 and len(mask) > 1:
            mask = attention.canonical(mask, *sizes)
        query, key, value = (attention.canonical(each, *sizes) for each in (query, key, value))
    stored = attention.stored
    if stored is not None and is_causal and mask is None and stored[0].shape[2] > key.shape[2]:
        key, value = stored  # those that were cut off before the call were there, and were not seen
    is_shared = not is_causal and (mask is None or mask.shape[-2:-1] in ((), (1,)))
    if (
        attention.fed == 1 < query.shape[2]
        and is_shared
        and folded_heads(attention, query) > 1
        and attention.keep is None
    ):
        query = unfolded(query, 1)  # so its heads need not be compared, for which a GPU would be waited for
    visible = attention.masks.of_sdpa(mask, query.shape[2], key.shape[2], is_causal)
    add_call(attention, query, key, value, visible, given)


def read_flex_call(attention: LayerAttention, given: Arguments) -> None:
    query, key, value, blocks = given["query"], given["key"], given["value"], given.get("block_mask")
    mask_mod = None if blocks is None else blocks[-1] if isinstance(blocks, tuple) else blocks.mask_mod
    score_mod, sizes = given.get("score_mod"), (len(query), query.shape[2], key.shape[2])
    read = functools.partial(read_flex, mask_mod, score_mod, *sizes, query.device)
    visible = attention.masks.once((id(mask_mod), id(score_mod), sizes), (mask_mod, score_mod), read)
    add_call(attention, query, key, value, visible, given)


Reader = Callable[[LayerAttention, Arguments], None]


def reader_of(value: Any) -> Reader | None:
    """None unless it is one of those functions, by whatever name it is kept."""
    if not callable(value) or isinstance(value, type | nn.Module):
        return None
    name = getattr(value, "__name__", None)
    if not isinstance(name, str) or hasattr(value, "is_watched"):
        return None
    if name == "scaled_dot_product_attention":
        return read_sdpa if isinstance(value, BuiltinFunctionType) else None
    return read_flex_call if name == "flex_attention" else FlashReader.of(value, name)


def watched(kernel: Any, read: Reader) -> Callable[..., Any]:
    names = SDPA_NAMES if read is read_sdpa else positional_names(kernel)
    writes_cache = "k_cache" in names

    @functools.wraps(kernel)
    def call(*args: Any, **kwargs: Any) -> Any:
        attention = WATCHED.attention
        if (kwargs.get("dropout_p") or len(args) > 4) and (effects := CURRENT.effects) is not None:
            effects.on_dropout(by_name(names, args, kwargs).get("dropout_p"), in_kernel=True)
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
        self._places: dict[tuple[int, str], tuple[Namespace, str, Any, Any]] = {}

    def search(self, parts: Iterable[nn.Module]) -> None:
        modules = {type(part).__module__ for part in parts}
        spaces = [vars(sys.modules[name]) for name in (*modules, *FLASH_MODULES) if name in sys.modules]
        with self._lock:
            self.search_in([vars(nn.functional), *spaces])
            for home, name, value, watch in stand_ins():
                for space in (home, *spaces):
                    if (id(space), name) not in self._places and space.get(name) is value:
                        self._places[id(space), name] = space, name, value, watch(value)

    def search_in(self, spaces: list[Namespace]) -> None:
        """Also in any module or namespace that these hold, such as a kernel from a hub. It may be called in a step."""
        with self._lock:
            for space in spaces:
                for name, value in list(space.items()):
                    if type(value) in (ModuleType, SimpleNamespace):
                        held: Any = vars(value)
                        for inner in held.keys() & KERNEL_NAMES:
                            self._add(held, inner)
                    elif callable(value):
                        self._add(space, name)
            self._update()

    def _add(self, space: Namespace, name: str) -> None:
        value, known = space.get(name), self._places.get((id(space), name))
        if known is not None and (value is known[2] or value is known[3]):
            return
        if (read := reader_of(value)) is not None:
            self._places[id(space), name] = space, name, value, watched(value, read)
        elif type(value) is FunctionType and "is_watched" in vars(value):
            # It was imported during a step, and is put back here too.
            for _, _, kernel, stand_in in list(self._places.values()):
                if value is stand_in:
                    self._places[id(space), name] = space, name, kernel, stand_in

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
