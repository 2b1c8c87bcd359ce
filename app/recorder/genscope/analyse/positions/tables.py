"""The positions that a model applied by adding rows of a table to its embeddings."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from ...capture.model.anatomy import Named
from ...capture.model.embeddings import TokenTable
from ...capture.tensors import Integers, local
from .rotation import UNKNOWN

MOST_MATCHED = 512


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
