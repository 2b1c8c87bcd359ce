"""The work of the reference's process: it answers for a trace's requests, a few at a time, while it has time."""

import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import torch

from ...records.attachments import Attachment, ReferenceProblem
from ...reference.budget import OUT_OF_TIME, Budget
from ...reference.model_copy import NoReference
from ..reference import Checks, freeze, model_in, reason_of
from .job import Job, Result
from .model import load, require_memory, require_unchanged
from .replay import Replay

MOST_AT_ONCE = 32
VALUES_PER_CHANNEL = 32  # that a layer holds at once for each position


class Deadline(Budget):
    """The share of the program's time that is left was worked out before this process began."""

    def __init__(self, end: float) -> None:
        super().__init__(is_timed=end < math.inf)
        self._end = end

    def seconds_left(self) -> float:
        return self._end - time.monotonic()


def bytes_of_pass(root: torch.nn.Module, length: int) -> float:
    """Attention that is not fused makes each head's whole square of scores, and any other a mask's."""
    config = root.config.get_text_config()
    squares = 2 * getattr(config, "num_attention_heads", 1) if config._attn_implementation == "eager" else 1
    return float(4 * length * (VALUES_PER_CHANNEL * config.hidden_size + squares * length))


def rounds_of(job: Job, replay: Replay, folder: Path, budget: Budget) -> Iterator[list[Attachment]]:
    firsts = replay.first_steps()
    root = load(job, folder)
    model, layers = model_in(root), replay.layer_count()
    if len(model.layers) != layers:
        raise NoReference(f"the reference has {len(model.layers)} layers, where the engine's model has {layers}")
    frozen, checks = freeze(root, model), Checks(layers, budget)
    # With little time it begins with few, so that there are results when it is stopped.
    waiting, count = list(firsts), 1 if budget.is_timed else MOST_AT_ONCE
    while waiting:
        requests, waiting, count = waiting[:count], waiting[count:], min(2 * count, MOST_AT_ONCE)
        if budget.seconds_left() <= 0:
            yield [ReferenceProblem(firsts[requests[0]], 0, OUT_OF_TIME)]
            return
        for request in requests:
            checks.follow(request, replay.prompt_of(request))
        for step, line, request in replay.steps_of(set(requests), min(firsts[each] for each in requests)):
            checks.add(step, line, request)
        for request in requests:
            try:
                require_memory("a pass over one of the requests", bytes_of_pass(root, checks.forget(request)))
            except NoReference as error:
                checks.decline(request, str(error))
        found = checks.answer(frozen)
        require_unchanged(job)  # the weights are read from their files as they are needed
        yield found


def answer(job: Job, folder: str, end: float, results: IO[bytes]) -> None:
    replay = Replay(job)
    if not (firsts := replay.first_steps()):
        return
    try:
        for found in rounds_of(job, replay, Path(folder) / "model", Deadline(end)):
            for attachment in found:
                Result.of(attachment).write_to(results)
            results.flush()
    except Exception as error:
        Result.of(ReferenceProblem(max(firsts.values()), 0, reason_of(error))).write_to(results)
