"""A checkpoint's files as they were when a server loaded them."""

import os
from dataclasses import dataclass
from pathlib import Path

from ....base.errors import attempt

WEIGHTS = (".safetensors", ".bin")  # in the order in which servers prefer them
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
