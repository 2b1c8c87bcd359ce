"""Writes a GGUF file's own weights as a checkpoint, which the engine and transformers can load."""

import json
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file

from ..base.errors import InputError
from .checkpoint import Checkpoint
from .configs import config_of
from .gguf_file import GgufFile
from .layouts import KNOWN
from .links import EMBEDDING, HEAD, Link, architecture_of, links_to
from .settings import head_size
from .stored import Array, Stored
from .vocabulary import vocabulary_of_file
from .weights import holds, with_fitting_steps

SHARD_BYTES = 1 << 28
# Half precision holds a quantised value far more finely than llama.cpp computes with it.
DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16}


def dtype_of(link: Link) -> torch.dtype:
    return DTYPES.get(link.target.dtype, torch.float16) if link.target else torch.float32


def restored(link: Link, target: Stored) -> Iterator[Array]:
    """The checkpoint's rows, in order."""
    for part in [target] if link.steps else target.chunks():
        values = part.read()
        with np.errstate(all="ignore"):
            for step in reversed(link.steps):
                values = step.undo(values)
        yield values


def tensor_from(source: Stored, links: list[Link], file: GgufFile) -> torch.Tensor:
    """What the file lacks stays as the source has it."""
    values = torch.empty(source.size, dtype=dtype_of(links[0]))
    for link in links:
        assert link.source is not None
        at, end = link.source.first * source.columns, link.source.first * source.columns + link.source.size
        if link.target is not None and link.target.size != link.source.size and link.name not in (EMBEDDING, HEAD):
            shapes = f"{list(link.target.shape)}, where {list(link.source.shape)} was expected"
            raise InputError(file.path, f"its tensor {link.name} has the shape {shapes}")
        for rows in restored(link, link.target) if link.target else ():
            flat = torch.from_numpy(np.ascontiguousarray(rows)).view(-1)[: end - at]
            values[at : at + len(flat)] = flat
            at += len(flat)
        if at < end:
            rest = source.part(at // source.columns, (end - at) // source.columns)
            values[at:end] = torch.from_numpy(rest.read()).view(-1)
    return values.view(source.shape)


def write_weights(
    file: GgufFile, tensors: dict[str, Stored], links: list[Link], folder: Path, progress: Callable[[float], None]
) -> None:
    by_source = defaultdict(list)
    for link in links:
        # A tied head is the embedding's second link.
        if link.source is not None and (link.name != HEAD or link.source.name not in by_source):
            by_source[link.source.name].append(link)
    places: dict[str, str] = {}
    shard: dict[str, torch.Tensor] = {}
    for count, (name, source) in enumerate(tensors.items(), 1):
        progress(count / len(tensors))
        shard[name] = tensor_from(source, by_source[name] or [Link(name, source, None)], file)
        if count == len(tensors) or sum(each.nbytes for each in shard.values()) > SHARD_BYTES:
            places |= dict.fromkeys(shard, f"model-{count:05}.safetensors")
            save_file(shard, folder / places[name], {"format": "pt"})
            shard = {}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))


def unpack_into(file: GgufFile, source: Path, folder: Path, progress: Callable[[float], None]) -> None:
    """The checkpoint `source`, with the file's weights in the place of its own."""
    checkpoint = Checkpoint(source)
    if checkpoint.is_quantised or architecture_of(file) is None:
        why = "the checkpoint is quantised" if checkpoint.is_quantised else "the gguf package lacks its architecture"
        raise InputError(file.path, f"its weights cannot be put into the checkpoint's model, because {why}")
    links = links_to(file, checkpoint.tensors, checkpoint.config)
    for index, link in enumerate(links if file.architecture not in KNOWN else ()):
        if (fitting := with_fitting_steps(link, head_size(checkpoint.config))) is None:
            raise InputError(file.path, f"genscope does not know how {link.name} is converted for this architecture")
        links[index] = fitting
    embedding = next((link.target for link in links if link.name == EMBEDDING), None)
    links = [replace(link, target=link.target or embedding) if link.name == HEAD else link for link in links]
    write_weights(file, checkpoint.tensors, links, folder, progress)
    for each in source.iterdir():
        if each.suffix in (".json", ".jinja", ".py", ".txt", ".model") and not each.name.endswith(".index.json"):
            shutil.copyfile(each, folder / each.name)
    # llama.cpp may hold a head that was tied more finely than the embedding.
    head = next((link for link in links if link.name == HEAD and link.source and link.target is not embedding), None)
    if head is not None and any(link.source is head.source for link in links if link is not head):
        untie(head, file, folder)


def untie(head: Link, file: GgufFile, folder: Path) -> None:
    assert head.source is not None
    name, index = "lm_head.weight", folder / "model.safetensors.index.json"
    save_file({name: tensor_from(head.source, [head], file)}, folder / "model-head.safetensors", {"format": "pt"})
    listed = json.loads(index.read_bytes())
    listed["weight_map"][name] = "model-head.safetensors"
    index.write_text(json.dumps(listed))
    config = json.loads((folder / "config.json").read_bytes())
    for settings in (config, config.get("text_config", {})):
        settings["tie_word_embeddings"] = False
    (folder / "config.json").write_text(json.dumps(config))


def blank_tensors(config: Any) -> dict[str, Stored]:
    import transformers

    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    config.architectures = [type(model).__name__]

    def blank(name: str, shape: tuple[int, ...]) -> Stored:
        columns = shape[-1] if len(shape) > 1 else 1
        return Stored(name, shape, "float32", 32, lambda begin, end: np.zeros((end - begin, columns), np.float32))

    return {name: blank(name, tuple(each.shape)) for name, each in model.named_parameters()}


def unpack_alone(file: GgufFile, folder: Path, progress: Callable[[float], None]) -> None:
    """With the configuration and the tokenizer that the file itself describes."""
    config = config_of(file)
    tensors = blank_tensors(config)
    links = links_to(file, tensors, config)
    for link in links:
        if link.target is None and not link.name.endswith(".bias"):
            raise InputError(file.path, f"it lacks the tensor {link.name}")
        if link.source is None or (link.name.startswith("rope_") and not holds(link)):
            raise InputError(file.path, f"genscope cannot step it, because transformers has no place for {link.name}")
    write_weights(file, tensors, links, folder, progress)
    config.dtype = dtype_of(max(links, key=lambda link: link.target.size if link.target else 0))
    config.save_pretrained(folder)
    if (own := vocabulary_of_file(file)) is None:
        return
    generation = {"bos_token_id": own.bos, "eos_token_id": sorted(own.stops)}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    if own.encoder is not None:
        own.encoder.save(str(folder / "tokenizer.json"))
        named = {f"{name}_token": own.tokens.get(getattr(own, name)) for name in ("bos", "eos")}
        # llama.cpp gives a chat its BOS even if the template writes none.
        lacks_bos = True in own.adds_bos and not any(
            each in (own.template or "") for each in ("bos_token", named["bos_token"] or "bos_token")
        )
        template = own.template and "{{ bos_token }}" * lacks_bos + own.template
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template, **named}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
