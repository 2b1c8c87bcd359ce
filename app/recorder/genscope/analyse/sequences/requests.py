"""What was asked: by a call that an adapter knows, or else as far as the steps show."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ...base.errors import Remarks
from ...base.process import calling_line
from ...capture.attention.masks import runs_of
from ...capture.model.embeddings import TokenTable
from ...capture.model.inputs import Call
from ...capture.model.library import Library
from ...capture.step.evidence import Step
from ...capture.step.logits import Predictions
from ...records.rows import StepRecord
from ...records.schema import NO_TOKEN, Prompt, Request, SequenceRecord
from .spans import Span


class GenerateCall:
    """A call in progress, such as one of `generate`, that makes steps in order to answer a request."""

    def __init__(self, call: Call, request: Request) -> None:
        self.call = call
        self.request = request
        self.calling_line = calling_line()
        request.source = self.calling_line[0]
        self.remarks = Remarks()
        self.padding_mask: Tensor | None = None  # as it was before a 4D mask was made of it
        self.is_choosing = False  # a processor may run the model too, as guidance does
        self.has_beams = self.has_drafts = False

    def adopt(self, step: Step, record: StepRecord, predictions: Predictions) -> None:
        """Adds what it knows to a step that it made."""

    def read_prompts(self, table: TokenTable) -> None:
        """Adds them to its request."""

    def finish(self, result: Any) -> None:
        """It has returned."""


def request_of(call: Call, number: int, library: Library) -> Request:
    """For a call that made no step."""
    prompts = [Prompt(row) for row in call.ids.tolist()] if call.ids is not None and call.ids.dim() == 2 else []
    return Request(number, source="", inferred=True, prompts=prompts, attachments=library.media_of(call))


def prompt_of(record: StepRecord, sequence: SequenceRecord) -> Prompt:
    places = range(sequence.begin, sequence.begin + sequence.fed)
    tokens = record.ids[sequence.row][places.start : places.stop] if record.ids else [NO_TOKEN] * sequence.fed
    prompt = Prompt([token if isinstance(token, int) else token[0] for token in tokens])
    origins = record.origins[sequence.row][places.start : places.stop]
    prompt.padding = runs_of([index for index, origin in enumerate(origins) if origin == "_"])
    if record.details.embeddings:
        rows = record.details.embeddings[sequence.row * record.fed :][places.start : places.stop]
        prompt.digests = [each.digest for each, token in zip(rows, prompt.ids, strict=False) if token == NO_TOKEN]
    return prompt


def add_requests(record: StepRecord, spans: list[Span], caller: GenerateCall | None, numbers: Iterator[int]) -> None:
    """Without a caller, each sequence that starts is taken for a request, and its first step for the prompt."""
    if caller is not None and caller.request.step < 0:
        record.requests.append(caller.request)
    for span, fields in zip(spans, record.details.sequences, strict=False):
        sequence = span.sequence
        assert sequence is not None
        if caller is not None:
            sequence.request = caller.request.id
        elif span.earlier is not None and span.earlier.sequence is not None:
            sequence.request = span.earlier.sequence.request
        elif sequence.request is None:
            sequence.request = next(numbers)
            record.requests.append(
                Request(
                    sequence.request,
                    source=record.details.source,
                    inferred=True,
                    prompts=[prompt_of(record, fields)],
                    attachments=record.details.attachments,
                )
            )
        fields.request = sequence.request
