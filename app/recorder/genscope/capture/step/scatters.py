"""`masked_scatter` puts an image's features into a prompt, and silently drops those that find no place."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor

from ...base.errors import Remarks
from ...records.schema import Scatter
from ..readback import is_capturing
from ..taps.methods import by_name

NAMES = ("masked_scatter", "masked_scatter_")


class Scatters(threading.local):
    """The latest of each thread."""

    latest: Scatter | None = None
    _users: ClassVar[set[object]] = set()
    _hiding: ClassVar[set[object]] = set()

    def take(self) -> Scatter | None:
        latest, self.latest = self.latest, None
        return latest

    def _on_call(self, target: Tensor, mask: Tensor, source: Tensor) -> None:
        is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined]
        if is_traced or is_capturing():
            return
        if target.dim() == 3 and source.dim() > 1 and source.shape[-1] == (width := target.shape[2]):
            self.latest = Scatter(int(mask.expand(target.shape).sum()) // width, source.numel() // width)

    def _watched(self, method: Any) -> Any:
        def call(target: Tensor, *args: Any, **kwargs: Any) -> Any:
            with Remarks():  # torch itself says what is wrong with the arguments
                self._on_call(target, **by_name(["mask", "source"], args, kwargs))
            return method(target, *args, **kwargs)

        vars(call)["watcher"] = self
        return call

    def _update(self) -> None:
        for name in NAMES:
            if self._users and not self._hiding and name not in vars(Tensor):
                setattr(Tensor, name, self._watched(getattr(Tensor, name)))
            elif (self._hiding or not self._users) and getattr(vars(Tensor).get(name), "watcher", None) is self:
                delattr(Tensor, name)

    @contextlib.contextmanager
    def _among(self, tokens: set[object]) -> Iterator[None]:
        token = object()
        try:
            tokens.add(token)
            self._update()
            yield
        finally:
            tokens.discard(token)
            self._update()

    def in_use(self) -> contextlib.AbstractContextManager[None]:
        self.latest = None
        return self._among(self._users)

    def hidden(self) -> contextlib.AbstractContextManager[None]:
        return self._among(self._hiding)


SCATTERS = Scatters()  # one for all recordings, since they replace the same methods
