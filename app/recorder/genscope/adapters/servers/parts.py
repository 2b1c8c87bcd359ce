"""Reads the parts of a server's layers at each request's last position, to set them beside the reference's."""

import functools
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from ...base.errors import Remarks
from ...capture.attention.parts import INPUT, MOST_PARTS, PartReader, submodules
from ...capture.tensors import first_tensor


class BatchParts(PartReader):
    """Of one step. Its hooks stay on the layers until `stop`."""

    def __init__(self, starts: list[int], layers: Iterable[nn.Module]) -> None:
        super().__init__(len(starts) - 1, starts[-1], reads_inlets=True)
        self._lasts = [end - 1 for end in starts[1:]]
        self._hooks = []
        for index, layer in enumerate(layers):
            self._hooks.append(layer.register_forward_pre_hook(functools.partial(self._enter, index), with_kwargs=True))
            for name, part in submodules(layer)[:MOST_PARTS]:
                self._hooks.append(part.register_forward_hook(functools.partial(self._keep, name)))

    def stop(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _input_among(self, given: list[Tensor]) -> Tensor:
        return given[0]

    def _enter(self, index: int, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._layer, self._vectors[index] = index, {}
        with Remarks():  # the input is then left out
            given = [
                each for each in (*args, *kwargs.values()) if isinstance(each, Tensor) and each.is_floating_point()
            ]
            self._add_output(INPUT, self._input_among(given))

    def _by_position(self, tensor: Tensor) -> Tensor | None:
        """From [1, positions, ...] or [1, heads, positions, width], which may be padded. None if it could be either."""
        if self._fed == 1 and len(tensor) == 1:
            return tensor
        axes = [axis for axis in range(1, tensor.dim() - 1) if tensor.shape[axis] >= self._fed and len(tensor) == 1]
        axes = axes if len(axes) == 1 else [axis for axis in axes if tensor.shape[axis] == self._fed]
        return tensor.movedim(axes[0], 0) if len(axes) == 1 else None

    def _add_output(self, name: str, output: Any) -> None:
        if (tensor := first_tensor(output)) is not None and (lines := self._by_position(tensor)) is not None:
            self.add(name, lines[self._lasts])
