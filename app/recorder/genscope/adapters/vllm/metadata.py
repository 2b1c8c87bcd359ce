"""Reads what vLLM tells its attention and its recurrent kernels for one step."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...capture.taps.methods import Arguments
from ...capture.tensors import ZERO_DIGEST, digest_sums, format_digests
from ...records.schema import BlockCopy, PagedStates
from ..servers.batch import Attention, Batch
from .describe import index_of, is_recurrent, layers_of
from .limits import is_plain_attention

SAMPLED = 256  # values of each of a state's tensors, which tell it from any other


@dataclass
class Group:
    """Layers that share their blocks and their window. The last one stands for all."""

    layers: list[int]
    name: str
    part: Any
    number: int  # of vLLM's group
    window: int | None


@dataclass
class Groups:
    keys: list[Group]
    states: list[Group]
    unfollowed: list[str]  # the classes of the other parts that use the pool


def window_of(part: Any) -> int | None:
    """The kernel's own setting. As a pair, it counts the keys before the query's."""
    window = getattr(getattr(part, "impl", None), "sliding_window", getattr(part, "sliding_window", None))
    if isinstance(window, tuple | list):
        return int(window[0]) + 1 if window[0] >= 0 else None
    return window if isinstance(window, int) and window > 0 else None


def groups_of(runner: Any) -> Groups:
    (prefix, layers), parts = layers_of(runner), runner.compilation_config.static_forward_context
    found: dict[tuple[int, int | None], Group] = {}
    unfollowed = set()
    for number, group in enumerate(runner.kv_cache_config.kv_cache_groups):
        for name in group.layer_names:
            if (index := index_of(name, prefix)) is None or index >= len(layers) or name not in parts:
                continue
            if is_recurrent(part := parts[name]) or is_plain_attention(part):
                window = window_of(part)
                earlier = found[number, window].layers if (number, window) in found else []
                found[number, window] = Group([*earlier, index], name, part, number, window)
            else:
                unfollowed.add(type(part).__name__)
    states = [each for each in found.values() if is_recurrent(each.part)]
    return Groups([each for each in found.values() if not is_recurrent(each.part)], states, sorted(unfollowed))


def batch_of(given: Any) -> Batch:
    count = given.num_reqs
    starts = given.query_start_loc[: count + 1].tolist()
    fed, lengths = starts[-1], given.seq_lens[:count].tolist()
    pasts = [length - (end - begin) for length, begin, end in zip(lengths, starts, starts[1:], strict=False)]
    return Batch(list(given.req_ids), starts, pasts, given.input_ids[:fed].tolist(), given.positions[:fed].tolist())


def attention_of(runner: Any, group: Group, given: Arguments, metadata: Any, scheduled: Any, batch: Batch) -> Attention:
    """`given` are the arguments of `prepare_attn`, which every backend makes its own metadata from."""
    size, count = runner.block_tables.block_sizes[group.number], len(batch.names)
    copies = [BlockCopy(None, block) for block in getattr(scheduled, "new_block_ids_to_zero", None) or ()]
    copies += [BlockCopy(*pair) for pair in getattr(scheduled, "kv_cache_block_copies", None) or ()]
    due = given["input_batch"].seq_lens[:count].tolist()
    # Some backends keep the lengths as their kernel gets them, which is the better evidence.
    told = getattr(metadata, "seq_lens", None)
    lengths = told[:count].tolist() if isinstance(told, Tensor) and len(told) >= count else due
    tables = given["block_tables"][group.number][:count, : max(due) // size + 1].to("cpu", copy=True).numpy()
    slots = given["slot_mappings"][group.number][: batch.starts[-1]].tolist()
    return Attention(group.layers, size, group.window, slots, lengths, tables, copies)


def state_digests(group: Group, slots: list[int]) -> list[str]:
    rows = torch.tensor(slots, device=group.part.kv_cache[0].device)
    samples = [each[:, 0][rows].flatten(1)[:, :SAMPLED].float() for each in group.part.kv_cache[:2]]
    return format_digests(digest_sums(torch.cat(samples, 1)))


def slots_and_flags(metadata: Any, batch: Batch) -> tuple[list[int], list[bool] | None]:
    """Each request's state slot, and whether each prefill is told to read its own."""
    count, decodes = len(batch.names), metadata.num_decodes
    if hasattr(metadata, "non_spec_state_indices_tensor"):  # gated delta
        flags = metadata.has_initial_state
        slots = metadata.non_spec_state_indices_tensor[:count].tolist()
        return slots, None if flags is None else flags[decodes:count].tolist()
    if hasattr(metadata, "state_indices_tensor_d"):  # Mamba, and short convolutions
        flags, prefills = metadata.has_initial_states_p, count - decodes
        slots = metadata.state_indices_tensor_d.flatten(1)[: min(decodes, count), 0].tolist() if decodes else []
        slots += metadata.state_indices_tensor_p[:prefills].flatten().tolist() if prefills > 0 else []
        return slots, None if flags is None else flags[:prefills].tolist()
    # Linear attention clears the slot of a request that has no past.
    return metadata.state_indices_tensor[:count].tolist(), [past > 0 for past in batch.pasts[decodes:]]


def states_of(group: Group, metadata: Any, batch: Batch) -> PagedStates:
    """Decodes come first, and always read their slot."""
    (slots, flags), decodes = slots_and_flags(metadata, batch), min(metadata.num_decodes, len(batch.names))
    reads = [True] * decodes + ([False] * (len(slots) - decodes) if flags is None else flags)
    pairs = zip(state_digests(group, slots), reads, strict=True)
    return PagedStates(group.layers, slots, [digest if is_read else ZERO_DIGEST for digest, is_read in pairs])
