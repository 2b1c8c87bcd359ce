"""A parent for the program, so that its exit status can be the verdict's however it ends, and whoever outlives it."""

import contextlib
import ctypes
import os
import signal
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn

from ...base.errors import attempt, warn
from .exits import EXIT

SET_DEATH_SIGNAL, SET_SUBREAPER = 1, 36  # for prctl
PASSED_ON = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
SECONDS_TO_IMPORT = 30  # that a process which outlives the program is given to import torch
SECONDS_UNTOLD = 5


def descendants_of(process: int) -> Iterator[int]:
    for listing in attempt(lambda: list(Path(f"/proc/{process}/task").glob("*/children"))) or ():
        for child in map(int, (attempt(listing.read_text) or "").split()):
            yield child
            yield from descendants_of(child)


def has_torch(process: int) -> bool:
    return b"libtorch" in (attempt(Path(f"/proc/{process}/maps").read_bytes) or b"")


def reap() -> dict[int, int] | None:
    """The statuses of the children that have ended, or None once there is no child left."""
    ended: dict[int, int] = {}
    with contextlib.suppress(ChildProcessError):
        while (found := os.waitpid(-1, os.WNOHANG))[0]:
            ended[found[0]] = os.waitstatus_to_exitcode(found[1])
        return ended
    return ended or None


def wait_for(program: int) -> int:
    """Gives its status, or minus the signal that ended it."""
    while program not in (ended := reap() or {}):
        told = signal.sigwaitinfo({*PASSED_ON, signal.SIGCHLD})
        # A terminal's own signals, which the kernel sends, have reached the program too.
        if told.si_signo in PASSED_ON and told.si_code <= 0:
            os.kill(program, told.si_signo)
    return ended[program]


def wait_for_the_rest() -> None:
    """For as long as one of them may be running a model. A signal ends the wait."""
    began, is_told = time.monotonic(), False
    while reap() is not None:
        waited = time.monotonic() - began
        if waited > SECONDS_TO_IMPORT and not any(map(has_torch, descendants_of(os.getpid()))):
            warn(
                "processes that the program started are still running without torch, and genscope does not wait for "
                "them"
            )
            return
        if waited > SECONDS_UNTOLD and not is_told:
            is_told = True
            warn("waiting for the processes that the program has left running; Ctrl-C ends the wait")
        if (told := signal.sigtimedwait({*PASSED_ON, signal.SIGCHLD}, 0.5)) and told.si_signo in PASSED_ON:
            return


def leave_with(status: int) -> NoReturn:
    if status < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no handler
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    EXIT(status if status >= 0 else 128 - status)


def supervise(conclude: Callable[[int], int]) -> None:
    """Returns in a child, which goes on as the program. `conclude` gets its status, and gives the one to exit with."""
    prctl, parent = ctypes.CDLL(None).prctl, os.getpid()
    prctl(SET_SUBREAPER, 1)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*PASSED_ON, signal.SIGCHLD})
    on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, there is no status to wait for
    if (program := os.fork()) == 0:
        prctl(SET_DEATH_SIGNAL, signal.SIGKILL)
        if os.getppid() != parent:
            EXIT(1)
        signal.signal(signal.SIGCHLD, on_child)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return
    if (status := wait_for(program)) == 0:
        wait_for_the_rest()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    leave_with(conclude(status))
