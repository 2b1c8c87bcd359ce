"""Other circumstances in which a model should compute the same."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..adapters.transformers.library import has_config, implementation_of
from ..capture.model.model import Model
from ..capture.taps.code import function_in, is_programs, names_in
from ..records.schema import PLAIN_ATTENTION, TRAINING_BRANCH
from ..reference.memory import free_bytes
from ..reference.refusal import NoReference


def require_room_to_widen(root: nn.Module, device: torch.device) -> None:
    """One weight at a time is copied to float32."""
    if 4 * max((each.numel() for each in root.parameters()), default=0) > free_bytes(device) / 2:
        raise NoReference("there is too little free memory to compute in float32")


def asks_if_training(part: nn.Module) -> bool:
    """Only the program's own code counts. torch's layers keep running statistics when they train."""
    kinds = [kind for kind in type(part).__mro__ if is_programs(kind.__module__)]
    functions = filter(None, map(function_in, [each for kind in kinds for each in vars(kind).values()]))
    keeps_statistics = any(name.startswith("running_") for name in part._buffers)
    return not keeps_statistics and any("training" in names_in(each.__code__)[1] for each in functions)


def train(root: nn.Module) -> None:
    """Not by `train()`, which some models use to merge or move weights. The pass leaves dropout out."""
    for part in filter(asks_if_training, root.modules()):
        vars(part)["training"] = True


def with_eager_attention(config: Any) -> Any:
    """A copy, since the program may share it. A composite model makes its masks by the ones inside it."""
    made = copy.copy(config)
    inner = {
        name: with_eager_attention(each) for name, each in vars(made).items() if hasattr(each, "_attn_implementation")
    }
    vars(made).update(inner, _attn_implementation_internal="eager")
    return made


def attend_plainly(root: nn.Module) -> None:
    for part in filter(has_config, root.modules()):
        vars(part)["config"] = with_eager_attention(part.config)


def changes_for(root: nn.Module, model: Model, is_timed: bool) -> dict[str, Callable[[nn.Module], None]]:
    """By witness. torch's own fused attention is seldom wrong, so it is tried only if there is no hurry."""
    changes: dict[str, Callable[[nn.Module], None]] = {}
    parts = list(root.modules())
    kernels = {implementation_of(part) for part in parts if has_config(part) and not is_programs(type(part).__module__)}
    # A program that calls a library's layers itself makes their masks for the kernel that they have.
    if model.library.has_standard_arguments and kernels - {"eager", "None", *(["sdpa"] if is_timed else [])}:
        changes[PLAIN_ATTENTION] = attend_plainly
    if not root.training and any(map(asks_if_training, {type(part): part for part in parts}.values())):
        changes[TRAINING_BRANCH] = train
    return changes
