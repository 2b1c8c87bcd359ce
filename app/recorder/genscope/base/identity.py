"""A map from objects that it does not keep alive."""

import functools
import weakref
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class ByIdentity(Generic[T]):
    """Unlike WeakKeyDictionary, it runs no Python when a key dies: a signal's exception would be lost there."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Any], T]] = {}

    def __contains__(self, key: object) -> bool:
        return id(key) in self._entries

    def get(self, key: object) -> T | None:
        entry = self._entries.get(id(key))
        return None if entry is None else entry[1]

    def values(self) -> list[T]:
        return [value for _, value in list(self._entries.values())]

    def __setitem__(self, key: object, value: T) -> None:
        """Does nothing for a list, a tuple or another key that takes no weak reference."""
        if type(key).__weakrefoffset__:
            self._entries[id(key)] = weakref.ref(key, functools.partial(self._entries.pop, id(key))), value
