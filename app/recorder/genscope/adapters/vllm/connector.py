"""Finds the blocks that a KV connector has filled.

A worker is not told which part of a prefix hit came from outside, and connectors load at different times. So a block
counts as loaded if it no longer holds what the last step left in it.
"""

import torch

from ...capture.tensors import digest_sums
from ..servers.batch import Attention, Batch
from .metadata import Group

CHANNELS = 8  # of each slot's first head


class LoadedBlocks:
    """Of one group of layers."""

    def __init__(self, group: Group) -> None:
        self._part = group.part
        self._left: dict[int, int] = {}  # the digest of each block that a step has written

    def _digests(self, blocks: list[int], size: int) -> list[int]:
        """The cache is [blocks, heads, slots, channels], and may split each of the scheduler's blocks into several."""
        cache = self._part.kv_cache
        sampled = (cache[:, 0] if cache.dim() == 4 else cache)[..., :CHANNELS]
        parts = size // sampled.shape[1]
        rows = torch.tensor([block * parts + part for block in blocks for part in range(parts)], device=cache.device)
        digests: list[int] = digest_sums(sampled[rows].float().view(len(blocks), -1)).tolist()
        return digests

    def after_step(self, batch: Batch, attention: Attention, arrived: set[str]) -> list[int]:
        """Those among the prefix hits of the requests that have `arrived`."""
        size = attention.block_size
        hit = {
            block
            for name, past, table in zip(batch.names, batch.pasts, attention.tables, strict=True)
            if name in arrived
            for block in table[: -(-past // size)].tolist()
        }
        written = {slot // size for slot in attention.slots if slot >= 0}
        for copy in attention.copies:
            self._left.pop(copy.to, None)
        # One request may hit what another writes in the same step, and the checker then applies that write last.
        blocks = sorted(hit | written)
        now = dict(zip(blocks, self._digests(blocks, size), strict=True)) if blocks else {}
        loaded = [block for block in sorted(hit) if now[block] != self._left.get(block, 0)]
        self._left |= now
        return loaded
