"""Writes a fused attention out, so that its scale, its mask and its softmax can each be compared."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .node import Node

MOST_SCORES = 1 << 25


def write_out(fused: Node, wanted: Tensor) -> Tensor | None:
    """Gives `fused` the last step as its only input, and returns which of that step's values are `wanted`."""
    given: dict[str, Any] = fused.options
    query, key, value, mask = (given.get(name) for name in ("query", "key", "value", "attn_mask"))
    operands = [each for each in (query, key, value, mask) if each is not None]
    if any(each.value is None or each.is_cut for each in operands) or wanted.dim() != 4:
        return None
    assert query is not None and key is not None and value is not None  # noqa: PT018 (for mypy)
    asked = wanted.any(3).any(1).any(0).nonzero()[:, 0]
    (rows, heads, _, width), length = query.value.shape, key.value.shape[2]
    if rows * heads * len(asked) * length > MOST_SCORES:
        return None
    made: list[Node] = []

    def step(name: str, work: Callable[..., Tensor], *inputs: Node, scalar: str = "") -> Node:
        result = work(*[each.value for each in inputs])
        order = fused.order - 1 / (2 + len(made))
        node = Node(name, order, fused.dtype, list(inputs), [scalar] * bool(scalar), fused.frames, fused.step)
        node.module, node.value, node.replay = fused.module, result, work
        node.is_data = any(each.is_data for each in inputs)
        made.append(node)
        return node

    if (times := heads // key.value.shape[1]) > 1:
        repeat = functools.partial(torch.repeat_interleave, repeats=times, dim=1)
        key, value = (step("repeat_interleave", repeat, each) for each in (key, value))
    scale = given.get("scale") or width**-0.5
    scores = step("matmul", lambda q, k: q[:, :, asked].float() @ k.float().mT, query, key)
    scores = step("mul", lambda x: x * scale, scores, scalar=f"{scale:.7g}")
    if given.get("is_causal"):
        later = torch.arange(length, device=asked.device) > asked[:, None]
        scores = step("masked_fill", lambda x: x.masked_fill(later, -torch.inf), scores, scalar="-inf")
    if mask is not None:

        def masked(x: Tensor, seen: Tensor) -> Tensor:
            seen = seen[..., asked, :] if seen.dim() > 1 and seen.shape[-2] > 1 else seen
            return x.masked_fill(~seen, -torch.inf) if seen.dtype == torch.bool else x + seen

        scores = step("masked_fill" if mask.dtype == torch.bool else "add", masked, scores, mask)
    shares = step("softmax", lambda x: x.softmax(-1).nan_to_num(), scores)
    fused.inputs = [step("matmul", lambda p, v: p @ v.float(), shares, value)]
    fused.name, fused.scalars, fused.replay = "view", [], None
    return wanted[:, :, asked]
