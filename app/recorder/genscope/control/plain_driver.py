"""Calls a model of no library. Nothing says how its cache is used, so each step feeds the whole sequence."""

from typing import Any

import torch
from torch import Tensor

from ..adapters.driver import Feed, Parts
from ..base.errors import InputError
from ..capture.model.library import Library
from ..reference.arguments import FirstCall, call_with
from ..reference.changes import Changes


class PlainDriver:
    has_cache = False

    def __init__(self, parts: Parts, library: Library, first: FirstCall, changes: Changes) -> None:
        self._parts, self._library, self._first, self._changes = parts, library, first, changes
        self.is_whole = False  # it is given the optional positions and cache that the program's first call had

    def start(self, rows: int, kind: str, capacity: int) -> None:
        pass

    def _refusal(self, cause: str) -> InputError:
        return InputError(type(self._parts.root).__name__, cause)

    def embed(self, ids: Tensor) -> Tensor:
        if (table := self._parts.table) is None:
            raise self._refusal("it has no embedding table, so it cannot be fed embedding rows")
        rows: Tensor = table(ids.to(self._parts.device))
        return rows

    def call_alone(self, ids: Tensor) -> Any:
        self._changes.set_back(self._parts.stack)
        root, given = self._parts.root, ids.to(self._parts.device)
        return call_with(root, self._first.arguments_for(root, self._library, given, self.is_whole))

    def call(self, feed: Feed) -> Any:
        for edit in feed.edits:
            raise edit.refusal(
                "genscope does not know this model's cache, positions or masks. It can choose another token for it, "
                "and feed it text or embeddings"
            )
        if not feed.mask.all():
            raise self._refusal(
                "genscope does not know how this model handles padding, so all rows must have the same length"
            )
        if not feed.embeddings:
            return self.call_alone(feed.ids)
        rows, table = feed.with_rows(self.embed(feed.ids)), self._parts.table
        assert table is not None
        with table.register_forward_hook(lambda _, given, output: laid_out_like(rows, output)):
            return self.call_alone(feed.ids)


def laid_out_like(rows: Tensor, output: Tensor) -> Tensor:
    is_transposed = output.dim() == 3 and output.shape != rows.shape
    return torch.reshape(rows.transpose(0, 1) if is_transposed else rows, output.shape)
