"""Finds the decoder stacks in the models that a recording is given."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import nn

from ..base.errors import InputError
from ..capture.model import anatomy
from ..reference.passes import Reference
from .registry import is_served, library_of


@dataclass
class Decoder:
    root: nn.Module  # the model that it is a part of
    stack: nn.Module
    layers: anatomy.Named | None = None  # if they were named


def decoders_in(root: nn.Module) -> list[Decoder]:
    parts = [part for _, part in anatomy.parts_of(root)]
    generates = any(map(anatomy.generates, parts))
    found = [
        Decoder(root, part) for part in parts if anatomy.is_stack(part) and library_of(part).is_decoder(part, generates)
    ]
    if not found:
        cause = "it has no decoder: no module takes tokens and runs causal layers. If one does, name them with layers="
        raise InputError(type(root).__name__, cause)
    return found


def decoders_of(model: Any, layers: Iterable[nn.Module] | None, reference: Reference | None) -> list[Decoder]:
    roots = model if isinstance(model, list | tuple) and model else [model]
    for root in roots:
        if not isinstance(root, nn.Module):
            raise InputError(type(root).__name__, "not a torch.nn.Module; for a pipeline, give its .model")
    if reference is not None and not callable(reference):
        raise InputError("reference", "not a function from ids to logits")
    if (layers is not None or reference is not None) and len(roots) > 1:
        raise InputError(
            "layers" if layers is not None else "reference", "a hint applies to one model, but several were given"
        )
    if layers is None:
        return [decoder for root in roots for decoder in decoders_in(root)]
    listed = (
        list(layers.values() if isinstance(layers, nn.ModuleDict | dict) else layers)
        if isinstance(layers, Iterable)
        else []
    )
    if not listed or not all(isinstance(layer, nn.Module) for layer in listed):
        raise InputError("layers", "expected the model's layers: a list of modules, in the order in which they run")
    parts = anatomy.parts_of(roots[0])
    # The innermost module that names its tokens and holds them all, or else the model itself.
    holders = [part for _, part in parts if anatomy.names_its_tokens(part) and set(listed) <= set(part.modules())]
    stack = holders[-1] if holders else roots[0]
    names = {id(part): name for name, part in anatomy.parts_of(stack)}
    return [Decoder(roots[0], stack, [(names.get(id(layer), str(index)), layer) for index, layer in enumerate(listed)])]


def may_decode(module: nn.Module, part: nn.Module | None) -> bool:
    return not is_served(module) and (anatomy.generates(module) or anatomy.takes_tokens(module, part))
