"""How genscope's own loop calls a model."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ..records.edits import Edit


@dataclass
class Feed:
    """What one call is given. The tensors are on the host."""

    ids: Tensor  # [rows, fed]; any token where an embedding row stands
    embeddings: dict[tuple[int, int], Tensor]  # by row and index
    mask: Tensor  # [rows, past + fed], with 0 for padding
    edits: Sequence[Edit] = ()

    @property
    def past(self) -> int:
        return self.mask.shape[1] - self.ids.shape[1]

    def with_rows(self, tokens: Tensor) -> Tensor:
        """Puts the embedding rows among the tokens' own, which are [rows, fed, width]."""
        mixed = tokens.clone()
        if self.embeddings:
            rows, indices = zip(*self.embeddings, strict=True)
            mixed[list(rows), list(indices)] = torch.stack(list(self.embeddings.values())).to(mixed)
        return mixed


@dataclass
class Parts:
    """A model, or a copy of one."""

    root: nn.Module  # gives the logits
    stack: nn.Module
    layers: list[nn.Module]
    table: nn.Module | None

    @property
    def device(self) -> torch.device:
        weight = next((self.table or self.stack).parameters(), None)
        return torch.device("cpu") if weight is None or weight.is_meta else weight.device


# Runs work that calls the model, and is no step.
Unwatched = Callable[[Callable[[], Any]], Any]


class Driver(Protocol):
    has_cache: bool

    def start(self, rows: int, kind: str, capacity: int) -> None:
        """Makes an empty cache of that kind."""

    def call(self, feed: Feed) -> Any:
        """Raises InputError, with nothing changed, for what it cannot do."""

    def call_alone(self, ids: Tensor) -> Any:
        """Without any cache."""

    def embed(self, ids: Tensor) -> Tensor:
        """The rows that could be fed in place of these tokens."""


@contextlib.contextmanager
def replacing(modules: Sequence[nn.Module], forward: Callable[..., Any]) -> Iterator[None]:
    """Has `forward` called in place of the modules' own, with that as its first argument."""
    distinct = list({id(each): each for each in modules}.values())
    earlier = [vars(each).get("forward") for each in distinct]
    try:
        for each in distinct:
            vars(each)["forward"] = lambda *args, _own=each.forward, **kwargs: forward(_own, *args, **kwargs)
        yield
    finally:
        for each, own in zip(distinct, earlier, strict=True):
            vars(each).pop("forward", None)
            if own is not None:
                vars(each)["forward"] = own
