"""genscope.record"""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from .run import Run

if TYPE_CHECKING:
    from torch import Tensor, nn


@contextlib.contextmanager
def record(
    model: nn.Module | list[nn.Module] | tuple[nn.Module, ...],
    path: str | os.PathLike[str] | None = None,
    *,
    verify: bool = False,
    compiled: bool = False,
    layers: Iterable[nn.Module] | None = None,
    reference: Callable[[Tensor], Tensor] | None = None,
) -> Iterator[Run]:
    """Records each call of the decoders in `model`, or in a list of models, to the trace at `path`.

    By default that is a new temporary file, which is left in place.
    With `verify`, each step is also compared with a cache-free forward pass of the same model.
    With `compiled`, torch.compile stays on, and only what goes into and comes out of the model is recorded.
    Two hints serve a model that cannot be found out: `layers` are its layers, in the order in which they run, and
    `reference` gives the logits [1, length, vocabulary] of ids [1, length] without a cache. It implies `verify`.
    Raises InputError at once if there is no decoder, or the trace cannot be written, or another run is writing it.
    """
    from .output import Output
    from .recorder import Recorder, decoders_of

    decoders = decoders_of(model, layers, reference)
    output = Output(Path(tempfile.mkdtemp(prefix="genscope-")) / "run.gstrace" if path is None else path)
    verifies = verify or reference is not None
    with contextlib.closing(output), Recorder(output, verifies, reference, compiled=compiled) as recorder:
        recorder.watch(decoders)
        del model, layers, decoders  # the block may want to free them
        yield Run(output.path, output.is_open)
