"""Follows a step that looks wrong down to a part of a layer, and tries faults that could explain it."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from ..analyse.sequences.history import PADDING
from ..base.errors import attempt
from ..capture.attention.call import CHANNELS
from ..capture.tensors import Floats
from ..records.schema import RECURRENT, BatchColumns, Diagnosis, Trial
from .checks import Node, PendingCheck
from .tampering import NoState, NoWindow, OtherKeys, OtherPositions, OwnChunks, Tampering
from .watch import PLAIN, Pass, Variant

LONGEST_MASKED = 4096  # a trial with another mask makes the whole square

Run = Callable[[list[Node], dict[int, list[int]], Variant], Pass]


def apart(ours: Floats, theirs: Floats) -> Floats:
    """Of each row, over the rows' usual length."""
    with np.errstate(all="ignore"):
        distances: Floats = np.linalg.norm(ours - theirs, axis=1) / np.nanmedian(np.linalg.norm(theirs, axis=1))
    return distances.astype(np.float32)


class CauseSearch:
    def __init__(self, check: PendingCheck, layer: int, run: Run) -> None:
        assert check.written is not None
        assert check.frozen is not None
        self._check, self._layer, self._run, self._model = check, layer, run, check.frozen.model
        self._path = check.nodes[-1].path()
        keys, positions = check.written.whole(layer)
        end = check.sequence.past + check.indices[-1] - check.sequence.begin + 1
        self._slots = np.flatnonzero(positions[:end] != PADDING)[-len(self._path) :]
        self._keys, self._positions = keys[self._slots], positions[self._slots]

    def _trial(self, kind: str, done: Pass, numbers: list[int] | None = None) -> Trial:
        last = done.summaries[:, -1] if done.layers else np.zeros((0, 6), np.float32)
        return Trial(kind, numbers or (), done.layers, last[:, :4], last[:, 4], next(iter(done.logits.values()), None))

    def _keys_told(self, batch: BatchColumns) -> dict[int, Tensor]:
        """A server's kernel aligns a request's queries with the last of the keys that it is told of."""
        sequence, slots, found = self._check.sequence, torch.from_numpy(self._slots), {}
        for layer, mask in [
            (layer, batch.masks[number]) for layer, number in enumerate(batch.layer_masks) if number >= 0
        ]:
            length = mask.lengths[batch.starts.index(sequence.begin)]
            behind = torch.arange(length - sequence.fed, length)[:, None] - slots
            found[layer] = (behind >= 0) & (behind < (mask.window or length))
        return found

    def _keys_seen(self) -> dict[int, Tensor]:
        """By layer, for each of the check's queries."""
        check, details, found = self._check, self._check.record.details, {}
        if not len(self._slots) == len(self._path) <= LONGEST_MASKED:
            return {}
        if details.batch is not None:
            return self._keys_told(details.batch)
        for layer in details.layers:
            mask = None if layer.mask is None else details.masks[layer.mask]
            if mask is None or mask.kind == RECURRENT or mask.queries != check.record.fed:
                continue
            lines = np.zeros((len(check.indices), max(mask.first_key + mask.keys, self._slots[-1] + 1)), bool)
            for line, index in zip(lines, check.indices, strict=True):
                for begin, end in mask.runs[(check.sequence.row if mask.rows > 1 else 0) * mask.queries + index]:
                    line[mask.first_key + begin : mask.first_key + end] = True
            found[layer.layer] = torch.from_numpy(lines[:, self._slots])
        return found

    def _suspects(self) -> Iterator[tuple[str, Tampering, list[int] | None]]:
        positions = self._positions
        jumps = np.flatnonzero((np.diff(positions) != 1) & (positions[1:] >= 0) & (positions[:-1] >= 0))
        if len(jumps) or positions[0] > 0:
            first = (
                [int(positions[jumps[0] + 1]), int(positions[jumps[0]]) + 1] if len(jumps) else [int(positions[0]), 0]
            )
            yield "positions", OtherPositions(positions.tolist()), first
        if seen := self._keys_seen():
            yield "keys", OtherKeys(seen), None
        if self._model.info.layers[self._layer].mask == RECURRENT:
            yield "chunks", OwnChunks(), None
            if len(self._path) > len(self._check.nodes):
                recurrent = [index for index, layer in enumerate(self._model.info.layers) if layer.mask == RECURRENT]
                yield "no_state", NoState(recurrent, len(self._check.nodes)), None
                yield "no_window", NoWindow(len(self._check.nodes)), None

    def _add_parts(self, diagnosis: Diagnosis, exact: Pass) -> None:
        check = self._check
        ours, theirs, own = check.parts.get(self._layer), exact.parts, check.parts_line
        if own is None and check.indices[-1] == check.record.fed - 1:
            own = check.sequence.row
        if ours is not None and theirs is not None and own is not None:
            due = {key: line for line, key in enumerate(zip(theirs.names, theirs.widths, strict=True))}
            lines = [
                (line, due[key]) for line, key in enumerate(zip(ours.names, ours.widths, strict=True)) if key in due
            ]
            diagnosis.parts = [ours.names[line] for line, _ in lines]
            diagnosis.ours = ours.summaries[[line for line, _ in lines], own]
            diagnosis.theirs = theirs.summaries[[line for _, line in lines], exact.line]
        written = self._keys
        if exact.keys is not None and exact.keys.shape == written.shape:
            diagnosis.keys = apart(written[:, :CHANNELS], exact.keys[:, :CHANNELS])
            diagnosis.values = apart(written[:, CHANNELS:], exact.keys[:, CHANNELS:])

    def diagnosis(self) -> Diagnosis:
        check, wanted = self._check, self._check.wanted()
        assert check.record.number is not None
        found = Diagnosis(check.record.number, check.sequence.row, check.indices[-1], self._layer)
        exact = self._run(self._path, wanted, Variant(Tampering(), self._layer))
        found.trials.append(self._trial("plain", exact))
        self._add_parts(found, exact)
        for kind, tampering, numbers in self._suspects():
            done = attempt(lambda: self._run(self._path, wanted, Variant(tampering)))  # noqa: B023 (it is called at once)
            if done is not None and tampering.was_applied:
                found.trials.append(self._trial(kind, done, numbers))
        if check.as_fed is not None:
            path = check.as_fed.path()
            ids = {len(path) - 1: each for each in wanted.values()}
            if (done := attempt(lambda: self._run(path, ids, PLAIN))) is not None:
                found.trials.append(self._trial("as_fed", done))
        return found
