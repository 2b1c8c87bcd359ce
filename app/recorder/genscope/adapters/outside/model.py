"""Loads the reference's model: the checkpoint that the program loaded, in transformers, on the CPU."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...base.errors import attempt
from ...base.host_memory import free_on_host
from ...capture.attention.kernels import KERNELS
from ...capture.model import anatomy
from ...capture.model.model import Model
from ...reference.arguments import FirstCall
from ...reference.changes import Changes
from ...reference.passes import FrozenModel
from ...reference.refusal import NoReference
from ..decoders import decoders_in
from ..registry import library_of
from ..transformers import loading
from .checkpoint import WEIGHTS, Checkpoint

TIMES_THE_WEIGHTS = 1.25
FILES_CHANGED = "the checkpoint's files were changed or deleted after the program had loaded them"
OWN_CODE = "the checkpoint needs its own code, which the reference runs only for a server that trusts it, with --verify"
QUANTISED = "the checkpoint is quantised, so a pass in transformers is not comparable"
UNLOADABLE = "transformers cannot load the program's checkpoint, so there is no reference"


def require_unchanged(job: Checkpoint) -> None:
    if not all(each.is_unchanged() for each in job.files):
        raise NoReference(FILES_CHANGED)


def lay_out(job: Checkpoint, folder: Path) -> None:
    """Code and settings are copied, since transformers follows their links to find their neighbours."""
    folder.mkdir()
    for file in job.files:
        if (target := folder / Path(file.path).name).suffix in WEIGHTS:
            target.symlink_to(file.source())
        else:
            shutil.copyfile(file.source(), target)
    if job.config:
        (folder / "config.json").write_text(job.config, encoding="utf-8")


def bytes_of_weights(job: Checkpoint, settings: dict[str, Any]) -> float:
    stored = getattr(torch, str(settings.get("dtype") or settings.get("torch_dtype")), torch.bfloat16)
    size = sum(each.size for each in job.files if each.path.endswith(WEIGHTS))
    return float(size * getattr(torch, job.dtype).itemsize / stored.itemsize)


def load(job: Checkpoint, folder: Path) -> nn.Module:
    """Raises NoReference if it cannot or may not."""
    require_unchanged(job)
    lay_out(job, folder)
    if not isinstance(settings := attempt(lambda: json.loads((folder / "config.json").read_bytes())), dict):
        raise NoReference(UNLOADABLE)
    text = settings.get("text_config") or settings
    if settings.get("quantization_config") or text.get("quantization_config"):
        raise NoReference(QUANTISED)
    if (size := TIMES_THE_WEIGHTS * bytes_of_weights(job, text | settings)) > (free := free_on_host()):
        raise NoReference(
            f"the reference's model needs about {size / 1e9:.1f} GB, and only {free / 1e9:.1f} GB are free"
        )
    if (needs_code := loading.needs_own_code(folder)) and not job.trusts_code:
        raise NoReference(OWN_CODE)
    # torch's fused attention leaves a cap on the scores out, though the model is meant to have it.
    options = {"attn_implementation": "eager"} if text.get("attn_logit_softcapping") else {}
    loaded = attempt(lambda: loading.load_model(folder, getattr(torch, job.dtype), ["cpu"], needs_code, **options))
    if loaded is None:
        raise NoReference(UNLOADABLE)
    model, missing = loaded
    if missing:
        raise NoReference(f"transformers does not find {missing[0]} in the checkpoint, so there is no reference")
    return model  # type: ignore[no-any-return]


def model_in(root: nn.Module) -> Model:
    stack = decoders_in(root)[0].stack
    return Model(stack, root, anatomy.find_layers(stack), library_of(stack))


def freeze(root: nn.Module, model: Model) -> FrozenModel:
    KERNELS.search([])
    replacements = model.library.prepare_reference(list(root.modules()))
    return FrozenModel(model, root, replacements, Changes(), FirstCall((None, None), {}, 1, 1, 2))
