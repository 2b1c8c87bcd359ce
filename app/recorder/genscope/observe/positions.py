"""The positions that a step was given, and those that it applied."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .anatomy import Named
from .embeddings import TokenTable
from .readback import Count, count_of
from .rotation import UNKNOWN
from .taps import Arguments
from .tensors import Integers, local

TENSOR_NAMES = ("position_ids", "input_pos", "positions", "input_positions")
START_NAMES = ("start_pos", "input_pos", "seqlen_offset")
MOST_MATCHED = 512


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


def plain_positions(given: list[Any], rows: int, fed: int) -> Integers:
    """[rows, fed]. An image's patches have one on each axis, and no one number stands for them."""
    axes = np.array(given, np.int64, ndmin=3)
    if axes.shape[2] != fed or axes.shape[1] not in (1, rows):
        return np.full((rows, fed), UNKNOWN)
    plain = axes[0] if len(axes) == 1 else np.where((axes == axes[0]).all(0), axes[0], UNKNOWN)
    return plain if len(plain) == rows else plain.repeat(rows, 0)


def position_tables(stack: nn.Module, outside: Named, tokens: TokenTable) -> list[Tensor]:
    """Whatever has the shape of one, [positions, width], under any name."""
    held = [getattr(tokens.module(), "weight", None)]
    tables = []
    for part in (stack, *(part for _, part in outside if not isinstance(part, nn.Linear))):
        for value in (*part._parameters.values(), *part._buffers.values(), *vars(part).values()):
            if not isinstance(value, Tensor) or not value.is_floating_point() or value.squeeze().dim() != 2:
                continue
            if value.shape[-1] == tokens.shape[1] and not any(value is each for each in held):
                held.append(value)
                tables.append(local(value).squeeze())
    return tables


def rows_added(tables: list[Tensor], embedded: Tensor, hidden: Tensor) -> Integers | None:
    """The row of a table that makes up the difference between a token's embedding and the first layer's input.

    The tensors are [rows, fed, width]. Of a long step, only the last positions are looked up, and the rest are unknown.
    """
    found = np.full(hidden.shape[:2], UNKNOWN)
    rounding = 4 * torch.finfo(hidden.dtype).eps
    embedded, hidden = embedded[:, -MOST_MATCHED:].float(), hidden[:, -MOST_MATCHED:].float()
    for table in tables:
        for scale in (1, math.sqrt(hidden.shape[2])):
            added = (hidden - scale * embedded).flatten(0, 1)
            nearest = torch.cdist(added, table.float()).argmin(1)
            errors = (added - table[nearest]).norm(dim=1)
            # A table of zeros, or of rows that are lost in rounding, tells nothing.
            if (errors <= rounding * hidden.flatten(0, 1).norm(dim=1)).all() and (
                10 * errors < added.norm(dim=1)
            ).all():
                is_alone = all(int((table == table[row]).all(1).sum()) == 1 for row in nearest[-1:])
                found[:, -MOST_MATCHED:] = nearest.view(len(found), -1).cpu().numpy()
                return found if is_alone else None
    return None
