"""The outputs of a layer's projections, which say what this step's own queries and values are."""

import weakref
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ...base.errors import Remarks
from ..readback import later, set_later
from ..tensors import Floats, local, on_host
from .call import WATCHED, LayerAttention

LEARNED_FROM = 8  # positions
MOST_TRIES = 8
MOST_KEPT = 1 << 22  # values of a whole output, while it is not known which of them count

Outputs = dict[tuple[int, int], Floats]  # [positions, width], by a part's number in its layer and a layout


def laid_out(output: Any, layout: int, rows: int, fed: int) -> Tensor | None:
    """[rows, fed, width], if it can be read in that one of three layouts."""
    if (
        not isinstance(output, Tensor)
        or not output.is_floating_point()
        or output.dim() < 2
        or output.is_meta
        or not fed
    ):
        return None
    shape = output.shape
    if layout == 0 and ((len(shape) > 2 and shape[:2] == (rows, fed)) or shape[0] == rows * fed):
        return local(output).reshape(rows, fed, -1)
    if layout == 1 and len(shape) == 4 and shape[::2] == (rows, fed):
        return local(output)[:, 0]
    if layout == 2 and len(shape) == 3 and shape[:2] == (fed, rows):
        return local(output).transpose(0, 1)
    return None


@dataclass
class Source:
    """Where in a layer some channels of the first head come from."""

    part: int
    layout: int
    width: int  # of the whole output
    channels: slice


class Probe:
    """Until it has a source, it keeps every part's output, to find one among them."""

    def __init__(self, layer: nn.Module) -> None:
        self._layer = weakref.ref(layer)
        self.parts: list[weakref.ref[nn.Module]] = []
        self.source: Source | None = None
        self.tries = 0
        self.follow_layer()

    def follow_layer(self) -> bool:
        """Starts again if the layer has other parts now, as when an adapter is added. Says whether it does."""
        layer = self._layer()
        parts = [] if layer is None else [part for part in layer.modules() if part is not layer]
        if len(parts) == len(self.parts) and all(ours() is part for ours, part in zip(self.parts, parts, strict=True)):
            return False
        self.parts, self.source, self.tries = list(map(weakref.ref, parts)), None, 0
        return True

    def remove_hooks(self) -> None:
        """Those that an interrupt left behind."""
        for part in [part for each in self.parts if (part := each()) is not None]:
            for number, hook in list(part._forward_hooks.items()):
                if isinstance(capture := getattr(hook, "__self__", None), Capture) and capture.probe is self:
                    del part._forward_hooks[number]

    def is_useful(self) -> bool:
        return self.source is not None or self.tries < MOST_TRIES


class Capture:
    """Hooks a probe's parts for one visit of its layer."""

    def __init__(self, probe: Probe, attention: LayerAttention, remarks: Remarks) -> None:
        self.probe, self._source, self._attention, self._remarks = probe, probe.source, attention, remarks
        self._channels: Tensor | None = None
        self._outputs: dict[tuple[int, int], Tensor] = {}
        self._hooked: dict[int, tuple[int, nn.Module]] = {}

    def start(self) -> None:
        for number in range(len(self.probe.parts)) if self._source is None else [self._source.part]:
            if (part := self.probe.parts[number]()) is not None:
                self._hooked[id(part)] = number, part
                part._forward_hooks[-id(self)] = self._keep

    def stop(self) -> None:
        for _, part in self._hooked.values():
            part._forward_hooks.pop(-id(self), None)
        self._hooked = {}

    def _keep(self, part: nn.Module, arguments: Any, output: Any) -> None:
        attention, source = self._attention, self._source
        if attention not in WATCHED.all() or attention.calls or id(part) not in self._hooked:
            return  # another thread's call, or one after attention
        with self._remarks:
            # Of two that fit equally, the later wins: a square batch most often has its rows first.
            layouts = (2, 1, 0) if attention.rows == attention.fed else (0, 1, 2)
            for layout in layouts if source is None else [source.layout]:
                found = laid_out(output, layout, attention.rows, attention.fed)
                if found is not None and source is None:
                    self._outputs[self._hooked[id(part)][0], layout] = (
                        found.clone() if found.numel() <= MOST_KEPT else found[:1, -LEARNED_FROM:].clone()
                    )
                elif found is not None and source is not None and found.shape[2] == source.width:
                    self._channels = found[..., source.channels].clone()

    def send(self) -> None:
        """Asks for what it has kept on a GPU. The outputs of a long step stay there, as little of them is read."""
        set_later(self, "_channels", self._channels)
        outputs = self._outputs
        if any(each.is_cuda for each in outputs.values()) and self._attention.fed <= LEARNED_FROM:
            self._outputs = {}
            later(lambda *copies: self._outputs.update(zip(outputs, copies, strict=True)), *outputs.values())

    def channels(self) -> Tensor | None:
        """[rows, fed, channels] of the probe's source, even one that has only just been found."""
        source = self.probe.source
        if self._source is not None or source is None:
            return self._channels
        output = self._outputs.get((source.part, source.layout))
        is_whole = output is not None and output.shape[:2] == (self._attention.rows, self._attention.fed)
        return output[..., source.channels] if output is not None and is_whole else None

    def outputs(self) -> Outputs:
        """Those that ran last come first: a wrapper's or a norm's is nearer to what attention gets."""
        return {key: on_host(output[0, -LEARNED_FROM:]) for key, output in reversed(self._outputs.items())}
