"""Reads what SGLang hands its model and its attention backend for one step."""

import itertools
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..servers.batch import Attention, Batch
from .describe import attention_in, layers_of

WINDOW_POOL = "swa"


@dataclass
class Group:
    """Layers that share their slots and their window."""

    layers: list[int]
    window: int | None
    is_in_window_pool: bool  # which has slots of its own, and frees them as the window passes


def groups_of(runner: Any) -> list[Group]:
    found: dict[tuple[int | None, bool], Group] = {}
    for index, layer in enumerate(layers_of(runner)[1]):
        for _, part in attention_in(layer)[:1]:
            # SGLang counts the keys before the query's.
            window = part.sliding_window_size + 1 if part.sliding_window_size > -1 else None
            is_apart = runner.token_to_kv_pool.layer_router.plays(part.layer_id, WINDOW_POOL)
            found.setdefault((window, is_apart), Group([], window, is_apart)).layers.append(index)
    return list(found.values())


def batch_of(names: list[str], given: Any) -> Batch:
    if given.forward_mode.is_decode():
        counts, pasts = [1] * len(names), [length - 1 for length in given.seq_lens.tolist()]
    else:
        counts, pasts = given.extend_seq_lens.tolist(), given.extend_prefix_lens.tolist()
    starts = [0, *itertools.accumulate(counts)]
    return Batch(names, starts, pasts, given.input_ids[: starts[-1]].tolist(), given.positions[: starts[-1]].tolist())


def attention_of(runner: Any, group: Group, given: Any, batch: Batch) -> Attention:
    """SGLang lists a slot for each position, whatever its page size, so each slot counts as a block."""
    lengths = given.seq_lens.tolist()
    ends = [
        past + end - begin for past, (begin, end) in zip(batch.pasts, itertools.pairwise(batch.starts), strict=True)
    ]
    slots = given.out_cache_loc[: batch.starts[-1]]
    tables = runner.req_to_token_pool.req_to_token[given.req_pool_indices, : max(ends)]
    if group.is_in_window_pool:
        slots = runner.runner_ids.ids_in(WINDOW_POOL, slots)
        tables = runner.runner_ids.ids_in(WINDOW_POOL, tables.flatten().long()).view(tables.shape)
    return Attention(group.layers, 1, group.window, slots.tolist(), lengths, tables.cpu().numpy())


def hidden_state(arguments: list[Any], handed: Any) -> Tensor:
    """From what one layer hands the next. Most leave their last addition to the next one's norm."""
    parts = handed if isinstance(handed, tuple) else (handed,)
    stream = next((each.residual_stream for each in arguments if hasattr(each, "residual_stream")), None)
    if stream is not None:
        # Completing the sum would talk to the other ranks.
        if stream.pending is not None and stream.pending.owed is not None:
            raise LookupError("a layer's output has not yet been summed across the ranks")
        parts = (stream.snapshot(parts[0]),)
    terms = [each for each in parts[:2] if isinstance(each, Tensor)]
    return terms[0] + terms[1] if len(terms) > 1 else terms[0].clone()
