"""Carries open files from a server's workers to the process that ends the run.

They wait in the queue of a socket that has no file. So they outlive a worker that is killed and a checkpoint that is
deleted, nothing has to run meanwhile, and the system frees them if nobody takes them.
"""

import _socket  # `socket` is left for the program to import, or to replace
import contextlib
import fcntl
import hashlib
import os
import struct
from array import array
from typing import ClassVar

from ....base.errors import attempt
from ....records.locks import FIRST_SPARE_DESCRIPTOR
from ....records.order import Order

MOST_FILES = 250  # in one message
MOST_WAITING = 4096


def address_of(order: Order) -> bytes:
    return b"\0genscope-" + hashlib.sha256(os.fsencode(order.run + order.trace)).hexdigest().encode()


def new_socket() -> "_socket.socket":
    made = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    made.setblocking(False)
    return made


def is_own_user(connection: "_socket.socket") -> bool:
    """Such a socket has no permissions, and what it carries names a Python to run."""
    credentials = connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, struct.calcsize("iII"))
    return bool(struct.unpack("iII", credentials)[1] == os.geteuid())


def send(order: Order, files: list[int]) -> bool:
    """False if the run has no inbox on this machine."""

    def deliver() -> bool:
        with contextlib.closing(new_socket()) as connection:
            connection.connect(address_of(order))
            rights = _socket.SOL_SOCKET, _socket.SCM_RIGHTS, array("i", files)
            return is_own_user(connection) and connection.sendmsg([b"."], [rights]) > 0

    return bool(attempt(deliver))


def files_from(connection: "_socket.socket") -> list[int]:
    connection.setblocking(False)
    rights = connection.recvmsg(1, _socket.CMSG_SPACE(4 * MOST_FILES), _socket.MSG_CMSG_CLOEXEC)[1]
    return [file for _, _, data in rights for file in array("i", data)]


class Inbox:
    _open: ClassVar[set["Inbox"]] = set()

    def __init__(self, order: Order) -> None:
        """Raises OSError if another rank of the run has it."""
        with contextlib.closing(new_socket()) as low:
            low.bind(address_of(order))
            low.listen(MOST_WAITING)
            # The low descriptors are left to the program.
            self._descriptor = fcntl.fcntl(low.fileno(), fcntl.F_DUPFD_CLOEXEC, FIRST_SPARE_DESCRIPTOR)
        self._status = os.fstat(self._descriptor)
        self._open.add(self)

    def _is_own(self) -> bool:
        """The program may have closed it, and opened something else under its number."""
        return self in self._open and bool(attempt(lambda: os.path.samestat(os.fstat(self._descriptor), self._status)))

    def take(self) -> list[list[int]]:
        """The files of each message, which the caller closes."""
        messages: list[list[int]] = []
        if not self._is_own():
            return messages
        with contextlib.closing(_socket.socket(fileno=os.dup(self._descriptor))) as listener:
            listener.setblocking(False)
            while (accepted := attempt(listener._accept)) is not None:  # type: ignore[attr-defined]
                with contextlib.closing(_socket.socket(fileno=accepted[0])) as connection, contextlib.suppress(OSError):
                    messages += [files_from(connection)] if is_own_user(connection) else []
        return messages

    def close(self) -> None:
        if self._is_own():
            os.close(self._descriptor)
        self._open.discard(self)

    @classmethod
    def drop_inherited(cls) -> None:
        for each in list(cls._open):
            each.close()


os.register_at_fork(after_in_child=Inbox.drop_inherited)
