"""The name that a run writes under, from before its start until all its processes have ended."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from ..adapters.servers.outside.inbox import Inbox
from ..base import masking
from ..base.errors import Remarks, attempt, warn
from ..records import files
from ..records.locks import WriterLock, is_being_written
from ..records.order import Order
from ..records.output import Output
from ..records.writer import fold_if_left
from ..reference.budget import Budget

NO_STEPS = (
    "no call of a decoder was seen, so {}. If there was one, name its layers: genscope.record(model, path, layers=...)"
)


class Destination:
    """An earlier trace of that name waits beside it, until it is known whether the run has made one to replace it."""

    def __init__(self, order: Order, may_be_empty: bool = False) -> None:
        """Raises InputError if a trace could not be written there, or another run is writing one."""
        self._order, self._may_be_empty, self._process = order, may_be_empty, os.getpid()
        self.path = path = order.first_path
        self.was_last = True  # of the ranks to end
        self.traces: dict[Path, files.Glance] = {}  # those of the run that have anything to judge, once it is closed
        with files.refusing_unwritable(path), contextlib.ExitStack() as undo:
            self._lock: WriterLock | None = WriterLock(path, order.run)
            undo.callback(self._lock.release)
            order.mode = files.mode_of(path)
            self._earlier = files.set_aside(path)
            undo.pop_all()
        self._budget = Budget(is_timed=not order.verify)
        self._inbox = None if order.verify is False else attempt(lambda: Inbox(order))

    def forgo_references(self) -> None:
        """Lets go of what the workers of servers have handed over."""
        inbox, self._inbox = self._inbox, None
        if inbox is not None:
            inbox.close()

    def _run_references(self) -> None:
        messages = [] if self._inbox is None else self._inbox.take()
        self.forgo_references()
        if messages:
            from ..adapters.servers.outside.supervision import run_references

            run_references(messages, self._budget, self._order.most_bytes)

    def has_running_ranks(self) -> bool:
        """Those that have not made their traces yet have their locks."""
        locked = [] if self._order.rank is None else files.namesakes_of(Path(self._order.trace), "-lock")
        return any(map(is_being_written, locked))

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """Ranks end in turn, so that just one of them finds that it is the last."""
        folder = None if self._order.rank is None else attempt(lambda: os.open(self.path.parent, os.O_RDONLY))
        try:
            if folder is not None:
                attempt(lambda: fcntl.flock(folder, fcntl.LOCK_EX))
            yield
        finally:
            if folder is not None:
                os.close(folder)

    def close(self) -> None:
        lock, self._lock = self._lock, None
        if lock is None or os.getpid() != self._process:
            return
        try:
            with Remarks():  # the verdict then says that no reference was run
                self._run_references()
        finally:
            self._release(lock)

    def _release(self, lock: WriterLock) -> None:
        with self._turn():
            try:
                with Remarks():  # the verdict says what is wrong with a trace, and an earlier one stays aside
                    self._tidy(lock)
            finally:
                lock.release()
            self.was_last = not self.has_running_ranks()

    def _tidy(self, lock: WriterLock) -> None:
        order, path = self._order, self.path
        for each in files.traces_of_run(Path(order.trace), order.run):
            fold_if_left(each, order.run, lock if each == path else None)
        traces = files.traces_of_run(Path(order.trace), order.run)
        self.traces = {each: glance for each, glance in traces.items() if not glance.is_blank}
        is_empty = not self.traces and order.rank is None
        if self._earlier is None:
            if is_empty and not self._may_be_empty:
                warn(f"{path}: {NO_STEPS.format('the trace has no steps')}")
            return
        aside, program = self._earlier
        is_rerun = order.is_named or program == files.program_of(masking.masked_command(order.command))
        if is_empty:
            files.move(aside, path)
            warn(f"{path}: {NO_STEPS.format('this is still the trace of an earlier run')}")
        elif is_rerun and any(glance.has_calls for glance in traces.values()):
            files.remove(aside)
        else:
            warn(f"the earlier {path.name} is kept as {aside.name}")


def output_at(path: str | os.PathLike[str], command: list[str] | None = None, may_be_empty: bool = False) -> Output:
    """For a run of its own. Raises InputError as `Destination` does."""
    order = Order.of(path, command)
    return Output(order, Destination(order, may_be_empty))
