"""pytest --genscope. It imports no torch before the tests do."""

import contextlib
import hashlib
import re
import tempfile
import weakref
from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from ..base.errors import InputError, printable
from ..base.imports import AfterImport
from ..base.programs import find_checker
from .checker import verdict_of
from .run import Finding, findings_in, why_incomplete

if TYPE_CHECKING:
    from .program.whole_process import ProcessRecording

FOLDER = "genscope-traces"
PLUGIN: "pytest.StashKey[Plugin]" = pytest.StashKey()


def plugin_of(config: pytest.Config, options: Any) -> "Plugin":
    """It is made at the first call."""
    if PLUGIN not in config.stash:
        try:
            find_checker()
        except InputError as error:
            raise pytest.UsageError(str(error)) from None
        config.stash[PLUGIN] = Plugin(config, options.genscope_verify)
    return config.stash[PLUGIN]


def file_name_of(name: str, nodeid: str, phase: str) -> str:
    """The digest keeps apart tests whose names are alike once they are made plain."""
    plain = re.sub(r"[^\w.-]+", "-", name, flags=re.ASCII).strip("-")[:100]
    return f"{plain}-{hashlib.sha256(ascii(nodeid).encode()).hexdigest()[:8]}{phase}.gstrace"


def without_expected(findings: list[Finding], every: list[Finding]) -> list[Finding]:
    """A test that goes on after an exception has expected it, and with it whatever was wrong in the step that threw."""
    failures = [each for each in every if each.rule == "step-failed"]
    thrown = {(each.trace, step) for each in failures for step in range(each.step, each.last_step + 1)}
    return [each for each in findings if not {(each.trace, each.step), (each.trace, each.last_step)} <= thrown]


@dataclass
class RecordedTest:
    """One stretch of the session: the import of a file, a test with the set-up of its fixtures, or their teardown."""

    name: str  # of its node
    trace: Path
    allowed: list[str]


class Plugin:
    def __init__(self, config: pytest.Config, verifies: bool) -> None:
        self._verifies, self._folder = verifies, config.invocation_params.dir / FOLDER
        self._untold = ""  # what is wrong with a stretch that has no report yet
        self._modules: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._recorded: set[str] = set()
        self._current: tuple[RecordedTest, ProcessRecording] | None = None
        self._all: dict[str, RecordedTest] = {}  # by the names of their folders
        self._undo = contextlib.ExitStack()
        self._scratch = Path(self._undo.enter_context(tempfile.TemporaryDirectory(prefix="genscope-")))
        self._undo.callback(AfterImport("torch", self._note_modules).cancel)
        config.add_cleanup(self._undo.close)

    def _note_modules(self) -> None:
        """A model is often made before its test: by a fixture, or as a file is imported."""
        import gc

        from torch import nn

        from ..adapters.decoders import may_decode
        from .recorder import noticing_new_modules

        def notice(module: nn.Module, part: nn.Module | None) -> None:
            if may_decode(module, part):
                self._modules[id(module)] = module

        # A conftest.py may have made one already.
        self._modules.update({id(each): each for each in gc.get_objects() if issubclass(type(each), nn.Module)})
        self._undo.enter_context(noticing_new_modules(notice))

    def _begin(self, node: pytest.Item | pytest.Collector | None, phase: str = "") -> None:
        """None stands for the first conftest.py files."""
        from ..records.order import Order
        from ..records.output import Output
        from .destination import Destination
        from .program.whole_process import ProcessRecording

        allowed = [rule for mark in (node.iter_markers("genscope_allow") if node else ()) for rule in mark.args]
        name, nodeid = (node.name, node.nodeid) if node else ("conftest", "")
        watched = RecordedTest(
            nodeid or name, self._scratch / str(len(self._all)) / file_name_of(name, nodeid, phase), allowed
        )
        watched.trace.parent.mkdir()
        self._all[watched.trace.parent.name] = watched
        order = Order.of(watched.trace, ["-m", "pytest", *filter(None, [nodeid])])
        order.verify = self._verifies or None
        # A test's own failure, or its skip, is no step.
        recording = ProcessRecording(Output(order, Destination(order, may_be_empty=True)))
        self._current = watched, recording
        recording.start(lambda: list(self._modules.values()), has_servers=False)

    def _end(self, has_thrown: bool = False) -> str:
        """Gives what is wrong with the stretch, if anything is."""
        current, self._current = self._current, None
        if current is None:
            return ""
        current[1].stop()
        return self._judge(current[0], is_last_chance=False, has_thrown=has_thrown)

    def _judge(self, watched: RecordedTest, is_last_chance: bool, has_thrown: bool = True) -> str:
        """Keeps the traces if anything is wrong. Those of a process that still runs are judged again in the end."""
        from ..records import files
        from ..records.locks import is_being_written

        traces = files.namesakes_of(watched.trace)
        has_writers = not is_last_chance and any(map(is_being_written, traces))
        faults: list[str] = []
        if judged := [each for each in traces if not files.glance_at(each).is_blank]:
            self._recorded.add(watched.name)
            try:
                verdict = verdict_of(judged[0], watched.allowed)
                found = findings_in(verdict, watched.allowed)
                found = found if has_thrown else without_expected(found, findings_in(verdict))
                errors = [str(each) for each in found if each.severity == "error"]
                faults = errors + ([] if has_writers else why_incomplete(verdict))
            except InputError as error:
                faults = [] if has_writers else [str(error)]
        for each in traces if faults else ():
            files.copy(each, self._folder / each.name)
        for each in () if has_writers else traces:
            files.remove(each)
        return "\n".join([*faults, printable(f"The trace is {self._folder / judged[0].name}")]) if faults else ""

    def _judge_the_rest(self) -> str:
        """What the processes that outlived their tests have done since."""
        told = [(each.name, self._judge(each, is_last_chance=True)) for each in self._all.values()]
        return "\n".join(f"In a process that {printable(name)} started:\n{text}" for name, text in told if text)

    @contextlib.contextmanager
    def _judging(self, item: pytest.Item, phase: str, only_if_it_fails: bool = False) -> Generator[None, None, None]:
        try:
            yield
        except BaseException as error:
            if told := self._end(has_thrown=not isinstance(error, pytest.skip.Exception)):
                self._untold = told
                item.add_report_section(phase, "genscope", told)
            raise
        if not only_if_it_fails and (told := self._end()):
            self._untold = told
            pytest.fail(told, pytrace=False)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any, Any]:
        """A test that is skipped after it has gone wrong has still gone wrong. One that is expected to fail may."""
        report = yield
        told, self._untold = self._untold, ""
        if told and not report.failed and not hasattr(report, "wasxfail"):
            report.outcome, report.longrepr = "failed", told
        return report

    @contextlib.contextmanager
    def before_collection(self) -> Generator[None, None, None]:
        self._begin(None)
        try:
            yield
        finally:
            self._untold = self._end()

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        told, self._untold = self._untold, ""
        if isinstance(collector, pytest.Session) or self._current is not None:
            report = yield
        else:
            self._begin(collector)
            try:
                report = yield
            finally:
                told += self._end()
        if told and not report.failed:
            report.outcome, report.longrepr = "failed", told
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        """A fixture may fill a cache that the test goes on from, so both are in one trace."""
        self._begin(item)
        with self._judging(item, "setup", only_if_it_fails=True):
            yield

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        with self._judging(item, "call"):
            yield

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item, nextitem: pytest.Item | None) -> Generator[None, None, None]:
        if self._current is None:  # with --setup-only there is no call
            self._begin(item, "-teardown")
        with self._judging(item, "teardown"):
            yield
        if nextitem is None and (told := self._judge_the_rest()):
            pytest.fail(told, pytrace=False)

    def pytest_terminal_summary(self, terminalreporter: Any, config: pytest.Config) -> None:
        if not config.pluginmanager.hasplugin("dsession"):  # xdist's workers have the count
            terminalreporter.write_line(f"genscope: tests that called a decoder: {len(self._recorded)}")
