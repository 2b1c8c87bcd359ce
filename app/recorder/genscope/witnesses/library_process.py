"""The library's side, which runs in a process of its own."""

import importlib.util
import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from ..adapters.outside.checkpoint import Checkpoint
from ..adapters.outside.model import freeze, load, model_in, require_unchanged
from ..base.errors import attempt
from ..capture.model.weights import fingerprints
from ..records.schema import ModelContents, PassFigures
from ..reference import passes
from ..reference.refusal import NoReference, reason_of
from ..reference.tampering import Tampering
from ..reference.watch import Pass, Variant
from .passes import Question, first_apart


@dataclass
class Job(Checkpoint):
    """With what the program's model gave, so that this side knows which operations to record."""

    ids: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    width: int = 0
    own_dtype: str = ""
    layers: list[int] = field(default_factory=list)
    summaries: Any = None
    logits: Any = None


@dataclass
class Answer:
    figures: PassFigures
    focus: tuple[int | None, int] | None  # where the two first seem to differ


def answer_to(job: Job, folder: Path) -> Answer:
    if importlib.util.find_spec("transformers") is None:
        raise NoReference("transformers is not installed")
    root = load(job, folder)
    model, question = model_in(root), Question(len(job.ids), job.tokens, job.width)
    if model.info.width != job.width or max(job.ids + job.tokens) >= model.info.vocabulary:
        raise NoReference("the checkpoint's width or vocabulary is not that of the program's model")
    frozen = freeze(root, model)

    def run(length: int, wanted: dict[int, list[int]], circumstances: Tampering) -> Pass:
        return frozen.run(torch.tensor([job.ids[:length]]), passes.Job(wanted, Variant(circumstances)))

    theirs = question.figures_in(question.ask(run, Tampering()))
    summaries, logits = (each and np.array(each, np.float32) for each in (job.summaries, job.logits))
    ours = PassFigures(job.layers, summaries, logits)
    if (focus := first_apart(ours, theirs, question.positions, job.own_dtype)) is not None:
        model.library.describe_contents(contents := ModelContents(), root)
        theirs.weights, theirs.config = fingerprints(root), contents.config
        theirs.operations = attempt(lambda: question.operations(run, Tampering(), *focus))
    theirs.model = model.info
    theirs.model.path = ""
    require_unchanged(job)
    return Answer(theirs, focus)


def answer(job: Job, folder: str, end: float, results: IO[bytes]) -> None:
    """An `Answer`, or why there is none."""
    try:
        found: Answer | str = answer_to(job, Path(folder) / "model")
    except Exception as error:
        found = reason_of(error)
    pickle.dump(found, results)
