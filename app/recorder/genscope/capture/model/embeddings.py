"""Tells the rows of `inputs_embeds` that are a token's own embedding from those that are not."""

import math
import weakref

import torch
from torch import Tensor, nn

from ...records.schema import NO_TOKEN
from ..tensors import digest_sums, local

KEY_COLUMNS = 16
NORM_SAMPLE = 1024


class TokenTable:
    """It reads the table's weights and never calls it, since a call could fire hooks or talk to other ranks."""

    def __init__(self, module: nn.Module | None, bare: Tensor | None = None) -> None:
        """Of a `bare` matrix, which stands in for the module, only the shape is known to hold."""
        self._module = None if module is None else weakref.ref(module)
        weight = bare if module is None else getattr(module, "weight", None)
        self.shape = tuple(weight.shape) if isinstance(weight, Tensor) and weight.dim() == 2 else (0, 0)
        self._index: tuple[Tensor, Tensor] | None = None  # the sorted keys of the rows, and their tokens

    def module(self) -> nn.Module | None:
        return None if self._module is None else self._module()

    def _weight(self) -> Tensor | None:
        weight = getattr(self.module(), "weight", None)
        if not isinstance(weight, Tensor) or weight.is_meta or not weight.is_floating_point():
            return None
        return local(weight) if local(weight).shape == self.shape else None

    def _scaled(self, rows: Tensor) -> Tensor:
        scale = getattr(self.module(), "embed_scale", 1)
        return rows * (scale.to(rows.device, rows.dtype) if isinstance(scale, Tensor) else scale)

    def rows_of(self, ids: Tensor) -> Tensor | None:
        weight = self._weight()
        return None if weight is None else self._scaled(weight[ids.to(weight.device)])

    def usual_norm(self) -> float:
        """0 if it is not known, as for a table that normalises its rows on their way out."""
        weight, module = self._weight(), self.module()
        if weight is None or module is None or any("Norm" in type(each).__name__ for each in module.children()):
            return 0
        sample = self._scaled(weight[:: max(len(weight) // NORM_SAMPLE, 1)]).float()
        norm = float(torch.linalg.vector_norm(sample, dim=1).nanmedian())
        return norm if math.isfinite(norm) else 0

    def tokens_of(self, rows: Tensor, likely: Tensor | None) -> Tensor:
        """The token of each of [count, width], or NO_TOKEN. Where tokens share an embedding, only `likely` can tell."""
        weight = self._weight()
        if weight is None or rows.shape[1] != weight.shape[1]:
            return torch.full((len(rows),), NO_TOKEN, device="cpu")
        rows = rows.to(weight.device)

        def confirmed(tokens: Tensor, otherwise: Tensor | int) -> Tensor:
            tokens = tokens.to(weight.device, torch.int64).clamp(0, len(weight) - 1)
            return torch.where((self._scaled(weight[tokens]) == rows).all(1), tokens, otherwise)

        if self._index is None:
            keys, tokens = digest_sums(self._scaled(weight[:, :KEY_COLUMNS])).sort()
            counts = keys.unique_consecutive(return_counts=True)[1]
            self._index = keys, torch.where(counts.repeat_interleave(counts) == 1, tokens, NO_TOKEN)
        keys, tokens = self._index
        found = tokens[torch.searchsorted(keys, digest_sums(rows[:, :KEY_COLUMNS])).clamp(max=len(keys) - 1)]
        found = torch.where(found == NO_TOKEN, found, confirmed(found, NO_TOKEN))
        return found if likely is None else confirmed(likely, found)
