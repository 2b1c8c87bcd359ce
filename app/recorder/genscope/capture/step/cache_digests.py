"""What a cache holds before and after a step, which is all that shows where a compiled step goes on from."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..model import anatomy
from ..model.inputs import Call, cache_among
from ..model.model import Model
from ..model.positions import positions_among
from ..model.states import NO_STATE, reach, sums_of
from ..tensors import ZERO_DIGEST, format_digests, local

CHANNELS = 4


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


class CacheDigests:
    def __init__(self, model: Model, call: Call, cache: Any, rows: int, fed: int) -> None:
        self._model = model
        self._rows = rows
        # A hand-written model may call its cache anything.
        others = [each for name, each in call.arguments.items() if name not in call.names and not NO_STATE.match(name)]
        self.holder = cache
        if cache is None and not model.library.has_explicit_cache and last_tensors(others, rows):
            self.holder = others
        held = self._held()
        self.before = digests_of(held, rows)
        self.sizes = sizes_of(held)
        self.after: list[list[str]] = []  # of the cache that it was given, and of the one that it returned
        self.room = 0  # the most positions that those can hold
        positions = positions_among(call.arguments)
        self.positions = None if positions is None or positions.shape[-1:] != (fed,) else positions.clone()

    def _held(self) -> list[Tensor]:
        is_inside = self.holder is None and not self._model.library.has_explicit_cache
        return kept_inside(self._model, self._rows) if is_inside else last_tensors(self.holder, self._rows)

    def on_result(self, result: Any) -> None:
        rest = cache_among(dict(result)) if isinstance(result, Mapping) else result[1:] if type(result) is tuple else ()
        held, returned = self._held(), last_tensors(rest, self._rows)
        self.after = [digests_of(held, self._rows), digests_of(returned, self._rows)]
        self.room = max(sizes_of(held + returned), default=0)

    def left_by(self, row: int) -> set[str]:
        return {each[row] for each in self.after} - {ZERO_DIGEST}
