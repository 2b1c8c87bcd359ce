"""The calls of `load_state_dict` that leave parameters out, drop tensors, or lose their fractions."""

import weakref
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ..base.errors import attempt
from ..base.identity import ByIdentity
from ..capture.model.weights import is_readable
from ..records.schema import PartialLoad
from ..reference.budget import Budget
from .files import prints_of
from .places import calling_places

MOST_LOADS = 64
SAMPLED = 8


def sample_of(weight: Tensor) -> Tensor:
    """A copy of a few values, on the weight's own device."""
    values = weight.detach()[(0,) * (weight.dim() - 1)].reshape(-1) if is_readable(weight) else torch.zeros(0)
    return values[:SAMPLED].clone()


def is_truncated(own: Tensor, given: Any) -> bool:
    """A layer that quantises as it loads holds other numbers than a cast gives."""
    if type(given) is not Tensor or not given.is_floating_point() or own.is_floating_point() or own.is_complex():
        return False
    return bool(attempt(lambda: torch.equal(own, given.to(own)) and given.frac().any() and given.isfinite().all()))


@dataclass(eq=False)
class Load:
    module: weakref.ref[nn.Module]
    record: PartialLoad


class Loads:
    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._loads = deque[Load](maxlen=MOST_LOADS)
        # For each parameter, the first load that left it out and what it held then, until another takes it.
        self._left: ByIdentity[tuple[Load, Tensor] | None] = ByIdentity()

    def around_load(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        result, given = original(module, *args, **kwargs), args[0] if args else kwargs.get("state_dict")
        if not torch.compiler.is_compiling() and isinstance(given, Mapping):
            with torch._C.DisableTorchFunction():
                attempt(lambda: self._note(module, given, set(result.missing_keys), result.unexpected_keys))
        return result

    def _note(self, module: nn.Module, given: Mapping[str, Any], missing: set[str], unexpected: list[str]) -> None:
        named = list(module.named_parameters(remove_duplicate=False))
        for name, weight in named:
            if name not in missing:
                self._left[weight] = None
        truncated = [name for name, own in (*named, *module.named_buffers()) if is_truncated(own, given.get(name))]
        if not missing and not unexpected and not truncated:
            return
        dropped = prints_of(
            [(name, each) for name in unexpected if isinstance(each := given.get(name), Tensor)], self._budget
        )
        record = PartialLoad(len(given) - len(unexpected), [], dropped or [], calling_places(), truncated)
        load = Load(weakref.ref(module), record)
        self._loads.append(load)
        for _, weight in named:
            if weight not in self._left:
                self._left[weight] = load, sample_of(weight)

    def of(self, owner: nn.Module) -> list[PartialLoad]:
        """Those into that model, a part of it, or something around it."""
        parts, skipped = set(map(id, owner.modules())), dict[Load, list[str]]()
        with torch._C.DisableTorchFunction():
            for name, weight in owner.named_parameters():
                load, then = self._left.get(weight) or (None, None)
                if load is not None and then is not None and len(then):
                    now = sample_of(weight)
                    if len(now) == len(then) and torch.equal(now.nan_to_num(), then.to(now).nan_to_num()):
                        skipped.setdefault(load, []).append(name)
        return [
            replace(load.record, skipped=skipped.get(load, []))
            for load in list(self._loads)
            if load in skipped or (id(load.module()) in parts and (load.record.dropped or load.record.truncated))
        ]
