"""How continuous batching lays its keys out, in one form for all releases."""

from dataclasses import dataclass
from typing import Any

from ...capture.tensors import Integers
from ...records.schema import FULL_ATTENTION, SLIDING_ATTENTION


@dataclass
class Layout:
    """Of the layers that share their blocks."""

    number: int
    layers: list[int]
    kind: str
    block_size: int
    stride: int  # from one block's first index to the next one's
    slots: int  # with those that take what is thrown away
    read_trash: int
    write_trash: int
    tables: dict[str, list[int]]  # by request

    def slots_of(self, indices: Integers) -> Integers:
        return indices // self.stride * self.block_size + indices % self.stride


def layouts_of(cache: Any) -> list[Layout]:
    if hasattr(cache, "cache_allocators"):  # from 5.18 on, a block holds a page for each layer of its kind
        return [
            Layout(
                each.index,
                sorted(each.layer_indices),
                kind,
                each.tokens_per_page,
                each.block_physical_stride,
                (each.num_blocks + 2 * each.blocks_per_sector) * each.tokens_per_page,
                each.read_trash_index,
                each.write_trash_index,
                each.block_table,
            )
            for kind, each in cache.cache_allocators.items()
        ]
    found, size, trash = [], cache.block_size, (cache.read_trash_index, cache.write_trash_index)
    for number, manager in enumerate(cache.group_cache_managers):
        layers = sorted(layer for layer, (group, _) in cache.layer_index_to_group_indices.items() if group == number)
        kind = SLIDING_ATTENTION if cache.sliding_windows[layers[0]] > 1 else FULL_ATTENTION
        found.append(Layout(number, layers, kind, size, size, int(cache.cache_shape[0]), *trash, manager.block_table))
    return found


def size_of(cache: Any) -> int:
    """The numbers that its blocks can have in a trace."""
    return max(
        2 * each.slots + int(cache.max_batch_tokens)
        if each.kind == SLIDING_ATTENTION
        else each.slots // each.block_size
        for each in layouts_of(cache)
    )
