"""What If, for its models: each edit changes a call's arguments or its cache."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...base.errors import attempt
from ...capture.model import anatomy
from ...capture.taps.methods import Arguments
from ...records.edits import Edit
from ..driver import Feed, Parts
from . import caches
from .library import implementation_of


@dataclass
class PendingStep:
    parts: Parts
    feed: Feed
    arguments: Arguments
    undo: contextlib.ExitStack  # is closed after the call


def change_position(edit: Edit, pending: PendingStep) -> None:
    if (positions := pending.arguments.get("position_ids")) is None:
        raise edit.refusal("this model is given no positions")
    place = edit.index("row", len(positions)), edit.index("index", positions.shape[1])
    if edit.kind == "repeat-position" and positions[place] == 0:
        raise edit.refusal("the first position has no previous position to repeat")
    positions[place] += edit.number("by") if edit.kind == "shift-position" else -1


def change_key(edit: Edit, pending: PendingStep) -> None:
    """In the mask as each attention gets it, which is the one form that all families share."""
    (rows, fed), end, slot = pending.feed.ids.shape, pending.feed.mask.shape[1], edit.number("slot")
    row, index, shows = edit.index("row", rows), edit.index("index", fed), edit.kind == "reveal-key"
    found = [part for layer in pending.parts.layers for kind, _, part in anatomy.mixers(layer) if kind == "attention"]
    mixers = [part for part in dict.fromkeys(found) if "attention_mask" in anatomy.parameters(part)]
    if not mixers or not 0 <= slot < end:
        raise edit.refusal(f"no attention mask of this step has a key at slot {slot}")
    if (name := implementation_of(pending.parts.stack)) not in ("sdpa", "eager"):
        raise edit.refusal(
            f"{name} takes no mask that can express this edit. Load the model with sdpa or eager attention"
        )

    def change(mixer: nn.Module, args: tuple[Any, ...], kwargs: Arguments) -> tuple[tuple[Any, ...], Arguments]:
        place = list(anatomy.parameters(mixer)).index("attention_mask")
        mask = args[place] if place < len(args) else kwargs.get("attention_mask")
        if mask is None:
            weight = next(mixer.parameters())
            is_later = torch.ones(fed, end, dtype=torch.bool, device=weight.device).triu(end - fed + 1)
            mask = is_later.to(weight.dtype) * torch.finfo(weight.dtype).min
        mask = mask.expand(rows, -1 if mask.dim() == 4 else 1, fed, -1).clone()
        # A sliding layer is handed only the latest keys.
        if (key := slot - max(end - mask.shape[3], 0)) >= 0:
            mask[row, :, index, key] = (
                shows if mask.dtype == torch.bool else 0 if shows else torch.finfo(mask.dtype).min
            )
        if place < len(args):
            return (*args[:place], mask, *args[place + 1 :]), kwargs
        return args, kwargs | {"attention_mask": mask}

    for mixer in mixers:
        pending.undo.enter_context(mixer.register_forward_pre_hook(change, with_kwargs=True))


def zero_state(edit: Edit, pending: PendingStep) -> None:
    rows, view = len(pending.feed.ids), caches.view_of(pending.arguments)
    layer = edit.index("layer", len(pending.parts.layers))
    state = view.state(layer, rows).main() if view is not None and pending.feed.past else None
    if state is None:
        raise edit.refusal("that layer holds no recurrent state yet")
    state[edit.index("row", rows), edit.index("head", state.shape[1])] = 0


def zero_slot(edit: Edit, pending: PendingStep) -> None:
    view, slot, past = caches.view_of(pending.arguments), edit.number("slot"), pending.feed.past
    held = view.tensors(edit.index("layer", len(pending.parts.layers))) if view is not None else ()
    stores = [each for each in held if isinstance(each, Tensor) and each.dim() == 4]
    if not stores or not max(past - stores[0].shape[2], 0) <= slot < past:
        raise edit.refusal("that layer's cache holds no key at that slot")
    for each in stores:
        each[edit.index("row", len(each)), :, slot - max(past - each.shape[2], 0)] = 0


def leave_input(edit: Edit, pending: PendingStep) -> None:
    names = [name for name, value in pending.arguments.items() if isinstance(value, Tensor)]
    if (name := edit.values["input"].partition(".")[0]) not in names:
        raise edit.refusal(f"the inputs are {', '.join(names)}")
    moved = attempt(lambda: pending.arguments[name].to(edit.values["device"]))
    if moved is None or moved.device == pending.arguments[name].device:
        raise edit.refusal(
            "PyTorch has no such other device here. Only genscope's engine can simulate extra CPU devices"
        )
    pending.arguments[name] = moved


EDITS: dict[str, Callable[[Edit, PendingStep], None]] = {
    "shift-position": change_position,
    "repeat-position": change_position,
    "hide-key": change_key,
    "reveal-key": change_key,
    "zero-state": zero_state,
    "zero-slot": zero_slot,
    "leave-input": leave_input,
}


def apply(edit: Edit, pending: PendingStep) -> None:
    EDITS[edit.kind](edit, pending)
