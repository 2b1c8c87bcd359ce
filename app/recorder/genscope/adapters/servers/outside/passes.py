"""The work of the reference's process: it answers for a trace's requests, a few at a time, while it has time."""

import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from ....records.rows import Attachment
from ....records.schema import ReferenceGap
from ....reference.budget import OUT_OF_TIME, Budget
from ....reference.refusal import NoReference, reason_of
from ...outside.model import freeze, load, model_in, require_unchanged
from ..reference import Checks
from .job import Job, Result
from .replay import Replay

MOST_AT_ONCE = 32


class Deadline(Budget):
    """The share of the program's time that is left was worked out before this process began."""

    def __init__(self, end: float) -> None:
        super().__init__(is_timed=end < math.inf)
        self._end = end

    def seconds_left(self) -> float:
        return self._end - time.monotonic()


def rounds_of(job: Job, replay: Replay, folder: Path, budget: Budget) -> Iterator[list[Attachment]]:
    firsts = replay.first_steps()
    root = load(job, folder)
    model, layers = model_in(root), replay.layer_count()
    if len(model.layers) != layers:
        raise NoReference(f"the reference has {len(model.layers)} layers, but the server's model has {layers}")
    frozen, checks = freeze(root, model), Checks(layers, budget, job.has_hooks)
    # With little time it begins with few, so that there are results when it is stopped.
    waiting, count = list(firsts), 1 if budget.is_timed else MOST_AT_ONCE
    while waiting:
        requests, waiting, count = waiting[:count], waiting[count:], min(2 * count, MOST_AT_ONCE)
        if budget.seconds_left() <= 0:
            yield [ReferenceGap(firsts[requests[0]], 0, problem=OUT_OF_TIME, out_of_time=True)]
            return
        for request in requests:
            checks.follow(request, replay.prompt_of(request))
        for step, line, request in replay.steps_of(set(requests), min(firsts[each] for each in requests)):
            checks.add(step, line, request)
        for request in requests:
            checks.forget(request)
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
        Result.of(ReferenceGap(max(firsts.values()), 0, problem=reason_of(error))).write_to(results)
