"""genscope.open"""

from __future__ import annotations

import contextlib
import os
import select
import socket
import subprocess
import tempfile
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..base.errors import InputError
from ..control.channel import Channel, Message
from . import commands
from .commands import Answer, Name

if TYPE_CHECKING:
    from numpy.typing import NDArray

PROMPT, CHAT, IDS, EMBEDDINGS = range(4)  # as app/cli/commands.h has them
MOST_VALUES = 1 << 27
Index = int | slice | tuple[int | slice, ...]


@dataclass(frozen=True)
class View:
    """A view of the window, as one picture or more in SVG. A notebook shows it."""

    step: int
    pictures: list[str]

    def _repr_html_(self) -> str:
        return "".join(self.pictures)


def window_of(at: Index, shape: Sequence[int], path: str) -> list[range]:
    parts = at if isinstance(at, tuple) else (at,)
    try:
        if len(parts) > len(shape):
            raise IndexError
        picked = [range(size)[part] for size, part in zip(shape, (*parts, *[slice(None)] * len(shape)), strict=False)]
    except IndexError:
        raise InputError(path, f"its shape is {list(shape)}, and that index lies outside it") from None
    window = [each if isinstance(each, range) else range(each, each + 1) for each in picked]
    if any(each.step != 1 or not each for each in window):
        raise InputError(path, "each slice must hold something, and have no step")
    return window


def listed_ids(ids: Sequence[int] | None) -> str | None:
    return None if ids is None else ",".join(str(int(each)) for each in ids)


def leave(end: socket.socket, process: subprocess.Popen[bytes]) -> None:
    end.close()
    try:
        process.wait(10)
    except subprocess.TimeoutExpired:
        commands.stop(process)


class Session:
    """A place in a run, which moves as the window's selection does. Each move gives the new `state`."""

    def __init__(self, words: Sequence[str], folder: Name | None, seconds: float | None) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as this does)
        self._end, theirs = socket.socketpair()
        with theirs:
            self._process = commands.start(words, self._errors, folder, stdin=theirs, stdout=subprocess.DEVNULL)
        self._channel, self._lock = Channel(self._end), threading.RLock()
        self._leave = weakref.finalize(self, leave, self._end, self._process)
        self.seconds = seconds  # after which a move stops where it has got to
        try:
            self.state = Answer(self._ask("open")["state"])
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"{self.state['model']}\n{self.state}"

    def close(self) -> None:
        """Ends the script, or frees the model. A trace that has not been saved is gone."""
        self._leave()

    def _reply(self, last: float | None) -> Message:
        while True:
            if last is not None and not select.select([self._end], [], [], max(last - time.monotonic(), 0))[0]:
                raise TimeoutError
            if (reply := self._channel.receive()) is None:
                raise commands.failure_of(self._errors, self._process.wait())
            if reply["is"] != "progress":
                return reply
            if last is not None and time.monotonic() > last:
                raise TimeoutError

    def _ask(self, what: str, blobs: Sequence[bytes] = (), **fields: Any) -> Message:
        with self._lock:
            if not self._leave.alive:
                raise InputError("the session", "it has been closed")
            self._channel.send(Message({"do": what, **fields}, list(blobs)))
            try:
                reply = self._reply(None if self.seconds is None else time.monotonic() + self.seconds)
            except (KeyboardInterrupt, TimeoutError) as error:
                if what == "open":
                    commands.stop(self._process)
                    reply = Message({"is": "cancelled"})
                else:
                    self._channel.send(Message({"do": "cancel"}))
                    reply = self._reply(None)
                if isinstance(error, KeyboardInterrupt):
                    raise
        if reply["is"] == "cancelled":
            raise TimeoutError(f"{what} was stopped after {self.seconds:g} seconds")
        if reply["is"] != "answer":
            cause = reply.fields.get("cause") or reply.fields.get("text") or "there is not enough memory"
            raise InputError(reply.fields.get("subject", "the session"), cause)
        return reply

    def _move(self, count: int | None, inputs: Sequence[tuple[int, str]] = (), **fields: Any) -> Answer:
        usual = {"until_finding": False, "until_text": "", "edits": []}
        listed = [[kind, number] for number, (kind, _) in enumerate(inputs)]
        blobs = [os.fsencode(value) for _, value in inputs]
        try:
            self.state = Answer(self._ask("move", blobs, **usual | fields, count=count, inputs=listed)["state"])
        except TimeoutError:
            self.go_to()["news"] = f"It was paused after {self.seconds:g} seconds, and can go on."
        return self.state

    def step(self, count: int = 1) -> Answer:
        return self._move(count)

    def run(self, *, until_finding: bool = True, until_text: str = "") -> Answer:
        """Goes on until a rule fires, the text is written, or the run ends."""
        return self._move(None, until_finding=until_finding, until_text=until_text)

    def go_to(self, step: int | None = None, branch: int | None = None) -> Answer:
        """To a step that has been taken. Step -1 is the start, and branch 0 is the run itself."""
        self.state = Answer(self._ask("go_to", step=step, branch=branch)["state"])
        return self.state

    def edits(self) -> dict[str, str]:
        """The forms that `edit` takes, and what each does."""
        return dict(self._ask("edits")["edits"])

    def edit(self, edit: str, step: int | None = None, count: int = 1) -> Answer:
        """Takes that step, or this one, again with an edit such as "hide-key slot=1", and `count` steps in all.

        That makes a branch, and the state's `compared` sets it beside the one that it left.
        """
        edited = max(self.go_to()["step"], 0) if step is None else step
        return self._move(count, edits=[edit], step=edited - 1)

    def inject(
        self,
        text: str | None = None,
        *,
        chat: str | None = None,
        ids: Sequence[int] | None = None,
        embeddings: Any = None,
        step: int | None = None,
        count: int = 1,
    ) -> Answer:
        """Feeds something after that step, or this one, and takes `count` steps.

        `embeddings` is a file, an array or a tensor, and goes first. Where later steps exist, this makes a branch.
        """
        with tempfile.TemporaryDirectory() as folder:
            if embeddings is not None and not isinstance(embeddings, str | os.PathLike):
                import numpy as np

                rows = embeddings.detach().cpu().float() if hasattr(embeddings, "detach") else embeddings
                np.save(embeddings := Path(folder, "embeddings.npy"), np.asarray(rows, np.float32))
            given = {
                EMBEDDINGS: embeddings and os.path.abspath(embeddings),
                PROMPT: text,
                CHAT: chat,
                IDS: listed_ids(ids),
            }
            if not (inputs := [(kind, value) for kind, value in given.items() if value]):
                raise InputError("inject", "give it text, a chat message, ids or embeddings")
            return self._move(count, inputs, step=step)

    def check(self) -> Answer:
        """The verdict of all branches. That of a script is incomplete until the script has ended."""
        return Answer(self._ask("check")["verdict"])

    def items(self, step: int | None = None) -> list[dict[str, Any]]:
        """A step's modules, operations, inputs, caches, weights and variables. `parent` is an index into the list."""
        return list(self._ask("items", step=step)["record"].get("items", []))

    def watch(self, path: str) -> None:
        """A script's steps keep only the end of a large tensor. From the next one on, they keep this one whole."""
        self._ask("watch", path=path)

    def describe(self, path: str, step: int | None = None) -> Answer:
        """A tensor's shape, axes and line, and `figures` of all its values."""
        return Answer(self._ask("tensor", path=path, step=step, with_figures=True)["record"])

    def tensor(self, path: str, step: int | None = None, at: Index = ()) -> NDArray[Any]:
        """As float32. Only the part `at` is fetched, such as numpy.s_[0, -1, :8]."""
        import numpy as np

        with self._lock:
            item = self._ask("tensor", path=path, step=step, with_figures=False)["record"]
            window = window_of(at, item.get("shape", []), path)
            if np.prod([len(each) for each in window]) > MOST_VALUES:
                raise InputError(path, "it is too large to fetch whole. Give a part of it")
            reply = self._ask("read", window=[[each.start, each.stop] for each in window])
        dropped = [
            axis for axis, part in enumerate(at if isinstance(at, tuple) else (at,)) if not isinstance(part, slice)
        ]
        return np.array(reply.array_at(reply["record"]).squeeze(tuple(dropped)))

    def view(self, name: str, step: int | None = None, row: int | None = None, layer: int | None = None) -> View:
        """The name is cache, masks, state or placement, and for a server blocks or lanes."""
        reply = self._ask("views", step=step, row=row, layer=layer)
        if name not in (views := reply["views"]):
            raise InputError(name, f"this run has no such view. It has {', '.join(views)}")
        if not views[name]["pictures"]:
            raise InputError(name, views[name]["why_empty"])
        return View(reply["step"], views[name]["pictures"])

    def source_on_host(self, file: str) -> str | None:
        """A Python file of the session's host, or "" if it has none. None for a session on this machine."""
        text: str | None = self._ask("source", [os.fsencode(file)], path=0)["text"]
        return text

    def save(self, path: Name) -> Path:
        """The trace so far, with all its branches. It replaces no file but a trace."""
        self._ask("save", [os.fsencode(target := Path(path).absolute())], path=0)
        return target

    @contextlib.contextmanager
    def saved(self) -> Iterator[str]:
        """The same, in a file that lasts as long as the block."""
        with tempfile.TemporaryDirectory() as folder:
            yield str(self.save(Path(folder, "session.gstrace")))


def open(
    path: Name = "",
    arguments: Sequence[str] = (),
    *,
    prompt: str | None = None,
    chat: str | None = None,
    ids: Sequence[int] | None = None,
    embeddings: Name | None = None,
    python: str | None = None,
    ssh: str | None = None,
    folder: Name | None = None,
    seconds: float | None = None,
    **options: Any,
) -> Session:
    """Opens a script, a model or a trace, to step through it and look inside. An empty path is the built-in model.

    A script is RUN, with its `arguments` and in `folder`, up to its first step. A model is first fed `embeddings` (a
    file), and then `prompt`, `chat` or `ids`. With `ssh`, the path and `python` are that host's. `options` are the
    other flags of `genscope-cli run`, such as `dtype="bfloat16"` or `verify=True`. Raises InputError for bad input.
    """
    embeds = embeddings and os.path.abspath(embeddings)
    inputs = commands.flags(embeds=embeds, prompt=prompt, chat=chat, ids=listed_ids(ids))
    words = [*([commands.word_for(path)] if path else []), *inputs, *commands.flags(python=python, ssh=ssh, **options)]
    return Session(["session", *words, *(["--", *map(str, arguments)] if arguments else [])], folder, seconds)
