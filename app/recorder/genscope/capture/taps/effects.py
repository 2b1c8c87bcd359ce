"""Two things that a step does besides computing: it may apply dropout, and sum its results with other processes."""

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...base.errors import attempt
from .methods import by_name, positional_names

SUMS = {
    "torch.distributed": ("all_reduce",),
    "torch.distributed._functional_collectives": ("all_reduce", "reduce_scatter_tensor"),
}


@dataclass(slots=True)
class Effects:
    layer: Callable[[], int | None]  # that is running
    width: int
    dropout: tuple[float, int | None, bool] | None = None  # its rate, its layer, and whether a kernel applied it
    ranks: list[int] | None = None

    def on_dropout(self, rate: Any, in_kernel: bool) -> None:
        if self.dropout is None and isinstance(rate, float) and 0 < rate <= 1:
            self.dropout = rate, self.layer(), in_kernel


class Current(threading.local):
    effects: Effects | None = None


CURRENT = Current()  # of the step that this thread is in


def watched_dropout(kernel: Any) -> Callable[..., Any]:
    @functools.wraps(kernel)
    def call(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 3 and args[2] and (effects := CURRENT.effects) is not None:
            effects.on_dropout(args[1], in_kernel=False)
        return kernel(*args, **kwargs)

    return call


def ranks_of(group: Any) -> list[int]:
    distributed = sys.modules["torch.distributed"]
    if isinstance(group, list):
        return sorted(map(int, group))
    if isinstance(group, tuple) or hasattr(group, "get_group"):  # a mesh of devices, or one of its axes
        group = group[0].get_group(group[1]) if isinstance(group, tuple) else group.get_group()
    return sorted(distributed.get_process_group_ranks(group or distributed.group.WORLD))


def watched_sum(collective: Any) -> Callable[..., Any]:
    """Shards of one model sum their activations. Copies of it, and shards that gather its weights, never do."""
    names = positional_names(collective)

    @functools.wraps(collective)
    def call(*args: Any, **kwargs: Any) -> Any:
        effects, tensor = CURRENT.effects, next(iter(args), None)
        is_new = effects is not None and effects.ranks is None
        if effects and is_new and isinstance(tensor, Tensor) and tensor.shape[-1:] == (effects.width,):
            effects.ranks = attempt(lambda: ranks_of(by_name(names, args, kwargs).get("group")))
        return collective(*args, **kwargs)

    return call


def stand_ins() -> Iterator[tuple[dict[str, Any], str, Any, Callable[[Any], Any]]]:
    """Each function with the namespace that holds it, and what makes its stand-in."""
    # F.dropout itself is how modes and tensor subclasses know the call, so what it calls is replaced.
    for name in ("dropout", "dropout_"):
        kernel = getattr(torch, name)
        vars(torch._VF).setdefault(name, kernel)
        yield vars(torch._VF), name, kernel, watched_dropout
    for module, names in SUMS.items():
        space = getattr(sys.modules.get(module), "__dict__", {})
        yield from ((space, name, space[name], watched_sum) for name in names if name in space)
