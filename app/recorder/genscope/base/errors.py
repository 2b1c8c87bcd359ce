"""Bad input, and failures of the recorder's own, which must never reach the program."""

import os
import re
import signal
import sys
from collections.abc import Callable
from types import TracebackType
from typing import Any, TypeVar

T = TypeVar("T")

# Control characters other than line breaks and tabs, those that turn text backwards, and bytes that were not UTF-8.
UNPRINTABLE = re.compile(r"[\0-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\udc80-\udcff]")


def printable_lines(text: str) -> str:
    """With escapes for what could drive a terminal."""
    return UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def printable(text: str) -> str:
    """The same on one line."""
    return printable_lines(text).replace("\n", "\\n").replace("\t", "\\t")


class InputError(ValueError):
    """Something that the recorder was given cannot be used."""

    def __init__(self, subject: object, cause: str) -> None:
        super().__init__(printable_lines(f"{subject}: {cause}"))
        self.subject, self.cause = str(subject), cause


def is_interrupt(error: BaseException) -> bool:
    """Whether the program raised it into the recorder, as a handler of Ctrl-C or of a timer does."""
    if not isinstance(error, Exception) or isinstance(error, TimeoutError):
        return True
    handlers = [getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()]
    trace = error.__traceback__
    while trace is not None and trace.tb_next is not None:
        interrupted, trace = trace.tb_frame, trace.tb_next
        # A handler may have taken itself off, but it is still the one function that is given its caller's frame.
        given = [
            each for value in trace.tb_frame.f_locals.values() for each in (value if type(value) is tuple else [value])
        ]
        if trace.tb_frame.f_code in handlers or any(each is interrupted for each in given):
            return True
    return False


def attempt(work: Callable[[], T]) -> T | None:
    """None if it fails."""
    try:
        return work()
    except Exception as error:
        if is_interrupt(error):
            raise
        return None


def warn(message: str) -> None:
    # Not `warnings.warn`, which the program may have turned into an error. It may also have closed the stream.
    attempt(lambda: sys.stderr.write(f"genscope: {printable_lines(message)}\n"))


def describe_error(error: BaseException) -> str:
    text = attempt(lambda: str(error))
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


class Remarks:
    """What could not be read. As a context, it turns a failure of the recorder's into a remark."""

    is_strict = "GENSCOPE_STRICT" in os.environ  # such a failure is raised, so that a test cannot miss it

    def __init__(self) -> None:
        self.notes: list[str] = []

    def add(self, note: str) -> None:
        if note and note not in self.notes:
            self.notes.append(note)

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: BaseException | None, trace: TracebackType | None) -> bool:
        if error is None or self.is_strict or is_interrupt(error):
            return False
        where = ""
        while trace is not None:
            if str(trace.tb_frame.f_globals.get("__name__")).startswith("genscope."):
                where = f" in {trace.tb_frame.f_code.co_name}"
            trace = trace.tb_next
        self.add(f"something could not be read{where}: {describe_error(error)}")
        return True
