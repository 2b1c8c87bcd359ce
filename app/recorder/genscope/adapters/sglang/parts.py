"""The parts of SGLang's layers. Its models began as vLLM's, and fuse the same projections under the same names."""

from typing import Any

from torch import Tensor, nn

from ...base.errors import Remarks, attempt
from ...capture.attention.parts import QUERY
from ..vllm.parts import VllmParts
from .describe import is_attention
from .metadata import hidden_state


class SglangParts(VllmParts):
    def _enter(self, index: int, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = [*args, *kwargs.values()]
        terms = tuple(each for each in given if isinstance(each, Tensor) and each.is_floating_point())
        super()._enter(index, layer, (attempt(lambda: hidden_state(given, terms)),), {})

    def _keep(self, name: str, part: Any, arguments: Any, output: Any) -> None:
        with Remarks():  # the query is then left out
            if is_attention(part):
                self._add_output(QUERY, arguments)
        super()._keep(name, part, arguments, output)
