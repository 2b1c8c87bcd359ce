"""How to call a model over a whole sequence, learned from the call that started one."""

import functools
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..capture.model import anatomy
from ..capture.model.inputs import Call, is_cache_name, is_slight
from ..capture.model.library import Library
from ..capture.taps.methods import Arguments
from .frozen import frozen
from .refusal import NoReference

TARGETS = ("labels", "targets", "target")
LOOPS = re.compile(
    "pos|offset|start|seq|len|index|indices|slot|step|cache|mask|prefill|prompt|decod|incremental|infer|recurr|stream"
    "|reset|init|last|causal|freq|rope|^cos|^sin|block|table|page|^(is_)?first$|^mode$|^return_|^output_|logits"
)


@dataclass(frozen=True)
class Row:
    """The one of a batch that a pass stands for."""

    index: int = 0
    padding: int = 0  # slots before its first token


def causal_like(mask: Tensor, fed: int, length: int, rows: int, row: Row) -> Tensor:
    """A mask for `length` positions, in the terms of one for `fed`, as the row's first real token shows them."""
    is_square = mask.dim() > 1 and mask.shape[-2] == fed and (mask.dim() > 2 or fed > 1)
    own = mask[row.index % rows] if mask.dim() > 1 + is_square and len(mask) == rows else mask
    lines = own.reshape(-1, *own.shape[-2:])[0] if is_square else own.reshape(-1, own.shape[-1])[:1]
    first = min(row.padding, fed - 1, lines.shape[1] - 1)
    seen = lines[first if is_square else 0, first]
    width = length if lines.shape[1] == fed else lines.shape[1]
    if not is_square:
        return seen.expand(*[1] * (mask.dim() - 1), width).clone()
    hidden = lines[first, -1] if first < lines.shape[1] - 1 else ~seen if mask.dtype == torch.bool else seen - torch.inf
    slots = torch.arange(max(width, length), device=mask.device)
    return torch.where(slots[:width] <= slots[:length, None], seen, hidden).reshape(
        *[1] * (mask.dim() - 2), length, width
    )


@functools.cache
def is_loops(name: str) -> bool:
    """Whether an argument of this name keeps a loop's books, and so is no setting."""
    return name in TARGETS or is_cache_name(name) or LOOPS.search(name) is not None


def is_by_row(value: Any, rows: int) -> bool:
    """Whether it has one plain value for each row, as the names of their adapters are."""
    is_list = value.dim() == 1 if isinstance(value, Tensor) else type(value) in (list, tuple) and is_slight(value)
    return is_list and len(value) == rows


@dataclass
class FirstCall:
    """Its arguments, as they were before it ran."""

    names: tuple[str | None, str | None]  # of the ids and of the embeddings
    arguments: Arguments
    rows: int
    fed: int
    axes: int  # of the ids
    tokens: Arguments | None = None  # its own, if all else that it was given is kept too

    @staticmethod
    def of(call: Call, rows: int, fed: int, earlier: "FirstCall | None" = None) -> "FirstCall":
        """A step that most likely goes on with a sequence does not copy its cache, and takes an `earlier` call's."""
        given: Arguments = {}
        is_whole = call.is_forward
        for name, value in call.arguments.items() if call.is_forward else ():
            if earlier is None or is_slight(value) or name in call.names:
                given[name] = frozen(value)
                continue
            is_whole = False
            if name in earlier.arguments:
                given[name] = earlier.arguments[name]
        tokens = {name: given.pop(name) for name in call.names if name in given}
        names = call.names if call.is_forward else (next(iter(anatomy.parameters(call.module)), None), None)
        axes = call.ids.dim() if call.ids is not None and call.is_forward else 2
        return FirstCall(names, given, rows, fed, axes, tokens if is_whole else None)

    def again(self) -> Arguments:
        """Just as the program made it."""
        assert self.tokens is not None
        return {name: frozen(value, thaws=True) for name, value in (self.tokens | self.arguments).items()}

    def has_mask(self) -> bool:
        return any("mask" in name and isinstance(value, Tensor) for name, value in self.arguments.items())

    def _stretched(self, name: str, value: Any, length: int, rows: int, row: Row) -> Any:
        if type(value) is int and value == self.fed and re.search("len|max|end|count", name):
            return length
        if not isinstance(value, Tensor):
            return frozen(value, thaws=True)
        if "mask" in name:
            made = causal_like(value, self.fed, length, self.rows, row)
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
            raise NoReference(f"the model was also given {name}, which cannot be rebuilt for a longer sequence")
        return frozen(value, thaws=True)

    def _of_row(self, value: Any, row: Row) -> Any:
        """A pass has no padding, so a row that is told where it starts there starts at 0."""
        own = value[row.index : row.index + 1]
        if isinstance(own, Tensor):
            return torch.zeros_like(own) if not own.is_floating_point() and int(own) == row.padding else own.clone()
        return type(own)([0]) if type(own[0]) is int and own[0] == row.padding else own

    def arguments_for(
        self, module: nn.Module, library: Library, given: Tensor, is_whole: bool, row: Row | None = None
    ) -> Arguments:
        """Unless it `is_whole`, optional positions and caches are left out: with them, the pass may share their bug."""
        parameters = anatomy.parameters(module)
        arguments = library.reference_arguments(module)
        for name, value in self.arguments.items():
            is_optional = name not in parameters or parameters[name].default is not parameters[name].empty
            is_cached = (
                value is not None and not isinstance(value, int | str) and ("pos" in name or is_cache_name(name))
            )
            is_left_out = is_optional and (name in TARGETS or (is_cached and not is_whole))
            if not library.is_carried(name, value) or (is_left_out and not name.startswith("args[")):
                continue
            is_own = (
                len(given) == 1 < self.rows and is_by_row(value, self.rows) and not re.search("pos|len|last|mask", name)
            )
            if row is not None and is_own:
                arguments[name] = self._of_row(value, row)
            else:
                arguments[name] = self._stretched(name, value, given.shape[1], len(given), row or Row())
        is_embedded = given.is_floating_point()
        known = anatomy.EMBEDDING_NAMES if is_embedded else anatomy.ID_NAMES
        name_of = self.names[is_embedded] or next((each for each in known if each in parameters), None)
        if name_of is None:
            raise NoReference("the model cannot take this sequence's inputs in a single call")
        return arguments | {name_of: given[0] if self.axes == 1 and not is_embedded else given}


def call_with(module: nn.Module, arguments: Arguments) -> Any:
    positional = sorted((name for name in arguments if name.startswith("args[")), key=lambda name: int(name[5:-1]))
    # In the order of the signature, since tokens with no telling name are known by coming first.
    named = [name for name in anatomy.parameters(module) | arguments if name in arguments and name not in positional]
    return module(*[arguments[name] for name in positional], **{name: arguments[name] for name in named})
