"""Finds a checkpoint on this machine, without importing any of the program's libraries."""

import os
from pathlib import Path

from .errors import InputError, attempt


def cached_snapshot(name: str) -> Path:
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    repository = Path(
        os.environ.get("HF_HUB_CACHE") or Path(home, "hub"), f"models--{name.replace('/', '--')}"
    ).expanduser()
    return repository / "snapshots" / (repository / "refs" / "main").read_text().strip()


def named_checkpoint(name: str) -> Path:
    """A folder, or a name in the Hugging Face cache."""
    folder = Path(name) if os.path.isdir(name) else attempt(lambda: cached_snapshot(name))
    if folder is None:
        raise InputError(
            name, "it is neither a folder nor a model in the Hugging Face cache, and genscope downloads none"
        )
    if not (folder / "config.json").is_file():
        raise InputError(name, "it has no config.json, so transformers cannot load it")
    return folder.resolve()
