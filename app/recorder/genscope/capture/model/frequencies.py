"""The tables from which a model makes its rotary encoding. They are recorded when they are first seen, or change."""

import re
import weakref
from collections.abc import Callable

import torch
from torch import Tensor, nn

from ...records.schema import Frequencies
from ..tensors import local, on_host
from .anatomy import Named, attributes_of

TABLE = re.compile(r"(^|_)(freqs?(_cis|_cos)?|cos(_cached?)?|rope_cache)$")


class FrequencyTables:
    def __init__(self, parts: Named, configured: Callable[[nn.Module, str], Tensor | None]) -> None:
        tables = [
            (name, part, key)
            for name, part in parts
            for key, value in attributes_of(part).items()
            if isinstance(value, Tensor) and TABLE.search(key) and "original" not in key
        ]
        self._tables = [(f"{name}.{key}".lstrip("."), weakref.ref(part), key) for name, part, key in tables]
        self._configured = configured
        self._marks: list[tuple[int, int]] = []
        self._held: list[Tensor] = []  # so that no other tensor gets their ids

    def changes(self) -> list[Frequencies]:
        found = [(name, part, key) for name, reference, key in self._tables if (part := reference()) is not None]
        tensors = [getattr(part, key, None) for _, part, key in found]
        marks = [
            (id(each), each._version) if isinstance(each, Tensor) and not each.is_inference() else (id(each), 0)
            for each in tensors
        ]
        if marks == self._marks:
            return []
        records = []
        for (name, part, key), tensor in zip(found, tensors, strict=True):
            if not isinstance(tensor, Tensor) or tensor.is_meta or not tensor.numel():
                continue
            record = Frequencies(name, not bool(local(tensor).any()) or not bool(torch.isfinite(local(tensor)).all()))
            # A table of angles may grow with the context, and only the frequencies themselves say how keys are turned.
            if key.endswith("inv_freq") and tensor.dim() == 1:
                due = self._configured(part, key)
                record.values, record.configured = on_host(tensor).copy(), None if due is None else on_host(due)
            records.append(record)
        self._marks, self._held = marks, [each for each in tensors if isinstance(each, Tensor) and each.dim() == 1]
        return records
