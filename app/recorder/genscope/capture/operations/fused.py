"""Writes a fused attention or norm out, so that its scale, its mask or its epsilon can be compared by itself."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..attention.kernels import SDPA_NAMES
from .node import Node

MOST_SCORES = 1 << 25
ATTENTION = "scaled_dot_product_attention"
ARGUMENTS = {
    ATTENTION: SDPA_NAMES,
    "rms_norm": ["input", "normalized_shape", "weight", "eps"],
    "layer_norm": ["input", "normalized_shape", "weight", "bias", "eps"],
}


class Steps:
    """Makes the nodes that stand for one fused operation."""

    def __init__(self, fused: Node) -> None:
        self._fused, self._count = fused, 0

    def __call__(self, name: str, work: Callable[..., Tensor], *inputs: Node, scalar: str = "") -> Node:
        fused, self._count = self._fused, self._count + 1
        order = fused.order - 1 / (1 + self._count)
        node = Node(name, order, fused.dtype, list(inputs), [scalar] * bool(scalar), fused.frames, fused.step)
        node.module, node.value, node.replay = fused.module, work(*[each.value for each in inputs]), work
        node.is_data = any(each.is_data for each in inputs)
        return node

    def end_with(self, last: Node) -> None:
        fused = self._fused
        fused.name, fused.inputs, fused.scalars, fused.replay = "view", [last], [], None


def write_out(fused: Node, wanted: Tensor) -> Tensor | None:
    """Gives `fused` the last step as its only input, and returns which of that step's values are `wanted`."""
    if any(isinstance(each, Node) and (each.value is None or each.is_cut) for each in fused.options.values()):
        return None
    return write_attention(fused, wanted) if fused.name == ATTENTION else write_norm(fused, wanted)


def write_norm(fused: Node, wanted: Tensor) -> Tensor | None:
    given: dict[str, Any] = fused.options
    if len(given["normalized_shape"]) != 1:
        return None
    step, x = Steps(fused), given["input"]
    usual = 1e-5 if fused.name == "layer_norm" else torch.finfo(torch.float32).eps
    eps = usual if given.get("eps") is None else given["eps"]

    def mean_of(node: Node) -> Node:
        return step("mean", lambda each: each.float().mean(-1, keepdim=True), node)

    if fused.name == "layer_norm":
        x = step("sub", torch.sub, x, mean_of(x))
    squares = step("pow", lambda each: each.float() ** 2, x, scalar="2")
    spread = step("add", lambda each: each + eps, mean_of(squares), scalar=f"{eps:.7g}")
    x = step("mul", torch.mul, x, step("rsqrt", torch.rsqrt, spread))
    for name, key in (("mul", "weight"), ("add", "bias")):
        x = x if given.get(key) is None else step(name, getattr(torch, name), x, given[key])
    step.end_with(x)
    return wanted


def write_attention(fused: Node, wanted: Tensor) -> Tensor | None:
    given: dict[str, Any] = fused.options
    query, key, value, mask = (given.get(name) for name in ("query", "key", "value", "attn_mask"))
    if wanted.dim() != 4:
        return None
    assert query is not None and key is not None and value is not None  # noqa: PT018 (for mypy)
    asked = wanted.any(3).any(1).any(0).nonzero()[:, 0]
    (rows, heads, _, width), length = query.value.shape, key.value.shape[2]
    if rows * heads * len(asked) * length > MOST_SCORES:
        return None
    step = Steps(fused)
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
    step.end_with(step("matmul", lambda p, v: p @ v.float(), shares, value))
    return wanted[:, :, asked]
