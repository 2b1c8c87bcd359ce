"""A value as it is now, with its tensors, kept for a pass that comes later."""

from typing import Any

import torch
from torch import Tensor, nn

MOST_DEPTH = 4
MOST_ITEMS = 4096
MOST_CLONED = 1 << 24  # values of a tensor that is not all zeros; a larger one is taken for weights


def is_plain_object(value: Any) -> bool:
    return hasattr(value, "__dict__") and not callable(value) and not isinstance(value, Tensor | type(torch))


def frozen(value: Any, thaws: bool = False, depth: int = 0) -> Any:
    """A copy as it is now. Zeros take no memory in it, unless it `thaws` an earlier copy for use."""
    if isinstance(value, Tensor):
        if isinstance(value, nn.Parameter) or value.is_meta or value.layout != torch.strided:
            return value
        if not thaws and not value.any():
            return value.new_zeros(()).expand(value.shape)
        is_zeros = value.dim() > 0 and not any(value.stride())
        return (
            value.detach().clone(memory_format=torch.contiguous_format)
            if is_zeros or value.numel() <= MOST_CLONED
            else value
        )
    if depth == MOST_DEPTH:
        return value
    if type(value) in (list, tuple) and len(value) <= MOST_ITEMS:
        return type(value)(frozen(each, thaws, depth + 1) for each in value)
    if type(value) is dict and len(value) <= MOST_ITEMS:
        return {key: frozen(each, thaws, depth + 1) for key, each in value.items()}
    if is_plain_object(value) and not any("__new__" in vars(base) for base in type(value).__mro__[:-1]):
        made = object.__new__(type(value))
        vars(made).update({key: frozen(each, thaws, depth + 1) for key, each in vars(value).items()})
        return made
    return value


def is_as_frozen(value: Any, then: Any) -> bool:
    if value is then:
        return True
    if isinstance(value, Tensor) and isinstance(then, Tensor):
        is_alike = (value.shape, value.dtype, value.device) == (then.shape, then.dtype, then.device)
        return is_alike and (torch.equal(value, then) or bool(((value == then) | (value != value)).all()))
    if type(value) is not type(then):
        return False
    if type(value) in (list, tuple):
        return len(value) == len(then) and all(map(is_as_frozen, value, then))
    if type(value) is dict or is_plain_object(value):
        ours, theirs = (value, then) if type(value) is dict else (vars(value), vars(then))
        return ours.keys() == theirs.keys() and all(is_as_frozen(each, theirs[key]) for key, each in ours.items())
    return isinstance(value, int | float | str) and value == then
