"""What a model predicts."""

import functools
import math
from array import array
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...records.rows import StepRecord
from ...records.schema import RowRecord, TopK
from ..model.model import Model
from ..readback import after_sync, later
from ..tensors import local

TOP_K = 10
MOST_PADDING = 1024
BLOCK = 128
LOOK_BACK = 16  # a rejected draft goes back about so far at most


@functools.lru_cache(maxsize=4)
def ids_by_block(width: int) -> Tensor:
    return torch.arange(width, device="cpu")


def largest(logits: Tensor) -> tuple[Tensor, Tensor]:
    """`topk` walks a row value by value, so it gets only the blocks with the largest maxima, and what is left over."""
    rows, width = logits.shape
    whole = width // BLOCK * BLOCK
    if whole <= TOP_K * BLOCK or not logits.is_cpu:
        return logits.topk(min(TOP_K, width))
    blocks = logits[:, :whole].view(rows, -1, BLOCK).amax(2).topk(TOP_K, sorted=False).indices
    ids = ids_by_block(width)
    candidates = torch.cat([ids[:whole].view(-1, BLOCK)[blocks].flatten(1), ids[whole:].expand(rows, -1)], 1)
    values, places = logits.gather(1, candidates).topk(TOP_K)
    return values, candidates.gather(1, places)


def ranked(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    logits = local(logits).float()
    values, ids = largest(logits)
    return ids, values, logits.softmax(1).gather(1, ids)


def top_k(logits: Tensor) -> list[TopK]:
    """The likeliest tokens of each row of [rows, vocabulary]. Those that a processor has ruled out are left out."""
    return tops_in(*ranked(logits))


def tops_in(ids: Tensor, values: Tensor, chances: Tensor) -> list[TopK]:
    tops = []
    for tokens, scores, row in zip(ids.tolist(), values.tolist(), chances.tolist(), strict=True):
        kept = max(len(scores) - scores.count(-math.inf), 1)
        tops.append(TopK(tokens[:kept], array("f", scores[:kept]), array("f", row[:kept])))
    return tops


def logits_in(output: Any, rows: int, model: Model, generates: bool) -> Tensor | None:
    """[rows, positions, vocabulary], if that is what a module returned."""
    logits = output.get("logits") if isinstance(output, dict) else getattr(output, "logits", None)
    is_named = logits is not None and generates
    if logits is None:
        items = output if isinstance(output, tuple | list) else [output]
        logits = next((each for each in items if isinstance(each, Tensor) and each.dim() > 0), None)
    if not isinstance(logits, Tensor) or logits.dim() > 3 or not logits.is_floating_point() or not logits.numel():
        return None
    vocabulary, width = model.table.shape
    # A table may have been padded to a round size, or a head.
    is_vocabulary = (
        abs(logits.shape[-1] - vocabulary) < min(MOST_PADDING, vocabulary // 2) and logits.shape[-1] != width
    )
    if not (is_named or is_vocabulary or (model.has_named_layers and not vocabulary)):
        return None
    logits = local(logits)
    if logits.dim() < 3 and logits.numel() % (rows * logits.shape[-1]) == 0:
        logits = logits.reshape(rows, -1, logits.shape[-1])
    return logits if logits.dim() == 3 and len(logits) == rows else None


class Predictions:
    """A step's logits, which wait for the processed ones: ranking both at once takes little longer than either."""

    def __init__(self) -> None:
        self.raw: Tensor | None = None  # [rows, vocabulary]
        self.processed: Tensor | None = None

    def take(self, record: StepRecord, logits: Tensor, kept: Any) -> None:
        """`logits` are of the last positions, unless `kept` lists others."""
        listed = [index % record.fed for index in kept.tolist()] if isinstance(kept, Tensor) and kept.dim() == 1 else []
        indices = listed if len(listed) == logits.shape[1] else range(record.fed - logits.shape[1], record.fed)
        self.raw = logits[:, -1].clone()
        earlier: list[list[int]] = []
        if len(indices) > 1 and not listed:
            best = torch.cat([logits[:, :1].argmax(2), logits[:, -1 - LOOK_BACK : -1].argmax(2)], 1)
            later(lambda ids: earlier.extend(ids.tolist()), best)
        after_sync(lambda: self._place(record, logits, indices, earlier))

    @staticmethod
    def _place(record: StepRecord, logits: Tensor, indices: Sequence[int], earlier: list[list[int]]) -> None:
        """Once the step's sequences are known."""
        is_flat = len(record.details.sequences) > record.rows
        for row, outcome in enumerate(record.details.row_records):
            outcome.choice_index, outcome.likeliest, outcome.likeliest_first = indices[-1], (), None
            if earlier and not is_flat:
                outcome.likeliest_first, *outcome.likeliest = earlier[row]
        for sequence in record.details.sequences if is_flat else ():
            last = sequence.begin + sequence.fed - 1
            if last != indices[-1] and last in indices:
                sequence.outcome = RowRecord(
                    choice_index=last, top=top_k(logits[sequence.row, indices.index(last), None])[0]
                )

    def rank(self, record: StepRecord) -> None:
        raw, processed, self.raw, self.processed = self.raw, self.processed, None, None

        def send(logits: Tensor, **starts: int) -> None:
            """For each field of the outcomes, the row at which its logits start."""

            def receive(*found: Tensor) -> None:
                tops = tops_in(*found)
                for name, start in starts.items():
                    for outcome, top in zip(record.details.row_records, tops[start:], strict=False):
                        setattr(outcome, name, top)

            later(receive, *ranked(logits))

        if raw is not None and processed is raw:
            send(raw, top=0, processed=0)
        elif (
            raw is not None and processed is not None and (raw.shape, raw.device) == (processed.shape, processed.device)
        ):
            send(torch.cat([raw, processed]), top=0, processed=len(raw))
        else:
            for name, logits in (("top", raw), ("processed", processed)):
                if logits is not None:
                    send(logits, **{name: 0})
