"""The few layers whose projections are watched: one for the position applied, and one of each kind for its values."""

import numpy as np
from torch import nn

from ..records.schema import RECURRENT, ModelInfo
from .attention import CHANNELS, AttentionCall
from .projections import LEARNED_FROM, Capture, Probe, find_values
from .rotation import UNKNOWN, Rotation, RotationLearner
from .tensors import Floats, Integers, on_host


class Probes:
    def __init__(self, layers: list[nn.Module], info: ModelInfo, is_delicate: bool, watches_keys: bool) -> None:
        attending = [index for index, layer in enumerate(info.layers) if layer.mask not in ("", RECURRENT)]
        attending = attending or [index for index, layer in enumerate(info.layers) if not layer.mask]
        self._is_delicate = is_delicate
        deepest = {(info.layers[index].mask, info.layers[index].window): index for index in attending}
        self.of_values: dict[int, Probe] = {}
        self.of_query: dict[int, Probe] = {}
        for index in deepest.values():
            self.watch_values(index, layers[index])
        if attending and not is_delicate and info.positions in ("", "rotary") and info.position_axes == 1:
            self.of_query[attending[0]] = Probe(layers[attending[0]])
        self.of_key = {index: Probe(layers[index]) for index in self.of_query if watches_keys}
        self._learner = RotationLearner()
        self._rotation: Rotation | None = None
        self._may_add_positions = info.positions in ("", "learned")
        self.table_misses = 0  # steps in a row whose positions were in no table
        self.were_read = False  # the positions that the last step applied
        self.have_differed = False  # the positions applied from those given

    def remove_hooks(self) -> None:
        for probe in (*self.of_values.values(), *self.of_query.values(), *self.of_key.values()):
            probe.remove_hooks()

    def follow_layers(self) -> None:
        for probe in (*self.of_values.values(), *self.of_key.values()):
            probe.follow_layer()
        for probe in self.of_query.values():
            if probe.follow_layer():
                self._learner, self._rotation = RotationLearner(), None

    def wants_hidden(self) -> bool:
        """Whether the first layer's input may show the positions, as rows of a table that were added to it."""
        return self._may_add_positions and self._rotation is None and self.table_misses < 2

    def watch_values(self, index: int, layer: nn.Module) -> None:
        if index not in self.of_values and not self._is_delicate:
            self.of_values[index] = Probe(layer)

    def values(self, capture: Capture, attended: AttentionCall) -> Floats | None:
        """[rows, fed, CHANNELS]: the step's own, as its projection gave them."""
        if capture.probe.source is None and attended.samples is not None:
            capture.probe.tries += 1
            runs = attended.visible.of(0, attended.queries - 1)
            values = on_host(attended.samples[0, :, CHANNELS:])
            capture.probe.source = find_values(
                capture.outputs(), values, attended.value_width, runs[-1][1] if runs else 0
            )
        channels = capture.channels()
        return None if channels is None else on_host(channels)

    def positions(self, capture: Capture, attended: AttentionCall, likely: Integers) -> Integers | None:
        """[rows, fed]. None while it is not known how the model turns its queries."""
        if attended.query is None:
            return None
        query = on_host(attended.query)
        if self._rotation is None:
            capture.probe.tries += 1
            learned = self._learner.learn(capture.outputs(), query[0, -LEARNED_FROM:])
            capture.probe.source, self._rotation = learned or (None, None)
        channels = capture.channels()
        if self._rotation is None or channels is None or channels.shape != query.shape:
            return None
        projected = on_host(channels)
        found = np.stack([self._rotation.positions(*row) for row in zip(projected, query, likely, strict=True)])
        return None if (found == UNKNOWN).all() and not self.have_differed else found

    def key_positions(self, capture: Capture, keys: Floats, of_queries: Integers) -> Integers | None:
        """The same for the step's own keys, [rows, fed, width], which should be turned as their queries are."""
        if self._rotation is None:
            return None
        if capture.probe.source is None:
            capture.probe.tries += 1
            last = slice(-LEARNED_FROM, None)
            capture.probe.source = self._rotation.find_keys(capture.outputs(), keys[0, last], of_queries[0, last])
        if (channels := capture.channels()) is None:
            return None
        return np.stack(
            [self._rotation.positions(*row) for row in zip(on_host(channels), keys, of_queries, strict=True)]
        )
