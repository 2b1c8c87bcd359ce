"""genscope-cli's commands, as functions."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from typing import IO, Any

from ..base.errors import InputError, printable
from ..base.programs import NAME, find_checker
from ..recording.run import Run, findings_in

Name = str | os.PathLike[str]
MOST_PRINTED = 2000


class Answer(dict[str, Any]):
    """One of genscope's JSON objects, whose fields are attributes too."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __str__(self) -> str:
        """What a person wants of it: the message or the news, and the findings."""
        place = [f"step {self['step']} of branch {self['branch']}"] if "this_step" in self else []
        words = [self.get("message"), *place, self.get("news"), self.get("verdict") and f"verdict: {self['verdict']}"]
        findings = map(str, findings_in(self)) if "findings" in self else ()
        return "\n".join([*(printable(each) for each in words if each), *findings])

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        printer.text(str(self))


def word_for(name: Name) -> str:
    """So that it is not taken for an option."""
    text = os.fspath(name)
    return f"./{text}" if text.startswith("-") else text


def flags(**options: Any) -> list[str]:
    """True and False are --name and --no-name, and None is left out."""
    words = []
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif value is not None:
            words += [f"--{flag}={value}"] if str(value) else [f"--{flag}", ""]
    return words


def start(words: Sequence[str], errors: IO[bytes], folder: Name | None, **streams: Any) -> "subprocess.Popen[bytes]":
    """It gets no terminal, so that ssh asks nothing on one that an agent is using."""
    environment = {"GENSCOPE_PYTHON": sys.executable, **os.environ}
    try:
        return subprocess.Popen(
            [find_checker(), *words], stderr=errors, cwd=folder, env=environment, start_new_session=True, **streams
        )
    except OSError as error:
        raise InputError(error.filename or NAME, error.strerror or "it cannot be run") from None


def end_of(errors: IO[bytes]) -> str:
    errors.seek(max(errors.seek(0, os.SEEK_END) - MOST_PRINTED, 0))
    return errors.read().decode(errors="replace").strip()


def failure_of(errors: IO[bytes], status: int) -> InputError:
    printed = end_of(errors)
    before, mark, message = f"\n{printed}".rpartition("\nerror: ")
    if not mark:
        return InputError(NAME, printed or f"it ended with status {status}")
    subject, _, cause = message.partition(": ")
    return InputError(subject, f"{cause}\nBefore that, it printed:{before}" if before.strip() else cause)


def stop(process: "subprocess.Popen[bytes]") -> None:
    """As Ctrl-C would, and then by force."""
    for number, seconds in ((signal.SIGINT, 5), (signal.SIGKILL, None)):
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, number)
            process.wait(seconds)


def call(command: str, *words: str, folder: Name | None = None, seconds: float | None = None) -> tuple[Answer, str]:
    """Gives its JSON, and the end of what else it printed."""
    with tempfile.TemporaryFile() as errors:
        process = start([command, "--json", *words], errors, folder, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
        try:
            output = process.communicate(timeout=seconds)[0]
        except BaseException as error:
            stop(process)
            if isinstance(error, subprocess.TimeoutExpired):
                cause = f"it was stopped after {seconds:g} seconds. It had printed:\n{end_of(errors)}"
                raise InputError(command, cause) from None
            raise
        if process.returncode not in (0, 1, 3) or not output:
            raise failure_of(errors, process.returncode)
        return Answer(json.loads(output)), end_of(errors)


def diff(
    good: Name | Run,
    bad: Name | Run,
    *,
    run: bool = False,
    branches: tuple[int | None, int | None] = (None, None),
    prompt: str | None = None,
    python: str | None = None,
    ssh: str | None = None,
    folder: Name | None = None,
    seconds: float | None = None,
) -> Answer:
    """Explains the difference between two traces, recorded runs or checkpoints. The one that works comes first.

    With `run=True`, either may be a command, "[NAME=VALUE...] PYTHON SCRIPT [ARGS...]", which is run up to four times.
    `prompt` is what two checkpoints are fed. The answer is the JSON of `genscope-cli diff`: `diverged`, `message`,
    `cause` and `differences`. Raises InputError for bad input.
    """
    names = [word_for(each.path if isinstance(each, Run) else each) for each in (good, bad)]
    options = flags(branch_a=branches[0], branch_b=branches[1], prompt=prompt, python=python, ssh=ssh)
    sides = [f"--run={name}" for name in names] if run else names
    return call("diff", *sides, *options, folder=folder, seconds=seconds)[0]
