"""The processes that the relay starts, and all that they start in turn."""

import contextlib
import ctypes
import os
import queue
import select
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable
from pathlib import Path

from ..base.errors import InputError, attempt
from ..control.channel import DESCRIPTOR, Channel, End, Message
from .mirror import Mirror

SET_DEATH_SIGNAL, SET_SUBREAPER = 1, 36  # of prctl
PRCTL = ctypes.CDLL(None).prctl
SECONDS_BETWEEN_LOOKS = 0.3


def adopt_orphans() -> None:
    PRCTL(SET_SUBREAPER, 1)


def running_children() -> list[int]:
    found = []
    for file in Path("/proc").glob("[0-9]*/stat"):
        fields = (attempt(file.read_bytes) or b"").rpartition(b")")[2].split()
        if fields and int(fields[1]) == os.getpid() and fields[0] != b"Z":
            found.append(int(file.parent.name))
    return found


def kill_all() -> None:
    """The children of each become ours as it dies. One that is stuck in a driver is given up on."""
    last = time.monotonic() + 10
    while (running := running_children()) and time.monotonic() < last:
        for child in running:
            with contextlib.suppress(OSError):
                os.kill(child, signal.SIGKILL)
        time.sleep(0.01)


class Child:
    """It is asked one question at a time, so those that were sent ahead wait here."""

    def __init__(
        self, words: list[str], variables: dict[str, str], folder: Path, send: Callable[[Message], None]
    ) -> None:
        self.folder, self._send = folder, send
        self.mirrors: list[Mirror] = []
        self._end, theirs = socket.socketpair()
        self._channel, self._sending = Channel(self._end), threading.Lock()

        def prepare() -> None:
            os.dup2(theirs.fileno(), DESCRIPTOR)
            os.set_inheritable(DESCRIPTOR, True)
            PRCTL(SET_DEATH_SIGNAL, signal.SIGKILL)  # in case the relay itself is killed

        try:
            pipe = subprocess.PIPE
            self.process = subprocess.Popen(
                words,
                bufsize=0,
                stdin=pipe,
                stdout=pipe,
                stderr=pipe,
                env=os.environ | variables,
                close_fds=False,
                start_new_session=True,
                preexec_fn=prepare,
            )
        except OSError as error:
            raise InputError(words[0], f"it cannot be started: {error.strerror}") from None
        finally:
            theirs.close()
        assert self.process.stdout is not None
        assert self.process.stderr is not None
        self._streams = {self.process.stdout.fileno(): 1, self.process.stderr.fileno(): 2}
        self._questions: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._has_answered = threading.Event()
        self._went_well = True
        self._is_cancelled = False
        self._asked_at = 0.0
        self.is_finished = False  # nothing that it has started still holds its streams
        for work in (self._ask_all, self._pass_on_all):
            threading.Thread(target=work, daemon=True).start()

    def _hand_in(self, question: Message) -> None:
        with self._sending:
            self._channel.send(question)

    def tell(self, question: Message) -> None:
        if question.fields.get("do") == "cancel":
            self._is_cancelled = True
            # The link must still be read while a child takes nothing in.
            threading.Thread(target=self._hand_in, args=(question,), daemon=True).start()
            return
        self._is_cancelled &= bool(question.fields.get("follows"))
        self._questions.put(question)

    def hang_up(self) -> None:
        self._questions.put(None)
        with contextlib.suppress(OSError):
            self._end.shutdown(socket.SHUT_WR)

    def signal(self, number: int) -> None:
        if self.process.returncode is None:
            with contextlib.suppress(OSError):
                os.killpg(self.process.pid, number)

    def type(self, typed: bytes) -> None:
        """Empty bytes close its input."""
        assert self.process.stdin is not None
        if not typed:
            self.process.stdin.close()
        while typed:
            typed = typed[self.process.stdin.write(typed) :]

    def send_rows(self) -> None:
        for mirror in self.mirrors:
            mirror.send_news(may_go_on=self.process.returncode is None)

    def _ask_all(self) -> None:
        while (question := self._questions.get()) is not None:
            if question.fields.get("follows") and (self._is_cancelled or not self._went_well):
                self._went_well = False
                self._send(Message({"is": "dropped"}))
                continue
            self._has_answered.clear()
            self._asked_at = time.monotonic()
            self._hand_in(question)
            self._has_answered.wait()

    def _pass_on(self, reply: Message) -> None:
        if reply["is"] not in ("progress", "log"):
            reply.fields["seconds"] = time.monotonic() - self._asked_at
            self._went_well = reply["is"] == "answer" and reply.fields.get("end", End.NONE) == End.NONE
            self._has_answered.set()  # the next step is taken while this one's rows are sent
            self.send_rows()
        self._send(reply)

    def _pass_on_printed(self, ready: list[int]) -> None:
        for descriptor in self._streams.keys() & ready:
            if printed := os.read(descriptor, 1 << 16):
                self._send(Message({"event": "printed", "stream": self._streams[descriptor]}, [printed]))
            else:
                del self._streams[descriptor]

    def _pass_on_all(self) -> None:
        """What it has printed goes before the answer that followed it, and its rows before its end."""
        channel = [self._end.fileno()]
        is_end_told = False
        while self._streams or not is_end_told:
            has_ended = self.process.poll() is not None
            is_ending = not is_end_told and (has_ended or not channel)
            ready = select.select([*self._streams, *channel], [], [], 0.005 if is_ending else SECONDS_BETWEEN_LOOKS)[0]
            self._pass_on_printed(ready)
            if channel and channel[0] in ready:
                if (reply := self._channel.receive()) is not None:
                    self._pass_on(reply)
                    continue
                channel.clear()
                self._send(Message({"event": "hung_up"}))
            if has_ended and not is_end_told:
                self.send_rows()
                code = self.process.returncode
                self._send(Message({"event": "ended", "status": code << 8 if code >= 0 else -code}))
                is_end_told = True
        self._questions.put(None)
        self._has_answered.set()
        for stream in (self._end, self.process.stdout, self.process.stderr):
            assert stream is not None
            stream.close()
        self.is_finished = True
