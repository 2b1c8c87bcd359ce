"""The call that opens a sequence with more than tokens: an image, audio, an encoder's input or a soft prompt.

The reference makes that call again, with the tokens that followed, so that the model does for itself whatever it does
with them.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..capture.model.library import WholeCall
from ..capture.model.media import kind_of
from ..capture.taps.methods import Arguments
from ..capture.tensors import tensors_in
from .refusal import NoReference


@dataclass
class Feed:
    """The input of one pass."""

    arguments: Callable[[nn.Module], Arguments]
    rows: int
    line: int  # the row that counts
    places: Callable[[int], list[int]]  # of the sequence's positions, given how many the layers run
    boundary: int | None = None  # the first of the sequence's positions that must not be seen by an earlier one
    length: int | None = None  # that the layers run, if it is known


class Opening:
    def __init__(self, call: WholeCall, step_rows: int) -> None:
        self.module = weakref.ref(call.module)
        self.prefix = call.prefix
        self._name, self.names = call.name, set(call.arguments)
        self._ids = None if call.ids is None else call.ids.clone()
        self._arguments: Arguments | None = {name: copied(value) for name, value in call.arguments.items()}
        sizes = [len(each) for _, each in tensors_in(call.arguments, "") if each.dim()]
        self._rows = len(self._ids) if self._ids is not None else min(sizes, default=1)
        self._repeats = max(step_rows // self._rows, 1)  # for beams and samples
        self._counts_positions = call.takes_positions
        mask = call.mask if self._ids is not None else None
        self._is_real = (
            None if self._ids is None else torch.ones_like(self._ids, dtype=torch.bool) if mask is None else mask != 0
        )

    def release(self) -> None:
        """Images are large, and a sequence is remembered for long after its last step."""
        self._arguments = None

    def start_of(self, step_row: int, added: int) -> "Start":
        """`added` are the positions that the model puts among the prompt's."""
        row = min(step_row // self._repeats, self._rows - 1)
        return Start(self, row, 0 if self._is_real is None else int(self._is_real[row].sum()) + added)

    @property
    def length(self) -> int:
        return 0 if self._ids is None else self._ids.shape[1]

    def _is_per_token(self, name: str, value: object) -> bool:
        is_shaped = isinstance(value, Tensor) and self._ids is not None and value.shape[:2] == self._ids.shape
        return is_shaped and isinstance(value, Tensor) and not kind_of(name, value) and "encoder" not in name

    def feeds(self, start: "Start", tokens: list[int], device: torch.device) -> list[Feed]:
        """The ways to go on with `tokens`. What marks a prefix may have to repeat its last value, or to flip it."""
        if self._arguments is None:
            raise NoReference("the sequence's attachments had been discarded by the time it continued")
        more = torch.tensor(tokens, dtype=torch.int64, device=device if self._ids is None else self._ids.device)
        if self._ids is None:
            arguments = {name: row_of(value, start.row, self._rows) for name, value in self._arguments.items()}
            return [
                Feed(
                    lambda _: arguments | {self._name: more[None]},
                    1,
                    0,
                    lambda length: list(range(length)),
                    1 if len(more) > 1 else None,
                )
            ]
        return [self._feed(start, more, flips) for flips in (False, True)]

    def _feed(self, start: "Start", more: Tensor, flips: bool) -> Feed:
        assert self._arguments is not None
        assert self._ids is not None
        assert self._is_real is not None
        marks = {name: value for name, value in self._arguments.items() if self._is_per_token(name, value)}
        others = {name: value for name, value in self._arguments.items() if name not in marks}
        # The patches of a batch's images lie in one tensor, which only the model can share out.
        is_alone = self._rows == 1 or not any(isinstance(value, Tensor | list) for value in others.values())
        own = self._is_real[start.row]

        def extended(given: Tensor, tail: Tensor | None = None) -> Tensor:
            given = given[start.row][own.to(given.device)][None] if is_alone else given
            if tail is None:
                tail = given[:, -1:] if not flips or given.dim() > 2 else (given[:, -1:] == 0).to(given.dtype)
            return torch.cat([given, tail.expand(len(given), len(more), *given.shape[2:])], 1)

        is_real = extended(self._is_real, own.new_ones(1, 1))
        arguments = others | {name: extended(value) for name, value in marks.items()}
        arguments |= {self._name: extended(self._ids, more[None].to(self._ids.dtype)), "attention_mask": is_real.long()}
        if self._counts_positions and not is_real.all():
            arguments["position_ids"] = (is_real.cumsum(1) - 1).clamp(min=0)
        line, count = 0 if is_alone else start.row, start.length + len(more)

        def places(length: int) -> list[int]:
            is_padded = not is_real[line].all()
            found = is_real[line].nonzero().flatten().tolist() if is_padded else list(range(length))
            if len(found) < count or (is_padded and length != is_real.shape[1]):
                raise NoReference("the model runs different positions for the whole sequence than it did step by step")
            return found[len(found) - count :]

        return Feed(lambda _: arguments, len(is_real), line, places, start.length if len(more) else None)


@dataclass(frozen=True)
class Start:
    """One row of an opening."""

    opening: Opening
    row: int
    length: int  # the sequence's first positions, which the opening's own ids stand for


def changed(value: object, change: Callable[[Tensor], Tensor]) -> object:
    """An encoder's output is a tuple, or a mapping whose first field is all that the decoder reads."""
    if isinstance(value, dict) and value:
        name, first = next(iter(value.items()))
        return type(value)(**{name: change(first)}) if isinstance(first, Tensor) else value
    if type(value) in (list, tuple) and isinstance(value, list | tuple):
        return type(value)(changed(each, change) for each in value)
    return change(value) if isinstance(value, Tensor) else value


def copied(value: object) -> object:
    return changed(value, lambda tensor: tensor.detach().clone())


def row_of(value: object, row: int, rows: int) -> object:
    """`generate` repeats the rows of an encoder's output in place, for its beams."""

    def pick(tensor: Tensor) -> Tensor:
        is_batched = tensor.dim() > 0 and (len(tensor) == rows or not isinstance(value, Tensor))
        return tensor[row * len(tensor) // rows, None] if is_batched else tensor

    return changed(value, pick)
