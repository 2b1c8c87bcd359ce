"""Which tensor of a checkpoint becomes which of a GGUF file."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

import gguf
import numpy as np

from .gguf_file import GgufFile
from .layouts import Step, steps_for
from .settings import frequency_factors, setting
from .stored import Array, Stored, held

EMBEDDING, HEAD = "token_embd.weight", "output.weight"
# Tables that the code makes anew, and the parts of a model that go into other files.
NOT_CONVERTED = re.compile(r"inv_freq$|\.(attn|attention)\.(masked_)?bias$|vis(ion|ual)|audio|projector|connector|^mtp")
ROLES = {"w1": "gate", "w2": "down", "w3": "up", "input_linear": "gate_up", "output_linear": "down"}
EXPERTS = re.compile(
    r"layers\.(\d+)\..*(?:experts|sparse_moe)\.(?:(\d+)\.)?(w[123]|\w+_proj|\w+put_linear)(\.weight)?$"
)


@dataclass
class Link:
    """A tensor of the file, or one expert's part of it, with what it should have been made from."""

    name: str
    source: Stored | None
    target: Stored | None
    steps: list[Step] = field(default_factory=list)

    def converted(self, values: Array) -> Array:
        for step in self.steps:
            values = step.apply(values)
        return values


def squeezed(tensor: Stored) -> Stored:
    """Without the axes of length 1 at its end, so that both sides count the same rows."""
    return replace(tensor, shape=tensor.shape[:1]) if tensor.shape[1:] == (1,) else tensor


def pieces_of(name: str, tensor: Stored) -> dict[str, Stored]:
    """Experts are stacked or apart, and their gate is joined to their up projection or not. This takes them apart."""
    if "_exps.weight" not in name or len(tensor.shape) != 3:
        return {name: squeezed(tensor)}
    roles = ("gate", "up") if "gate_up" in name else ("",)
    names = [f"{name.replace('gate_up', role)}[{expert}]" for expert in range(tensor.shape[0]) for role in roles]
    return dict(zip(names, tensor.split(len(names)), strict=True))


def pieces_in(file: GgufFile) -> dict[str, Stored]:
    return {name: piece for each in file.tensors.values() for name, piece in pieces_of(each.name, each).items()}


def name_in_file(name: str, names: gguf.TensorNameMap) -> str | None:
    name = name.replace("language_model.", "").replace(".dt_bias", ".dt_proj.bias")
    if match := EXPERTS.search(name):
        layer, expert, role, _ = match.groups()
        return f"blk.{layer}.ffn_{ROLES.get(role, role[:-5])}_exps.weight" + (f"[{expert}]" if expert else "")
    return names.get_name(name, try_suffixes=(".weight", ".bias"))


def architecture_of(file: GgufFile) -> gguf.MODEL_ARCH | None:
    return next((kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == file.architecture), None)


def links_to(file: GgufFile, tensors: dict[str, Stored], config: Any) -> list[Link]:
    """From a checkpoint's tensors. One that has no name in the file's architecture keeps its own."""
    architecture = architecture_of(file)
    assert architecture is not None
    names = gguf.get_tensor_name_map(architecture, max(file.layers, setting(config, "num_hidden_layers") or 0))
    sources: dict[str, Stored] = {}
    for tensor in tensors.values():
        if not NOT_CONVERTED.search(tensor.name):
            sources |= pieces_of(name_in_file(tensor.name, names) or tensor.name, tensor)
    if (factors := frequency_factors(config)) is not None:
        sources |= {name: held("config.json", np.array(values, np.float32)) for name, values in factors.items()}
    links = paired(sources, pieces_in(file))
    for link in links:
        link.steps = steps_for(link.name, file.architecture, config)
    return links


def paired(sources: dict[str, Stored], targets: dict[str, Stored]) -> list[Link]:
    """In the order of the model's layers. A head that only one side stores is held to the other's embedding."""
    if HEAD in targets and EMBEDDING in sources:
        sources = {HEAD: sources[EMBEDDING]} | sources
    links = [Link(name, sources.get(name), targets.get(name)) for name in targets | sources]
    return sorted(links, key=lambda link: (link.name != EMBEDDING, layer_of(link.name) is None, layer_of(link.name)))


def layer_of(name: str) -> int | None:
    return int(match[1]) if (match := re.search(r"\.(\d+)\.", name)) else None
