"""The edits that change a tensor while the model computes it. They suit a model of any library."""

import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..adapters.driver import Feed, Parts
from ..capture.model import anatomy
from ..capture.tensors import by_position, first_tensor
from ..records.edits import Edit
from ..records.schema import ModelInfo

OF_PARTS = ("silence-part", "steer", "patch")
OUTPUT_PROJECTION = re.compile(r"o_proj|out_proj|c_proj|dense|wo|proj|o|out|output|to_out")


def change(edit: Edit, output: Tensor) -> None:
    """In place, of [rows, positions, width]."""
    if edit.kind == "silence-part":
        output.zero_()
        return
    given = torch.tensor(edit.tensor).to(output.device)
    if edit.kind == "steer":
        if given.numel() != output.shape[2]:
            raise edit.refusal(f"the vector has {given.numel()} values, but that output is {output.shape[2]} wide")
        output += edit.factor("scale") * given.flatten()
        return
    if given.dim() != 3 or given.shape[::2] != output.shape[::2]:
        raise edit.refusal(f"the patch is {list(given.shape)}, but that output is {list(output.shape)}")
    count = min(given.shape[1], output.shape[1])
    output[:, -count:] = given[:, -count:]


def with_changed(result: Any, make: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(result, Tensor):
        return make(result)
    if isinstance(result, dict):
        name = next(iter(result))
        result[name] = make(result[name])
        return result
    return type(result)([make(result[0]), *result[1:]])


def hook_part(edit: Edit, parts: Parts, feed: Feed, made: set[str]) -> contextlib.AbstractContextManager[Any]:
    named = dict(anatomy.parts_of(parts.root))
    if (module := named.get(edit.values["part"])) is None:
        layer = next(name for name, part in named.items() if part is parts.layers[-1])
        raise edit.refusal(f"the model has no module of that name. A layer is called {layer}")

    def make(tensor: Tensor) -> Tensor:
        copy = tensor.clone(memory_format=torch.contiguous_format)
        laid_out = by_position(copy, *feed.ids.shape) if copy.dim() < 4 else None
        if (laid_out := copy if laid_out is None and copy.dim() == 3 else laid_out) is None:
            raise edit.refusal("that part's output cannot be changed. Name the projection before it")
        change(edit, laid_out)
        made.add(edit.text)
        return copy

    return module.register_forward_hook(
        lambda _, given, result: None if first_tensor(result) is None else with_changed(result, make)
    )


def hook_head(edit: Edit, parts: Parts, info: ModelInfo, made: set[str]) -> contextlib.AbstractContextManager[Any]:
    """Its share of what the attention's output projection is given."""
    layer = edit.index("layer", len(parts.layers))
    mixers = [part for kind, _, part in anatomy.mixers(parts.layers[layer]) if kind == "attention"]
    if not mixers:
        raise edit.refusal("that layer has no attention")
    found = [part for name, part in mixers[0].named_children() if OUTPUT_PROJECTION.fullmatch(name)]
    heads = next((each.sizes["heads"] for each in info.layers[layer].blocks if "heads" in each.sizes), 0)
    if not found or not heads:
        raise edit.refusal("genscope cannot tell this attention's heads apart. Silence the whole part")
    head = edit.index("head", heads)

    def silence(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        given = args[0].clone(memory_format=torch.contiguous_format)
        given.unflatten(-1, (heads, -1))[..., head, :] = 0
        made.add(edit.text)
        return (given, *args[1:])

    return found[0].register_forward_pre_hook(silence)


@contextlib.contextmanager
def making(feed: Feed, parts: Parts, info: ModelInfo) -> Iterator[Feed]:
    """Gives what is left for the driver to feed and to edit."""
    embeddings, left, hooked, made = dict(feed.embeddings), [], [], set[str]()
    with contextlib.ExitStack() as hooks:
        for edit in feed.edits:
            if edit.kind == "silence-row":
                if not embeddings:
                    raise edit.refusal("this step feeds no embedding rows")
                place = list(embeddings)[edit.index("index", len(embeddings))]
                embeddings[place] = torch.zeros_like(embeddings[place])
            elif edit.kind in OF_PARTS:
                hooks.enter_context(hook_part(edit, parts, feed, made))
                hooked.append(edit)
            elif edit.kind == "silence-head":
                hooks.enter_context(hook_head(edit, parts, info, made))
                hooked.append(edit)
            else:
                left.append(edit)
        yield replace(feed, embeddings=embeddings, edits=left)
    for edit in hooked:
        if edit.text not in made:
            raise edit.refusal("the step did not call that module")
