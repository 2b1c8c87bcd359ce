"""Runs the reference for each server of a run that has ended, and stores its results in the traces."""

import contextlib
import io
import math
import os
import signal
import sqlite3
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ....base.errors import attempt, warn
from ....records.schema import ReferenceGap
from ....records.writer import fold_log, put_attachment
from ....reference.budget import OUT_OF_TIME, Budget
from ...outside.process import INTERRUPTED, run_outside
from .job import Job, Result

MOST_SECONDS = 60  # unasked: a quarter of a server's life is too long to wait for its verdict
SECONDS_UNTOLD = 10
SPARE_PAGES = 4
NOT_LOADED = "the reference could not be loaded within its default time limit; --verify waits for it"
NO_ROOM = "the reference's results for some steps did not fit within the trace's size limit"


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """A server has its own handler of Ctrl-C, which it leaves in place as it ends."""
    with contextlib.ExitStack() as undo:
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGINT) is not None:
            undo.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
        yield


def answers_for(job: Job, seconds: float) -> tuple[list[Result], str]:
    """With the reason, if they are not all."""
    if seconds <= 0:
        return [], NOT_LOADED
    with interruptible():
        written, problem = run_outside(f"{__package__}.passes", job, seconds, may_skip=True)
    problem = NOT_LOADED if problem == OUT_OF_TIME and not written else problem
    return sorted(Result.read_from(io.BytesIO(written)), key=Result.place), problem


def store(job: Job, results: list[Result], problems: list[str], most_bytes: int | None) -> None:
    """A worker that has outlived its program may still be writing, which SQLite allows for."""
    path = Path(job.trace)
    with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?mode=rw", isolation_level=None, uri=True)) as trace:

        def figure(name: str) -> int:
            return int(trace.execute(f"PRAGMA {name}").fetchone()[0])

        def has_room_for(result: Result) -> bool:
            if most_bytes is None:
                return True
            pages = figure("page_count") - figure("freelist_count") + SPARE_PAGES
            return pages * figure("page_size") + len(result.floats) < most_bytes

        trace.execute("BEGIN IMMEDIATE")
        for result in results:
            if not has_room_for(result):
                problems = [*problems, NO_ROOM]
                break
            put_attachment(trace, (0, result.step), result.kind, result.info, result.floats)
        (last,) = trace.execute("SELECT max(step) FROM steps WHERE model = ?", (job.model,)).fetchone()
        for problem in filter(None, problems):
            result = Result.of(ReferenceGap(last, 0, problem=problem, out_of_time=problem in (OUT_OF_TIME, NOT_LOADED)))
            put_attachment(trace, (0, last), result.kind, result.info, result.floats)
        trace.commit()
        fold_log(trace, path)


def run_references(messages: list[list[int]], budget: Budget, most_bytes: int | None) -> None:
    """Once for all the ranks of a model, each of which is then held to it. It closes the messages' files."""
    try:
        jobs = [job for each in messages if (job := attempt(lambda: Job.received(each))) and job.trace]  # noqa: B023
        last_moment = time.monotonic() + (MOST_SECONDS if budget.is_timed else math.inf)
        for first in [job for job in jobs if job.files]:
            ranks = [job for job in jobs if job is first or (job.server == first.server and not job.files)]
            earliest = min(ranks, key=lambda job: math.inf if job.end is None else job.end)
            joint = replace(first, end=earliest.end, has_hooks=any(job.has_hooks for job in ranks))
            seconds = min(budget.seconds_left(), last_moment - time.monotonic())
            if seconds > SECONDS_UNTOLD:
                warn("comparing the server's requests with a cache-free pass; Ctrl-C skips the remaining comparisons")
            with budget.spending():
                results, problem = answers_for(joint, seconds)
                for job in ranks:
                    store(job, results, [earliest.why_it_ends, problem], most_bytes)
            if problem == INTERRUPTED:
                return
    except sqlite3.Error as error:
        warn(f"the reference's results could not be stored: {error}")
    finally:
        for descriptor in [each for message in messages for each in message]:
            os.close(descriptor)
