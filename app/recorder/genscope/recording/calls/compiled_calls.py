"""What a recording does at the edge of compiled code."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from torch import nn

from ...adapters.registry import library_of
from ...base.errors import Remarks
from ...capture.attention.kernels import KERNELS
from ...capture.model.compiled import COMPILER, CompiledCall, call_inside, is_compiled
from ...capture.model.inputs import Call
from ...capture.model.model import Model
from ...capture.step.scatters import SCATTERS
from ...capture.taps.methods import Proceed, Taps
from ...capture.taps.modes import without_modes
from .known_models import KnownModels
from .thread_state import ThreadState

TO_SEE = "To record them, give --no-compiled or compiled=False"


def has_compiled_layers(model: Model, stack: nn.Module) -> bool:
    """Then there is too little to see inside it for the rules to be right."""
    own = is_compiled(stack) and stack._compiled_call_impl is None  # that one is met before its step begins
    return own or any(
        part is not None and is_compiled(part) for part in (*model.layers, *(each() for _, each in model.mixers))
    )


@contextlib.contextmanager
def without_own_hooks(layer: nn.Module | None) -> Iterator[None]:
    """The recorder's have negative keys."""
    tables = [] if layer is None else [part._forward_hooks for part in layer.modules()]
    taken = [(table, key, table.pop(key)) for table in tables for key in list(table) if key < 0]
    try:
        yield
    finally:
        for table, key, hook in taken:
            table[key] = hook


class CompiledCalls:
    def __init__(
        self,
        models: KnownModels,
        taps: Taps,
        thread: ThreadState,
        is_ours: Callable[[nn.Module | None], bool],
        around_call: Callable[[Call, Proceed], Any],
        lose: Callable[[str], None],
    ) -> None:
        self._models, self._taps, self._thread = models, taps, thread
        self._is_ours, self._around_call, self._lose = is_ours, around_call, lose
        self._harmless: set[Any] = set()  # functions that were seen to reach no decoder

    def _may_decode(self, call: CompiledCall) -> bool:
        key = (
            id(getattr(call.function, "__code__", call.function)),
            *map(type, call.given),
            len(self._models.watched.values()),
        )
        if key not in self._harmless and not any(self._models.stacks_in(each, ()) for each in call.modules_reached()):
            self._harmless.add(key)
        return key not in self._harmless

    def around_compiled(self, call: CompiledCall, proceed: Proceed) -> Any:
        thread, module, inner, may_decode = self._thread, call.module, None, True
        if thread.watcher is not None or not self._is_ours(module):
            return proceed()
        with Remarks():  # its steps are then said to be missing
            if module is not None:
                outer, stacks = Call(module, call.arguments or {}), self._models.stacks_in(module, thread.calls)
                inner = call_inside(outer, stacks[0], library_of(stacks[0])) if len(stacks) == 1 else None
            may_decode = self._may_decode(call) if module is None else bool(stacks)
        if inner is None:
            if may_decode:
                self._lose(f"{call.name} is compiled as a whole, so the steps that it made were not recorded. {TO_SEE}")
            return proceed()
        step = functools.partial(self._around_call, inner, proceed)
        is_entered = not inner.is_assumed or (thread.calls and thread.calls[-1].module is module)
        return step() if is_entered else self._around_call(outer, step)

    def _is_in_eager_call(self, frame: FrameType | None) -> bool:
        is_in_model = False
        while frame is not None:
            if frame.f_code is COMPILER.code_of_boundary:
                return False
            is_in_model |= frame.f_code.co_name == "forward" and frame.f_locals.get("self") in self._models.watched
            frame = frame.f_back
        return is_in_model

    def _notice_other_threads(self) -> None:
        """The taps were off for them too."""
        others = [frame for thread, frame in sys._current_frames().items() if thread != threading.get_ident()]
        if any(map(self._is_in_eager_call, others)):
            self._lose(
                f"a thread called a model while another ran compiled code, so its steps may be missing. {TO_SEE}"
            )

    @contextlib.contextmanager
    def hidden(self) -> Iterator[None]:
        step = None if self._thread.watcher is None else self._thread.watcher.step
        layer = None if step is None or step.visit is None else step.model.layers[step.visit.index]
        if step is not None:
            step.ran_compiled = True
        try:
            self._taps.hide()
            with KERNELS.hidden(), SCATTERS.hidden(), without_modes(), without_own_hooks(layer):
                yield
        finally:
            self._taps.show()
            with Remarks():
                if threading.active_count() > 1:
                    self._notice_other_threads()
