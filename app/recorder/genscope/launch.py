"""Runs a script or a module as `python` would, with a recorder that starts when it imports torch."""

import atexit
import builtins
import importlib.machinery
import io
import os
import pkgutil
import runpy
import sys
from types import ModuleType, TracebackType
from typing import TYPE_CHECKING

from .errors import InputError, Remarks, warn
from .imports import AfterImport
from .output import Output
from .process import hide_own_frames

if TYPE_CHECKING:
    from .recorder import Recorder


class Program:
    def __init__(self, words: list[str], is_module: bool, trace: str, verify: bool) -> None:
        self._words, self._is_module, self._verify = words, is_module, verify
        self._recorder: Recorder | None = None
        self._was_interrupted = False
        if not is_module and not os.path.exists(words[0]):
            raise InputError(words[0], "no such script")
        self._output = Output(trace, command=["-m", *words] if is_module else words)

    def _start(self) -> None:
        remarks = Remarks()
        with remarks:
            from .recorder import Recorder

            self._recorder = Recorder(self._output, self._verify)
            self._recorder.watch_new_models()
        for note in remarks.notes:
            warn(f"the recorder could not start, and the program goes on without it: {note}")

    def _finish(self) -> None:
        if self._recorder is None:
            self._output.close()
        else:
            self._recorder.close(verifies=not self._was_interrupted)

    def run(self) -> None:
        # Registered first, it runs last: after the program's threads and its own exit handlers, which may generate.
        atexit.register(self._finish)
        AfterImport("torch", self._start)
        try:
            self._execute()
        except SystemExit:
            raise
        except BaseException as error:
            self._was_interrupted = isinstance(error, KeyboardInterrupt)
            if self._recorder is not None:
                self._recorder.meet_error(error)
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
