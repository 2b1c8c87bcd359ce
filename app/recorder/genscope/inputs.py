"""The tensors that reach a model and its layers."""

import weakref
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from .anatomy import EMBEDDING_NAMES, ID_NAMES
from .caches import is_cache_name
from .taps import Arguments
from .tensors import byte_count, device_name, digest, dtype_name, local, tensors_in
from .writer import Info


def tensors_among(arguments: Arguments) -> list[tuple[str, Tensor]]:
    """Caches aside, which are meant to change."""
    found = []
    for name, value in arguments.items():
        if value is None or is_cache_name(name):
            continue
        if isinstance(value, Tensor):
            found.append((name, value))
        elif not isinstance(value, int):
            found.extend(tensors_in(value, name))
    return found


def ids_among(arguments: Arguments) -> Tensor | None:
    given = (arguments.get(name) for name in ID_NAMES)
    ids = next((value for value in given if isinstance(value, Tensor)), None)
    return ids if ids is not None and ("input_ids" in arguments or not ids.is_floating_point()) else None


def embeddings_among(arguments: Arguments) -> Tensor | None:
    return next((arguments[name] for name in EMBEDDING_NAMES if isinstance(arguments.get(name), Tensor)), None)


def hidden_among(arguments: Arguments) -> Tensor | None:
    return next((value for value in arguments.values() if isinstance(value, Tensor)), None)


@dataclass(eq=False)
class Call:
    """A call in progress of a decoder stack, or of a module around one."""

    module: nn.Module
    arguments: Arguments
    digests: list[tuple[str, Tensor, str | None]] = field(default_factory=list)  # only the outermost call takes them
    steps: list[Any] = field(default_factory=list)

    def take_digests(self) -> None:
        self.digests = [(path, tensor, digest(tensor)) for path, tensor in tensors_among(self.arguments)]


class Inputs:
    """A step's `inputs`, with each tensor listed once."""

    def __init__(self) -> None:
        self.records: list[Info] = []
        self._indices: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        self._watched: list[tuple[Info, Tensor]] = []

    def index_of(self, path: str, tensor: Tensor) -> int:
        known = self._indices.get(id(tensor))
        if known is not None and known[0]() is tensor:
            return known[1]
        index = len(self.records)
        self._indices[id(tensor)] = weakref.ref(tensor), index
        self.records.append(
            {
                "path": path,
                "shape": local(tensor).shape,
                "dtype": dtype_name(tensor.dtype),
                "device": device_name(tensor.device),
                "bytes": byte_count(tensor),
            }
        )
        return index

    def add_callers(self, stack: Call, outermost: Call) -> None:
        for path, tensor in tensors_among(stack.arguments):
            self.index_of(path, tensor)
        for path, tensor, before in outermost.digests:
            # A wrapper may have made a longer mask of its caller's, which must not be taken for the stack's.
            record = self.records[self.index_of("outer_" + path if path == "attention_mask" else path, tensor)]
            record["before"] = before
            self._watched.append((record, tensor))
        outermost.digests = []

    def add_layers(self, arguments: Arguments) -> list[int]:
        return [
            self.index_of("padding_mask" if path == "attention_mask" and tensor.dim() == 2 else path, tensor)
            for path, tensor in tensors_among(arguments)
        ]

    def take_digests_after(self) -> None:
        watched, self._watched = self._watched, []
        for record, tensor in watched:
            record["after"] = digest(tensor)
