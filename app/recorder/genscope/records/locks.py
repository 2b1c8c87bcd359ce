"""The locks that keep a second writer, and an outside query, from harming a trace that is being written."""

import contextlib
import errno
import fcntl
import os
import re
import struct
from pathlib import Path
from typing import ClassVar

from ..base.errors import InputError, attempt
from .files import IN_THE_WAY, start_of

TEST_LOCK, SET_LOCK = 36, 37  # F_OFD_GETLK and F_OFD_SETLK, which a Python built for an old glibc has no names for
FIRST_SPARE_DESCRIPTOR = 100


def boot_id() -> str:
    """Containers have their own host names, and share this."""
    return attempt(lambda: Path("/proc/sys/kernel/random/boot_id").read_text(encoding="ascii").strip()) or ""


class BeingWritten(InputError):
    def __init__(self, trace: Path) -> None:
        super().__init__(trace, "another run is writing it; wait for that to end, or choose another name")


class LockedFile:
    """Its lock belongs to its descriptor. An ordinary one is lost when the process closes any that the file has."""

    _open: ClassVar[set["LockedFile"]] = set()

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._open.add(self)

    def lock(self, kind: int, start: int = 0, length: int = 0) -> bool:
        """False if another's lock is in the way. A file system without such locks has none."""
        try:
            fcntl.fcntl(self.descriptor, SET_LOCK, struct.pack("hhqqq", kind, os.SEEK_SET, start, length, 0))
        except OSError as error:
            if error.errno is None:  # the program's own, from a signal
                raise
            return error.errno not in (errno.EAGAIN, errno.EACCES)
        return True

    def unlock(self) -> None:
        if self.is_open():
            self.lock(fcntl.F_UNLCK)

    def is_locked_by_others(self) -> bool:
        asked = struct.pack("hhqqq", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
        found = attempt(lambda: fcntl.fcntl(self.descriptor, TEST_LOCK, asked))
        return found is not None and struct.unpack("hhqqq", found)[0] != fcntl.F_UNLCK

    def is_open(self) -> bool:
        return self in self._open

    def close(self) -> None:
        if self.is_open():
            self.unlock()
            self._open.remove(self)
            with contextlib.suppress(OSError):
                os.close(self.descriptor)

    @classmethod
    def drop_inherited(cls) -> None:
        """A forked child would otherwise keep the locks of a parent that was killed."""
        while cls._open:
            with contextlib.suppress(OSError):
                os.close(cls._open.pop().descriptor)


os.register_at_fork(after_in_child=LockedFile.drop_inherited)


class WriterLock:
    """The right to write a trace, as core/trace/writer_lock.h has it. The processes of one `run` share it."""

    def __init__(self, trace: Path, run: str) -> None:
        self._path, self._run = Path(f"{trace}-lock"), run
        if not re.match(rb"[0-9a-f-]{36}\n|\n.*\n[0-9a-f]{16}|\Z", attempt(lambda: start_of(self._path, 512)) or b""):
            raise InputError(self._path, IN_THE_WAY)
        for tries_left in (3, 2, 1, 0):
            self._file = self._open()
            is_alone = self._file.lock(fcntl.F_WRLCK)
            if not is_alone and not (self._holders_run() == run.encode() and self._file.lock(fcntl.F_RDLCK)):
                self._file.close()
                raise BeingWritten(trace)
            # The last writer may have removed the file since it was opened.
            if self._is_still_named() or tries_left == 0:
                break
            self._file.close()
        if is_alone:
            self.sign()
            self._file.lock(fcntl.F_RDLCK)

    def _open(self) -> LockedFile:
        """The low descriptors are left to the program, which has not started yet."""
        low = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        high = attempt(lambda: fcntl.fcntl(low, fcntl.F_DUPFD_CLOEXEC, FIRST_SPARE_DESCRIPTOR))
        if high is not None:
            os.close(low)
        return LockedFile(low if high is None else high)

    def _holders_run(self) -> bytes:
        return os.pread(self._file.descriptor, 512, 0).rpartition(b"\n")[2]

    def _is_still_named(self) -> bool:
        return bool(attempt(lambda: os.path.samestat(os.fstat(self._file.descriptor), self._path.stat())))

    def sign(self) -> None:
        """Names this machine as the writer's. A disk too full for that is reported by whatever writes the trace."""
        text = os.fsencode(f"{boot_id()}\n{os.uname().nodename}\n{self._run}")
        attempt(lambda: os.ftruncate(self._file.descriptor, os.pwrite(self._file.descriptor, text, 0)))

    def is_alone(self) -> bool:
        return not self._file.is_locked_by_others()

    def release(self) -> None:
        if self._file.is_open() and self._is_still_named() and self._file.lock(fcntl.F_WRLCK):
            attempt(self._path.unlink)
        self._file.close()


def is_being_written(trace: Path) -> bool:
    """It takes no lock, so it never stands in a writer's way."""
    if (descriptor := attempt(lambda: os.open(f"{trace}-lock", os.O_RDONLY))) is None:
        return False
    with contextlib.closing(LockedFile(descriptor)) as file:
        return file.is_locked_by_others()


def writer_elsewhere(trace: Path) -> str | None:
    """The machine that is writing it, unless that is this one. The two would share no index of its log."""
    boot, host, *_ = [*os.fsdecode(attempt(lambda: start_of(Path(f"{trace}-lock"), 512)) or b"").split("\n"), ""]
    return host if boot and boot_id() not in ("", boot) and is_being_written(trace) else None


def back_up_sqlite_locks(trace: Path) -> list[LockedFile]:
    """The program may read or copy its own trace, and so lose the locks by which SQLite shows that it is in use.

    The next `sqlite3` to close the file would then delete the live log. These hold the same bytes.
    """
    files = []
    for suffix, start, length in (("", 0x40000002, 510), ("-shm", 128, 1)):
        with contextlib.suppress(FileNotFoundError):  # a file system that cannot share memory has no index
            files.append(LockedFile(os.open(f"{trace}{suffix}", os.O_RDONLY)))
            files[-1].lock(fcntl.F_RDLCK, start, length)
    return files
