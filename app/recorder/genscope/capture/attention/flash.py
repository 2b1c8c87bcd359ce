"""Reads the arguments of flash attention 2, 3 and 4, and of torch's `varlen_attn`, which has the same scheme."""

import inspect
import itertools
import re
from typing import Any

from torch import Tensor

from ..taps.methods import Arguments, parameters_in
from ..tensors import local
from .call import LayerAttention
from .folding import add_call
from .masks import Reach, from_bottom_right
from .unpadding import Entry, add_padded

KERNEL_NAMES = frozenset(
    "flash_attn_func flash_attn_kvpacked_func flash_attn_qkvpacked_func flash_attn_with_kvcache flash_attn_varlen_func "
    "flash_attn_varlen_kvpacked_func flash_attn_varlen_qkvpacked_func varlen_attn varlen_attn_out".split()
)
OTHER_NAMES = {
    "query": "q",
    "key": "k",
    "value": "v",
    "cu_seq_q": "cu_seqlens_q",
    "cu_seq_k": "cu_seqlens_k",
    "is_causal": "causal",
    "page_table": "block_table",
}
# These say where each sequence lies in the tensors.
LAYOUT_NAMES = (
    "cu_seqlens cu_seqlens_q cu_seqlens_k cu_seqlens_k_new seqused_q seqused_k block_table "
    "cache_seqlens cache_batch_idx cache_leftpad"
).split()
FOLLOWED = {*LAYOUT_NAMES, *"q k v kv qkv k_cache v_cache causal window_size".split()}
# These change the scores in ways that cannot be worked out from the query and the keys.
RESCORING = re.compile(r"q_?v|rotary_(cos|sin)|[qkv]_descale|scales|s_aux|sinks|learnable_sink")
# These have no bearing on which keys a query sees. Any argument that is not listed might have.
HARMLESS = re.compile(
    rf"{RESCORING.pattern}|(softmax_|output_)?scale|dropout_p|softcap|alibi_slopes|deterministic|return_\w+|out"
    r"|(max|min)_(seqlen(_[qk])?|[qk])|num_splits|seqlen_k_per_split|(pack|enable)_gqa|num_heads_q|sm_margin|config"
    r"|(disable_)?scheduler_metadata|fa_version|rotary_(interleaved|seqlens)"
)


class NotFollowed(Exception):
    """With what the kernel was given."""


def numbers(given: Arguments, name: str, count: int) -> list[int] | None:
    """One for each sequence, though the kernel may take one for all."""
    values = given.get(name)
    return None if values is None else values.tolist() if getattr(values, "ndim", 0) else [int(values)] * count


def extents(edges: Tensor | None) -> list[range] | None:
    return None if edges is None else list(itertools.starmap(range, itertools.pairwise(edges.tolist())))


def operands_of(given: Arguments) -> tuple[Any, Any, Any]:
    if (packed := given.get("qkv")) is not None:
        if "num_heads_q" in given and packed.dim() == 4:
            heads = given["num_heads_q"]
            return packed[:, :, :heads], *packed[:, :, heads:].chunk(2, 2)
        return packed.select(-3, 0), packed.select(-3, 1), packed.select(-3, 2)
    if (packed := given.get("kv")) is not None:
        return given["q"], packed.select(-3, 0), packed.select(-3, 1)
    return given["q"], given.get("k_cache", given.get("k")), given.get("v_cache", given.get("v"))


def reach_of(given: Arguments) -> Reach:
    window = given.get("window_size")
    if window is not None and (not isinstance(window, tuple | list) or len(window) != 2):
        raise NotFollowed("a window that is not a pair")
    left, right = (-1 if each is None else int(each) for each in window or (None, None))
    return Reach(left, 0 if given["causal"] else right)


def appended_counts(given: Arguments, count: int) -> list[int]:
    """Of the keys that the kernel itself adds to its cache."""
    if "k_cache" not in given or given.get("k") is None:
        return [0] * count
    return list(map(len, extents(given.get("cu_seqlens_k_new")) or given["k"]))


def entries_of(given: Arguments, query: Tensor, key: Tensor, value: Tensor) -> list[Entry]:
    """The sequences of a call that has lengths."""
    of_queries = extents(given.get("cu_seqlens_q", given.get("cu_seqlens")))
    of_keys = extents(given.get("cu_seqlens_k", given.get("cu_seqlens")))
    queries = list(query) if of_queries is None else [query[each.start : each.stop] for each in of_queries]
    count, table = len(queries), given.get("block_table")
    used = numbers(given, "seqused_q", count) or list(map(len, queries))
    ends = numbers(given, "seqused_k", count) or numbers(given, "cache_seqlens", count)
    ends = ends or (None if of_keys is None else list(map(len, of_keys)))
    rows = numbers(given, "cache_batch_idx", count) or range(count)
    firsts, appended = numbers(given, "cache_leftpad", count) or [0] * count, appended_counts(given, count)
    entries = []
    for index, row in enumerate(rows):
        end = None if ends is None else ends[index] + appended[index]
        # The keys of queries that the kernel leaves out lie after those that it reads.
        room = None if end is None else end + len(queries[index]) - used[index]
        if table is not None:
            pages = table[row, : None if room is None else -(-room // key.shape[1])].long()
            held = [each[pages].flatten(0, 1)[:room] for each in (key, value)]
        elif of_keys is not None:
            held = [each[of_keys[index].start :][:room] for each in (key, value)]
        else:
            held = [each[row, :room] for each in (key, value)]
        read = range(firsts[index], len(held[0]) if end is None else end)
        if read.stop > len(held[0]) or not 0 <= used[index] <= len(queries[index]):
            raise NotFollowed("lengths that run past its tensors")
        entries.append(Entry(queries[index], held[0], held[1], used[index], read))
    return entries


class FlashReader:
    """For one kernel, whose signature tells the arguments that a call leaves out."""

    def __init__(self, kernel_name: str, parameters: dict[str, inspect.Parameter]) -> None:
        self._name = kernel_name
        self._defaults = {
            OTHER_NAMES.get(name, name): each.default
            for name, each in parameters.items()
            if each.default is not each.empty
        }
        if kernel_name.startswith("varlen_attn"):
            self._defaults.setdefault("causal", False)  # its window says that

    @staticmethod
    def of(kernel: Any, name: str) -> "FlashReader | None":
        """None for any other function, and for a wrapper that does not name its arguments."""
        parameters = parameters_in(kernel) if name in KERNEL_NAMES else {}
        return FlashReader(name, parameters) if parameters.keys() & {"q", "query", "qkv"} else None

    def __call__(self, attention: LayerAttention, arguments: Arguments) -> None:
        try:
            self._read(attention, self._with_defaults(arguments))
        except NotFollowed as what:
            attention.is_open = False
            attention.remarks.add(
                f"{self._name} was given {what}, so genscope did not check which keys each query attended to"
            )

    def _with_defaults(self, arguments: Arguments) -> Arguments:
        given = dict(self._defaults)
        for own_name, value in arguments.items():
            name = OTHER_NAMES.get(own_name, own_name)
            is_unset = value is None or (isinstance(value, int | float) and value == self._defaults.get(name, 0))
            if not (is_unset or name in FOLLOWED or HARMLESS.fullmatch(name)):
                raise NotFollowed(f"`{own_name}`")
            given[name] = value
        if "causal" not in given:
            raise NotFollowed("no `causal`")
        return given

    def _read(self, attention: LayerAttention, given: Arguments) -> None:
        operands, reach = operands_of(given), reach_of(given)
        if not all(isinstance(each, Tensor) for each in operands):
            raise NotFollowed("no query or no keys")
        query, key, value = map(local, operands)
        if given.get("rotary_cos") is not None:
            attention.wants_query, attention.parts = False, None  # the query has yet to be turned
        if attention.keep is not None and any(given[name] is not None for name in filter(RESCORING.fullmatch, given)):
            attention.keep = None
        if not any(given.get(name) is not None for name in LAYOUT_NAMES):
            sizes = query.shape[1], key.shape[1]
            visible = attention.masks.once((sizes, reach), None, lambda: from_bottom_right(*sizes, reach))
            add_call(attention, query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), visible, given)
            return
        if attention.is_cross and key.dim() == 3:
            raise NotFollowed("an encoder's output without its padding")
        if attention.parts is None and attention.keep is None:
            query, key, value = query[..., :1, :], key[..., :1, :], value[..., :1, :]  # only the first head is read
        entries = entries_of(given, query, key, value)
        is_by_row = len(entries) == attention.rows and not attention.calls
        lacks_queries = is_by_row and any(len(each.query) < attention.fed for each in entries)
        if is_by_row and (lacks_queries or key.dim() == 3) and add_padded(attention, entries, reach, given):
            return
        if lacks_queries:
            raise NotFollowed("an unpadded batch with no mask to show where the padding was")
        for entry in entries:
            query, key, value = (each[None].transpose(1, 2) for each in (entry.query, entry.key, entry.value))
            add_call(attention, query, key, value, entry.visible(reach), given)
