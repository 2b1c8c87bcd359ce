"""How to call a model over a whole sequence, learned from the call that started one."""

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..observe import anatomy
from ..observe.inputs import Call, is_cache_name
from ..observe.library import Library
from ..observe.taps import Arguments
from .model_copy import NoReference, frozen

TARGETS = ("labels", "targets", "target")


def causal_like(mask: Tensor, fed: int, length: int) -> Tensor:
    """A mask for `length` positions, in the terms of one for `fed`."""
    is_square = mask.dim() > 1 and mask.shape[-2] == fed and (mask.dim() > 2 or fed > 1)
    lines = mask.reshape(-1, *mask.shape[-2:])[0] if is_square else mask.reshape(-1, mask.shape[-1])[:1]
    seen = lines[-1, min(fed, lines.shape[1]) - 1]
    width = length if lines.shape[1] == fed else lines.shape[1]
    if not is_square:
        return seen.expand(*[1] * (mask.dim() - 1), width).clone()
    hidden = lines[0, -1] if lines.shape[1] > 1 else ~seen if mask.dtype == torch.bool else seen - torch.inf
    slots = torch.arange(max(width, length), device=mask.device)
    return torch.where(slots[:width] <= slots[:length, None], seen, hidden).reshape(
        *[1] * (mask.dim() - 2), length, width
    )


@dataclass
class FirstCall:
    """Its arguments, as they were before it ran."""

    names: tuple[str | None, str | None]  # of the ids and of the embeddings
    arguments: Arguments
    rows: int
    fed: int
    axes: int  # of the ids

    @staticmethod
    def of(call: Call, library: Library, rows: int, fed: int) -> "FirstCall":
        is_needed = call.is_forward and not library.is_regular
        given = {name: frozen(value) for name, value in call.arguments.items() if is_needed and name not in call.names}
        names = call.names if call.is_forward else (next(iter(anatomy.parameters(call.module)), None), None)
        return FirstCall(names, given, rows, fed, call.ids.dim() if call.ids is not None and call.is_forward else 2)

    def has_mask(self) -> bool:
        return any("mask" in name and isinstance(value, Tensor) for name, value in self.arguments.items())

    def _stretched(self, name: str, value: Any, length: int, rows: int) -> Any:
        if type(value) is int and value == self.fed and re.search("len|max|end|count", name):
            return length
        if not isinstance(value, Tensor):
            return frozen(value, thaws=True)
        if "mask" in name:
            made = causal_like(value, self.fed, length)
            return (
                made.expand(rows, *made.shape[1:])
                if len(value) == self.rows and (value.dim() != 2 or len(made) == 1)
                else made
            )
        if not value.is_floating_point() and value.dim() and value.numel():
            counts_up = value.shape[-1] == self.fed and bool(
                (value == torch.arange(self.fed, device=value.device)).all()
            )
            if (counts_up and self.fed > 1) or ("pos" in name and "out" not in name and value.shape[-1] == self.fed):
                places = torch.arange(length, dtype=value.dtype, device=value.device)
                return places.expand(*[rows] * (value.dim() > 1), length)
            # The last position, or the length.
            if (
                value.shape[-1] != self.fed
                and int(value.min()) == int(value.max()) in (self.fed - 1, self.fed)
                and re.search("pos|len|last", name)
            ):
                return value + length - self.fed
        if value.shape[-1:] == (self.fed,) or (self.fed > 1 and self.fed in value.shape):
            raise NoReference(f"the model was also given {name}, which cannot be made for a longer sequence")
        return frozen(value, thaws=True)

    def arguments_for(self, module: nn.Module, library: Library, given: Tensor, is_whole: bool) -> Arguments:
        """Unless it `is_whole`, optional positions and caches are left out: with them, the pass may share their bug."""
        parameters = anatomy.parameters(module)
        arguments = library.reference_arguments(module)
        for name, value in self.arguments.items():
            is_optional = name not in parameters or parameters[name].default is not parameters[name].empty
            is_cached = (
                value is not None and not isinstance(value, int | str) and ("pos" in name or is_cache_name(name))
            )
            if name.startswith("args[") or not is_optional or not (name in TARGETS or (is_cached and not is_whole)):
                arguments[name] = self._stretched(name, value, given.shape[1], len(given))
        is_embedded = given.is_floating_point()
        known = anatomy.EMBEDDING_NAMES if is_embedded else anatomy.ID_NAMES
        name_of = self.names[is_embedded] or next((each for each in known if each in parameters), None)
        if name_of is None:
            raise NoReference("the model cannot be given a whole sequence of what this one holds")
        return arguments | {name_of: given[0] if self.axes == 1 and not is_embedded else given}


def call_with(module: nn.Module, arguments: Arguments) -> Any:
    positional = sorted((name for name in arguments if name.startswith("args[")), key=lambda name: int(name[5:-1]))
    # In the order of the signature, since tokens with no telling name are known by coming first.
    named = [name for name in anatomy.parameters(module) | arguments if name in arguments and name not in positional]
    return module(*[arguments[name] for name in positional], **{name: arguments[name] for name in named})
