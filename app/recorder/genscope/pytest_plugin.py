"""pytest --genscope. pytest loads this for every run, so it imports torch only if it is asked to record."""

import contextlib
import hashlib
import re
import shutil
import tempfile
import weakref
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from .checker import find_checker
from .errors import InputError
from .imports import AfterImport
from .run import CUT_SHORT, Run

FOLDER = "genscope-traces"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("genscope")
    group.addoption("--genscope", action="store_true", help="record each test, and fail one that has an error finding")
    group.addoption("--genscope-verify", action="store_true", help="the same, with a cache-free pass to compare with")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "genscope_allow(*rules): findings of these rules do not fail the test")
    if config.getoption("genscope") or config.getoption("genscope_verify"):
        try:
            find_checker()
        except InputError as error:
            raise pytest.UsageError(str(error)) from None
        config.pluginmanager.register(Plugin(config))


def file_name_of(item: pytest.Item) -> str:
    """The digest keeps apart tests whose names are alike once they are made plain."""
    plain = re.sub(r"[^\w.-]+", "-", item.name, flags=re.ASCII).strip("-")[:100]
    return f"{plain}-{hashlib.sha256(ascii(item.nodeid).encode()).hexdigest()[:8]}.gstrace"


class Plugin:
    def __init__(self, config: pytest.Config) -> None:
        self._verifies, self._folder = config.getoption("genscope_verify"), config.invocation_params.dir / FOLDER
        self._modules: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._recorded = 0
        self._undo = contextlib.ExitStack()
        self._undo.callback(AfterImport("torch", self._note_modules).cancel)
        config.add_cleanup(self._undo.close)

    def _note_modules(self) -> None:
        """A model is often made before its test: by a fixture, or as a file is imported."""
        import gc

        from torch import nn

        from .recorder import may_decode, meeting_new_modules

        def meet(module: nn.Module, part: nn.Module | None) -> None:
            if may_decode(module, part):
                self._modules[id(module)] = module

        # A conftest.py may have made one already.
        self._modules.update({id(each): each for each in gc.get_objects() if issubclass(type(each), nn.Module)})
        self._undo.enter_context(meeting_new_modules(meet))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        from .output import Output

        with tempfile.TemporaryDirectory() as scratch:
            output = Output(Path(scratch) / "test.gstrace", command=["-m", "pytest", item.nodeid], may_be_empty=True)
            try:
                with contextlib.ExitStack() as recording:

                    def start() -> None:
                        from .recorder import Recorder

                        recorder = Recorder(output, self._verifies)
                        # The test's own failure, or its skip, is no step.
                        recording.callback(recorder.close, verifies=True)
                        recorder.watch_new_models(list(self._modules.values()))

                    recording.callback(AfterImport("torch", start).cancel)
                    yield
            except Exception:
                if output.step_count() and (told := self._errors_in(output.path, item)):
                    item.add_report_section("call", "genscope", told)
                raise
            if output.step_count() and (told := self._errors_in(output.path, item)):
                pytest.fail(told, pytrace=False)

    def _errors_in(self, trace: Path, item: pytest.Item) -> str:
        """Keeps the trace if it has any."""
        self._recorded += 1
        allowed = {rule for mark in item.iter_markers("genscope_allow") for rule in mark.args}
        run = Run(trace)
        if not run.complete:
            item.warn(pytest.PytestWarning(f"genscope: {CUT_SHORT}"))
        errors = [each for each in run.findings if each.severity == "error" and not {each.rule, each.follows} & allowed]
        if not errors:
            return ""
        self._folder.mkdir(exist_ok=True)
        kept = shutil.copy(trace, self._folder / file_name_of(item))
        return "\n".join([*map(str, errors), f"The trace is {kept}"])

    def pytest_terminal_summary(self, terminalreporter: Any, config: pytest.Config) -> None:
        if not config.pluginmanager.hasplugin("dsession"):  # xdist's workers have the count
            terminalreporter.write_line(f"genscope: tests that called a decoder: {self._recorded}")
