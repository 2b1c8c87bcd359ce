"""Reads the layers of one pass."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import nn

from ..base.errors import Remarks
from ..capture.attention.call import WATCHED, AttentionCall, LayerAttention
from ..capture.attention.masks import MaskReader, holds
from ..capture.attention.parts import LayerParts, PartReader
from ..capture.attention.products import ProductMode
from ..capture.model.inputs import hidden_among
from ..capture.model.model import Model
from ..capture.step.outputs import LayerOutputs, stream_of
from ..capture.tensors import Floats, on_host
from .opening import Feed
from .tampering import Tampering

QUERIES_KEPT = 64


@dataclass
class Pass:
    layers: list[int] = field(default_factory=list)
    summaries: Floats = field(default_factory=lambda: np.zeros((0, 0, 6), np.float32))  # [layers, positions, 6]
    windows: dict[int, int] = field(default_factory=dict)  # by layer
    queries: Floats | None = None  # of the first attention, at the first positions
    logits: dict[int, Floats] = field(default_factory=dict)  # of the tokens asked for, by position
    sees_ahead: bool = False
    is_blind: bool = False  # its last query sees no key
    leaks: bool = False  # the prompt sees what follows it
    rounds: bool = False  # it quantises its activations
    doubt: str = ""  # why it may not be what the program meant
    line: int = 0
    parts: LayerParts | None = None
    added: Floats | None = None  # by each of the model's parts, [parts, positions, 5]
    keys: Floats | None = None  # of the same layer, [positions, 2 × CHANNELS]


@dataclass(frozen=True)
class Variant:
    tampering: Tampering
    layer: int | None = None  # whose parts are read


PLAIN = Variant(Tampering())


class Watch:
    def __init__(self, model: Model, feed: Feed, variant: Variant, after_layer: Callable[[], None]) -> None:
        self._model, self._feed, self._variant, self._after_layer = model, feed, variant, after_layer
        self.length = feed.length or 0
        self.places = feed.places(self.length) if self.length else []
        self._remarks, self._masks, self._pass = Remarks(), MaskReader(), Pass(line=feed.line)
        self._outputs, self._added = LayerOutputs(self._remarks), LayerOutputs(Remarks())

    def around_part(self, number: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        with self._remarks:
            self._added.add(number, output, self._feed.rows, self.length)
        return output

    def around_layer(
        self, waiting: list[int], layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        proceed = functools.partial(forward, *args, **kwargs)
        if not waiting:
            return proceed()
        arguments = {str(place): each for place, each in enumerate(args)} | kwargs
        hidden = hidden_among(arguments)
        if not self.length and hidden is not None:
            self.length = hidden.shape[-2]
            self.places = self._feed.places(self.length)
        model, index, rows = self._model, waiting.pop(0), self._feed.rows
        attention = LayerAttention(rows, self.length, self._masks, self._remarks, self._pass.queries is None)
        proceed = functools.partial(self._variant.tampering.around_layer, index, self.places, proceed)
        if index == self._variant.layer and not model.has_fused_attention:
            attention.parts = PartReader(rows, self.length, reads_inlets=True)
            proceed = functools.partial(attention.parts.around, index, layer, hidden, proceed)
        may_attend = "attention" in model.kinds[index] or not model.kinds[index]
        is_wanted = not model.behaviour.is_seen_inside and (
            index == self._variant.layer or not model.library.has_known_layers
        )
        attention.is_open = index in model.behaviour.attending or (may_attend and is_wanted)
        is_patched = model.library.has_known_layers and not model.behaviour.needs_mode.get((index, False), True)
        needs_mode = attention.is_open and not model.has_fused_attention and not is_patched
        try:
            WATCHED.attention = attention
            output = ProductMode(attention).around(proceed) if needs_mode else proceed()
        finally:
            WATCHED.attention = None
        with self._remarks:
            self._outputs.add(index, stream_of(layer, output), rows, self.length)
            if (attended := attention.whole()) is not None and attended.visible.queries == self.length:
                self._read(index, attended)
            if attention.parts is not None:
                if (view := model.library.view_cache(arguments)) is not None:
                    held = view.state(index, rows)
                    attention.parts.add_state(held.convolution, held.recurrent)
                self._pass.parts = attention.parts.summaries().get(index)
        self._after_layer()
        return output

    def _read(self, index: int, attended: AttentionCall) -> None:
        done, places, line, boundary = self._pass, self.places, self._feed.line, self._feed.boundary
        first, last = (sum(end - begin for begin, end in attended.visible.of(line, places[at])) for at in (0, -1))
        # An adapter may add keys before the sequence's own. A buffer's spare slots come after them, and are not seen.
        reach = max((end for _, end in attended.visible.of(line, places[-1])), default=0)
        if reach <= self.length <= attended.visible.keys:
            done.windows[index] = last if last < len(places) else 0
            done.sees_ahead |= first > 1
            done.is_blind |= last == 0
            if index == self._variant.layer and attended.samples is not None:
                done.keys = on_host(attended.samples[line, places])
            if boundary:
                done.leaks |= holds(attended.visible.of(line, places[boundary - 1]), places[boundary])
        if attended.query is not None:
            done.queries = on_host(attended.query[line, places[:QUERIES_KEPT]])

    def result(self) -> Pass:
        self._pass.layers, summaries = self._outputs.summaries()
        if self._pass.layers:
            self._pass.summaries = summaries[:, self._feed.line, self.places]
        if (added := self._added.table(len(self._model.parts), self._feed.rows, self.length)) is not None:
            self._pass.added = added[:, self._feed.line, self.places]
        return self._pass
