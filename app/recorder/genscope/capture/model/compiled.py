"""Wraps each compiled function from outside, so that a call can be watched without the compiler seeing that."""

import contextlib
import functools
import gc
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CellType, FunctionType, MethodType
from typing import Any, Protocol

import torch
from torch import nn

from ...base.errors import attempt
from ..taps.methods import Arguments, Proceed, Tap, by_name, positional_names, without_taps
from ..taps.reachable import reachable_from
from .inputs import Call, tensors_among
from .library import Library

WHOLE_CALLS = ("__call__", "_call_impl", "_wrapped_call_impl")


@dataclass
class CompiledCall:
    function: Any
    given: tuple[Any, ...]
    name: str = ""
    module: nn.Module | None = None  # whose `forward` the function is, if it is one
    arguments: Arguments | None = None  # of that, by name

    def modules_reached(self) -> list[nn.Module]:
        """Those that it is given, or that its code or theirs names."""
        roots: list[Any] = [self.function, getattr(self.function, "__self__", None), *self.given]
        values = [*roots, *(value for _, _, value in reachable_from([("", each) for each in roots]))]
        return [each for each in values if issubclass(type(each), nn.Module)]


class Listener(Protocol):
    def around_compiled(self, call: CompiledCall, proceed: Proceed) -> Any: ...

    def hidden(self) -> contextlib.AbstractContextManager[None]:
        """Takes off all that the compiler could see of the recording."""


class Thread(threading.local):
    is_inside = False  # of compiled code
    stays_eager = False  # as a reference's pass does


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


def is_compiled(module: nn.Module) -> bool:
    """Whether a call of it runs compiled code at once."""
    forward = vars(module).get("forward") or type(module).forward
    forward = without_taps(getattr(forward, "__func__", forward))
    return module._compiled_call_impl is not None or cell_of(forward) is not None


class Compiler:
    """It guards on all that it reads, so every recording of the process hides for as long as compiled code runs."""

    def __init__(self) -> None:
        self._listeners: list[Listener] = []
        self._wrappers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._frames: Any = None
        self.code_of_boundary: Any = None
        self._lock = threading.RLock()
        self._eager_users, self._stance = 0, contextlib.ExitStack()

    def _on_call(self) -> None:
        """Once, since a search of the heap takes long. From then on it hears of each function that is compiled."""
        frames: Any = sys.modules["torch._dynamo.eval_frame"]
        compile_ = frames._TorchDynamoContext.__call__

        @functools.wraps(compile_)
        def compile_and_note(context: Any, function: Any) -> Any:
            made = compile_(context, untapped(function))
            attempt(lambda: self._note(made))
            return made

        self._frames, frames._TorchDynamoContext.__call__ = frames, compile_and_note
        for earlier in gc.get_referrers(vars(frames)):
            self._note(earlier)

    def _note(self, wrapper: Any) -> None:
        with self._lock:
            if (cell := cell_of(wrapper)) is not None and wrapper not in self._wrappers:
                self._wrappers.add(wrapper)
                if self._listeners:
                    cell.cell_contents = self._boundary_for(cell.cell_contents)

    def _cells(self) -> list[CellType]:
        return list(filter(None, map(cell_of, list(self._wrappers))))

    @contextlib.contextmanager
    def telling(self, listener: Listener) -> Iterator[None]:
        """Once the compiler has been imported."""
        with self._lock:
            if self._frames is None:
                self._on_call()
            for cell in () if self._listeners else self._cells():
                cell.cell_contents = self._boundary_for(cell.cell_contents)
            self._listeners = [*self._listeners, listener]
        try:
            yield
        finally:
            with self._lock:
                self._listeners = [each for each in self._listeners if each is not listener]
                for cell in () if self._listeners else self._cells():
                    cell.cell_contents = getattr(cell.cell_contents, "stands_for", cell.cell_contents)

    @contextlib.contextmanager
    def turned_off(self) -> Iterator[None]:
        """Until the last of the recordings that want that has ended, in whatever order they do."""
        with self._lock:
            if not self._eager_users:
                self._stance.enter_context(torch.compiler.set_stance("force_eager"))
            self._eager_users += 1
        try:
            yield
        finally:
            with self._lock:
                self._eager_users -= 1
                if not self._eager_users:
                    self._stance.close()

    def is_in_use(self) -> bool:
        return bool(self._listeners and len(self._wrappers) and not self._eager_users)

    def may_run(self, parts: set[int], stack: nn.Module) -> bool:
        """Whether a compiled function may be a part of the model, whose modules have these ids, or may call it."""
        for function in [getattr(cell.cell_contents, "stands_for", None) for cell in self._cells()]:
            owner = module_of(function)
            if owner is None or id(owner) in parts or any(each is stack for each in owner.modules()):
                return True
        return False

    def _stop_counting_frames(self) -> None:
        """With `fullgraph`, newer releases of torch refuse a call in which no frame was compiled."""
        if THREAD.stays_eager and hasattr(self._frames, "set_fullgraph_compiled_frame_count"):
            self._frames.set_fullgraph_compiled_frame_count(-1)

    def _boundary_for(self, function: Any) -> Callable[..., Any]:
        set_callback, thread = torch._C._dynamo.eval_frame.set_eval_frame, THREAD

        # While the compiler's callback is set, it takes every Python function that is called for one to compile.
        def compiled(listeners: list[Listener], callback: Any, args: tuple[Any, ...], kwargs: Arguments) -> Any:
            with contextlib.ExitStack() as undo:
                for listener in reversed(listeners):
                    undo.enter_context(listener.hidden())
                try:
                    thread.is_inside = True
                    set_callback(callback)
                    return function(*args, **kwargs)
                finally:
                    set_callback(None)
                    thread.is_inside = False

        def boundary(*args: Any, **kwargs: Any) -> Any:
            if thread.is_inside:
                return function(*args, **kwargs)
            callback = set_callback(None)
            try:
                if callback is None or thread.stays_eager:
                    self._stop_counting_frames()
                    return function(*args, **kwargs)
                listeners, call = self._listeners, CompiledCall(function, (*args, *kwargs.values()))
                attempt(lambda: describe(call, args, kwargs))
                proceed: Proceed = functools.partial(compiled, listeners, callback, args, kwargs)
                for listener in listeners:
                    proceed = functools.partial(listener.around_compiled, call, proceed)
                return proceed()
            finally:
                set_callback(callback)

        self._frames.skip_code(boundary.__code__)
        self.code_of_boundary = boundary.__code__
        vars(boundary)["stands_for"] = function
        return boundary


COMPILER = Compiler()


def describe(call: CompiledCall, args: tuple[Any, ...], kwargs: Arguments) -> None:
    call.name, module = getattr(call.function, "__qualname__", type(call.function).__name__), module_of(call.function)
    if module is None and call.name.endswith(".forward") and args and isinstance(args[0], nn.Module):
        module, args = args[0], args[1:]  # it was compiled in its class
    if module is not None:
        call.arguments = by_name(names_of(type(module).forward), args, kwargs)
        call.name, call.module = type(module).__name__, module


@functools.lru_cache(maxsize=64)
def names_of(forward: Any) -> list[str]:
    return positional_names(forward)[1:]


def call_inside(outer: Call, stack: nn.Module, library: Library) -> Call | None:
    """None unless the stack gets the tokens that the compiled module was given, and nothing more."""
    call = Call(stack, outer.arguments, is_assumed=stack is not outer.module, is_compiled=True)
    tokens = call.ids if call.embeddings is None else call.embeddings
    if tokens is None or not call.is_assumed:
        return None if tokens is None else call
    rows, fed = (1, 1, *tokens.shape[:2])[-2:]
    others = [(path, each) for path, each in tensors_among(call.arguments) if path not in call.names]
    has_more = any(library.is_content(path, each, rows, fed) for path, each in others)
    return None if has_more or any(each.shape for each in library.adapters_of(outer.module)) else call
