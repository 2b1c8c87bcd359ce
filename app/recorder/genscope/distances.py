"""How far one pass is from another. The formulas are in docs/trace-format.md."""

import math

import torch
from torch import Tensor


def layer_distances(ours: Tensor, theirs: Tensor) -> Tensor:
    """[layers, positions], from two summaries [layers, positions, 6]."""
    ours, theirs = ours.double(), theirs.double()
    is_finite, was_finite = ours[..., 4].isfinite(), theirs[..., 4].isfinite()
    both = is_finite & was_finite
    longest = torch.where(both, torch.maximum(ours[..., 4], theirs[..., 4]), 0).cummax(0).values.clamp(min=1e-30)
    difference = ours - theirs
    apart = torch.maximum(difference[..., :4].square().mean(-1).sqrt(), difference[..., 4].abs())
    return torch.where(both, apart / longest, torch.where(is_finite == was_finite, 0, math.inf))


def logit_distance(ours: Tensor, theirs: Tensor) -> Tensor:
    finite = ours.isfinite()
    if not torch.equal(finite, theirs.isfinite()):
        return torch.tensor(math.inf, device="cpu")
    ours, theirs = torch.where(finite, ours, 0), torch.where(finite, theirs, 0)
    return (ours - theirs).abs().max() / torch.maximum(ours.abs(), theirs.abs()).max().clamp(min=1)
