"""A checkpoint's files as they were when a program loaded them."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from ...base.errors import attempt

T = TypeVar("T", bound="Checkpoint")

WEIGHTS = (".safetensors", ".bin")  # in the order in which loaders prefer them
NOT_THE_MODELS = ("consolidated", "adapter_", "training_args", "optimizer", "tokenizer", "vocab")


def files_of(folder: Path) -> list[Path]:
    """Those that transformers may need to load its model."""
    files = sorted(each for each in folder.iterdir() if each.is_file() and not each.name.startswith(NOT_THE_MODELS))
    kind = next((suffix for suffix in WEIGHTS if any(each.suffix == suffix for each in files)), ".json")
    return [each for each in files if each.suffix in (".json", ".py", kind)]


@dataclass
class CheckpointFile:
    path: str
    size: int
    modified: int  # in nanoseconds
    descriptor: int | None = None  # if it is held open

    @classmethod
    def at(cls, path: Path) -> "CheckpointFile":
        status = path.stat()
        return cls(str(path), status.st_size, status.st_mtime_ns)

    def source(self) -> str:
        """A path at which this process can read it, even if it was deleted while it was held."""
        return self.path if self.descriptor is None else f"/proc/self/fd/{self.descriptor}"

    def is_unchanged(self) -> bool:
        status = attempt(lambda: os.stat(self.source()))
        return status is not None and (status.st_size, status.st_mtime_ns) == (self.size, self.modified)


@dataclass
class Checkpoint:
    """All that another process needs to load it."""

    python: str = ""  # the program's, which has its transformers
    search_path: list[str] = field(default_factory=list)
    dtype: str = ""
    trusts_code: bool = False
    files: list[CheckpointFile] = field(default_factory=list)
    config: str = ""  # in the place of config.json, if the program's model has other settings

    @classmethod
    def of(cls: type[T], fields: dict[str, Any]) -> T:
        files = [CheckpointFile(**each) for each in fields.pop("files", ())]
        return cls(**fields, files=files)

    def descriptors(self) -> list[int]:
        return [file.descriptor for file in self.files if file.descriptor is not None]
