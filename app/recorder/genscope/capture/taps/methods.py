"""Observes methods.

A module hook would miss a direct call of `forward`. A tap on the object itself would go along with its copies and
keep it alive, so taps sit on classes, and the observer decides whether an object is one that it watches.
"""

import copy
import functools
import inspect
import operator
import sys
import threading
import warnings
import weakref
from _warnings import warn as pythons_warn
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from ...base.errors import attempt
from . import warning_lines

Arguments = dict[str, Any]
Proceed = Callable[[], Any]
Observer = Callable[[Any, Arguments, Proceed], Any]


def parameters_in(method: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Empty if it has no signature."""
    options: dict[str, Any] = {}
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        # An annotation is now evaluated when it is asked for, and may name what only a type checker imports.
        options["annotation_format"] = Format.STRING
    signature = attempt(lambda: inspect.signature(method, **options))
    return dict(signature.parameters) if signature else {}


def positional_names(method: Callable[..., Any]) -> list[str]:
    parameters = parameters_in(method).values()
    return [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]


def by_name(names: list[str], args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
    if len(args) == 1 and names:
        return {names[0]: args[0], **kwargs}
    arguments = dict(zip(names, args, strict=False))
    if len(args) > len(names):
        arguments.update({f"args[{index}]": args[index] for index in range(len(names), len(args))})
    arguments.update(kwargs)
    return arguments


class Tap:
    """Stands in for a callable. The observer gets the arguments by name, and must call `proceed` exactly once."""

    __slots__ = ("__weakref__", "__wrapped__", "names", "observer")

    def __init__(self, replaced: Any, observer: Observer, names: list[str]) -> None:
        self.__wrapped__, self.names = replaced, names
        self.observer: Observer | None = observer
        warning_lines.add_home(replaced)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """So that `inspect`, and TorchScript through it, find the source of what it stands for."""
        return self.__wrapped__.__class__

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle gets what was there before."""
        return operator.itemgetter(0), ((self.__wrapped__,),)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return self.__reduce__()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.__wrapped__, memo)


class ClassTap(Tap):
    __slots__ = ("is_wanted",)

    def __init__(
        self, replaced: Any, observer: Observer, names: list[str], is_wanted: Callable[[], bool] | None
    ) -> None:
        super().__init__(replaced, observer, names)
        self.is_wanted = is_wanted

    def __get__(self, owner: Any, kind: Any = None) -> Any:
        if owner is None or (self.is_wanted is not None and not self.is_wanted()):
            return self.__wrapped__.__get__(owner, kind)
        return MethodType(self, owner)

    def __call__(self, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        proceed = functools.partial(self.__wrapped__, owner, *args, **kwargs)
        if self.observer is None:
            return proceed()
        if warnings.warn is pythons_warn:
            return warning_lines.around(self.observer, owner, by_name(self.names, args, kwargs), proceed)
        return self.observer(owner, by_name(self.names, args, kwargs), proceed)


class CallNotice:
    """Tells of each call of a module that has been given a `forward` of its own, which may go around its class's."""

    def __init__(self, kind: Any, notice: Callable[[Any], None]) -> None:
        self.kind, self.notice = kind, notice

    def __get__(self, owner: Any, kind: Any = None) -> Any:
        if owner is not None and "forward" in vars(owner):
            self.notice(owner)
        inherited: Any = super(self.kind, kind if owner is None else owner)
        return inherited._call_impl


class ObjectTap(Tap):
    """For an object that already has a method of its own, which hides its class's."""

    __slots__ = ("owner",)

    def __init__(self, owner: Any, replaced: Any, observer: Observer) -> None:
        names = positional_names(replaced)
        # A wrapper may have taken the signature of the class's function, and get the object in another way.
        super().__init__(replaced, observer, names[1:] if names[:1] == ["self"] else names)
        self.owner = weakref.ref(owner)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        proceed, owner = functools.partial(self.__wrapped__, *args, **kwargs), self.owner()
        if self.observer is None or owner is None:
            return proceed()
        if warnings.warn is pythons_warn:
            return warning_lines.around(self.observer, owner, by_name(self.names, args, kwargs), proceed)
        return self.observer(owner, by_name(self.names, args, kwargs), proceed)


def is_observed(method: Any, observer: Observer) -> bool:
    method = method.__func__ if type(method) is MethodType else method
    while isinstance(method, Tap):
        if method.observer == observer:
            return True
        method = method.__wrapped__
    return False


def without_taps(method: Any, only_removed: bool = False) -> Any:
    while isinstance(method, Tap) and not (only_removed and method.observer is not None):
        method = method.__wrapped__
    return method


class Taps:
    """The taps of one recording."""

    def __init__(self) -> None:
        self._on_classes: list[tuple[type, str, Tap]] = []
        self._on_objects: list[tuple[weakref.ref[Any], str, weakref.ref[Tap]]] = []
        self._notices: list[CallNotice] = []
        self._hidden: list[tuple[dict[str, Any], str, Tap]] = []  # of those on objects, which nothing else holds
        self._lock, self._hiding = threading.RLock(), set[int]()  # the threads that need the taps off

    def _swap_notices(self, is_on: bool) -> None:
        for each in self._notices:
            if is_on and "_call_impl" not in vars(each.kind):
                each.kind._call_impl = each
            elif not is_on and vars(each.kind).get("_call_impl") is each:
                del each.kind._call_impl

    def _swap(self, is_on: bool) -> None:
        self._swap_notices(is_on)
        for kind, name, tap in self._on_classes if is_on else reversed(self._on_classes):
            if vars(kind).get(name) is (tap.__wrapped__ if is_on else tap):
                setattr(kind, name, tap if is_on else tap.__wrapped__)
        if is_on:
            self._hidden, hidden = [], self._hidden
            for own, name, tap in hidden:
                if own.get(name) is tap.__wrapped__:
                    own[name] = tap
            return
        for reference, name, kept in self._on_objects:
            if (owner := reference()) is not None and (held := kept()) is not None and vars(owner).get(name) is held:
                self._hidden.append((vars(owner), name, held))
                vars(owner)[name] = held.__wrapped__

    def after_fork(self) -> None:
        """The threads that held the lock, or needed the taps off, are gone."""
        self._lock = threading.RLock()
        self._hiding &= {threading.get_ident()}
        if not self._hiding:
            self._swap(is_on=True)

    def hide(self) -> None:
        """Takes them all off, until each thread that has asked for that calls `show`."""
        with self._lock:
            self._hiding.add(threading.get_ident())
            warning_lines.switch(is_on=False)  # the next tap brings it back
            self._swap(is_on=False)

    def show(self) -> None:
        with self._lock:
            self._hiding.discard(threading.get_ident())
            if not self._hiding:
                self._swap(is_on=True)

    def add_to_class(
        self, kind: type, name: str, observer: Observer, is_wanted: Callable[[], bool] | None = None
    ) -> None:
        for base in kind.__mro__:
            if (present := base.__dict__.get(name)) is None:
                continue
            function = without_taps(present)
            # nn.Module's own `forward` is a placeholder that every container inherits.
            if type(function) is FunctionType and base.__name__ != "Module" and not is_observed(present, observer):
                tap = ClassTap(present, observer, positional_names(MethodType(function, kind)), is_wanted)
                if not self._hiding:
                    self._on_classes.append((base, name, tap))
                    setattr(base, name, tap)
                elif not any(each[:2] == (base, name) for each in self._on_classes):
                    self._on_classes.append((base, name, tap))
            return

    def add(self, owner: Any, name: str, observer: Observer) -> None:
        self.add_to_class(type(owner), name, observer)
        own = vars(owner)
        if not callable(own.get(name)):
            return
        # A wrapper that moves the inputs keeps the real method under another name, and that sees them as they arrive.
        for key, value in own.items():
            inner = without_taps(value)
            if key != name and type(inner) is MethodType and inner.__self__ is owner and inner.__name__ == name:
                name = key
                break
        if not is_observed(own[name], observer) and not self._hiding:
            tap = ObjectTap(owner, own[name], observer)
            self._on_objects.append((weakref.ref(owner), name, weakref.ref(tap)))
            own[name] = tap

    def notice_calls(self, kind: type, notice: Callable[[Any], None]) -> None:
        if all(each.kind is not kind for each in self._notices):
            self._notices.append(CallNotice(kind, notice))
            self._swap_notices(is_on=not self._hiding)

    def add_to_each(self, modules: list[Any], observer: Observer) -> None:
        """To their `forward`. It is quick where all are tapped already."""
        for kind in set(map(type, modules)):
            self.add_to_class(kind, "forward", observer)
        for module in modules:
            if module is not None and "forward" in vars(module):
                self.add(module, "forward", observer)

    def remove(self) -> None:
        """One that the program has since wrapped stays where it is, and does nothing."""
        self._swap_notices(is_on=False)
        self._notices = []
        for kind, name, tap in self._on_classes:
            tap.observer = None
            if isinstance(vars(kind).get(name), Tap):
                setattr(kind, name, without_taps(vars(kind)[name], only_removed=True))
        for reference, name, kept in self._on_objects:
            owner, held = reference(), kept()
            if held is not None:
                held.observer = None
            if owner is not None and isinstance(vars(owner).get(name), Tap):
                vars(owner)[name] = without_taps(vars(owner)[name], only_removed=True)
        self._on_classes, self._on_objects, self._hidden = [], [], []
        warning_lines.switch(is_on=False)  # if an interrupt has left it on
