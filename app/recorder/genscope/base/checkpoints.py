"""Finds a checkpoint on this machine, without importing any of the program's libraries."""

import os
from pathlib import Path

from .errors import InputError, attempt


def hub_cache() -> Path:
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    return Path(os.environ.get("HF_HUB_CACHE") or Path(home, "hub")).expanduser()


def cached_names() -> list[str]:
    repositories = {config.parents[2].name for config in hub_cache().glob("models--*/snapshots/*/config.json")}
    return sorted(name.removeprefix("models--").replace("--", "/", 1) for name in repositories)


def cached_snapshot(name: str) -> Path:
    repository = hub_cache() / f"models--{name.replace('/', '--')}"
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
