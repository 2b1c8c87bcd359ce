"""A recording from start to end: which modules are watched, and how all is put back."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import TracebackType
from typing import TYPE_CHECKING, Any

from torch import nn

from .adapters import BATCHING, ENGINE_PACKAGES, is_engines, library_of
from .blocks import Block
from .errors import InputError, Remarks
from .imports import AfterImport
from .observe import anatomy
from .observe.compiled import COMPILER
from .observe.follower import Follower
from .observe.model import Model
from .output import Output, Sink
from .process import hide_own_frames
from .reference.passes import Reference
from .tracer import Tracer

if TYPE_CHECKING:
    from .adapters.transformers.batching import BatchingTaps


@dataclass
class Decoder:
    root: nn.Module  # the model that it is a part of
    stack: nn.Module
    layers: anatomy.Named | None = None  # if they were named


def decoders_in(root: nn.Module) -> list[Decoder]:
    parts = [part for _, part in anatomy.parts_of(root)]
    generates = any(map(anatomy.generates, parts))
    found = [
        Decoder(root, part) for part in parts if anatomy.is_stack(part) and library_of(part).is_decoder(part, generates)
    ]
    if not found:
        cause = "it has no decoder: no module takes tokens and runs causal layers. If one does, name them with layers="
        raise InputError(type(root).__name__, cause)
    return found


def decoders_of(model: Any, layers: Iterable[nn.Module] | None, reference: Reference | None) -> list[Decoder]:
    roots = model if isinstance(model, list | tuple) and model else [model]
    for root in roots:
        if not isinstance(root, nn.Module):
            raise InputError(type(root).__name__, "not a torch.nn.Module; for a pipeline, give its .model")
    if reference is not None and not callable(reference):
        raise InputError("reference", "not a function from ids to logits")
    if (layers is not None or reference is not None) and len(roots) > 1:
        raise InputError(
            "layers" if layers is not None else "reference", "a hint is for one model, and several were given"
        )
    if layers is None:
        return [decoder for root in roots for decoder in decoders_in(root)]
    listed = (
        list(layers.values() if isinstance(layers, nn.ModuleDict | dict) else layers)
        if isinstance(layers, Iterable)
        else []
    )
    if not listed or not all(isinstance(layer, nn.Module) for layer in listed):
        raise InputError("layers", "expected the model's layers: a list of modules, in the order in which they run")
    parts = anatomy.parts_of(roots[0])
    # The innermost module that names its tokens and holds them all, or else the model itself.
    holders = [part for _, part in parts if anatomy.names_its_tokens(part) and set(listed) <= set(part.modules())]
    stack = holders[-1] if holders else roots[0]
    names = {id(part): name for name, part in anatomy.parts_of(stack)}
    return [Decoder(roots[0], stack, [(names.get(id(layer), str(index)), layer) for index, layer in enumerate(listed)])]


def may_decode(module: nn.Module, part: nn.Module | None) -> bool:
    return not is_engines(module) and (anatomy.generates(module) or anatomy.takes_tokens(module, part))


class Recorder:
    def __init__(
        self,
        output: Sink,
        verify: bool | None,
        reference: Reference | None = None,
        follower: Follower | None = None,
        compiled: bool = True,
        block: Block | None = None,
    ) -> None:
        self._output, self._tracer = output, Tracer(output, verify, reference, follower, block)
        if block is not None:
            block.watches = self._tracer.watches
        self._undo = contextlib.ExitStack()
        self._on_compiler = self._undo.enter_context(contextlib.ExitStack())
        self._undo.callback(AfterImport("torch._dynamo", lambda: self._meet_compiler(compiled)).cancel)
        # An engine is watched from outside its graphs, and bugs that only compilation causes are to stay.
        for package in ENGINE_PACKAGES:
            self._undo.callback(AfterImport(package, self._on_compiler.close).cancel)
        self._batching: BatchingTaps | None = None
        # A debugger stops a program at the steps of its decoder, which an engine's batches are not.
        if follower is None and isinstance(output, Output):
            meet = functools.partial(self._meet_batching, output, verify, reference, compiled)
            self._undo.callback(AfterImport(BATCHING, meet).cancel)

    def _meet_batching(self, output: Output, verify: bool | None, reference: Reference | None, compiled: bool) -> None:
        with Remarks():  # its steps then say what they lack
            from .adapters.transformers.batching import BatchingTaps

            self._batching = BatchingTaps(output, self._tracer.watches, verify, reference, compiled)
            self._batching.add(sys.modules[BATCHING])

    def _meet_compiler(self, stays_on: bool) -> None:
        if any(package in sys.modules for package in ENGINE_PACKAGES):
            return
        remarks = Remarks()
        with remarks:
            if stays_on:
                self._on_compiler.enter_context(COMPILER.telling(self._tracer.compiled_calls))
                return
        for note in remarks.notes:
            self._output.add_note(f"compiled code runs eagerly, since this release of torch is unknown: {note}")
        # A compiled graph runs no Python between its layers, so there would be nothing to see.
        with Remarks():
            self._on_compiler.enter_context(COMPILER.turned_off())

    def __enter__(self) -> "Recorder":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        try:
            hide_own_frames(trace)
            if error is not None and not isinstance(error, SystemExit | GeneratorExit):
                self.meet_error(error)
        finally:
            self.close(verifies=not isinstance(error, KeyboardInterrupt))

    def meet_error(self, error: BaseException) -> None:
        self._tracer.meet_error(error)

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
        self._undo.enter_context(meeting_new_modules(self._consider))


@contextlib.contextmanager
def meeting_new_modules(meet: Callable[[nn.Module, nn.Module | None], None]) -> Iterator[None]:
    """A module is met with each part that it is given, and once it has been copied or unpickled."""

    def on_registration(module: nn.Module, name: str, part: nn.Module | None) -> None:
        with Remarks():  # a module that is half built may not answer yet, and is asked again with its next part
            if part is not None:
                meet(module, part)

    restore = nn.Module.__setstate__

    def on_restoration(module: nn.Module, state: Any) -> None:
        restore(module, state)
        with Remarks():
            meet(module, None)

    with nn.modules.module.register_module_module_registration_hook(on_registration):
        nn.Module.__setstate__ = on_restoration  # type: ignore[method-assign]
        try:
            yield
        finally:
            nn.Module.__setstate__ = restore  # type: ignore[method-assign]
