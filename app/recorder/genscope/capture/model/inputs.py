"""The tensors that reach a model and its layers."""

import functools
import operator
import re
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ...records.schema import InputRecord
from ..readback import after_sync, later
from ..taps.methods import Arguments
from ..tensors import (
    byte_count,
    device_name,
    digest,
    digest_sums,
    dtype_name,
    format_digests,
    has_digest,
    is_few,
    local,
    tensors_in,
)
from .anatomy import EMBEDDING_NAMES, ID_NAMES

SLIGHT = 1 << 12  # values


@functools.cache
def is_cache_name(name: str) -> bool:
    named = re.search(r"cache|past|^prev|mems|memory|(^|_)kvs?($|_)|(^|_)(?<!hidden_)states?$|inference_params", name)
    return named is not None and re.search("position|len|use_|mask|^cross_attention_states", name) is None


def is_slight(value: Any) -> bool:
    """A plain value, a list of such, or a small tensor."""
    if isinstance(value, Tensor):
        return value.numel() <= SLIGHT
    items = value if type(value) in (list, tuple) else [value]
    return all(isinstance(each, int | float | str | None) for each in items)


def cache_among(arguments: Arguments) -> Any:
    for name, value in arguments.items():
        if value is not None and is_cache_name(name) and not isinstance(value, int | str):
            return value
    return None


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


def tokens_among(arguments: Arguments) -> tuple[str | None, str | None]:
    """The names of the ids and of the embeddings."""
    ids = next(iter([name for name in ID_NAMES if isinstance(arguments.get(name), Tensor)]), None)
    rows = next(iter([name for name in EMBEDDING_NAMES if isinstance(arguments.get(name), Tensor)]), None)
    if ids == "input_ids" or rows is not None:
        return ids if ids in ("input_ids", "inputs") else None, rows
    name = ids or next(iter(arguments), "")
    given = arguments.get(name)
    if not isinstance(given, Tensor) or given.dtype == torch.bool:
        return None, None
    if given.is_floating_point():
        return None, name if given.dim() == 3 else None
    return name if given.dim() <= 3 else None, None


def hidden_among(arguments: Arguments) -> Tensor | None:
    for value in arguments.values():
        if isinstance(value, Tensor) and value.is_floating_point():
            return value
    return None


def set_digest(owner: object, name: str, tensor: Tensor) -> None:
    if not tensor.is_cuda or not has_digest(tensor):
        setattr(owner, name, digest(tensor))
    elif is_few(tensor := local(tensor)):
        later(lambda copy: setattr(owner, name, digest(copy)), tensor)
    else:
        later(lambda sums: setattr(owner, name, format_digests(sums)[0]), digest_sums(tensor.reshape(1, -1)))


@dataclass(slots=True)
class Given:
    """A tensor that a call was given."""

    path: str
    tensor: Tensor
    digest: str | None = None  # as the call began


@dataclass(eq=False)
class Call:
    """A call in progress of a decoder stack, or of a module around one."""

    module: nn.Module
    arguments: Arguments
    is_forward: bool = True
    digests: list[Given] = field(default_factory=list)  # only the outermost call takes them
    steps: int = 0  # that it has made
    is_assumed: bool = False  # it lies inside compiled code, and is taken to get its caller's arguments
    is_compiled: bool = False

    def __post_init__(self) -> None:
        self.names = tokens_among(self.arguments)
        self.ids: Tensor | None = self.arguments.get(self.names[0] or "")
        self.embeddings: Tensor | None = self.arguments.get(self.names[1] or "")

    def take_digests(self) -> None:
        self.digests = [Given(path, tensor) for path, tensor in tensors_among(self.arguments)]
        for given in self.digests:
            set_digest(given, "digest", given.tensor)


class Inputs:
    """A step's `inputs`, with each tensor listed once."""

    def __init__(self) -> None:
        self.records: list[InputRecord] = []
        self._indices: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        self._watched: list[tuple[InputRecord, Given]] = []
        self._last_form: tuple[Any, ...] = ()
        self._last_first = 0
        self._last_others: list[Any] = []
        self._last_indices: list[int] = []
        self.keep: Callable[[int, Tensor], None] | None = None

    def index_of(self, path: str, tensor: Tensor) -> int:
        known = self._indices.get(id(tensor))
        if known is not None and known[0]() is tensor:
            return known[1]
        index = len(self.records)
        self._indices[id(tensor)] = weakref.ref(tensor), index
        held = local(tensor)
        self.records.append(
            InputRecord(path, held.shape, dtype_name(held.dtype), device_name(held.device), byte_count(held))
        )
        if self.keep is not None:
            self.keep(index, held)
        return index

    def add_callers(self, stack: Call, outermost: Call, is_input: Callable[[str, Tensor], bool]) -> None:
        for path, tensor in tensors_among(stack.arguments):
            self.index_of(path, tensor)
        for given in outermost.digests:
            # A wrapper may have made a longer mask of its caller's, which must not be taken for the stack's.
            path = "outer_attention_mask" if given.path == "attention_mask" else given.path
            record = self.records[self.index_of(path, given.tensor)]
            if is_input(given.path, given.tensor):
                self._watched.append((record, given))
        outermost.digests, watched = [], self._watched

        def add_digests() -> None:
            for record, given in watched:
                record.before = given.digest

        after_sync(add_digests)

    def add_layers(self, arguments: Arguments) -> list[int]:
        """Most layers get the same objects as the one before, but for their first, whose record is the same."""
        (name, first), *others = arguments.items()
        if not isinstance(first, Tensor):
            return self._add_each(arguments)
        form = name, type(first), first.shape, first.dtype, first.device
        if form != self._last_form or type(first) is not Tensor:
            self._last_form, self._last_first = form, self.index_of(name, first)
        if len(others) != len(self._last_others) or not all(
            map(operator.is_, [value for _, value in others], self._last_others)
        ):
            self._last_others, self._last_indices = [value for _, value in others], self._add_each(dict(others))
        return [self._last_first, *self._last_indices]

    def _add_each(self, arguments: Arguments) -> list[int]:
        return [
            self.index_of("padding_mask" if path == "attention_mask" and tensor.dim() == 2 else path, tensor)
            for path, tensor in tensors_among(arguments)
        ]

    def take_digests_after(self) -> None:
        watched, self._watched = self._watched, []
        for record, given in watched:
            set_digest(record, "after", given.tensor)
