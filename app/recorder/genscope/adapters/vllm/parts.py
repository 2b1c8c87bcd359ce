"""The parts of vLLM's layers, under the names that transformers has for them."""

from typing import Any

from torch import Tensor, nn

from ...base.errors import Remarks
from ...capture.attention.parts import QUERY
from ...capture.tensors import first_tensor
from ..servers.parts import BatchParts

FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


def is_unlike(name: str, part: nn.Module) -> bool:
    """It has its name and its width in transformers too, but gives something else there."""
    return "AndMul" in type(part).__name__ or name.endswith("query_key_value")


class VllmParts(BatchParts):
    def _input_among(self, given: list[Tensor]) -> Tensor:
        """Most layers leave their last addition to the next one's norm."""
        return given[0] + given[1] if len(given) > 1 and given[0].shape == given[1].shape else given[0]

    def _by_position(self, tensor: Tensor) -> Tensor | None:
        """Its own layers have no axis for the batch, and those that it takes from transformers do."""
        is_flat = tensor.dim() > 1 and len(tensor) >= self._fed
        return tensor if is_flat else super()._by_position(tensor)

    def _keep(self, name: str, part: Any, arguments: Any, output: Any) -> None:
        path, dot, last = name.rpartition(".")
        with Remarks():  # the part is then left out
            if last in FUSED and (whole := first_tensor(output)) is not None:
                for each, piece in zip(FUSED[last], whole.split(part.output_partition_sizes, -1), strict=True):
                    self._add_output(path + dot + each, piece)
            elif hasattr(part, "impl") and hasattr(part, "kv_cache"):
                self._add_output(QUERY, arguments)
        if not is_unlike(name, part):
            super()._keep(name, part, arguments, output)
