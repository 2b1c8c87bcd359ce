"""Finds the checkpoint behind a port or a patched model, and has transformers run it."""

import contextlib
import json
import os
import pickle
import sys
from collections import deque
from pathlib import Path

from torch import nn

from ..adapters.outside.checkpoint import CheckpointFile, files_of
from ..adapters.outside.process import run_outside
from ..adapters.transformers.library import Transformers, is_stock
from ..base.errors import attempt
from ..capture.model.library import flat_settings
from ..capture.model.model import Model
from ..capture.taps.code import function_in, is_programs
from ..records.schema import ModelInfo, PassFigures
from ..reference.refusal import NoReference
from ..reference.undo import patches_in
from .library_process import Answer, Job
from .passes import Question

MOST_FOLDERS = 4
MOST_HELD_FILES = 64
LEAST_SECONDS = 8  # importing transformers takes most of that
WIDTHS = ("hidden_size", "d_model", "n_embd", "dim", "n_embed")


def has_own_code(root: nn.Module, model: Model) -> bool:
    """Whether anything but the libraries computes a part of it."""
    parts = list(root.modules())
    kinds = {type(part) for part in parts}
    code = [*patches_in(kinds), *(vars(part).get("forward") for part in parts), *model.library.code_of(root)]
    return any(is_programs(kind.__module__) for kind in kinds) or any(map(function_in, code))


class Folder:
    """A checkpoint as it was when the program read it."""

    def __init__(self, path: Path, holds: bool) -> None:
        """A file that it `holds` can be read after the program has deleted it."""
        self.path, self.config = path, (path / "config.json").read_bytes()
        self.settings = flat_settings(json.loads(self.config))
        self.files = [CheckpointFile.at(each) for each in files_of(path)]
        for file in self.files if holds and len(self.files) <= MOST_HELD_FILES else ():
            file.descriptor = os.open(file.path, os.O_RDONLY)

    def fits(self, info: ModelInfo) -> bool:
        widths = [value for name, value in self.settings.items() if name.rpartition(".")[2] in WIDTHS]
        return "model_type" in self.settings and str(info.width) in widths

    def release(self) -> None:
        for file in self.files:
            descriptor, file.descriptor = file.descriptor, None
            with contextlib.suppress(OSError):
                if descriptor is not None:
                    os.close(descriptor)


class Checkpoints:
    def __init__(self, named: str | None, holds: bool) -> None:
        self.named, self._holds = named, holds
        self._folders = deque[Folder]()

    def add(self, path: Path) -> None:
        path = path.resolve()
        if any(each.path == path and all(file.is_unchanged() for file in each.files) for each in self._folders):
            return
        if (folder := attempt(lambda: Folder(path, self._holds))) is not None:
            self._folders.appendleft(folder)
        while len(self._folders) > MOST_FOLDERS:
            self._folders.pop().release()

    def release(self) -> None:
        while self._folders:
            self._folders.pop().release()

    def own_of(self, info: ModelInfo) -> Folder | None:
        """The one that a library's model says it came from. One that has been deleted is left only as its name."""
        own = Path(info.path or info.name).expanduser().resolve()
        known = next((each for each in list(self._folders) if each.path == own), None)
        return known or (attempt(lambda: Folder(own, holds=False)) if info.path else None)

    def behind(self, info: ModelInfo) -> Folder | None:
        """The one that was named, or else the model's own, or else the latest that has its width."""
        if self.named is not None:
            return attempt(lambda: Folder(Path(self.named or ""), holds=False))
        own = Path(info.path).expanduser().resolve() if info.path else None
        fitting = sorted((each for each in list(self._folders) if each.fits(info)), key=lambda each: each.path != own)
        return fitting[0] if fitting else None


def ask_library(
    folder: Folder, root: nn.Module, ids: list[int], question: Question, ours: PassFigures, dtype: str, seconds: float
) -> Answer:
    """Raises NoReference if it gives none. A model that is the library's own keeps the settings that it was given."""
    config = attempt(lambda: root.config.to_json_string()) if Transformers.has(root) and is_stock(root) else None  # type: ignore[union-attr,operator]
    job = Job(sys.executable, [*map(os.path.abspath, sys.path)], "float32", False, folder.files, config or "")
    job.ids, job.tokens, job.width, job.own_dtype, job.layers = (
        ids,
        question.tokens,
        question.width,
        dtype,
        [*ours.layers],
    )
    job.summaries, job.logits = (None if each is None else each.tolist() for each in (ours.summaries, ours.logits))
    written, problem = run_outside(Job.__module__, job, seconds)
    answer = problem or pickle.loads(written)
    if not isinstance(answer, Answer):
        raise NoReference(answer)
    return answer
