"""The ways out of a process that run no exit handler: `os._exit`, which ends every forked worker, and `exec`."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

from ...base.errors import Remarks
from ...base.patches import wrapped
from ...records.order import Order
from ...records.output import Output

EXIT = os._exit


@contextlib.contextmanager
def before_leaving(order: Order, finish: Callable[[], None]) -> Iterator[None]:
    def exit_(original: Any, status: int) -> None:
        try:
            if isinstance(status, int):
                finish()
        finally:
            original(status)

    def exec_(original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        # `execvp` tries each folder of the PATH in turn.
        if not isinstance(path, int) and not (os.path.isfile(path) and os.access(path, os.X_OK)):
            return original(path, *args, **kwargs)  # type: ignore[no-any-return]
        with Remarks():
            finish()
        try:
            original(path, *args, **kwargs)
        finally:
            with contextlib.closing(Output(order, is_worker=True)) as output:
                output.lose("the recording ended at an exec that then failed, so later steps were not seen")

    with wrapped(os, "_exit", exit_), wrapped(os, "execv", exec_), wrapped(os, "execve", exec_):
        yield
