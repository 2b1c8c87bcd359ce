"""Holds a server's requests to cache-free passes that share none of its kernels."""

from array import array
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from ...capture.attention.call import CHANNELS
from ...capture.attention.parts import LayerParts
from ...capture.tensors import Floats
from ...records.rows import Attachment, StepRecord
from ...records.schema import NO_TOKEN, BatchColumns, Diagnosis, ReferenceOutput, RowRecord, SequenceRecord, TopK
from ...reference.budget import Budget
from ...reference.checks import Node, PendingCheck, distances
from ...reference.doubts import CHANGED
from ...reference.passes import FrozenModel
from ...reference.plan import Plan
from ...reference.refusal import NoReference, reason_of
from ...reference.written import WrittenKeys

# A layer was misread if it is off by more than the first, and by more than the second times the logits.
MISREAD = ((0.1, 10), (0.001, 1000))
HAS_ADAPTER = "the reference does not apply a request's adapter"
LACKS_ROWS = "the reference is not given a request's images or audio, or embeddings that the trace lacks"
LACKS_START = "a request continues from positions that the recorder did not see"
HAS_HOOKS = (
    "the model has hooks that may change its result, and the reference cannot reproduce them in a batch of requests"
)


@dataclass
class Prompt:
    ids: list[int]  # NO_TOKEN where a row stands
    rows: dict[int, Tensor]  # by position
    has_adapter: bool


@dataclass
class StepEvidence:
    record: StepRecord
    layers: list[int]  # whose outputs were read
    summaries: Floats  # [layers, fed, 6]
    parts: dict[int, LayerParts]  # by layer


@dataclass
class FollowedRequest:
    prompt: Prompt
    problem: str
    path: list[Node] = field(default_factory=list)
    written: WrittenKeys | None = None


def sequence_in(columns: BatchColumns, line: int) -> SequenceRecord:
    """As a reader makes it."""
    number, begin, end = columns.requests[line], columns.starts[line], columns.starts[line + 1]
    sequence = SequenceRecord(number, row=0, begin=begin, fed=end - begin, past=columns.pasts[line], request=number)
    sequence.outcome = RowRecord()
    if (top := columns.top) is not None and line < len(top.ids) and top.ids[line, 0] != NO_TOKEN:
        kept = max(int((top.logits[line] != -np.inf).sum()), 1)
        ids, logits, chances = (each[line, :kept] for each in (top.ids, top.logits, top.probabilities))
        tokens = TopK(ids.astype(int).tolist(), array("f", logits), array("f", chances))
        sequence.outcome = RowRecord(choice_index=end - 1, top=tokens)
    return sequence


def place_of(attachment: Attachment) -> tuple[int, int]:
    """The checker reports a step's first request that differs, which is also the one that is diagnosed."""
    return attachment.step, attachment.indices[0][0] if isinstance(attachment, ReferenceOutput) else 0


def are_layers_misread(checks: list[PendingCheck], found: list[Attachment]) -> bool:
    """Whether a layer is far off at most of the places where the logits, which are made from it, are not.

    A server's layer may hand on something other than the stream: its terms, or one rank's share of it.
    """
    by_place = {(check.record.number, check.indices[0]): check for check in checks}
    verdicts = []
    for output in found:
        if not isinstance(output, ReferenceOutput) or output.logits is None or not output.layers:
            continue
        check = by_place.get(place_of(output))
        if check is None or check.sequence.outcome is None or (top := check.sequence.outcome.top) is None:
            continue
        ours = check.summaries[[check.layers.index(layer) for layer in output.layers], -1:]
        theirs = np.concatenate([np.asarray(output.projection), np.asarray(output.norm)[..., None]], -1)[:, -1:]
        logits = np.asarray(output.logits)
        of_logits = np.abs(np.array(top.logits) - logits).max() / max(np.abs(logits).max(), 1)
        of_layers = distances(ours, theirs).max()
        verdicts.append(any(of_layers > max(least, times * of_logits) for least, times in MISREAD))
    return 2 * sum(verdicts) > len(verdicts)


def without_layers(found: list[Attachment]) -> list[Attachment]:
    def bare(output: ReferenceOutput) -> ReferenceOutput:
        projection, norm = np.asarray(output.projection)[:0], np.asarray(output.norm)[:0]
        return replace(output, layers=[], projection=projection, norm=norm, windows=[])

    kept = [each for each in found if not isinstance(each, Diagnosis)]
    return [bare(each) if isinstance(each, ReferenceOutput) else each for each in kept]


class Checks:
    """The steps of some requests, until passes have answered for them."""

    def __init__(self, layers: int, budget: Budget, has_hooks: bool = False) -> None:
        """`has_hooks` is for a server whose model is not the reference's."""
        self._layers, self._budget, self._has_hooks = layers, budget, has_hooks
        self.followed: dict[int, FollowedRequest] = {}  # by number
        self.waiting: list[PendingCheck] = []

    def follow(self, request: int, prompt: Prompt) -> None:
        has_rows = prompt.ids.count(NO_TOKEN) == len(prompt.rows)
        problem = HAS_ADAPTER if prompt.has_adapter else "" if has_rows else LACKS_ROWS
        self.followed[request] = FollowedRequest(prompt, problem)

    def forget(self, request: int) -> None:
        """Its steps still wait."""
        self.followed.pop(request, None)

    def _extend(self, followed: FollowedRequest, past: int, ids: list[int], positions: list[int]) -> list[Node]:
        """The prompt is as it was asked for, whatever the cache holds and whatever was fed."""
        path, written, prompt = followed.path, followed.written, followed.prompt
        begin = min(len(path), past)
        del path[begin:]
        for position in range(begin, past + len(ids)):
            token = prompt.ids[position] if position < len(prompt.ids) else ids[position - past]
            path.append(Node(path[-1] if path else None, token, prompt.rows.get(position), position))
        while written is not None and written.begin >= begin:
            written = written.before
        applied = np.array([*range(begin, past), *positions])
        unread = np.broadcast_to(np.float32("nan"), (self._layers, len(applied), 2 * CHANNELS))
        followed.written = WrittenKeys(written, begin, unread, applied)
        self._budget.fed += len(applied)
        return path[past:]

    def add(self, step: StepEvidence, line: int, request: int) -> None:
        """`line` is the request's place in the step's batch."""
        columns, followed = step.record.details.batch, self.followed[request]
        assert columns is not None
        sequence = sequence_in(columns, line)
        places = slice(sequence.begin, sequence.begin + sequence.fed)
        if not followed.prompt.ids or sequence.past > max(len(followed.path), len(followed.prompt.ids)):
            followed.problem = LACKS_START
        ids, positions = list(columns.ids[places]), list(columns.positions[places])
        nodes = [] if followed.problem else self._extend(followed, sequence.past, ids, positions)
        indices = list(range(places.start, places.stop))
        check = PendingCheck(step.record, sequence, indices, nodes, step.layers, step.summaries[:, places])
        check.written, check.problem = followed.written, followed.problem
        check.parts, check.parts_line = step.parts, line
        self.waiting.append(check)

    def _run(self, checks: list[PendingCheck], frozen: FrozenModel | str) -> list[Attachment]:
        try:
            if isinstance(frozen, str):
                raise NoReference(frozen)
            if not frozen.is_intact():
                raise NoReference(CHANGED)
            for check in checks:
                check.frozen = frozen
                check.doubt = HAS_HOOKS if self._has_hooks or frozen.left_out_hooks else ""
            found = list(Plan(frozen, self._budget).answer(checks, set()))
            return without_layers(found) if are_layers_misread(checks, found) else found
        except Exception as error:
            return [check.declined(reason_of(error)) for check in checks]

    def answer(self, frozen: FrozenModel | str) -> list[Attachment]:
        """`frozen` may be the reason that there is no model."""
        checks, self.waiting = self.waiting, []
        found = [check.declined(check.problem) for check in checks if check.problem]
        if open_checks := [check for check in checks if not check.problem]:
            with torch.inference_mode(False), torch.no_grad():
                found += self._run(open_checks, frozen)
        return sorted(found, key=place_of)
