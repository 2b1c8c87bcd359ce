"""Says whose a call is while several `record` blocks are open, as in a server's threads or tasks."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

from ...base.patches import wrapped

_open: list["Block"] = []
_entered: ContextVar[tuple["Block", ...] | None] = ContextVar("genscope_blocks", default=None)  # a task inherits these
_of_threads: "weakref.WeakKeyDictionary[threading.Thread, tuple[Block, ...]]" = weakref.WeakKeyDictionary()


def blocks_here() -> tuple["Block", ...]:
    """Those that this thread or task has entered, or was started in."""
    # A pool's thread runs the context of whoever it works for, wherever it was started.
    entered = _entered.get()
    entered = _of_threads.get(threading.current_thread(), ()) if entered is None else entered
    return tuple(dict.fromkeys(each for each in entered if each in _open))


def start_thread(original: Any, thread: threading.Thread) -> None:
    _of_threads[thread] = blocks_here()
    original(thread)


def submit(original: Any, pool: ThreadPoolExecutor, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    blocks = blocks_here()

    def work_in_blocks() -> Any:
        token = _entered.set(blocks)
        try:
            return work(*args, **kwargs)
        finally:
            _entered.reset(token)

    return original(pool, work_in_blocks)


class Block:
    def __init__(self) -> None:
        self.watches: Callable[[Any], bool] = lambda module: False

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        _entered.set((*blocks_here(), self))
        _open.append(self)
        try:
            with wrapped(threading.Thread, "start", start_thread), wrapped(ThreadPoolExecutor, "submit", submit):
                yield
        finally:
            _open.remove(self)
            self.watches = lambda module: False

    def owns(self, module: Any) -> bool:
        """A call from outside all blocks belongs to the one that watches its model, if there is only one."""
        if len(_open) < 2:
            return True
        here = blocks_here()
        # A worker that was started in one block may serve another, which shows if it calls that one's model.
        if _entered.get() is None and not any(each.watches(module) for each in here):
            here = ()
        return self in here if here else not any(each is not self and each.watches(module) for each in _open)
