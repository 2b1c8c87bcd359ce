"""A recording from start to end: which modules are watched, and how all is put back."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from types import TracebackType
from typing import TYPE_CHECKING, Any

from torch import nn

from ..adapters.decoders import Decoder, may_decode
from ..adapters.registry import BATCHING
from ..base.errors import Remarks
from ..base.imports import AfterImport
from ..base.libraries import SERVERS
from ..base.process import hide_own_frames
from ..capture.model import anatomy
from ..capture.model.compiled import COMPILER
from ..capture.model.model import Model
from ..records.output import Output, Sink
from ..reference.passes import Reference
from .calls.blocks import Block
from .calls.listener import StepListener
from .calls.tracer import Tracer

if TYPE_CHECKING:
    from ..adapters.continuous_batching.runner import BatchingTaps


class Recorder:
    def __init__(
        self,
        output: Sink,
        verify: bool | None,
        reference: Reference | None = None,
        listener: StepListener | None = None,
        compiled: bool = True,
        block: Block | None = None,
        checkpoint: str | None = None,
    ) -> None:
        self._output, self._tracer = output, Tracer(output, verify, reference, listener, block, checkpoint)
        if block is not None:
            block.watches = self._tracer.watches
        self._undo = contextlib.ExitStack()
        self._compiler_taps = self._undo.enter_context(contextlib.ExitStack())
        self._undo.callback(AfterImport("torch._dynamo", lambda: self._on_compiler(compiled)).cancel)
        # A server is watched from outside its graphs, and bugs that only compilation causes are to stay.
        for server in SERVERS:
            self._undo.callback(AfterImport(server.package, self._compiler_taps.close).cancel)
        self._batching: BatchingTaps | None = None
        # A debugger stops a program at the steps of its decoder, which a server's batches are not.
        if listener is None and isinstance(output, Output):
            notice = functools.partial(self._on_batching, output, verify, reference, compiled)
            self._undo.callback(AfterImport(BATCHING, notice).cancel)

    def _on_batching(self, output: Output, verify: bool | None, reference: Reference | None, compiled: bool) -> None:
        with Remarks():  # its steps then say what they lack
            from ..adapters.continuous_batching.runner import BatchingTaps

            self._batching = BatchingTaps(output, self._tracer.watches, verify, reference, compiled)
            self._batching.add(sys.modules[BATCHING])

    def _on_compiler(self, stays_on: bool) -> None:
        if any(server.package in sys.modules for server in SERVERS):
            return
        remarks = Remarks()
        with remarks:
            if stays_on:
                self._compiler_taps.enter_context(COMPILER.telling(self._tracer.compiled_calls))
                return
        for note in remarks.notes:
            self._output.add_note(
                f"compiled code runs eagerly, because genscope does not support this version of torch: {note}"
            )
        # A compiled graph runs no Python between its layers, so there would be nothing to see.
        with Remarks():
            self._compiler_taps.enter_context(COMPILER.turned_off())

    def __enter__(self) -> "Recorder":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        try:
            hide_own_frames(trace)
            if error is not None and not isinstance(error, SystemExit | GeneratorExit):
                self.on_error(error)
        finally:
            self.close(verifies=not isinstance(error, KeyboardInterrupt))

    def on_error(self, error: BaseException) -> None:
        self._tracer.on_error(error)

    def catch_up(self) -> None:
        self._tracer.catch_up()

    def close(self, verifies: bool) -> None:
        with self._undo:
            self._undo.callback(self._output.close)
            if self._batching is not None:
                self._undo.callback(self._batching.close, verifies)
            self._tracer.close(verifies)

    def _consider(self, module: nn.Module, part: nn.Module | None = None) -> None:
        if not self._tracer.watches(module) and may_decode(module, part):
            self._tracer.watch(module)
        elif type(module).__name__.endswith("Encoder") and not type(module).__module__.startswith("transformers."):
            self._tracer.watch_encoder(module)

    def watch(self, decoders: list[Decoder]) -> Model | None:
        """Gives the model, if there is only one."""
        for root in {id(each.root): each.root for each in decoders}.values():
            for _, module in anatomy.parts_of(root):
                self._consider(module)
        for decoder in decoders:
            self._tracer.watch(decoder.stack)
        # A lone model is described now, so that the window can follow the trace from its start.
        with Remarks():  # a failure recurs at the first call, and is reported there
            if len(decoders) == 1 and (model := self._tracer.models.of(decoder.stack, decoder.root, decoder.layers)):
                self._output.add_model(model.record)
                return model
        return None

    def watch_new_models(self, earlier: Iterable[nn.Module] = ()) -> None:
        """Those that are built, copied or unpickled from now on, and any among the `earlier` modules."""
        for module in earlier:
            with Remarks():
                self._consider(module)
        self._undo.enter_context(noticing_new_modules(self._consider))


@contextlib.contextmanager
def noticing_new_modules(notice: Callable[[nn.Module, nn.Module | None], None]) -> Iterator[None]:
    """It is told of a module with each part that it is given, and once it has been copied or unpickled."""

    def on_registration(module: nn.Module, name: str, part: nn.Module | None) -> None:
        with Remarks():  # a module that is half built may not answer yet, and is asked again with its next part
            if part is not None:
                notice(module, part)

    restore = nn.Module.__setstate__

    def on_restoration(module: nn.Module, state: Any) -> None:
        restore(module, state)
        with Remarks():
            notice(module, None)

    with nn.modules.module.register_module_module_registration_hook(on_registration):
        nn.Module.__setstate__ = on_restoration  # type: ignore[method-assign]
        try:
            yield
        finally:
            nn.Module.__setstate__ = restore  # type: ignore[method-assign]
