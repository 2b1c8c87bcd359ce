"""What `record` gives: a trace, and its verdict."""

import html
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from .checker import run_checker, verdict_of
from .errors import InputError

CUT_SHORT = "incomplete: the recording was cut short, so later steps were not checked"


@dataclass(frozen=True)
class Finding:
    """With the fields of genscope-cli's JSON."""

    rule: str
    severity: str
    step: int
    last_step: int
    layer: int | None
    row: int
    request: int | None
    rank: int | None
    message: str
    proof: str | None
    follows: str | None
    source: str | None

    def __str__(self) -> str:
        lines = [f"{self.severity} [{self.rule}] step {self.step}", self.message]
        lines += [f"Proof: {self.proof}"] if self.proof else []
        return "\n  ".join(lines + ([f"called from {self.source}"] if self.source else []))


class Run:
    """Its verdict is made when it is first asked for, which raises InputError if the trace has no step."""

    def __init__(self, path: Path, is_recording: Callable[[], bool] = lambda: False) -> None:
        self.path, self._is_recording = path, is_recording
        self._kept: dict[str, Any] | None = None

    def _verdict(self) -> dict[str, Any]:
        verdict = self._kept or verdict_of(self.path)
        self._kept = verdict if verdict["complete"] else None  # inside the block, there may be more steps
        return verdict

    @property
    def findings(self) -> list[Finding]:
        """Earliest first."""
        return [Finding(*(each.get(field.name) for field in fields(Finding))) for each in self._verdict()["findings"]]

    @property
    def unchecked(self) -> dict[str, str]:
        """Why each of these rules could not judge."""
        return dict(self._verdict()["unchecked_because"])

    @property
    def complete(self) -> bool:
        """False inside the block, and if the recording was cut short, as by a full disk."""
        return bool(self._verdict()["complete"])

    def assert_clean(self, allow: Iterable[str] = (), require: Iterable[str] = ()) -> None:
        """Raises AssertionError for a finding of a rule that is not allowed, a required rule that did not judge, or a
        recording that was cut short."""
        __tracebackhide__ = True
        allow, require = ([names] if isinstance(names, str) else list(names) for names in (allow, require))
        if allow or require:  # which refuses a name that is no rule's
            run_checker("check", self.path, *(f"--allow={name}" for name in (*allow, *require)))
        faults = [str(each) for each in self.findings if each.rule not in allow]
        faults += [f"not checked [{rule}] {why}" for rule, why in self.unchecked.items() if rule in require]
        faults += [CUT_SHORT] if not self._is_recording() and not self.complete else []
        if faults:
            raise AssertionError("\n".join([f"genscope, in {self.path}:", *faults]))

    def __repr__(self) -> str:
        try:
            return f"{self.path}\n{run_checker('check', self.path).stdout.rstrip()}"
        except InputError as error:
            return f"{self.path}\n{error}"

    def _repr_html_(self) -> str:
        with tempfile.TemporaryDirectory() as folder:
            try:
                run_checker("report", self.path, "-o", page := Path(folder) / "report.html")
            except InputError as error:
                return f"<pre>{html.escape(str(error))}</pre>"
            text = page.read_text(encoding="utf-8")
        return text[text.index("<article") : text.rindex("</html>")]
