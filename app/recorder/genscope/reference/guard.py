"""Keeps a reference pass from touching what the program can see: its tensors and its random numbers."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..errors import attempt
from ..observe.kernels import SDPA_NAMES
from ..observe.modes import Mode
from ..observe.tensors import local
from .model_copy import NoReference

IN_PLACE_OPERATORS = frozenset(
    {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ior__", "__iand__"}
)
DRAWS_INSIDE = frozenset({"gumbel_softmax"})


@functools.cache
def draws(name: str) -> bool:
    packet: Any = getattr(torch.ops.aten, name, None) if name.isidentifier() and not name.startswith("__") else None
    overloads = [getattr(packet, each) for each in packet.overloads()] if hasattr(packet, "overloads") else []
    # Recurrent and attention kernels draw only for their dropout, which is off outside training.
    is_tagged = any(torch.Tag.nondeterministic_seeded in each.tags for each in overloads)
    return name in DRAWS_INSIDE or (
        is_tagged and not any(word in name for word in ("attention", "lstm", "gru", "rnn", "rrelu"))
    )


def address_of(tensor: Tensor) -> int:
    """0 for one that has no memory of its own."""
    return attempt(lambda: local(tensor).untyped_storage().data_ptr()) or 0


class Guard(Mode):
    """Dropout is left out, and any other draw ends the pass. Rewinding would change other threads' draws."""

    def __init__(self, shared: Iterable[Tensor]) -> None:
        super().__init__()
        self._shared = set(map(address_of, shared)) - {0}

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "") if self.is_on else "", kwargs or {}
        if not name or name == "__get__":
            return func(*args, **kwargs)
        if "dropout" in name:
            return args[0] if args else kwargs["input"]
        if name == "scaled_dot_product_attention":
            return func(**dict(zip(SDPA_NAMES, args, strict=False)) | kwargs | {"dropout_p": 0.0})
        if name == "rand" and args in (([],), ((),)):  # LayerDrop draws one in eval mode too, and does not use it
            return torch.ones((), **kwargs)
        if draws(name):
            raise NoReference(
                "the model draws random numbers, and a second pass would change those that the program gets"
            )
        is_in_place = name in IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
        target = args[0] if is_in_place and args else kwargs.get("out")
        if isinstance(target, Tensor) and address_of(target) in self._shared:
            raise NoReference("a second pass would write to one of the model's own tensors")
        return func(*args, **kwargs)
