"""The recurrent state that goes into a layer, and the one that comes out."""

import re
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ...records.schema import StateRecord
from ..readback import later
from ..taps.methods import Arguments
from ..tensors import byte_count, digest_sums, dtype_name, format_digests, local, on_host
from .anatomy import attributes_of, items_of, parts_of

NO_STATE = re.compile(r"\w*(mask|resid|pos|freq|cos|sin)")
MOST_BANDS = 64
MOST_DEPTH = 4
MOST_VALUES = 1 << 26


def total_of(sums: list[Tensor], rows: int) -> Tensor:
    """Of digests. It stays on their GPU."""
    total = torch.zeros(rows, dtype=torch.int64, device=sums[0].device if sums and sums[0].is_cuda else "cpu")
    for each in sums:
        total += each.to(total.device)
    return total


def sums_of(parts: list[Tensor], rows: int) -> Tensor:
    return total_of([digest_sums(part.reshape(rows, -1)) for part in parts], rows)


def set_digests(record: StateRecord, name: str, sums: Tensor) -> None:
    later(lambda found: setattr(record, name, format_digests(found)), sums)


def head_norms(state: Tensor) -> Tensor:
    """[rows, heads]. Where there are channels and no heads, they are summed up in bands."""
    heads = state.shape[1]
    if state.dim() < 4:
        heads = max(bands for bands in range(1, MOST_BANDS + 1) if heads % bands == 0)
    norms: Tensor = torch.linalg.vector_norm(state.reshape(len(state), heads, -1), dim=2)
    return norms


@dataclass
class State:
    recurrent: list[Tensor]
    convolution: list[Tensor]

    def sums(self, rows: int) -> Tensor:
        return sums_of([*self.recurrent, *self.convolution], rows)

    def main(self) -> Tensor | None:
        return next(iter(self.recurrent or self.convolution), None)

    def describe(self, record: StateRecord, before: Tensor | None, rows: int) -> None:
        after = self.main()
        if after is None:
            record.before = ()
            return
        set_digests(record, "after", self.sums(rows))
        record.dtype, record.shape = dtype_name(after.dtype), after.shape
        record.conv_shape = self.convolution[0].shape if self.convolution else ()
        record.bytes = sum(map(byte_count, (*self.recurrent, *self.convolution)))
        if len(after) == rows:
            change = after.float() if before is None or before.shape != after.shape else after.float() - before.float()

            def set_norms(norm: Tensor, change: Tensor) -> None:
                record.norm, record.change = on_host(norm), on_host(change)

            later(set_norms, head_norms(after.float()), head_norms(change))


def reach(value: Any, path: str, rows: int, found: dict[str, Tensor], depth: int = 0) -> None:
    """The tensors in it that could be a state."""
    if isinstance(value, Tensor):
        is_batched = value.dim() > 1 and (rows in (1, len(value)) or value.shape[:2] == (1, rows))
        if is_batched and value.is_floating_point() and 0 < value.numel() <= MOST_VALUES and not value.is_meta:
            found[path] = value
    elif depth < MOST_DEPTH and not isinstance(value, nn.Module | type) and not callable(value):
        held = value if isinstance(value, list | tuple | dict) else getattr(value, "__dict__", ())
        for key, item in items_of(held):
            reach(item, f"{path}.{key}", rows, found, depth + 1)


@dataclass
class Found:
    """What a layer could reach as it started."""

    tensors: dict[str, Tensor]
    marks: dict[str, Any]  # for each of those, something that differs once it has been written to
    written: list[Tensor] = field(default_factory=list)
    before: list[Tensor] = field(default_factory=list)  # the digests of what those replaced
    grows: bool = False  # so it is no state, but the keys of an attention that was not seen
    is_inside: bool = False  # it is kept in the model, so nobody handed it to this step


class StateFinder:
    """For a cache that nothing is known of, a layer's state is what it changes or hands back besides its output."""

    def __init__(self, rows: int) -> None:
        self._rows = rows
        self._sums: dict[int, tuple[Tensor, Tensor]] = {}  # each tensor's digests when the step first met it

    def _reachable(self, layer: nn.Module, arguments: Arguments, hidden: Tensor | None) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        for name, value in arguments.items():
            if value is not hidden:
                reach(value, name, self._rows, found)
        for name, part in parts_of(layer):
            for key, value in attributes_of(part).items():
                if key != "config":
                    reach(value, f".{name}.{key}", self._rows, found)
        return found

    def _mark_of(self, tensor: Tensor) -> Any:
        return sums_of([tensor], self._rows).tolist() if tensor.is_inference() else tensor._version

    def enter(self, layer: nn.Module, arguments: Arguments, hidden: Tensor | None) -> Found:
        tensors = self._reachable(layer, arguments, hidden)
        for tensor in tensors.values():
            if id(tensor) not in self._sums:
                self._sums[id(tensor)] = tensor, sums_of([local(tensor)], self._rows)
        return Found(tensors, {path: self._mark_of(tensor) for path, tensor in tensors.items()})

    def leave(self, found: Found, layer: nn.Module, arguments: Arguments, hidden: Tensor | None, output: Any) -> None:
        for path, tensor in self._reachable(layer, arguments, hidden).items():
            old = found.tensors.get(path)
            if old is not tensor or self._mark_of(tensor) != found.marks[path]:
                self._note_written(found, tensor, old)
                found.is_inside |= path.startswith(".")
        if found.written or not isinstance(output, tuple | list):
            return
        returned: dict[str, Tensor] = {}
        reach(output[1:], "", self._rows, returned)
        given = [tensor for path, tensor in found.tensors.items() if path[0] != "." and not NO_STATE.match(path)]
        residual = getattr(output[0], "shape", None)
        parts = [tensor for path, tensor in returned.items() if path.count(".") > 1 or tensor.shape != residual]
        # Those that keep their shape choose first, since another part may have been given as None.
        for tensor in sorted(parts, key=lambda part: all(each.shape != part.shape for each in given)):
            old = next((each for each in given if each.shape == tensor.shape), next(iter(given), None))
            given = [each for each in given if each is not old]
            self._note_written(found, tensor, old)

    def _note_written(self, found: Found, tensor: Tensor, old: Tensor | None) -> None:
        found.written.append(tensor)
        if old is not None:
            found.grows |= old.shape != tensor.shape
            found.before.append(self._sums[id(old)][1])

    def describe(self, found: Found, record: StateRecord) -> State:
        """Once the step has ended, since a later layer may write to the same tensor."""
        set_digests(record, "before", total_of(found.before, self._rows))
        state = State(sorted(map(local, found.written), key=lambda part: -part.numel()), [])
        state.describe(record, None, self._rows)
        return state
