"""Keeps a trace under a size by dropping its oldest steps."""

import sqlite3

from .rows import StepRecord
from .schema import Rounding

SHARE_OF_LOG = 0.2
SHARE_OF_STEPS = 0.7  # the rest is for the step that goes over it
MOST_ROUNDINGS = 32
MOST_LOG_PAGES = 1000  # SQLite's own limit


class SizeLimit:
    """SQLite reuses the pages of what is dropped, so the file stops growing."""

    def __init__(self, connection: sqlite3.Connection, most_bytes: int) -> None:
        self._connection, self._most_bytes = connection, most_bytes
        self._pages = most_bytes / self._pragma("page_size")
        self._last_steps: dict[int, int] = {}  # by request
        log_pages = min(int(SHARE_OF_LOG * self._pages) + 1, MOST_LOG_PAGES)
        self._pragma(f"wal_autocheckpoint = {log_pages}")
        self._pragma(f"journal_size_limit = {int(SHARE_OF_LOG * most_bytes)}")

    def _pragma(self, text: str) -> int:
        return int(self._connection.execute(f"PRAGMA {text}").fetchall()[0][0])

    def note(self, step: int, record: StepRecord) -> None:
        batch, served = record.details.batch, [each.id for each in record.requests]
        served += batch.requests if batch else [x.request for x in record.details.sequences if x.request is not None]
        self._last_steps.update(dict.fromkeys(served, step))

    def holds(self, request: int) -> bool:
        return request in self._last_steps

    def _drop_before(self, step: int) -> None:
        run = self._connection.execute
        (first,) = run("SELECT id FROM steps WHERE branch = 0 AND step >= ? ORDER BY step", (step,)).fetchone()
        # Later steps are judged by the rounding that was measured at an earlier one.
        latest = "SELECT id FROM attachments WHERE step_id < ?1 AND kind = ?2 ORDER BY id DESC LIMIT ?3"
        run(f"UPDATE attachments SET step_id = ?1 WHERE id IN ({latest})", (first, Rounding.KIND, MOST_ROUNDINGS))
        for table, column in (("attachments", "step_id"), ("details", "id"), ("steps", "id")):
            run(f"DELETE FROM {table} WHERE {column} < ?", (first,))
        ended = [each for each, last in self._last_steps.items() if last < step]
        self._connection.executemany("DELETE FROM requests WHERE branch = 0 AND id = ?", zip(ended))
        for each in ended:
            del self._last_steps[each]

    def trim(self) -> None:
        """Within a transaction. The latest step stays, however large it is."""
        while self._pragma("page_count") - self._pragma("freelist_count") > SHARE_OF_STEPS * self._pages:
            end = "(SELECT {}(step) FROM steps WHERE branch = 0)"
            first, last = self._connection.execute(f"SELECT {end.format('min')}, {end.format('max')}").fetchone()
            if first == last:
                return
            self._drop_before(first + min((last - first) // 16 + 1, 64))

    def shrink(self) -> None:
        """At the end, since a reference's figures come many at once and can leave the file larger."""
        if self._pragma("page_count") > self._pages:
            self._connection.execute("VACUUM")
