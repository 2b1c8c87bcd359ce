"""The tensors and the configuration of the checkpoint that a GGUF file was converted from."""

import functools
import json
import math
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from ..base.errors import InputError, attempt, describe_error
from .stored import Array, Stored

NAMES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def rows_of(tensor: Any, shape: tuple[int, ...], begin: int, end: int) -> Array:
    inner = math.prod(shape[1:-1])
    outer = tensor[begin // inner : -(-end // inner)] if shape else tensor[...]
    rows = outer.reshape(-1, shape[-1] if len(shape) > 1 else 1)[begin % inner :][: end - begin]
    values: Array = rows.to(torch.float32, copy=True).numpy()
    return values


def read_safetensors(file: Path, name: str, shape: tuple[int, ...], begin: int, end: int) -> Array:
    # Opened each time, so that the pages which were read do not stay in this process.
    with safe_open(file, "pt") as tensors:
        return rows_of(tensors.get_slice(name), shape, begin, end)


def read_pickled(file: Path, name: str, shape: tuple[int, ...], begin: int, end: int) -> Array:
    return rows_of(load_pickled(file)[name], shape, begin, end)


def load_pickled(file: Path) -> dict[str, torch.Tensor]:
    return dict(torch.load(file, "cpu", weights_only=True, mmap=True))


def tensors_in(file: Path) -> list[Stored]:
    if file.suffix == ".safetensors":
        with safe_open(file, "pt") as opened:
            slices = {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118
            kinds = {name: (tuple(each.get_shape()), each.get_dtype()) for name, each in slices.items()}
    else:
        kinds = {name: (tuple(each.shape), str(each.dtype)[6:]) for name, each in load_pickled(file).items()}
    read = read_safetensors if file.suffix == ".safetensors" else read_pickled
    return [
        Stored(name, shape, NAMES.get(dtype, dtype), 32, functools.partial(read, file, name, shape))
        for name, (shape, dtype) in kinds.items()
    ]


def weight_files(folder: Path) -> list[Path]:
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).exists():
            return [folder / name]
        if (index := folder / f"{name}.index.json").exists():
            return sorted({folder / each for each in json.loads(index.read_bytes())["weight_map"].values()})
    raise InputError(folder, "it has no model.safetensors or pytorch_model.bin")


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        import transformers

        transformers.logging.set_verbosity_error()
        self.path, self.files = folder, weight_files(folder)
        self.tensors: dict[str, Stored] = {}
        for file in self.files:
            try:
                self.tensors |= {each.name: each for each in tensors_in(file)}
            except (OSError, SafetensorError, RuntimeError) as error:
                raise InputError(file, f"it cannot be read: {describe_error(error).splitlines()[0]}") from None
        # The library fills in its defaults. A family that it lacks has only what the file says.
        whole = attempt(lambda: transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False))
        whole = whole or transformers.PretrainedConfig(**json.loads((folder / "config.json").read_bytes()))
        self.is_quantised = getattr(whole, "quantization_config", None) is not None
        self.config = whole.get_text_config()
