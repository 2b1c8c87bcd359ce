"""What each slot of each sequence should hold: what its request asked for, and then what was fed."""

from collections import deque
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from ..analyse.assembly import Assembly
from ..analyse.positions.rotation import UNKNOWN
from ..analyse.sequences.history import PADDING
from ..analyse.sequences.requests import GenerateCall
from ..analyse.sequences.spans import Span
from ..base.identity import ByIdentity
from ..capture.attention.masks import holds
from ..capture.model.inputs import tensors_among
from ..capture.model.library import WholeCall
from ..capture.step.evidence import Step
from ..capture.tensors import local
from ..records.rows import StepRecord
from ..records.schema import NO_TOKEN, Prompt
from .arguments import Row
from .beginning import Beginning, FirstStep
from .checks import Node, PendingCheck
from .doubts import CHANGED
from .hooks import Change, Deltas
from .opening import Opening, Start
from .written import WrittenKeys

MOST_OPENINGS = 16
UNSEEN = "a cache was filled or changed by code that the recorder did not see"
STEERED = "hooks may have changed what the cache holds, where the reference did not see it"
SKIPS = "the prompt skips some positions, which may be intended"
RANDOM = "the model is in training mode, and its dropout is random"


@dataclass(slots=True)
class FedSlot:
    """What a slot of a sequence stands for: the last real position up to it, or why that cannot be run again."""

    node: Node | None
    condition: object
    problem: str = ""
    token: int | None = None  # NO_TOKEN for an embedding row, and None for padding or a slot that was not seen
    start: Start | None = None
    unseen_past: bool = False
    beginning: Beginning | None = None
    doubt: str = ""  # why all from here on may rightly differ from a pass
    is_steered: bool = False  # hooks have changed something up to here


@dataclass
class Circumstances:
    """Of one step."""

    condition: object  # another once the program has changed the model
    as_first: FirstStep  # in case it turns out to begin a sequence
    deltas: Deltas | None
    problem: str
    doubt: str
    doubt_of_logits: str
    unseen: str  # why the slots before it may not be known


def is_rate(module: nn.Module, name: str) -> bool:
    return name == "p" if isinstance(module, nn.Dropout) else "drop" in name or "jitter" in name


def is_random(stack: nn.Module) -> bool:
    return any(
        isinstance(rate, float) and rate > 0 and is_rate(part, name)
        for part in stack.modules()
        if part.training
        for name, rate in vars(part).items()
    )


def more_than_tokens(step: Step, record: StepRecord) -> str:
    """Why the sequence alone would not give the step's result, if it would not."""
    given = [(path, each) for path, each in tensors_among(step.arguments) if path not in step.calls[-1].names]
    extras = [path for path, each in given if step.model.library.is_content(path, each, step.rows, step.fed)]
    has_state = any(visit.found is not None and visit.found.written for visit in step.visits.values())
    if extras and (step.model.library.has_explicit_cache or not has_state):
        return f"the model was also given {min(extras)}, which the sequence does not hold"
    if step.is_reshaped or not record.ids:
        return "the model ran different positions than it was given"
    return "queries attend to later keys, so a longer sequence would change them" if record.details.sees_ahead else ""


def prompt_for(caller: GenerateCall | None, record: StepRecord, span: Span) -> Prompt | None:
    """Its request's, at the request's first step, if the step goes on with it from the cache's length."""
    prompts = caller.request.prompts if caller is not None and caller.request in record.requests else []
    if not prompts or record.rows % len(prompts) or span.fed != record.fed or not record.ids:
        return None
    prompt = prompts[span.row * len(prompts) // record.rows]
    due, fed = prompt.ids[span.past :][: span.fed], given_tokens(record, span)
    is_whole = fed[: len(prompt.ids)] == prompt.ids  # then it is only what follows the cache
    return prompt if due and due == fed[: len(due)] and not prompt.past and not is_whole else None


def given_tokens(record: StepRecord, span: Span) -> list[Any]:
    """The ids that the model was given, also where it put other rows in their place."""
    tokens = list(record.ids[span.row][span.places]) if record.ids else [NO_TOKEN] * span.fed
    for each in record.details.embeddings[span.row * record.fed :][span.places]:
        if each.token is not None:
            tokens[each.index - span.begin] = each.token
    return tokens


def doubt_of_first(origins: str, span: Span, first: FirstStep) -> str:
    """What a prompt may have on purpose, that a pass with no padding and plain positions has not."""
    assert span.sequence is not None
    counts = [name for name, values in first.of_hooks.items() if type(values.at(span.row)) is int]
    if counts and "_" in origins.lstrip("_"):
        return f"the row's {counts[0]} include its padding"
    positions = span.sequence.marks[span.past : span.past + span.fed, 0]
    real = positions[slots := np.flatnonzero(positions != PADDING)]
    # Positions that are simply the slots count the padding, which nobody means.
    steps = np.diff(real)[(real[1:] >= 0) & (real[:-1] >= 0) & ((np.diff(slots) == 1) | (real != slots)[1:])]
    return SKIPS if span.past == 0 and len(steps) and steps.min() > 0 and steps.max() > 1 else ""


class Tree:
    def __init__(self, has_reference: bool) -> None:
        self._has_reference = has_reference  # the user's, which is given ids alone
        self._nodes: dict[tuple[Any, ...], Node] = {}
        self._latest: dict[tuple[Node | None, Any], Node] = {}  # by parent and token, whatever hooks did there
        self._openings: deque[Opening] = deque()
        self._asked: ByIdentity[tuple[Opening, int]] = ByIdentity()  # by caller, with the positions that are added

    def find(self, parent: Node, token: int) -> Node | None:
        return self._latest.get((parent, token))

    def forget(self) -> None:
        self._nodes, self._latest = {}, {}

    def _after(
        self, last: FedSlot, key: Any, token: int, embedding: Tensor | None = None, change: Change | None = None
    ) -> FedSlot:
        parent, key = last.node, tuple(key) if isinstance(key, list) else key
        source = parent or (last.start, last.beginning and last.beginning.key)
        place = source, key, change and change[0].digest(*change[1:])
        if (node := self._nodes.get(place)) is None:
            node = Node(parent, key, embedding, 0 if parent is None else parent.depth + 1, last.start, change)
            self._nodes[place] = self._latest[parent, key] = node
        is_steered = last.is_steered or change is not None
        return FedSlot(
            node, last.condition, "", token, last.start, last.unseen_past, last.beginning, last.doubt, is_steered
        )

    def _open(self, call: WholeCall, rows: int) -> Opening:
        self._openings.append(opening := Opening(call, rows))
        if len(self._openings) > MOST_OPENINGS:
            self._openings.popleft().release()
        return opening

    def _opening_of(
        self, step: Step, spans: list[Span], caller: GenerateCall | None, is_needed: bool
    ) -> tuple[Opening, int] | None:
        """With the number of positions that the model adds to its prompt."""
        if caller is not None and (known := self._asked.get(caller)) is not None:
            return known
        is_first = caller is not None and caller.request.step < 0
        may_start = spans[0].past == 0 or spans[0].parent is None
        if self._has_reference or len(spans) != step.rows or not (is_first or (caller is None and may_start)):
            return None
        call = step.model.library.whole_call(caller.call if caller else step.calls[0], step.model.info)
        if call is None or (call.is_plain and not is_needed) or (caller is None and spans[0].past != call.prefix):
            return None
        opening, has_drafts = self._open(call, step.rows), caller is not None and caller.has_drafts
        found = opening, 0 if has_drafts else max(spans[0].past - call.prefix + step.fed - opening.length, 0)
        if caller is not None:
            self._asked[caller] = found
        return found

    def checks_of(
        self, step: Step, assembly: Assembly, caller: GenerateCall | None, seen: Circumstances
    ) -> list[PendingCheck]:
        record, spans, condition = assembly.record, assembly.spans, seen.condition
        problem = "" if self._has_reference else more_than_tokens(step, record)
        opened = self._opening_of(step, spans, caller, bool(problem)) if spans else None
        checks, parts = [], {} if step.parts is None else step.parts.summaries()
        for span, sequence in zip(spans, record.details.sequences, strict=False):
            assert span.sequence is not None
            inputs: list[FedSlot] = span.sequence.inputs
            start = None if opened is None else opened[0].start_of(span.row, opened[1])
            held = inputs[-1] if inputs else None
            self._settle_past(inputs, span, prompt_for(caller, record, span), start, seen)
            last = inputs[-1] if inputs else FedSlot(None, condition, start=start)
            why = last.problem or seen.problem or ("" if last.condition is condition else CHANGED)
            last = replace(last, problem=why or self._problem_of(step, record, span, last, problem))
            doubt_of_logits = self._on_settings(last, record, span, seen)
            indices, nodes = self._feed(step, record, span, last, seen.deltas)
            summaries = assembly.summaries[:, span.row, indices] if assembly.layers else assembly.summaries
            check = PendingCheck(record, sequence, indices, nodes, assembly.layers, summaries)
            check.problem, check.unseen_past = last.problem, last.unseen_past
            check.beginning, check.doubt, check.doubt_of_logits = last.beginning, last.doubt, doubt_of_logits
            check.written, check.parts = WrittenKeys.add_to(span.sequence, span.past), parts
            if (
                held is not None
                and nodes
                and not held.problem
                and held.node is not nodes[0].parent
                and held.start is last.start
            ):
                check.as_fed = held.node
                for node in nodes:
                    check.as_fed = replace(
                        node, parent=check.as_fed, depth=check.as_fed.depth + 1 if check.as_fed else 0
                    )
            checks.append(check)
            # A copy runs eagerly, so it need not give what compiled code gave.
            is_first = last.beginning is not None and last.beginning.step is seen.as_first and not step.ran_compiled
            if is_first and nodes and nodes[0].parent is None:
                seen.as_first.checks.append(replace(check, beginning=None, written=None, parts={}))
        return checks

    @staticmethod
    def _on_settings(last: FedSlot, record: StepRecord, span: Span, seen: Circumstances) -> str:
        """Gives `last` its beginning and its doubt, and returns the doubt of the step's logits."""
        origins = record.origins[span.row][span.places]
        padding = len(origins) - len(origins.lstrip("_"))
        if last.beginning is None:
            last.beginning = Beginning(seen.as_first, Row(span.row, padding))
        elif last.node is None:  # all that came before was padding
            last.beginning = Beginning(last.beginning.step, Row(span.row, last.beginning.row.padding + padding))
        if last.beginning.step is seen.as_first:
            last.doubt = last.doubt or doubt_of_first(origins, span, seen.as_first)
        beginning, settings = last.beginning, seen.as_first.settings
        places = range(-min(len(settings), len(beginning.step.settings)), 0)
        *outer, own = [beginning.changed_in(settings[at], at, span.row, span.past, span.fed) for at in places]
        last.doubt = last.doubt or seen.doubt or own or beginning.doubt()
        return next(filter(None, outer), seen.doubt_of_logits)

    def _settle_past(
        self, inputs: list[FedSlot], span: Span, prompt: Prompt | None, start: Start | None, seen: Circumstances
    ) -> None:
        """Makes `inputs` stand for the slots before the step: as the request has them, or else as they were fed."""
        condition = seen.condition
        if span.earlier is not None and span.earlier.sequence is not None:
            inputs[:] = span.earlier.sequence.inputs[: span.past]
        if len(inputs) != span.past:
            is_prefix = start is not None and span.past == start.opening.prefix
            inputs[:] = [
                FedSlot(None, condition, start=start) if is_prefix else FedSlot(None, condition, seen.unseen)
            ] * span.past
        if prompt is None or not inputs or (start is not None and start.opening.prefix):
            return
        asked = [None if holds(prompt.padding, slot) else prompt.ids[slot] for slot in range(span.past)]
        held, last = [each.token for each in inputs], inputs[-1]
        is_unseen = last.problem in (UNSEEN, seen.unseen, CHANGED) or last.condition is not condition
        if start is None and (last.start or NO_TOKEN in held or NO_TOKEN in asked or (held == asked and not is_unseen)):
            return
        row = Row(span.row, next((slot for slot, token in enumerate(asked) if token is not None), len(asked)))
        doubt = last.doubt or (STEERED if last.is_steered or (is_unseen and seen.deltas is not None) else "")
        last = FedSlot(
            None, condition, "", None, start, is_unseen or last.unseen_past, Beginning(seen.as_first, row), doubt
        )
        for slot, token in enumerate(asked):
            inputs[slot] = last = replace(last, token=None) if token is None else self._after(last, token, token)

    @staticmethod
    def _problem_of(step: Step, record: StepRecord, span: Span, last: FedSlot, problem: str) -> str:
        assert span.sequence is not None
        if last.start is None:
            has_axes = bool(record.positions) and step.model.info.position_axes > 1
            is_image = has_axes and (span.sequence.marks[span.past : span.sequence.length, 0] == UNKNOWN).any()
            return problem or ("an image's positions cannot be rebuilt from the sequence" if is_image else "")
        # Whatever follows the opening's own prompt must be tokens.
        count = last.start.length - (0 if last.node is None else last.node.depth + 1)
        real = [place for place in range(span.fed) if record.origins[span.row][span.begin + place] != "_"]
        later, tokens = real[max(count, 0) :], given_tokens(record, span)
        own = record.ids[span.row][span.places] if record.ids else tokens
        if any(type(tokens[place]) is not int or tokens[place] == NO_TOKEN for place in later) or (
            count <= 0 and step.attachments and NO_TOKEN in own and span.fed > 1
        ):
            return "embedding rows were fed after a prompt with attachments, and one call cannot be given both"
        return ""

    def _feed(
        self, step: Step, record: StepRecord, span: Span, last: FedSlot, deltas: Deltas | None
    ) -> tuple[list[int], list[Node]]:
        """Gives the places in the row that count, with their nodes."""
        assert span.sequence is not None
        rows, digests = None, record.details.embeddings
        if step.embeddings is not None and not last.problem and last.start is None:
            rows = local(step.embeddings).reshape(step.rows, step.fed, -1)[span.row].to("cpu", copy=True)
        tokens = given_tokens(record, span) if last.start else record.ids[span.row][span.places] if record.ids else []
        indices, nodes = [], []
        for place in range(span.begin, span.begin + span.fed):
            origin = record.origins[span.row][place]
            if origin == "_":
                last = replace(last, token=None)
            elif not last.problem:
                token = tokens[place - span.begin]
                key = digests[span.row * record.fed + place].digest if rows is not None and digests else token
                change = None if deltas is None else (deltas, span.row, place)
                last = self._after(last, key, token, None if rows is None else rows[place], change)
            if origin not in "_.":
                indices.append(place)
                nodes += [] if last.node is None or last.problem else [last.node]
            span.sequence.inputs.append(last)
        return indices, nodes
