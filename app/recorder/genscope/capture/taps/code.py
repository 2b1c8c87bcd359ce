"""The variables outside itself that a function of the program's own names."""

import dis
import functools
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any

from ...base.process import LIBRARIES
from .methods import without_taps

UTILITIES = {"numpy", "tokenizers", "tqdm", "huggingface_hub", "safetensors", "typing_extensions"}
NOT_THE_PROGRAMS = LIBRARIES | sys.stdlib_module_names | UTILITIES
HUB_KERNELS = "kernels._internals."  # wraps transformers' layers. A program may have a `kernels` of its own

Slot = tuple[Any, Any]  # what holds a value, and its key there: a dict, a list, a class, a cell or a context variable


@functools.lru_cache(maxsize=4096)
def is_programs(module: object) -> bool:
    return str(module).partition(".")[0] not in NOT_THE_PROGRAMS and not str(module).startswith(HUB_KERNELS)


def function_in(value: Any) -> FunctionType | None:
    """Behind a method, a property or a decorator's wrapper, if it is the program's own."""
    for _ in range(8):
        value = without_taps(value)
        if type(value) is FunctionType and is_programs(value.__globals__.get("__name__")):
            return value
        if type(value) in (MethodType, staticmethod, classmethod):
            value = value.__func__
        elif type(value) in (functools.partial, property):
            value = value.fget if type(value) is property else value.func
        elif type(value) is FunctionType:
            value = vars(value).get("__wrapped__")
        else:
            break
    return None


@functools.lru_cache(maxsize=1024)
def names_in(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """Its globals, and all its names, attributes included."""
    inner = [names_in(each) for each in code.co_consts if isinstance(each, CodeType)]
    own = frozenset(
        each.argval for each in dis.get_instructions(code) if each.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")
    )
    return own.union(*(each[0] for each in inner)), frozenset(code.co_names).union(*(each[1] for each in inner))


def slots_named_by(function: FunctionType) -> Iterator[tuple[str, Slot]]:
    """Its globals and free variables, and what it takes from the program's other modules."""
    globals_, names = names_in(function.__code__)
    for name in sorted(globals_ & function.__globals__.keys()):
        value = function.__globals__[name]
        if type(value) is not type(sys):
            yield name, (function.__globals__, name)
        elif is_programs(value.__name__):
            yield from ((f"{name}.{each}", (vars(value), each)) for each in sorted(names & vars(value).keys()))
    yield from zip(function.__code__.co_freevars, ((cell, None) for cell in function.__closure__ or ()), strict=True)
