"""Torch function modes that an interrupt cannot leave on."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class Mode(TorchFunctionMode):
    """Torch takes a mode off and puts it back in Python, so one can outlast its work. It then does nothing."""

    is_on = False

    def watch_this_thread(self) -> None:
        modes = map(torch._C._get_function_stack_at, range(torch._C._len_torch_function_stack()))
        if self.is_on and self not in modes:
            torch._C._push_on_torch_function_stack(self)

    def around(self, proceed: Callable[[], Any]) -> Any:
        remove_stale_modes()
        try:
            self.is_on = True
            torch._C._push_on_torch_function_stack(self)
            return proceed()
        finally:
            self.is_on = False
            remove_stale_modes()


def remove_stale_modes() -> None:
    while count := torch._C._len_torch_function_stack():
        top = torch._C._get_function_stack_at(count - 1)
        if not isinstance(top, Mode) or top.is_on:
            return
        torch._C._pop_torch_function_stack()


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    """Those of the recorder's that lie on top."""
    taken = []
    try:
        while (count := torch._C._len_torch_function_stack()) and isinstance(
            torch._C._get_function_stack_at(count - 1), Mode
        ):
            taken.append(torch._C._pop_torch_function_stack())
        yield
    finally:
        for mode in reversed(taken):
            torch._C._push_on_torch_function_stack(mode)
