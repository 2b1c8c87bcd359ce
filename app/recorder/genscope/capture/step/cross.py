"""What a layer's cross-attention was handed, and what the encoder gave before that."""

import re
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from ...records.schema import Runs, SourceRecord
from ..attention.call import CHANNELS, AttentionCall
from ..attention.masks import runs_in
from ..model.inputs import Call
from ..readback import later
from ..taps.methods import Arguments
from ..tensors import Floats, first_tensor, on_host

MOST_KEPT = 256  # rows

Key = TypeVar("Key")
Value = TypeVar("Value")


def remember(kept: OrderedDict[Key, Value], key: Key, value: Value) -> Value:
    """Gives what the key already has, if anything."""
    value = kept.setdefault(key, value)
    kept.move_to_end(key)
    if len(kept) > MOST_KEPT:
        kept.popitem(last=False)
    return value


def sample_of(source: Tensor) -> Floats:
    return on_host(source[..., :CHANNELS]).copy()  # [rows, length, CHANNELS]


def source_among(arguments: Arguments, rows: int) -> Tensor | None:
    """Of a cross-attention module, whose first tensor is its queries' own."""
    given = [
        value
        for name, value in arguments.items()
        if isinstance(value, Tensor) and value.is_floating_point() and not re.search("mask|bias|pos", name)
    ]
    is_there = len(given) > 1 and given[1].dim() == 3 and len(given[1]) == rows and not given[1].is_meta
    return given[1] if is_there else None


def pads_at_the_ends(runs: Runs, length: int, fewest: int) -> Runs:
    return [[begin, end] for begin, end in runs if (begin == 0) != (end == length) and end - begin >= fewest]


class Encodings:
    """The padding of each row that an encoder gave lately, which the decoder is not always told of."""

    def __init__(self) -> None:
        self._sources: OrderedDict[int, SourceRecord] = OrderedDict()

    def add(self, call: Call, result: Any, pad: int | None) -> list[Runs]:
        """Gives the positions that the mask hides in each row."""
        given, output = call.embeddings if call.ids is None else call.ids, first_tensor(result)
        if (
            given is None
            or output is None
            or output.dim() != 3
            or output.shape[:2] != given.shape[:2]
            or output.is_meta
        ):
            return []
        rows, length = output.shape[:2]
        mask = call.arguments.get("attention_mask")
        if mask is not None and getattr(mask, "shape", None) != (rows, length):
            return []
        hidden = np.zeros((rows, length), bool) if mask is None else (mask == 0).cpu().numpy()
        pads = hidden & False if call.ids is None or pad is None else (call.ids == pad).cpu().numpy() & ~hidden
        for sample, padding, unmasked in zip(sample_of(output), runs_in(hidden), runs_in(pads), strict=True):
            source = SourceRecord(length, padding, pads_at_the_ends(unmasked, length, 2 if rows > 1 else 3))
            remember(self._sources, hash(sample.tobytes()), source)
        return runs_in(hidden)

    def add_any(self, arguments: Arguments, result: Any) -> list[Runs]:
        """For a hand-written encoder, whose mask may mark either kind of position. The longest row shows which."""
        if (output := first_tensor(result)) is None or output.dim() != 3 or output.is_meta or output.is_nested:
            return []
        for mask in [each for name, each in arguments.items() if "mask" in name and isinstance(each, Tensor)]:
            if mask.squeeze().shape != output.shape[:2] or mask.shape[0] != len(output):
                continue
            marks = (mask.squeeze() != 0).cpu().numpy()
            whole = marks[marks.all(1) | ~marks.any(1), 0]
            hidden = runs_in(marks != whole[0]) if len(set(whole.tolist())) == 1 else []
            if hidden and all(pads_at_the_ends(each, marks.shape[1], 1) == each for each in hidden):
                for sample, padding in zip(sample_of(output), hidden, strict=True):
                    remember(self._sources, hash(sample.tobytes()), SourceRecord(marks.shape[1], padding))
                return hidden
        return []

    def of(self, sample: Floats) -> SourceRecord:
        return self._sources.get(hash(sample.tobytes())) or SourceRecord(len(sample))


@dataclass
class CrossVisit:
    layer: int
    attended: AttentionCall
    source: Floats | None = None

    def on_source(self, source: Tensor | None) -> None:
        if source is not None:
            later(lambda part: setattr(self, "source", sample_of(part)), source[..., :CHANNELS])
