"""Which tensors a call of torch writes to."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

IN_PLACE_OPERATORS = frozenset(
    f"__{name}__"
    for name in (
        "set",
        "setitem",
        "iadd",
        "isub",
        "imul",
        "itruediv",
        "ifloordiv",
        "imod",
        "ipow",
        "ior",
        "iand",
        "ixor",
    )
)


@functools.lru_cache(maxsize=1024)
def written_by(operator: Any) -> list[tuple[int, str]]:
    """The arguments that a registered kernel says that it changes."""
    overloads = (
        [getattr(operator, each) for each in operator.overloads()] if hasattr(operator, "overloads") else [operator]
    )
    arguments = [each for overload in overloads for each in enumerate(overload._schema.arguments)]
    found = [(at, each) for at, each in arguments if each.alias_info is not None and each.alias_info.is_write]
    return [(-1 if each.kwarg_only else at, each.name) for at, each in found]


def targets_of(func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterable[Any]:
    if isinstance(func, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return [args[at] if 0 <= at < len(args) else kwargs.get(key) for at, key in written_by(func)]
    if name in IN_PLACE_OPERATORS or (name[-1] == "_" and name[-2:] != "__") or kwargs.get("inplace"):
        return args[:1] or kwargs.values()
    if name in ("batch_norm", "instance_norm") and (kwargs.get("training") or kwargs.get("use_input_stats")):
        return [*args[1:3], kwargs.get("running_mean"), kwargs.get("running_var")]
    return args[1:2] if name == "embedding" and kwargs.get("max_norm") else [kwargs.get("out")]


def tensors_of(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        for each in value if isinstance(value, list | tuple) else (value,):
            if isinstance(each, Tensor):
                found.append(each)
    return found
