"""Sees each operation of a pass, and keeps it from the program's tensors and random numbers."""

import functools
import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from ..capture import readback
from ..capture.attention.kernels import SDPA_NAMES
from ..capture.taps.modes import Mode
from ..capture.taps.writes import targets_of, tensors_of
from .pace import Pace
from .refusal import NoReference
from .undo import DRAWS

DRAWS_INSIDE = frozenset({"gumbel_softmax"})
WRITES = "a second pass would write to one of the program's own tensors"


@functools.cache
def draws(name: str) -> bool:
    packet: Any = getattr(torch.ops.aten, name, None) if name.isidentifier() and not name.startswith("__") else None
    overloads = [getattr(packet, each) for each in packet.overloads()] if hasattr(packet, "overloads") else []
    # Recurrent and attention kernels draw only for their dropout, which is off outside training.
    is_tagged = any(torch.Tag.nondeterministic_seeded in each.tags for each in overloads)
    return name in DRAWS_INSIDE or (
        is_tagged and not any(word in name for word in ("attention", "lstm", "gru", "rnn", "rrelu"))
    )


@functools.cache
def rounds(name: str) -> bool:
    return name in ("round", "round_") or name.endswith("_dynamic") or ("quantize" in name and "dequant" not in name)


def address_of(tensor: Tensor) -> int:
    """For one that has no memory of its own, a number that stands for the object."""
    try:
        return getattr(tensor, "_local_tensor", tensor).untyped_storage().data_ptr() or -id(tensor)
    except (RuntimeError, NotImplementedError):
        return -id(tensor)


def is_read_back() -> bool:
    """Whether the operation is the recorder's own, on the buffer through which it reads a GPU."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    return frame is not None and frame.f_globals is vars(readback)


class Guard(Mode):
    """A pass may write only to what it has made. Dropout is left out, and any other draw ends the pass."""

    def __init__(self, pace: Pace | None = None, only: Iterable[Tensor] | None = None) -> None:
        """A caller that keeps a cache from one call to the next names the `only` tensors to protect."""
        super().__init__()
        self._only = None if only is None else set(map(address_of, only))
        self._pace = pace or Pace()
        self.rounded: set[int] = set()  # the sizes of the tensors that the pass has quantised
        self.refusal: NoReference | None = None  # kept, since the model may catch what is raised
        self._own: set[int] = set()

    def _refuse(self, refusal: NoReference) -> None:
        self.refusal = refusal
        raise NoReference(*refusal.args)

    def _on_result(self, name: str, result: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        for made in tensors_of([result]):
            address = address_of(made)
            if address not in self._own and address not in map(address_of, tensors_of((*args, *kwargs.values()))):
                self._own.add(address)
            given = args[0] if args and (rounds(name) or (made.itemsize == 1 and made.dtype != torch.bool)) else None
            if isinstance(given, Tensor) and given.is_floating_point() and address_of(given) in self._own:
                self.rounded.update(given.shape[:-1])

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "") if self.is_on else "", kwargs or {}
        if not name or name == "__get__":
            return func(*args, **kwargs)
        if (late := self._pace.lateness()) is not None:
            self._refuse(late)
        if "dropout" in name:
            return args[0] if args else kwargs["input"]
        if name == "scaled_dot_product_attention":
            args, kwargs = (), dict(zip(SDPA_NAMES, args, strict=False)) | kwargs | {"dropout_p": 0.0}
        elif name == "rand" and args in (([],), ((),)):  # LayerDrop draws one in eval mode too, and does not use it
            func, args = torch.ones, ((),)
        elif draws(name):
            self._refuse(NoReference(DRAWS))
        for target in tensors_of(targets_of(func, name, args, kwargs)):
            address = address_of(target)
            if (
                target.numel()
                and (address not in self._own if self._only is None else address in self._only)
                and not is_read_back()
            ):
                self._refuse(NoReference(WRITES))
        result = func(*args, **kwargs)
        self._on_result(name, result, args, kwargs)
        return result
