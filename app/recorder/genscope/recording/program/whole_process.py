"""Records a whole process, from when it imports torch: its models, its servers and its children."""

import atexit
import contextlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from ...base.children import recording_children
from ...base.errors import Remarks
from ...base.imports import AfterImport
from ...records import files
from ...records.order import Order
from ...records.output import Output
from ...records.schema import OperationSlice
from .conclusion import tell_verdict
from .exits import before_leaving
from .servers import ServerTaps

if TYPE_CHECKING:
    from torch import nn

    from ..calls.listener import StepListener
    from ..recorder import Recorder


class ProcessRecording:
    inherited: "ProcessRecording | None" = None  # that the program which started this process has asked for

    def __init__(self, output: Output) -> None:
        self.output = output
        self.recorder: Recorder | None = None
        self.was_interrupted = False
        self._servers: ServerTaps | None = None
        self._undo = contextlib.ExitStack()

    def make_listener(self) -> "StepListener | None":
        from ..calls.focus import FocusListener, RerunListener

        order = self.output.order
        if order.focus is not None:
            return FocusListener(self.output, OperationSlice(**order.focus), order.widens)
        return RerunListener(widens=True) if order.widens else None

    def start(self, earlier: Callable[[], Iterable["nn.Module"]] = tuple, has_servers: bool = True) -> None:
        """`earlier` gives the modules that exist already."""
        order = self.output.order
        self._undo.enter_context(before_leaving(order, self.leave))
        self._undo.enter_context(recording_children(order.encoded()))
        self._undo.callback(AfterImport("torch", lambda: self._start_recorder(earlier())).cancel)
        if has_servers:
            self._servers = ServerTaps(self.output)
            self._undo.callback(self._servers.cancel)

    def _start_recorder(self, earlier: Iterable["nn.Module"]) -> None:
        remarks, order = Remarks(), self.output.order
        with remarks:
            from ..recorder import Recorder

            self.recorder = Recorder(
                self.output, order.verify, None, self.make_listener(), order.compiled, checkpoint=order.checkpoint
            )
            self.recorder.watch_new_models(earlier)
        for note in remarks.notes:
            self.output.lose(f"the recorder could not start, so the program continues without it: {note}")

    def finish(self) -> None:
        """Closes the trace. The process's children are still recorded."""
        recorder, self.recorder = self.recorder, None
        servers, self._servers = self._servers, None
        try:
            if self.was_interrupted and self.output.destination is not None:
                self.output.destination.forgo_references()
            if servers is not None:
                servers.close()
        finally:
            self.output.close() if recorder is None else recorder.close(verifies=not self.was_interrupted)

    def stop(self) -> None:
        with self._undo:
            self.finish()

    def leave(self) -> None:
        """The process is about to end, or to become another program."""
        was_open, order = self.output.is_open(), self.output.order
        self.finish()
        # A program that has become this one has left the verdict to it.
        if was_open and order.leader == os.getpid() and self.output.step_count():
            tell_verdict(list(files.traces_of_run(Path(order.trace), order.run)))


def obey(order: str) -> None:
    """In a process that a recorded program has started."""
    if ProcessRecording.inherited is None:
        ProcessRecording.inherited = recording = ProcessRecording(Output(Order.decoded(order), is_worker=True))
        atexit.register(recording.leave)
        recording.start()
