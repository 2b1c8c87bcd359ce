"""Wraps each compiled function from outside, so that a call can be watched without the compiler seeing that."""

import functools
import gc
import sys
import threading
import weakref
from collections.abc import Callable
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import nn

from ..errors import attempt
from .inputs import Call, tensors_among
from .library import Library
from .taps import Arguments, Proceed, Tap, Taps, by_name, positional_names, without_taps

WHOLE_CALLS = ("__call__", "_call_impl", "_wrapped_call_impl")

# It is given the function's name, and the module whose `forward` that is, if it is one.
Observer = Callable[[str, nn.Module | None, Arguments, Proceed], Any]


class Thread(threading.local):
    is_inside = False  # of compiled code


THREAD = Thread()


def untapped(function: Any) -> Any:
    """The program may have taken a method from a class that was tapped."""
    function = without_taps(function)
    if type(function) is MethodType and isinstance(function.__func__, Tap):
        return MethodType(without_taps(function.__func__), function.__self__)
    return function


def cell_of(wrapper: Any) -> CellType | None:
    """Where one of the compiler's wrappers keeps the function that it compiles."""
    names = wrapper.__code__.co_freevars if type(wrapper) is FunctionType else ()
    is_wrapper = "fn" in names and "callback" in names and hasattr(wrapper, "_torchdynamo_orig_callable")
    return wrapper.__closure__[names.index("fn")] if is_wrapper else None


def is_compilers(function: Any) -> bool:
    return type(function) is FunctionType and function.__globals__.get("__name__", "").startswith("torch._dynamo")


def module_of(function: Any) -> nn.Module | None:
    """The one that it runs as a whole."""
    function = untapped(function)
    owner = getattr(function, "__self__", None)
    if isinstance(owner, nn.Module):
        own = [getattr(type(owner), name, None) for name in ("forward", *WHOLE_CALLS)]
        return owner if any(function.__func__ is without_taps(each) for each in own) else None
    # The compiler wraps what it cannot start from, and accelerate a `forward` whose inputs it moves.
    inner = getattr(function, "__wrapped__", None)
    if inner is None or not (is_compilers(function) or isinstance(function, functools.partial)):
        return None
    return inner if isinstance(inner, nn.Module) else module_of(inner)


class CompileBoundary:
    """The compiler guards on all that it reads, so the taps are taken off for as long as compiled code runs."""

    def __init__(self, taps: Taps, observer: Observer, is_reference: Callable[[], bool]) -> None:
        self._taps, self._observer, self._is_reference = taps, observer, is_reference
        self._frames: Any = sys.modules["torch._dynamo.eval_frame"]
        self._wrappers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._compile = compile_ = self._frames._TorchDynamoContext.__call__

        @functools.wraps(compile_)
        def compile_with_boundary(context: Any, function: Any) -> Any:
            made = compile_(context, untapped(function))
            attempt(lambda: self._add(made))
            return made

        for earlier in gc.get_referrers(vars(self._frames)):
            self._add(earlier)
        self._frames._TorchDynamoContext.__call__ = compile_with_boundary

    def _add(self, wrapper: Any) -> None:
        if (cell := cell_of(wrapper)) is None or wrapper in self._wrappers:
            return
        function, set_callback, thread = cell.cell_contents, self._frames.set_eval_frame, THREAD

        # While the compiler's callback is set, it takes every Python function that is called for one to compile.
        def compiled(callback: Any, args: tuple[Any, ...], kwargs: Arguments) -> Any:
            try:
                thread.is_inside = True
                self._taps.hide()
                set_callback(callback)
                return function(*args, **kwargs)
            finally:
                set_callback(None)
                thread.is_inside = False
                self._taps.show()

        def boundary(*args: Any, **kwargs: Any) -> Any:
            if thread.is_inside:
                return function(*args, **kwargs)
            callback = set_callback(None)
            try:
                if self._is_reference():
                    return function(*args, **kwargs)
                proceed = functools.partial(compiled, callback, args, kwargs)
                return self._observer(*(attempt(lambda: describe(function, args, kwargs)) or ("", None, {})), proceed)
            finally:
                set_callback(callback)

        self._frames.skip_code(boundary.__code__)
        vars(boundary)["stands_for"] = function
        self._wrappers.add(wrapper)
        cell.cell_contents = boundary

    def remove(self) -> None:
        self._frames._TorchDynamoContext.__call__ = self._compile
        for cell in filter(None, map(cell_of, list(self._wrappers))):
            cell.cell_contents = cell.cell_contents.stands_for


def describe(function: Any, args: tuple[Any, ...], kwargs: Arguments) -> tuple[str, nn.Module | None, Arguments]:
    name, module = getattr(function, "__qualname__", type(function).__name__), module_of(function)
    if module is None and name.endswith(".forward") and args and isinstance(args[0], nn.Module):
        module, args = args[0], args[1:]  # it was compiled in its class
    if module is None:
        return name, None, {}
    return type(module).__name__, module, by_name(names_of(type(module).forward), args, kwargs)


@functools.lru_cache(maxsize=64)
def names_of(forward: Any) -> list[str]:
    return positional_names(forward)[1:]


def call_inside(outer: Call, stack: nn.Module, library: Library) -> Call | None:
    """None unless the stack gets the tokens that the compiled module was given, and nothing more."""
    call = Call(stack, outer.arguments, is_assumed=stack is not outer.module)
    tokens = call.ids if call.embeddings is None else call.embeddings
    if tokens is None or not call.is_assumed:
        return None if tokens is None else call
    rows, fed = (1, 1, *tokens.shape[:2])[-2:]
    others = [(path, each) for path, each in tensors_among(call.arguments) if path not in call.names]
    has_more = any(library.is_content(path, each, rows, fed) for path, each in others)
    return None if has_more or any(each.shape for each in library.adapters_of(outer.module)) else call
