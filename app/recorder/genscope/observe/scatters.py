"""`masked_scatter` puts an image's features into a prompt, and silently drops those that find no place."""

import threading
from typing import Any

import torch
from torch import Tensor

from ..errors import Remarks
from ..records.steps import Scatter
from .readback import is_capturing
from .taps import by_name

NAMES = ("masked_scatter", "masked_scatter_")


class Scatters(threading.local):
    """The latest of each thread."""

    latest: Scatter | None = None

    def take(self) -> Scatter | None:
        latest, self.latest = self.latest, None
        return latest

    def _meet(self, target: Tensor, mask: Tensor, source: Tensor) -> None:
        is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined]
        if is_traced or is_capturing():
            return
        if target.dim() == 3 and source.dim() > 1 and source.shape[-1] == (width := target.shape[2]):
            self.latest = Scatter(int(mask.expand(target.shape).sum()) // width, source.numel() // width)

    def _watched(self, method: Any) -> Any:
        def call(target: Tensor, *args: Any, **kwargs: Any) -> Any:
            with Remarks():  # torch itself says what is wrong with the arguments
                self._meet(target, **by_name(["mask", "source"], args, kwargs))
            return method(target, *args, **kwargs)

        vars(call)["watcher"] = self
        return call

    def start(self) -> None:
        for name in NAMES:
            if name not in vars(Tensor):
                setattr(Tensor, name, self._watched(getattr(Tensor, name)))

    def stop(self) -> None:
        for name in NAMES:
            if getattr(vars(Tensor).get(name), "watcher", None) is self:
                delattr(Tensor, name)
