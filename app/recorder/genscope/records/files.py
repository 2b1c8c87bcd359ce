"""A trace's files: the trace itself, those that SQLite keeps beside it, and those of its run's other processes."""

import contextlib
import itertools
import json
import os
import re
import shutil
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..base.errors import InputError, attempt, is_interrupt

# Each with the bytes that it starts with. One that has not been filled in yet is empty, or starts with zeros.
SIDE_FILES = {"-wal": b"\x37\x7f\x06", "-shm": b"\x18\xe2\x2d", "-journal": b"\xd9\xd5\x05"}
IN_THE_WAY = "genscope needs this name for the trace but did not write this file, so it is left alone"


@contextlib.contextmanager
def refusing_unwritable(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if is_interrupt(error):
            raise
        raise InputError(path, f"cannot be written: {error.strerror}") from None


def start_of(path: Path, count: int) -> bytes:
    with path.open("rb") as file:
        return file.read(count)


def require_replaceable(path: Path) -> None:
    """Raises InputError unless all that has its name, or a side file's, is a trace's."""
    if path.exists() and not path.is_file():
        raise InputError(path, "not a regular file")
    if path.exists() and (header := start_of(path, 72)) and header[68:] != b"GSTR":
        raise InputError(path, "it exists and is not a trace, so it is left alone; choose another name")
    for suffix, signature in SIDE_FILES.items():
        side = Path(f"{path}{suffix}")
        if side.exists() and not (side.is_file() and start_of(side, 3).strip(b"\0") in (signature, b"")):
            raise InputError(side, IN_THE_WAY)


def remove(path: Path) -> None:
    for suffix in ("", *SIDE_FILES):
        Path(f"{path}{suffix}").unlink(missing_ok=True)


def move(path: Path, target: Path) -> None:
    remove(target)
    for suffix in ("", *SIDE_FILES):
        with contextlib.suppress(FileNotFoundError):
            Path(f"{path}{suffix}").rename(f"{target}{suffix}")


def create(path: Path, mode: int) -> None:
    """Raises FileExistsError if another process has been quicker."""
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
    attempt(lambda: path.chmod(mode | 0o600))  # some file systems have no modes


def mode_of(path: Path) -> int:
    """A trace is private to its owner, unless it replaces one that was not."""
    return path.stat().st_mode & 0o777 if path.exists() else 0o600


def copy(path: Path, target: Path) -> None:
    """Over an older trace, and no other file."""
    with refusing_unwritable(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        require_replaceable(target)
        mode = mode_of(target)
        remove(target)
        for suffix in ("", "-wal"):
            if (source := Path(f"{path}{suffix}")).exists():
                create(Path(f"{target}{suffix}"), mode)
                shutil.copyfile(source, f"{target}{suffix}")


@dataclass
class Glance:
    """What a trace says of itself. A damaged one says nothing, and is taken to have steps."""

    session: dict[str, Any]
    has_calls: bool = True  # of a model
    is_blank: bool = False  # it has no step of any kind, and tells of none that was lost


def glance_at(path: Path) -> Glance:
    """It takes no lock, and so does not see into a log."""

    def read() -> Glance:
        with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as trace:
            session = dict(json.loads(trace.execute("SELECT info FROM session").fetchone()[0]))
            if attempt(lambda: Path(f"{path}-wal").stat().st_size):
                return Glance(session)
            has_calls = trace.execute("SELECT 1 FROM steps WHERE fed > 0").fetchone() is not None
            has_steps = trace.execute("SELECT 1 FROM steps").fetchone() is not None
            lost = attempt(lambda: json.loads(trace.execute("SELECT info FROM ending").fetchone()[0])["lost"])
            return Glance(session, has_calls, not has_steps and not lost)

    return attempt(read) or Glance({})


def namesakes_of(trace: Path, side: str = "") -> list[Path]:
    """NAME.gstrace and each NAME[.rankR][.N].gstrace that there is, or that has such a side file, in order."""
    form = re.compile(rf"{re.escape(trace.stem)}(?:\.rank(\d+))?(?:\.(\d+))?{re.escape(trace.suffix + side)}")
    found = filter(None, map(form.fullmatch, attempt(lambda: os.listdir(trace.parent)) or ()))
    return [
        trace.with_name(each[0].removesuffix(side))
        for each in sorted(found, key=lambda each: (int(each[1] or -1), int(each[2] or 0)))
    ]


def traces_of_run(trace: Path, run: str) -> dict[Path, Glance]:
    glances = {path: glance_at(path) for path in namesakes_of(trace)}
    return {path: glance for path, glance in glances.items() if glance.session.get("run_id") == run}


def program_of(command: str, part: int | None = None) -> tuple[Any, ...]:
    """What tells a trace from that of another script, or of a run that was only given its name."""
    first = re.match(r"""(?:-m )?(?:[^ '"]|'[^']*'|"[^"]*")*""", command)
    return first and first[0].removeprefix("./"), part


def set_aside(path: Path) -> tuple[Path, tuple[Any, ...]] | None:
    """Frees the name. Gives the new name and the program of the trace that had it, if that is worth keeping.

    The caller holds its lock.
    """
    require_replaceable(path)
    glance = glance_at(path) if path.exists() and path.stat().st_size else None
    if glance is None or not glance.has_calls:
        remove(path)
        return None
    program = program_of(glance.session.get("command", ""), glance.session.get("part"))
    for number in itertools.count(1):
        aside = path.with_name(f"{path.stem}.earlier{number if number > 1 else ''}{path.suffix}")
        older = glance_at(aside).session if os.path.lexists(aside) else None
        if older is None or (older and program_of(older.get("command", ""), older.get("part")) == program):
            break
    require_replaceable(aside)
    move(path, aside)
    return aside, program
