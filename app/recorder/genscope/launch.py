"""Runs a script or a module as `python` would, with a recorder that starts when it imports torch."""

import atexit
import builtins
import importlib.machinery
import importlib.util
import io
import os
import pkgutil
import runpy
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType, TracebackType
from typing import TYPE_CHECKING

from .conclusion import exit_in_the_end, tell_verdict
from .engines import Engines, Order
from .errors import InputError, Remarks, attempt, warn
from .imports import AfterImport
from .output import Output
from .process import hide_own_frames

if TYPE_CHECKING:
    from .observe.follower import Follower
    from .recorder import Recorder


LONGEST_SCRIPT = 1 << 16


@dataclass
class Options:
    words: list[str]
    is_module: bool
    trace: str | None
    verify: bool
    check: bool
    required: list[str]
    most_bytes: int | None = None
    compiled: bool = False


def source_of(script: Path) -> str | None:
    """Reading anything but a plain file could take it from the program."""
    is_kept = script.is_file() and script.stat().st_size <= LONGEST_SCRIPT
    return importlib.util.decode_source(script.read_bytes()) if is_kept else None


class Program:
    def __init__(self, options: Options, output: type[Output] = Output) -> None:
        self._options, self._words, self._is_module = options, options.words, options.is_module
        self._recorder: Recorder | None = None
        self._was_interrupted = False
        self.status = 0  # that it exits with
        name = self._words[0]
        if not self._is_module and not os.path.exists(name):
            raise InputError(name, "no such script")
        trace = Path(options.trace or f"{name if self._is_module else Path(name).absolute().stem}.gstrace").absolute()
        command = ["-m", *self._words] if self._is_module else self._words
        script = None if self._is_module else attempt(lambda: source_of(Path(name)))
        self.output = output(trace, command, script, most_bytes=options.most_bytes)
        self._order = Order(str(trace), options.verify, command, script, self.output.began, options.most_bytes)
        self._engines: Engines | None = None

    def make_follower(self) -> "Follower | None":
        return None

    def _start(self) -> None:
        remarks = Remarks()
        with remarks:
            from .recorder import Recorder

            options = self._options
            self._recorder = Recorder(self.output, options.verify, None, self.make_follower(), options.compiled)
            self._recorder.watch_new_models()
        for note in remarks.notes:
            warn(f"the recorder could not start, and the program goes on without it: {note}")

    def meet_error(self, error: BaseException) -> None:
        if self._recorder is not None:
            self._recorder.meet_error(error)

    def _finish(self) -> None:
        if self._engines is not None and self.output.is_ours():
            self._engines.close(verifies=not self._was_interrupted)
            self._engines.close_for_workers()
        if self._recorder is None:
            self.output.close()
        else:
            self._recorder.close(verifies=not self._was_interrupted)
        if self.output.is_ours():
            self.conclude()

    def conclude(self) -> None:
        output, options = self.output, self._options
        # The first rank judges them all.
        if output.rank:
            return
        if self._was_interrupted:
            warn(f"the trace so far is {output.path}")
            return
        has_steps, is_ranked = output.step_count() or output.written_by_workers(), ".rank0" in output.path.suffixes
        status = tell_verdict(output.path, is_ranked, options.required) if has_steps else 2
        if status and not self.status and (options.check or options.required):
            exit_in_the_end(status)

    def run(self) -> None:
        # Registered first, it runs last: after the program's threads and its own exit handlers, which may generate.
        atexit.register(self._finish)
        AfterImport("torch", self._start)
        self._engines = Engines(self._order, self.output)
        try:
            self._execute()
        except SystemExit as leaving:
            self.status = leaving.code if isinstance(leaving.code, int) else int(leaving.code is not None)
            raise
        except BaseException as error:
            self.status = 1
            self._was_interrupted = isinstance(error, KeyboardInterrupt)
            self.meet_error(error)
            report_from(error.__traceback__)
            raise

    def _execute(self) -> None:
        main = ModuleType("__main__")
        vars(main).update(__builtins__=builtins, __annotations__={})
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
            vars(main).update(__file__=path, __cached__=None, __loader__=loader)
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
