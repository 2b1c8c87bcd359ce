"""What `record` gives: a trace, and its verdict."""

import html
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..base.errors import InputError, printable
from .checker import run_checker, verdict_of

if TYPE_CHECKING:
    from .destination import Destination

SECONDS_FOR_RANKS = 10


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
    branch: int = 0
    trace: str | None = None
    facts: str = ""
    cause: str | None = None
    fix: str | None = None
    part: str | None = None
    places: list[dict[str, Any]] = field(default_factory=list, hash=False)
    statement: str | None = None

    def __str__(self) -> str:
        place = f"{self.trace}, step {self.step}" if self.trace else f"step {self.step}"
        lines = [f"{self.severity} [{self.rule}] {place}", self.message]
        lines += [f"Proof: {self.proof}"] if self.proof else []
        return "\n  ".join(map(printable, lines + ([f"called from {self.source}"] if self.source else [])))


def findings_in(verdict: dict[str, Any], allowed: Iterable[str] = ()) -> list[Finding]:
    """Without those of the allowed rules, and those that follow from them."""
    kept = [each for each in verdict["findings"] if {each["rule"], each["follows"]}.isdisjoint(allowed)]
    return [Finding(**{own.name: each[own.name] for own in fields(Finding)}) for each in kept]


def why_incomplete(verdict: dict[str, Any]) -> list[str]:
    return [printable(f"incomplete: {why}") for why in verdict["incomplete_because"]]


class Run:
    """Its verdict is made when it is first asked for, which raises InputError if the trace has no step."""

    def __init__(
        self,
        path: Path,
        is_recording: Callable[[], bool] = lambda: False,
        destination: "Destination | None" = None,
        catch_up: Callable[[], None] = lambda: None,
    ) -> None:
        self.path, self._is_recording, self._destination = path, is_recording, destination
        self._catch_up = catch_up
        self._kept: dict[str, Any] | None = None

    def _trace(self) -> Path:
        """An earlier run's trace may still have the name, and other ranks may still be in their blocks."""
        if self._destination is None or self._is_recording():
            self._catch_up()
            return self.path
        if not self._destination.traces:
            raise InputError(self.path, "the trace has no steps from this block")
        last = time.monotonic() + SECONDS_FOR_RANKS
        while self._destination.has_running_ranks() and time.monotonic() < last:
            time.sleep(0.05)
        return self.path if self.path in self._destination.traces else next(iter(self._destination.traces))

    def _verdict(self) -> dict[str, Any]:
        verdict = self._kept or verdict_of(self._trace())
        self._kept = verdict if verdict["complete"] else None  # inside the block, there may be more steps
        return verdict

    @property
    def findings(self) -> list[Finding]:
        """Earliest first."""
        return findings_in(self._verdict())

    @property
    def unchecked(self) -> dict[str, str]:
        """Why each of these rules could not judge."""
        return dict(self._verdict()["unchecked_because"])

    @property
    def complete(self) -> bool:
        """False inside the block, and if steps were lost, or a reference that was asked for could not judge."""
        return bool(self._verdict()["complete"])

    def assert_clean(self, allow: Iterable[str] = (), require: Iterable[str] = ()) -> None:
        """Raises AssertionError for a finding of a rule that is not allowed, a required rule that did not judge, or a
        verdict that is incomplete."""
        __tracebackhide__ = True
        allow, require = ([names] if isinstance(names, str) else list(names) for names in (allow, require))
        if allow or require:  # which refuses a name that is no rule's
            verdict_of(self._trace(), (*allow, *require))
        verdict = self._verdict()
        faults = list(map(str, findings_in(verdict, allow)))
        faults += [printable(f"not checked [{rule}] {why}") for rule, why in self.unchecked.items() if rule in require]
        faults += [f"not checked [{rule}] no witness applies" for rule in verdict["without_witness"] if rule in require]
        faults += [] if self._is_recording() else why_incomplete(verdict)
        if faults:
            raise AssertionError("\n".join([printable(f"genscope, in {self.path}:"), *faults]))

    def __repr__(self) -> str:
        try:
            return f"{self.path}\n{run_checker('check', self._trace()).stdout.rstrip()}"
        except InputError as error:
            return f"{self.path}\n{error}"

    def _repr_html_(self) -> str:
        with tempfile.TemporaryDirectory() as folder:
            try:
                run_checker("report", self._trace(), "--full", "-o", page := Path(folder) / "report.html")
            except InputError as error:
                return f"<pre>{html.escape(str(error))}</pre>"
            text = page.read_text(encoding="utf-8")
        return text[text.index("<article") : text.rindex("</html>")]
