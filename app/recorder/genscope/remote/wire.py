"""The relay's end of the link, which is ssh's standard streams."""

import contextlib
import os
import select
import threading

from ..control.channel import Message, frame_of, read_message


class Wire:
    def __init__(self, output: int, patience: float) -> None:
        self._output, self.patience = output, patience
        self._lock = threading.Lock()

    def _read_some(self, count: int) -> bytes:
        return os.read(0, count) if select.select([0], [], [], self.patience)[0] else b""

    def receive(self) -> Message | None:
        """None also after a long silence: a laptop that has left the network closes nothing."""
        return read_message(self._read_some)

    def send(self, to: int, message: Message) -> None:
        # srun holds output back until its line ends.
        frame = memoryview(frame_of(Message({**message.fields, "to": to}, [*message.blobs, b"\n"])))
        with self._lock, contextlib.suppress(OSError):  # `receive` says so
            while frame:
                frame = frame[os.write(self._output, frame) :]
