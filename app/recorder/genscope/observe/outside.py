"""Works out what a step goes on from where its layers cannot be watched, by what its cache holds before and after."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..errors import attempt
from . import anatomy
from .inputs import Call, cache_among
from .model import Model
from .positions import positions_among
from .sequences import Span
from .states import NO_STATE, reach, sums_of
from .tensors import ZERO_DIGEST, format_digests, local, tensors_in

CHANNELS = 4
NOT_WATCHED = (
    "the model is compiled, so nothing inside it was recorded: its masks, caches, states and the positions that it "
    "applied are not judged, and only its logits can be compared. To see inside it, record with --no-compiled or "
    "compiled=False"
)
COMPILED_LATE = (
    "the model was compiled after a sequence had begun, so its compiled steps could not be judged. Record with "
    "--verify or verify=True, which follows a sequence from its start"
)


def goes_on_from_unknown(spans: list[Span]) -> bool:
    return any(span.parent is None and (span.past > 0 or (span.guessed and span.fed == 1)) for span in spans)


def last_tensors(holder: Any, rows: int, axes: int = 2) -> list[Tensor]:
    """In a cache, these are the deepest layer's, which depend on all that came before."""
    found: dict[str, Tensor] = {}
    reach(holder, "", rows, found)
    return [local(each) for each in found.values() if each.dim() >= axes and len(each) >= rows][-2:]


def digests_of(tensors: list[Tensor], rows: int) -> list[str]:
    return format_digests(sums_of([each[:rows, ..., :CHANNELS] for each in tensors], rows))


def sizes_of(tensors: list[Tensor]) -> set[int]:
    """One of them counts the positions."""
    return {size for each in tensors for size in each.shape[1:-1]}


def kept_inside(model: Model, rows: int) -> list[Tensor]:
    stack = model.stack()
    parts = [] if stack is None else [stack, *(part for _, part in anatomy.parts_of(model.layers[-1]))]
    held = [value for part in parts for value in anatomy.attributes_of(part).values()]
    # A table that a layer reads, such as its mask, must not be taken for its cache.
    named = [value for part in parts for name, value in anatomy.attributes_of(part).items() if "cache" in name]
    return last_tensors(held + named, rows, axes=3)


def is_causal(mask: Tensor, past: int, fed: int) -> bool:
    """Whether each query sees all up to itself, whichever value stands for that."""
    queries = fed if mask.dim() > 1 and mask.shape[-2] == fed else 1
    lines = mask.reshape(-1, queries, mask.shape[-1])
    ends = torch.arange(past + fed - queries, past + fed, device=mask.device)
    return bool(
        ((lines == lines[0, -1, 0]) == (torch.arange(lines.shape[2], device=mask.device) <= ends[:, None])).all()
    )


class Outside:
    """Of one step. Where it is in doubt its sequences are marked as guessed, and nothing is held against them."""

    def __init__(self, model: Model, call: Call, cache: Any, rows: int, fed: int) -> None:
        self._model, self._arguments, self._cache, self._rows, self._fed = model, call.arguments, cache, rows, fed
        # A hand-written model may call its cache anything.
        others = [each for name, each in call.arguments.items() if name not in call.names and not NO_STATE.match(name)]
        self._holder = cache
        if cache is None and not model.library.is_regular and last_tensors(others, rows):
            self._holder = others
        held = self._held()
        self._before, self._sizes = digests_of(held, rows), sizes_of(held)
        self._after: list[list[str]] = []  # of the cache that it was given, and of the one that it returned
        self._room = 0  # the most positions that those can hold
        positions = positions_among(call.arguments)
        self._positions = None if positions is None or positions.shape[-1:] != (fed,) else positions.clone()

    def _held(self) -> list[Tensor]:
        is_inside = self._holder is None and not self._model.library.is_regular
        return kept_inside(self._model, self._rows) if is_inside else last_tensors(self._holder, self._rows)

    def meet_result(self, result: Any) -> None:
        rest = cache_among(dict(result)) if isinstance(result, Mapping) else result[1:] if type(result) is tuple else ()
        held, returned = self._held(), last_tensors(rest, self._rows)
        self._after = [digests_of(held, self._rows), digests_of(returned, self._rows)]
        self._room = max(sizes_of(held + returned), default=0)

    def left_by(self, row: int) -> set[str]:
        return {each[row] for each in self._after} - {ZERO_DIGEST}

    def _source(self, row: int) -> Span:
        """Without a parent if no step left the cache as it is."""
        for sequence in self._model.history.candidates(self._cache, None, row):
            if (length := sequence.cache_digests.get(self._before[row])) is not None:
                return Span(row, past=length, parent=sequence)
        return Span(row)

    def _untold(self, source: Span) -> Span:
        """Nobody says how much the cache holds."""
        row, first = source.row, None if self._positions is None else int(self._positions.flatten()[0])
        is_empty, is_unchanged = self._before[row] == ZERO_DIGEST, self._after[:1] == [self._before]
        if first == 0 or (is_empty and self.left_by(row)):
            return Span(row)
        if is_empty or (is_unchanged and self._holder is None):
            # It has no cache, or one that was not found.
            return Span(row, guessed=first is not None or self._fed == 1)
        # A buffer may have been emptied by a counter alone.
        is_sure = self._model.library.is_regular or source.past in (first, *self._sizes)
        return replace(source, guessed=source.parent is None or not is_sure)

    def _span(self, row: int, held: int | None, has_drafts: bool) -> Span:
        source, is_regular = self._source(row), self._model.library.is_regular
        if held is None:
            return self._untold(source)
        if held == 0:
            may_have_wrapped = self._fed == 1 and source.parent is not None and not is_regular
            return Span(row, guessed=may_have_wrapped)
        last = self._model.history.by_cache.get(self._cache) or []
        if source.parent is None and has_drafts and len(last) == self._rows and held <= last[row].length:
            return Span(row, past=held, parent=last[row])
        if held > source.past:
            return Span(row, past=held)
        may_evict = held < source.past if is_regular else held + self._fed > self._room
        return replace(source, past=held, guessed=may_evict)

    def _is_plain(self, past: int, has_request: bool) -> bool:
        """Whether each row is one sequence, all of which its queries see."""
        if "Quant" in type(self._cache).__name__:
            return False
        masks = [value for name, value in self._arguments.items() if "mask" in name and value is not None]
        if has_request or (self._model.library.is_regular and any(getattr(each, "ndim", 0) == 2 for each in masks)):
            return True
        if self._positions is not None and bool((self._positions[..., 1:] == 0).any()):
            return False
        tensors = [each for _, each in tensors_in(masks, "")]
        return len(tensors) >= len(masks) and all(
            attempt(lambda: is_causal(each, past, self._fed))  # noqa: B023 (it is called at once)
            for each in tensors
        )

    def spans(self, held: int | None, has_request: bool, has_drafts: bool) -> list[Span]:
        """`held` is what the cache or the caller says that it holds."""
        spans = [self._span(row, held, has_drafts) for row in range(self._rows)]
        is_plain = self._is_plain(spans[0].past, has_request)
        for span in spans:
            span.fed, span.guessed = self._fed, span.guessed or not is_plain
        return spans
