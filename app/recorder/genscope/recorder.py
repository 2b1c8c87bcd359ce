"""A recording from start to end: which modules are tapped, and how all is put back."""

import contextlib
import gc
import os
import threading
from collections.abc import Iterator
from types import TracebackType
from typing import Any

import torch
from torch import nn

from . import anatomy
from .output import Output
from .remarks import Remarks
from .session import InputError, hide_own_frames
from .taps import Taps
from .tracer import Tracer


class Recorder:
    def __init__(self, path: str | os.PathLike[str], verify: bool) -> None:
        self.output = Output(path)
        self._taps = Taps()
        self.tracer = Tracer(self.output, self._taps, verify)
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> "Recorder":
        self._undo.callback(self.output.close)
        self._undo.callback(self._taps.remove)
        # A compiled graph runs no Python between its layers, so there would be nothing to see.
        self._undo.enter_context(torch.compiler.set_stance("force_eager"))
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        with self._undo:
            hide_own_frames(trace)
            self.tracer.close(None if isinstance(error, SystemExit | GeneratorExit) else error)

    def watch(self, module: nn.Module, part: nn.Module | None = None) -> None:
        if hasattr(type(module), "generate") or anatomy.takes_tokens(module, part):
            self.tracer.tap(module)

    def watch_models(self, decoders: list[tuple[nn.Module, list[nn.Module]]]) -> None:
        """Each model comes with the decoder stacks in it."""
        for root, _ in decoders:
            for module in root.modules():
                self.watch(module)
        # A lone model is described now, so that the window can follow the trace from its start.
        (root, stacks), *others = decoders
        with Remarks():  # a failure recurs at the first call, and is reported there
            if len(stacks) == 1 and not others and (found := self.tracer.model_of(stacks[0], root)) is not None:
                self.output.add_model(found[0])

    def watch_new_models(self) -> None:
        """Those that are built, copied or unpickled from now on."""
        steps_at_collection = 0

        def on_registration(module: nn.Module, name: str, part: nn.Module | None) -> None:
            nonlocal steps_at_collection
            if part is None or "forward" in vars(module):
                return
            self.watch(module, part)
            # Taps make cycles, so a model that the program has dropped would keep its memory from the next one.
            if "forward" in vars(module) and steps_at_collection != self.output.steps():
                steps_at_collection = self.output.steps()
                gc.collect()

        restore = nn.Module.__setstate__

        def on_restoration(module: nn.Module, state: Any) -> None:
            restore(module, state)
            self.watch(module)

        self._undo.callback(nn.modules.module.register_module_module_registration_hook(on_registration).remove)
        nn.Module.__setstate__ = on_restoration  # type: ignore[method-assign]
        self._undo.callback(setattr, nn.Module, "__setstate__", restore)

    @staticmethod
    def wait_for_threads() -> None:
        """Python waits for them too before it exits, and they may still be generating."""
        for thread in threading.enumerate():
            # An idle pool's workers are told to stop only when Python exits.
            work = getattr(thread, "_target", None) or thread
            is_pooled = str(getattr(work, "__module__", "")).startswith("concurrent.")
            if not thread.daemon and not is_pooled and thread is not threading.current_thread():
                thread.join()


def decoders_in(root: nn.Module) -> list[nn.Module]:
    if not isinstance(root, nn.Module):
        raise InputError(type(root).__name__, "not a torch.nn.Module; for a pipeline, give its .model")
    generates = any(hasattr(type(part), "generate") for part in root.modules())
    found = [part for part in root.modules() if anatomy.is_stack(part) and anatomy.is_decoder(part, generates)]
    if not found:
        raise InputError(type(root).__name__, "it has no decoder: no module takes tokens and runs causal layers")
    return found


@contextlib.contextmanager
def record(
    model: nn.Module | list[nn.Module] | tuple[nn.Module, ...], path: str | os.PathLike[str], *, verify: bool = False
) -> Iterator[None]:
    """Records each call of the decoders in `model`, or in a list of models, to the trace at `path`.

    With `verify`, each step is also compared with a cache-free forward pass of the same model.
    Raises InputError at once if there is no decoder, or the trace cannot be written.
    """
    roots: Any = model if isinstance(model, list | tuple) and model else [model]
    decoders = [(root, decoders_in(root)) for root in roots]
    with Recorder(path, verify) as recorder:
        recorder.watch_models(decoders)
        del model, roots, decoders  # the block may want to free them
        yield
