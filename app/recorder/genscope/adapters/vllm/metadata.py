"""Reads what vLLM tells its attention and Mamba kernels for one step."""

from dataclasses import dataclass
from typing import Any

import torch

from ...observe.tensors import ZERO_DIGEST, digest_sums, format_digests
from ...records.pool import BlockCopy, PagedStates
from ...serving.batch import Attention
from .describe import index_of, is_recurrent, layers_of

SAMPLED = 256  # values of each of a state's tensors, which tell it from any other


@dataclass
class Group:
    """Layers that share their blocks and their window. The last one stands for all."""

    layers: list[int]
    name: str
    part: Any
    number: int  # of vLLM's group
    window: int | None


def window_of(part: Any) -> int | None:
    """The kernel's own setting, which counts the keys before the query's."""
    window = getattr(getattr(part, "impl", None), "sliding_window", None)
    if isinstance(window, tuple | list):
        return int(window[0]) + 1 if window[0] >= 0 else None
    return window if isinstance(window, int) and window > 0 else None


def groups_of(runner: Any) -> list[Group]:
    (prefix, layers), parts = layers_of(runner), runner.compilation_config.static_forward_context
    found: dict[tuple[int, int | None], Group] = {}
    for number, group in enumerate(runner.kv_cache_config.kv_cache_groups):
        for name in group.layer_names:
            if (index := index_of(name, prefix)) is not None and index < len(layers):
                window = window_of(parts[name])
                earlier = found[number, window].layers if (number, window) in found else []
                found[number, window] = Group([*earlier, index], name, parts[name], number, window)
    return list(found.values())


def attention_of(runner: Any, group: Group, metadata: Any, scheduled: Any, requests: int, fed: int) -> Attention:
    size = runner.kernel_block_sizes[group.number]
    # The scheduler's blocks may each be several of the kernel's.
    parts = runner.block_tables.block_sizes[group.number] // size
    pairs = [(None, block) for block in getattr(scheduled, "new_block_ids_to_zero", None) or ()]
    pairs += getattr(scheduled, "kv_cache_block_copies", None) or ()
    copies = [
        BlockCopy(None if source is None else source * parts + part, target * parts + part)
        for source, target in pairs
        for part in range(parts)
    ]
    lengths = metadata.seq_lens[:requests].tolist()
    blocks = metadata.block_table[:requests, : max(lengths) // size + 2].to("cpu", copy=True).numpy()
    return Attention(group.layers, size, group.window, metadata.slot_mapping[:fed].tolist(), lengths, blocks, copies)


def state_digests(group: Group, slots: list[int]) -> list[str]:
    rows = torch.tensor(slots, device=group.part.kv_cache[0].device)
    samples = [each[:, 0][rows].flatten(1)[:, :SAMPLED].float() for each in group.part.kv_cache[:2]]
    return format_digests(digest_sums(torch.cat(samples, 1)))


def states_of(group: Group, metadata: Any, requests: int) -> PagedStates:
    """Decodes come first, and always read their slot."""
    if getattr(metadata, "num_accepted_tokens", None) is not None:
        raise LookupError("with drafts, a request has several states, and they are not followed")
    decodes, prefills = metadata.num_decodes, requests - metadata.num_decodes
    slots = metadata.state_indices_tensor_d.flatten(1)[:decodes, 0].tolist() if decodes else []
    slots += metadata.state_indices_tensor_p[:prefills].flatten().tolist() if prefills else []
    flags = metadata.has_initial_states_p
    reads = [True] * decodes + ([False] * prefills if flags is None else flags[:prefills].tolist())
    before = [
        digest if is_read else ZERO_DIGEST for digest, is_read in zip(state_digests(group, slots), reads, strict=True)
    ]
    return PagedStates(group.layers, slots, before)


def is_state(group: Group) -> bool:
    return is_recurrent(group.part)
