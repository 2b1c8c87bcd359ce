"""The positions that a step was given."""

import torch
from torch import Tensor

from ..readback import Count, count_of
from ..taps.methods import Arguments

TENSOR_NAMES = ("position_ids", "input_pos", "positions", "input_positions")
START_NAMES = ("start_pos", "input_pos", "seqlen_offset")


def positions_among(arguments: Arguments) -> Tensor | None:
    for name in TENSOR_NAMES:
        given = arguments.get(name)
        if isinstance(given, Tensor) and not given.is_floating_point():
            return given
        if isinstance(given, Tensor) and name == "position_ids" and torch.equal(given, given.round()):
            return given.long()
    return None


def start_among(arguments: Arguments) -> Count | None:
    """The slot at which the caller says that the step begins."""
    for space in (arguments, *(getattr(value, "__dict__", {}) for value in arguments.values())):
        for name in START_NAMES:
            start = space.get(name)
            if type(start) is int or (isinstance(start, Tensor) and start.numel() == 1):
                return count_of(start)
    return None
