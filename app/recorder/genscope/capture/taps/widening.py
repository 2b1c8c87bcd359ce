"""Makes code that asks for half precision compute in float32, so that rounding can hide nothing."""

import contextlib
from typing import Any, ClassVar

import torch
from torch import Tensor

from .modes import Mode
from .writes import targets_of, tensors_of

HALVES = (torch.bfloat16, torch.float16)
CASTS = frozenset(("bfloat16", "half"))
# These take bytes for what their dtype says, or are no arithmetic.
UNTOUCHED = frozenset(("", "view", "frombuffer", "from_file", "asarray", "set_", "__get__", "__set__"))


def wide(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(wide, value))
    return value.float() if isinstance(value, Tensor) and value.dtype in HALVES else value


def wide_type(value: Any) -> Any:
    return torch.float32 if isinstance(value, torch.dtype) and value in HALVES else value


def has_new_half(result: Any, given: list[Tensor]) -> bool:
    halves = [each for each in tensors_of([result]) if each.dtype in HALVES and each.numel()]
    return any(not any(torch._C._is_alias_of(each, old) for old in given) for each in halves)  # type: ignore[attr-defined]


class Widening(Mode):
    """A weight that was read in half precision stays so, and is widened each time that it is used."""

    covers_process: ClassVar[bool] = False

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "") if self.is_on else "", kwargs or {}
        # torch.load starts each tensor as an empty one, and then gives it the file's bytes.
        if name in UNTOUCHED or (name == "empty" and args[:1] == ((0,),)):
            return func(*args, **kwargs)
        func = Tensor.float if name in CASTS else func
        args, kwargs = tuple(map(wide_type, args)), {key: wide_type(each) for key, each in kwargs.items()}
        given = tensors_of((*args, *kwargs.values()))
        if any(each.dtype in HALVES for each in tensors_of(targets_of(func, name, args, kwargs))):
            return func(*args, **kwargs)
        with torch._C._DisableAutocast() if torch._C._is_any_autocast_enabled() else contextlib.nullcontext():
            # A view must go on sharing its memory, and only the call shows whether it makes one.
            if not any(each.dtype in (torch.float32, torch.complex64) for each in given):
                result = func(*args, **kwargs)
                if not has_new_half(result, given):
                    return result
            result = func(*wide(args), **{key: wide(each) for key, each in kwargs.items()})
        return result if given else wide(result)  # a factory may have followed the default dtype
