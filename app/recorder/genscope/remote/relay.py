"""Runs genscope's programs on a host, and passes their messages, output and traces over one link.

When that link ends, so does all that they have started.
"""

import contextlib
import functools
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path

from ..base.errors import InputError
from ..base.host_memory import free_on_host
from ..control.channel import Handler, Message, answer_to
from ..records.files import namesakes_of
from . import files
from .children import SECONDS_BETWEEN_LOOKS, Child, adopt_orphans, kill_all, running_children
from .mirror import Mirror, has_todays_format
from .wire import Wire

SECONDS_TO_END = 3
MOST_RESCUED = 5
ENDING_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)


class Relay:
    def __init__(self, wire: Wire) -> None:
        self._wire = wire
        # On the host's own disk, since a home folder is often on NFS, where a live trace cannot be read.
        self._folder = Path(tempfile.mkdtemp(prefix="genscope-"))
        self._children: dict[int, Child] = {}
        self._followed: dict[int, Mirror] = {}
        self._is_over = threading.Event()
        self._requests: dict[str, Handler] = {
            **files.HANDLERS,
            "start": self._start,
            "type": lambda request, answer: self._children[request["process"]].type(request.blobs[0]),
            "leftovers": self._tell_of_leftovers,
            "follow": self._follow,
            "memory": lambda request, answer: answer.fields.update(bytes=int(min(free_on_host(), sys.maxsize))),
        }

    def _start(self, request: Message, answer: Message) -> None:
        number = request["process"]
        (folder := self._folder / str(number)).mkdir()
        send = functools.partial(self._wire.send, number)
        self._children[number] = Child(request.paths("words"), request["variables"], folder, send)
        answer.fields["folder"] = answer.put(os.fsencode(folder))

    def _has_leftovers(self) -> bool:
        started = {child.process.pid for child in [*self._children.values()] if child.process.returncode is None}
        return any(process not in started for process in running_children())

    def _tell_of_leftovers(self, request: Message, answer: Message) -> None:
        answer.fields["has_any"] = self._has_leftovers()
        for child in [*self._children.values()]:
            child.send_rows()

    def _follow(self, request: Message, answer: Message) -> None:
        """A file that is no trace of today's format is left to be copied as it is."""
        chosen = files.path_of(request)
        run = chosen.with_name(chosen.stem.removesuffix(request["suffix"]) + chosen.suffix)
        if not chosen.exists() and (first_rank := run.with_suffix(f".rank0{run.suffix}")) in namesakes_of(run):
            chosen = first_rank
        answer.fields["is_followed"] = is_followed = has_todays_format(chosen)
        if is_followed:
            mirror = Mirror(run, functools.partial(self._wire.send, request["mirror"]), chosen)
            if isinstance(trouble := mirror.send_news(), InputError):
                raise trouble
            self._followed[request["mirror"]] = mirror

    def _keep_up(self) -> None:
        """With what is written between answers: by a server, a worker, or a program that runs to its end."""
        done: dict[int, float] = {}
        while not self._is_over.wait(SECONDS_BETWEEN_LOOKS):
            for mirror in [*self._followed.values()]:
                mirror.send_news()
            for number, child in [*self._children.items()]:
                if number not in done:
                    is_done = child.is_finished and not self._has_leftovers()
                    child.send_rows()
                    if is_done:
                        done[number] = time.monotonic()
                # Only a link that outlasts its patience has surely carried those rows.
                elif time.monotonic() > done[number] + 2 * self._wire.patience:
                    shutil.rmtree(self._children.pop(number).folder, ignore_errors=True)

    def _answer(self, request: Message) -> None:
        self._wire.send(request["ticket"], answer_to(request, self._requests))

    def _obey(self, order: Message) -> None:
        child = self._children.get(order.fields.get("process", -1))
        if order["do"] == "ping":
            # A thread of its own, since this one must notice a dead link even while sending is stuck.
            pong = Message({"event": "pong", "at": order["at"]})
            threading.Thread(target=self._wire.send, args=(0, pong), daemon=True).start()
        elif order["do"] == "forget":
            self._followed.pop(order["mirror"], None)
        elif order["do"] == "interrupt":
            for each in [*self._children.values()]:
                each.signal(signal.SIGINT)
        elif child is None:
            return
        elif order["do"] == "hang_up":
            child.hang_up()
        elif order["do"] == "kill":
            child.signal(signal.SIGKILL)
        elif order["do"] == "mirror":
            (trace := Path(order.path("path"))).parent.mkdir()
            child.mirrors.append(Mirror(trace, functools.partial(self._wire.send, order["mirror"])))

    def serve(self) -> bool:
        """Whether the other side has left in order."""
        threading.Thread(target=self._keep_up, daemon=True).start()
        while (message := self._wire.receive()) is not None:
            if "to" in message.fields:
                if (child := self._children.get(message["to"])) is not None:
                    child.tell(message)
            elif message["do"] == "leave":
                return True
            elif message["do"] == "start":
                self._answer(message)  # a child dies with the thread that has started it
            elif "ticket" in message.fields:
                threading.Thread(target=self._answer, args=(message,), daemon=True).start()
            else:
                self._obey(message)
        return False

    def end(self, rescued: Path | None) -> None:
        """The traces go to `rescued`, if that is given, since their last steps may not have arrived."""
        self._is_over.set()
        children, last = [*self._children.values()], time.monotonic() + SECONDS_TO_END
        for child in children:
            child.hang_up()
        while any(child.process.poll() is None for child in children) and time.monotonic() < last:
            time.sleep(0.01)
        kill_all()
        if rescued is not None:
            with contextlib.suppress(OSError):
                rescue(list(self._folder.glob("*/*/*")), rescued)
        shutil.rmtree(self._folder, ignore_errors=True)


def rescue(traces: list[Path], folder: Path) -> None:
    if not traces:
        return
    folder.mkdir(exist_ok=True)
    target = tempfile.mkdtemp(prefix=time.strftime("%Y-%m-%d-%H%M%S-"), dir=folder)
    for file in traces:
        if not file.name.endswith(("-lock", "-shm")):
            shutil.move(file, os.path.join(target, file.name))
    for old in sorted(folder.iterdir())[:-MOST_RESCUED]:
        shutil.rmtree(old)


def serve(output: int, cache: str, patience: float) -> None:
    adopt_orphans()
    for number in ENDING_SIGNALS:
        signal.signal(number, lambda *_: sys.exit(1))
    wire = Wire(output, patience)
    relay, has_left = Relay(wire), False
    try:
        wire.send(0, files.greeting())
        has_left = relay.serve()
    finally:
        for number in ENDING_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        relay.end(None if has_left else Path(cache, "interrupted"))
