"""Reads a server's requests and steps back from its trace."""

import contextlib
import functools
import json
import math
import pickle
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ....capture.attention.parts import LayerParts
from ....records.rows import StepRecord
from ....records.schema import NO_TOKEN, BatchColumns, KernelMask, Tops
from ..reference import Prompt, StepEvidence
from ..requests import digests_of
from .job import Job


def decoded(info: str, floats: bytes) -> Any:
    def resolve(field: dict[str, Any]) -> Any:
        if field.keys() == {"at", "integers"}:
            return np.frombuffer(floats, "<i4", field["integers"], 4 * field["at"]).tolist()
        if field.keys() == {"at", "shape"}:
            return np.frombuffer(floats, "<f4", math.prod(field["shape"]), 4 * field["at"]).reshape(field["shape"])
        return field

    return json.loads(info, object_hook=resolve)


def evidence_of(number: int, details: dict[str, Any], parts: dict[int, LayerParts]) -> StepEvidence:
    batch = details["batch"]
    top = Tops(**batch["top"]) if "top" in batch else None
    masks = [KernelMask(each["kind"], each["lengths"], each.get("window")) for each in batch["masks"]]
    record = StepRecord(1, len(batch["ids"]), [], [NO_TOKEN], number=number)
    record.details.batch = BatchColumns(**batch | {"top": top, "masks": masks})
    layers = [each for each in details.get("layers", ()) if "norm" in each]
    summaries = np.zeros((len(layers), record.fed, 6), np.float32)
    for summary, layer in zip(summaries, layers, strict=True):
        summary[:, :4], summary[:, 4] = layer["projection"][0], layer["norm"][0]
    return StepEvidence(record, [each["layer"] for each in layers], summaries, parts)


class Replay:
    def __init__(self, job: Job) -> None:
        self._job, self._end = job, math.inf if job.end is None else job.end
        self._trace = sqlite3.connect(f"{Path(job.trace).as_uri()}?mode=ro", uri=True)

    def layer_count(self) -> int:
        (info,) = self._trace.execute("SELECT info FROM models WHERE id = ?", (self._job.model,)).fetchone()
        return len(json.loads(info).get("layers", ()))

    def first_steps(self) -> dict[int, int]:
        """By request, for those whose first step the trace has kept."""
        query = "SELECT requests.id, step FROM requests JOIN steps USING (branch, step) WHERE model = ? AND step < ?"
        return dict(sorted(self._trace.execute(query, (self._job.model, self._end))))

    def _rows_of(self, segment: int) -> Tensor:
        info, floats = self._trace.execute("SELECT info, floats FROM segments WHERE id = ?", (segment,)).fetchone()
        return torch.tensor(decoded(info, floats)["embeddings"])

    @functools.cached_property
    def _places_of_rows(self) -> dict[str, tuple[int, int]]:
        """By digest. After a prefix hit, a request's rows were stored for an earlier one."""
        return {
            digest: (segment, index)
            for (segment,) in self._trace.execute("SELECT id FROM segments").fetchall()
            for index, digest in enumerate(digests_of(list(self._rows_of(segment))))
        }

    def prompt_of(self, request: int) -> Prompt:
        asked = json.loads(self._trace.execute("SELECT info FROM requests WHERE id = ?", (request,)).fetchone()[0])
        given = asked["prompts"][0] if "prompts" in asked else {"ids": []}
        prompt, rows_of = Prompt(given["ids"], {}, "attachments" in asked), functools.cache(self._rows_of)
        positions = [position for position, token in enumerate(prompt.ids) if token == NO_TOKEN]
        for position, digest in zip(positions, given.get("digests", ()), strict=True):
            if (place := self._places_of_rows.get(digest)) is not None:
                prompt.rows[position] = rows_of(place[0])[place[1]].to(getattr(torch, self._job.dtype))
        return prompt

    @functools.cached_property
    def _parts(self) -> dict[int, dict[int, LayerParts]]:
        """By step. The last may have been cut short."""
        found = {}
        with (
            open(f"/proc/self/fd/{self._job.parts}", "rb") as file,
            contextlib.suppress(EOFError, pickle.UnpicklingError),
        ):
            while True:
                step, parts = pickle.load(file)
                found[step] = parts
        return found

    def steps_of(self, requests: set[int], first: int) -> Iterator[tuple[StepEvidence, int, int]]:
        """Each step that served one of them, with the request's place in the batch, and its number."""
        query = (
            "SELECT step, failed, info, floats FROM steps JOIN details USING (id)"
            " WHERE branch = 0 AND model = ? AND step >= ? AND step < ? ORDER BY step"
        )
        live = set(requests)
        for number, has_failed, info, floats in self._trace.execute(query, (self._job.model, first, self._end)):
            details = decoded(info, floats)
            if not (live := live.difference(details.get("pool", {}).get("ended", ()))):
                return
            served = [] if has_failed or "batch" not in details else details["batch"]["requests"]
            if lines := [line for line, request in enumerate(served) if request in live]:
                step = evidence_of(number, details, self._parts.get(number, {}))
                yield from ((step, line, served[line]) for line in lines)
