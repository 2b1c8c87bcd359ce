"""What `inspect` tells of a GGUF file."""

from collections import Counter, defaultdict

from ..records.schema import DeviceInfo, Holding, LayerInfo, ModelInfo, ModuleInfo
from .gguf_file import GgufFile
from .layouts import role_of
from .links import EMBEDDING, layer_of
from .settings import BASE, FACTOR, SCALING, WINDOW, settings_of_file
from .stored import Stored
from .vocabulary import vocabulary_of_file

DEVICE = "disk"


def held_by(tensors: list[Stored]) -> list[Holding]:
    return [Holding(DEVICE, round(sum(each.size * each.bits / 8 for each in tensors)))] if tensors else []


def layer_from(number: int, tensors: list[Stored]) -> LayerInfo:
    roles = {role_of(each.name) for each in tensors}
    mixer = "recurrence" if roles & {"ssm_out", "shortconv", "time_mix_key"} else "attention" * ("attn_output" in roles)
    feed = "moe" if "ffn_down_exps" in roles else "mlp" * ("ffn_down" in roles)
    blocks = [ModuleInfo(kind, kind) for kind in (mixer, feed) if kind]
    return LayerInfo(f"blk.{number}", blocks=blocks, weights=held_by(tensors))


def notes_on(file: GgufFile, types: Counter[str]) -> list[str]:
    shares = (f"{name} ({count / types.total():.1%})" for name, count in types.most_common())
    notes, used = [f"Its values are stored as {', '.join(shares)}."], settings_of_file(file)
    if file.own(BASE) is not None:
        scaling = "" if used[SCALING] == "none" else f", with {used[SCALING]} scaling by {used[FACTOR]:g}"
        notes.append(f"The RoPE base is {used[BASE]:.10g}{scaling}.")
    if used[WINDOW] != "none":
        notes.append(f"The sliding window is {used[WINDOW]}.")
    if (own := vocabulary_of_file(file)) is not None:
        pre = f", and the pre-tokenizer {own.pre}" if own.pre else ""
        notes.append(f"The tokenizer is {own.kind}, with {len(own.tokens)} tokens{pre}.")
        notes.append(
            f"It adds the BOS token {own.quote(own.bos)}." if True in own.adds_bos else "It adds no BOS token."
        )
        notes.append(f"llama.cpp stops at the tokens {', '.join(map(own.quote, sorted(own.stops)))}.")
        notes.append(f"It has {'a' if own.template else 'no'} chat template.")
    return notes


def outline_of(file: GgufFile) -> ModelInfo:
    types: Counter[str] = Counter()
    layers: dict[int | None, list[Stored]] = defaultdict(list)
    for tensor in file.tensors.values():
        types[tensor.dtype] += tensor.size
        layers[layer_of(tensor.name)].append(tensor)
    outer, embedding = layers.pop(None), file.tensors[EMBEDDING]
    return ModelInfo(
        file.path.name,
        str(file.path),
        file.architecture,
        types.most_common(1)[0][0],
        width=embedding.columns,
        vocabulary=embedding.rows,
        context=file.own("context_length"),
        parameters=types.total(),
        devices=[DeviceInfo(DEVICE, "the file")],
        embedding_weights=held_by([each for each in outer if not each.name.startswith("output")]),
        head_weights=held_by([each for each in outer if each.name.startswith("output")]),
        layers=[layer_from(number, layers[number]) for number in range(file.layers)],
        notes=notes_on(file, types),
    )
