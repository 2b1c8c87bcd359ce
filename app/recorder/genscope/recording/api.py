"""genscope.record"""

from __future__ import annotations

import contextlib
import os
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from ..base.checkpoints import named_checkpoint
from ..base.errors import InputError
from .run import Run

if TYPE_CHECKING:
    from torch import Tensor, nn


@contextlib.contextmanager
def record(
    model: nn.Module | list[nn.Module] | tuple[nn.Module, ...],
    path: str | os.PathLike[str] | None = None,
    *,
    verify: bool | None = None,
    compiled: bool = True,
    layers: Iterable[nn.Module] | None = None,
    reference: Callable[[Tensor], Tensor] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
) -> Iterator[Run]:
    """Records each call of the decoders in `model`, or in a list of models, to the trace at `path`.

    By default that is a new temporary file, which is left in place.
    Steps are compared with a cache-free forward pass of the same model, which adds at most a quarter to the program's
    time, or two seconds. With `verify=True` all are, however long that takes, and with `False` none is.
    With `compiled=False`, torch.compile is turned off, so that the inside of a compiled model is recorded too.
    Two hints serve a model that cannot be found out: `layers` are its layers, in the order in which they run, and
    `reference` gives the logits [1, length, vocabulary] of ids [1, length] without a cache. It implies `verify`.
    A port is held to transformers' own model of the `checkpoint`, which is a folder or a cached name.
    Raises InputError at once if there is no decoder, or the trace cannot be written, or another run is writing it.
    """
    from ..adapters.decoders import decoders_of
    from ..records.order import Order
    from ..records.output import Output
    from .calls.blocks import Block
    from .destination import Destination
    from .program.exits import before_leaving
    from .recorder import Recorder

    decoders = decoders_of(model, layers, reference)
    order = Order.of(Path(tempfile.mkdtemp(prefix="genscope-")) / "run.gstrace" if path is None else path)
    order.verify, order.compiled = True if reference is not None else verify, compiled
    if checkpoint is not None and verify is False:
        raise InputError(checkpoint, "a model cannot be held to it with verify=False")
    order.checkpoint = None if checkpoint is None else str(named_checkpoint(os.fspath(checkpoint)))
    order.options = [] if compiled else ["--no-compiled"]
    destination, block = Destination(order), Block()
    output = Output(order, destination)
    with (
        contextlib.closing(output),
        block.opened(),
        Recorder(
            output, order.verify, reference, compiled=compiled, block=block, checkpoint=order.checkpoint
        ) as recorder,
        before_leaving(order, lambda: recorder.close(verifies=True)),
    ):
        recorder.watch(decoders)
        del model, layers, decoders  # the block may want to free them
        catch_up = weakref.WeakMethod(recorder.catch_up)  # a run that is kept must not keep its recorder
        yield Run(output.path, output.is_open, destination, lambda: (catch_up() or (lambda: None))())
