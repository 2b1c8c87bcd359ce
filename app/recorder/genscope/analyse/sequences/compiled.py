"""Works out what a step goes on from where its layers cannot be watched, by what its cache holds before and after."""

from dataclasses import replace

import torch
from torch import Tensor

from ...base.errors import attempt
from ...capture.step.evidence import Step
from ...capture.tensors import ZERO_DIGEST, tensors_in
from .history import History
from .spans import Span

NOT_WATCHED = (
    "the model is compiled, so nothing inside it was recorded: its masks, caches, states and the positions that it "
    "applied were not checked, and only its logits can be compared. To see inside it, record with --no-compiled or "
    "compiled=False"
)
COMPILED_LATE = (
    "the model was compiled after a sequence had begun, so its compiled steps could not be checked. Record with "
    "--verify or verify=True, which follows a sequence from its start"
)


def goes_on_from_unknown(spans: list[Span]) -> bool:
    return any(span.parent is None and (span.past > 0 or (span.guessed and span.fed == 1)) for span in spans)


def is_causal(mask: Tensor, past: int, fed: int) -> bool:
    """Whether each query sees all up to itself, whichever value stands for that."""
    queries = fed if mask.dim() > 1 and mask.shape[-2] == fed else 1
    lines = mask.reshape(-1, queries, mask.shape[-1])
    ends = torch.arange(past + fed - queries, past + fed, device=mask.device)
    return bool(
        ((lines == lines[0, -1, 0]) == (torch.arange(lines.shape[2], device=mask.device) <= ends[:, None])).all()
    )


class CompiledSpans:
    """Of one step. Where it is in doubt its sequences are marked as guessed, and nothing is held against them."""

    def __init__(self, step: Step, history: History) -> None:
        assert step.cache.digests is not None
        self._step = step
        self._digests = step.cache.digests
        self._library = step.model.library
        self._history = history

    def _source(self, row: int) -> Span:
        """Without a parent if no step left the cache as it is."""
        for sequence in self._history.candidates(self._step.cache.holder, None, row):
            if (length := sequence.cache_digests.get(self._digests.before[row])) is not None:
                return Span(row, past=length, parent=sequence)
        return Span(row)

    def _untold(self, source: Span) -> Span:
        """Nobody says how much the cache holds."""
        row, first = source.row, None if self._digests.positions is None else int(self._digests.positions.flatten()[0])
        is_empty, is_unchanged = (
            self._digests.before[row] == ZERO_DIGEST,
            self._digests.after[:1] == [self._digests.before],
        )
        if first == 0 or (is_empty and self._digests.left_by(row)):
            return Span(row)
        if is_empty or (is_unchanged and self._digests.holder is None):
            # It has no cache, or one that was not found.
            return Span(row, guessed=first is not None or self._step.fed == 1)
        # A buffer may have been emptied by a counter alone.
        is_sure = self._library.has_explicit_cache or source.past in (first, *self._digests.sizes)
        return replace(source, guessed=source.parent is None or not is_sure)

    def _span(self, row: int, held: int | None, has_drafts: bool) -> Span:
        source, is_explicit = self._source(row), self._library.has_explicit_cache
        if held is None:
            return self._untold(source)
        if held == 0:
            may_have_wrapped = self._step.fed == 1 and source.parent is not None and not is_explicit
            return Span(row, guessed=may_have_wrapped)
        last = self._history.by_cache.get(self._step.cache.holder) or []
        if source.parent is None and has_drafts and len(last) == self._step.rows and held <= last[row].length:
            return Span(row, past=held, parent=last[row])
        if held > source.past:
            return Span(row, past=held)
        may_evict = held < source.past if is_explicit else held + self._step.fed > self._digests.room
        return replace(source, past=held, guessed=may_evict)

    def _is_plain(self, past: int, has_request: bool) -> bool:
        """Whether each row is one sequence, all of which its queries see."""
        if "Quant" in type(self._step.cache.holder).__name__:
            return False
        masks = [value for name, value in self._step.arguments.items() if "mask" in name and value is not None]
        if has_request or (
            self._library.has_standard_arguments and any(getattr(each, "ndim", 0) == 2 for each in masks)
        ):
            return True
        if self._digests.positions is not None and bool((self._digests.positions[..., 1:] == 0).any()):
            return False
        tensors = [each for _, each in tensors_in(masks, "")]
        return len(tensors) >= len(masks) and all(
            attempt(lambda: is_causal(each, past, self._step.fed))  # noqa: B023 (it is called at once)
            for each in tensors
        )

    def spans(self, held: int | None, has_request: bool, has_drafts: bool) -> list[Span]:
        """`held` is what the cache or the caller says that it holds."""
        spans = [self._span(row, held, has_drafts) for row in range(self._step.rows)]
        is_plain = self._is_plain(spans[0].past, has_request)
        for span in spans:
            span.fed, span.guessed = self._step.fed, span.guessed or not is_plain
        return spans
