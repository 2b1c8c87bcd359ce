"""Replaces a function of the standard library for a while."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """`wrapper` gets the function and its arguments. One that has been wrapped since stays, and does nothing."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs) if "is_removed" in vars(stand_in) else wrapper(original, *args, **kwargs)

    vars(stand_in).pop("is_removed", None)
    setattr(owner, name, stand_in)
    try:
        yield
    finally:
        vars(stand_in)["is_removed"] = True
        while hasattr(getattr(owner, name), "is_removed"):
            setattr(owner, name, getattr(owner, name).__wrapped__)
