"""The buffers that were given empty memory, as those of a model from the meta device are, and never written."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..base.errors import attempt
from ..base.identity import ByIdentity
from ..capture.taps.methods import Arguments, Observer, Proceed
from ..records.schema import PartialLoad, SourcePlace
from .places import calling_places

SAMPLED = 64


def bytes_in(buffer: Tensor) -> Tensor:
    """Of values from all over it, since a table may begin with zeros, as fresh memory does."""
    values = buffer.detach().reshape(-1)
    return values[:: len(values) // SAMPLED + 1].clone().view(torch.uint8)


@dataclass
class Emptied:
    version: int  # a write in place counts it up, but not one through `data` or by a kernel
    held: Tensor
    places: list[SourcePlace]

    def is_still(self, buffer: Tensor) -> bool:
        return buffer._version == self.version and torch.equal(bytes_in(buffer), self.held)


class EmptiedBuffers:
    def __init__(self) -> None:
        self._emptied: ByIdentity[Emptied] = ByIdentity()

    def class_taps(self) -> list[tuple[str, str, str, Observer]]:
        method = "_move_missing_keys_from_meta_to_device"
        return [("transformers.modeling_utils", "PreTrainedModel", method, self._around_library)]

    def _around_library(self, model: Any, arguments: Arguments, proceed: Proceed) -> Any:
        """from_pretrained does so to the buffers that are not saved, and knows how to fill only its own."""
        result = proceed()
        attempt(lambda: self._note(each for _, each in model.named_non_persistent_buffers()))
        return result

    def around_to_empty(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        result = original(module, *args, **kwargs)
        attempt(lambda: self._note(module.buffers(kwargs.get("recurse", True))))
        return result

    def _note(self, buffers: Iterable[Tensor]) -> None:
        places = calling_places()
        with torch._C.DisableTorchFunction():
            for each in buffers:
                if type(each) is Tensor and each.numel() and not each.is_meta and not each.is_inference():
                    self._emptied[each] = Emptied(each._version, bytes_in(each), places)

    def of(self, owner: nn.Module) -> list[PartialLoad]:
        """After a step, which has written the buffers that are a cache."""
        with torch._C.DisableTorchFunction():
            left = {
                name: then.places
                for name, buffer in owner.named_buffers()
                if (then := self._emptied.get(buffer)) is not None and then.is_still(buffer)
            }
        return [PartialLoad(0, [], [], next(iter(left.values())), unwritten=list(left))] if left else []
