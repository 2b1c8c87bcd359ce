"""Runs a script or a module as `python` would, with a recorder that starts when it imports torch."""

import atexit
import builtins
import importlib.machinery
import io
import os
import pkgutil
import runpy
import signal
import sys
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any

from ...base.checkpoints import named_checkpoint
from ...base.errors import InputError, warn
from ...base.process import hide_own_frames
from ...records.order import Order
from ...records.output import Output
from ..destination import Destination
from .conclusion import tell_verdict
from .supervisor import supervise
from .whole_process import ProcessRecording


@dataclass
class Options:
    words: list[str]
    is_module: bool
    trace: str | None
    verify: bool | None
    compiled: bool
    check: bool = False
    required: list[str] = field(default_factory=list)
    most_bytes: int | None = None
    focus: dict[str, Any] | None = None
    widens: bool = False
    checkpoint: str | None = None

    def order(self) -> Order:
        name = self.words[0]
        if not self.is_module and not os.path.exists(name):
            raise InputError(name, "no such script")
        trace = self.trace or f"{name if self.is_module else Path(name).absolute().stem}.gstrace"
        order = Order.of(trace, ["-m", *self.words] if self.is_module else self.words)
        order.script, order.is_named = None if self.is_module else os.path.abspath(name), self.trace is not None
        order.verify, order.compiled, order.most_bytes = self.verify, self.compiled, self.most_bytes
        order.focus, order.widens = self.focus, self.widens
        order.checkpoint = None if self.checkpoint is None else str(named_checkpoint(self.checkpoint))
        order.ranks = None if order.rank is None else int(os.environ["WORLD_SIZE"])
        flags = {"--no-verify": self.verify is False, "--no-compiled": not self.compiled, "--check": self.check}
        order.options = [flag for flag, is_given in flags.items() if is_given]
        order.options += [f"--require={rule}" for rule in self.required]
        order.options += [f"--model={self.checkpoint}"] if self.checkpoint else []
        order.options += [f"--max-size={self.most_bytes / 1e6}"] if self.most_bytes else []
        return order


class Program(ProcessRecording):
    def __init__(self, options: Options, output: type[Output] = Output) -> None:
        """With a check, it returns in a child process."""
        self._options, self._words, self._is_module = options, options.words, options.is_module
        self.status = 0  # that it exits with
        if ProcessRecording.inherited is not None:
            ProcessRecording.inherited.stop()  # this one was asked for by name
        order = options.order()
        self._destination = Destination(order)
        is_supervised = options.check or bool(options.required)
        if is_supervised:
            supervise(self._conclude_check)
        order.leader = None if is_supervised else os.getpid()
        super().__init__(output(order, None if is_supervised else self._destination))

    def on_error(self, error: BaseException) -> None:
        if self.recorder is not None:
            self.recorder.on_error(error)

    def _tell(self, was_interrupted: bool) -> int:
        """The last rank to end judges them all. Gives the verdict's status."""
        destination = self._destination
        if not destination.was_last:
            return 0
        if was_interrupted:
            warn(f"the trace so far is {next(iter(destination.traces), destination.path)}")
            return 0
        return tell_verdict(list(destination.traces), self._options.required)

    def _conclude_check(self, status: int) -> int:
        if status == -signal.SIGINT:
            self._destination.forgo_references()
        self._destination.close()
        verdict = self._tell(status == -signal.SIGINT)
        return status or verdict

    def leave(self) -> None:
        self.finish()
        if self.output.order.leader == os.getpid():
            self.output.order.leader = None
            self._tell(self.was_interrupted)

    def at_exit(self) -> None:
        self.leave()

    def run(self) -> None:
        # Registered first, it runs last: after the program's threads and its own exit handlers, which may generate.
        atexit.register(self.at_exit)
        self.start()
        try:
            self._execute()
        except SystemExit as leaving:
            self.status = leaving.code if isinstance(leaving.code, int) else int(leaving.code is not None)
            raise
        except BaseException as error:
            self.status = 1
            self.was_interrupted = isinstance(error, KeyboardInterrupt)
            self.on_error(error)
            report_from(error.__traceback__)
            raise

    def _execute(self) -> None:
        main = ModuleType("__main__")
        vars(main)["__builtins__"] = builtins
        if sys.version_info < (3, 14):
            main.__annotations__ = {}
        self._own_main, sys.modules["__main__"] = sys.modules["__main__"], main
        name, *arguments = self._words
        path = os.path.join(os.getcwd(), name)
        # This is what `python -m` and `python FOLDER` call, and it alone runs a module in `__main__` itself.
        run_module = runpy._run_module_as_main  # type: ignore[attr-defined]
        has_own_path = not getattr(sys.flags, "safe_path", False)
        sys.argv = ["-m" if self._is_module else name, *arguments]
        if self._is_module:
            run_module(name)
        elif pkgutil.get_importer(path) is not None:
            sys.path[:has_own_path] = [path]
            run_module("__main__", alter_argv=False)
        else:
            if has_own_path:
                sys.path[0] = os.path.dirname(os.path.realpath(name))
            loader = importlib.machinery.SourceFileLoader("__main__", path)
            vars(main).update(__file__=path, __loader__=loader)
            if sys.version_info < (3, 15):
                vars(main)["__cached__"] = None
            with io.open_code(path) as file:
                source = file.read()
            exec(compile(source, path, "exec", dont_inherit=True), vars(main))


def report_from(own: TracebackType | None) -> None:
    """Has Python report the exception that is on its way out without the frames that led to the program."""
    hook = sys.excepthook
    hide_own_frames(own)

    def report(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        sys.excepthook = hook
        trace = own and own.tb_next
        hook(kind, error.with_traceback(trace), trace)

    sys.excepthook = report
