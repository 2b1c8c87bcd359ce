"""The few layers whose projections are watched: one for the position applied, and one of each kind for its values."""

from torch import nn

from ...records.schema import RECURRENT, ModelInfo
from .projections import Probe


class Probes:
    def __init__(self, layers: list[nn.Module], info: ModelInfo, has_fused_attention: bool, watches_keys: bool) -> None:
        attending = [index for index, layer in enumerate(info.layers) if layer.mask not in ("", RECURRENT)]
        attending = attending or [index for index, layer in enumerate(info.layers) if not layer.mask]
        self._has_fused_attention = has_fused_attention
        deepest = {(info.layers[index].mask, info.layers[index].window): index for index in attending}
        self.of_values: dict[int, Probe] = {}
        self.of_query: dict[int, Probe] = {}
        for index in deepest.values():
            self.watch_values(index, layers[index])
        if attending and not has_fused_attention and info.positions in ("", "rotary") and info.position_axes == 1:
            self.of_query[attending[0]] = Probe(layers[attending[0]])
        self.of_key = {index: Probe(layers[index]) for index in self.of_query if watches_keys}
        # Whether the first layer's input may show the positions, as rows of a table that were added to it.
        self.wants_hidden = info.positions in ("", "learned")
        self.query_changes = 0  # how often the layer whose queries are watched has been rebuilt

    def remove_hooks(self) -> None:
        for probe in (*self.of_values.values(), *self.of_query.values(), *self.of_key.values()):
            probe.remove_hooks()

    def follow_layers(self) -> None:
        for probe in (*self.of_values.values(), *self.of_key.values()):
            probe.follow_layer()
        for probe in self.of_query.values():
            self.query_changes += probe.follow_layer()

    def watch_values(self, index: int, layer: nn.Module) -> None:
        if index not in self.of_values and not self._has_fused_attention:
            self.of_values[index] = Probe(layer)
