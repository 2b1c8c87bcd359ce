"""What a step fed at each position: a token, an embedding row or padding."""

import numpy as np
import torch
from torch import Tensor

from ...capture.attention.masks import holds
from ...capture.step.evidence import Step
from ...capture.step.gathering import ids_beside
from ...capture.tensors import Padding, digest_sums, format_digests, local
from ...records.rows import StepRecord
from ...records.schema import NO_TOKEN, FedEmbedding
from ..keys import ABSENT, KeyGroup
from .history import PADDING, History, Sequence
from .spans import Span


def padding_by_attention(record: StepRecord, group: KeyGroup) -> Padding:
    """It is what no query sees, or a run of one token at the start that no later query does."""
    padding = np.zeros((record.rows, record.fed), bool)
    sees_own = False
    for row, places in enumerate(group.own):
        own = places.tolist()
        lines = [group.visible.of(row, query) for query in range(record.fed)]
        blind = [query for query, runs in enumerate(lines) if not holds(runs, own[query])]
        sees_own = sees_own or len(blind) < record.fed
        if blind:
            edges = np.zeros(group.visible.keys + 1, np.int64)
            np.add.at(edges, [begin for runs in lines for begin, _ in runs], 1)
            np.add.at(edges, [end for runs in lines for _, end in runs], -1)
            padding[row] = (edges.cumsum()[places] == 0) & (places != ABSENT)
            # A query that sees the key before its own, and not its own, has a mask that is off by one.
            if len(blind) == record.fed and any(lines):
                padding[row] = False
        ids = record.ids[row] if record.ids else []
        run = next((index for index, token in enumerate(ids) if token != ids[0]), 0)
        for first in range(run, 0, -1):
            is_start = lines[first] == [[own[first], own[first] + 1]] and own[first] == own[0] + first
            if is_start and (record.rows > 1 or first > 1):
                padding[row, :first] = True
                break
    # A step that sees nothing of itself has a wrong mask, and is not all padding.
    return padding & sees_own


def padding_before_start(record: StepRecord, group: KeyGroup, earlier: list[Sequence]) -> Padding | None:
    """In a batch that is fed token by token, a row that has not begun sees nothing, while another sees itself."""
    lines = [group.visible.of(row, 0) for row in range(record.rows)]
    if all(lines) or not any(holds(runs, int(own[0])) for runs, own in zip(lines, group.own, strict=True)):
        return None

    def has_begun(row: int) -> bool:
        is_known = len(earlier) == record.rows
        return record.past > 0 and not (is_known and (earlier[row].marks[: earlier[row].length, 0] == PADDING).all())

    return np.array([[not runs and not has_begun(row)] for row, runs in enumerate(lines)])


def padding_of(
    step: Step, history: History, record: StepRecord, group: KeyGroup | None, before_4d: Tensor | None
) -> Padding | None:
    given = step.arguments.get("attention_mask")
    end = record.past + record.fed
    masks: list[Tensor] = []
    if isinstance(given, Tensor) and given.dim() == 2 and not history.adds_positions:
        if len(given) == record.rows and given.shape[1] >= end:
            masks = [step.copies.of(given)[:, record.past : end]]
        elif len(given) == record.rows and given.shape[1] >= record.fed and step.model.has_only_states:
            masks = [step.copies.of(given)[:, -record.fed :]]
        elif step.model.library.has_standard_arguments:
            return None
    elif given is not None:
        outer = (*(call.arguments.get("attention_mask") for call in step.calls), before_4d)
        masks = [
            step.copies.of(mask)[:, record.past :]
            for mask in outer
            if isinstance(mask, Tensor) and mask.shape == (record.rows, end)
        ]
    elif isinstance(before_4d, Tensor) and before_4d.shape == (record.rows, end):
        masks = [step.copies.of(before_4d)[:, record.past :]]  # the request's, which never reached the model
    elif step.model.library.has_standard_arguments:
        return None
    # Elsewhere a mask of that name may be added to the scores, or mark what is hidden.
    if masks and (
        step.model.library.has_standard_arguments or not (masks[0].is_floating_point() or masks[0].dtype == torch.bool)
    ):
        padding: Padding = np.array(masks[0].tolist()).reshape(record.rows, record.fed) == 0
        return padding
    if group is not None and record.fed == 1:
        return padding_before_start(record, group, history.last_step)
    return None if group is None else padding_by_attention(record, group)


def add_embeddings(step: Step, record: StepRecord, embeddings: Tensor, computed: bool) -> None:
    rows = local(step.copies.of(embeddings)).reshape(record.rows * record.fed, -1)
    likely = None if (ids := ids_beside(step)) is None else step.copies.of(ids).flatten()
    tokens = step.embedded_tokens or step.model.table.tokens_of(rows, likely).tolist()
    record.ids = [tokens[row * record.fed : (row + 1) * record.fed] for row in range(record.rows)]
    rows = rows.to("cpu", torch.float32)
    values, norms = rows.numpy(), torch.linalg.vector_norm(rows, dim=1).numpy()
    record.details.embeddings, given_ids = [], [None] * len(tokens) if likely is None else likely.tolist()
    for place, key in enumerate(format_digests(digest_sums(rows))):
        record.details.embeddings.append(
            FedEmbedding(
                *divmod(place, record.fed), digest=key, norm=norms[place], computed=computed, token=given_ids[place]
            )
        )
        if tokens[place] == NO_TOKEN:
            record.new_embeddings[key] = values[place].tobytes()


def add_tokens(step: Step, history: History, record: StepRecord, given_embeddings: bool) -> None:
    ids = None if step.ids is None else step.copies.of(step.ids)
    if step.is_reshaped:
        if ids is not None and ids.dim() == 2 and ids.shape[1] == record.fed and len(ids) % record.rows == 0:
            record.ids = ids.reshape(record.rows, -1, record.fed).transpose(1, 2).tolist()  # a row for each codebook
        elif ids is not None and ids.dim() == 3 and ids.shape[::2] == (record.rows, record.fed):
            record.ids = ids.transpose(1, 2).tolist()
        else:
            history.adds_positions = True
            step.remarks.add(
                "the model ran different positions than it was given, so genscope does not know what each one holds"
            )
    elif step.embeddings is not None:
        add_embeddings(step, record, step.embeddings, computed=not given_embeddings)
    elif ids is not None and ids.dim() <= 3 and ids.numel():
        record.ids = (ids if ids.dim() == 3 else ids.reshape(record.rows, record.fed)).long().tolist()
    if history.adds_positions:
        for each in step.inputs.records:
            each.path = "outer_attention_mask" if each.path == "attention_mask" else each.path


def add_origins(record: StepRecord, padding: Padding | None) -> None:
    letters: list[list[str]] = [[] for _ in range(record.rows)]
    for sequence in record.details.sequences:
        letters[sequence.row] += ["?" if sequence.past or not record.ids else "p"] * sequence.fed
    for fed in record.details.embeddings:
        if record.ids[fed.row][fed.index] == NO_TOKEN or not (fed.computed or record.past):
            letters[fed.row][fed.index] = "e"
    for row, index in () if padding is None else np.argwhere(padding).tolist():
        letters[row][index] = "_"
    record.origins = ["".join(row) for row in letters]


def name_choices(record: StepRecord, spans: list[Span], history: History, earlier: list[Sequence]) -> None:
    """A hand-written loop does not show its choices, but what it feeds next does. `earlier` are the last step's."""
    prompts, history.last_prompts = history.last_prompts, []
    if len(spans) != record.rows or not record.ids:
        return
    for span, ids, letters in zip(spans, record.ids, record.origins, strict=True):
        sequence = span.sequence
        assert sequence is not None
        if span.fed == 1 and span.parent is not None and letters == "?":
            # A prompt that is fed token by token is often likely too, so there only the best token counts.
            likely = span.parent.likely if sequence.has_prompt else span.parent.likely[:1]
            sequence.is_generating = ids[0] in likely or (sequence.has_prompt and sequence.is_generating)
            record.origins[span.row] = "g" if sequence.is_generating else "?"
        elif span.fed > 1:
            sequence.has_prompt, sequence.is_generating = True, False
        if span.past == 0 and len(prompts) == len(earlier) == record.rows and span.fed > 1:
            # Without a cache it feeds all again, or as much as the context holds, and one token more.
            before, known = prompts[span.row]
            if ids != before and ids[:-1] in (before, before[1:]) and NO_TOKEN not in ids[-2:]:
                record.origins[span.row], sequence.request = known[1 - span.fed :] + "g", earlier[span.row].request
    if not any(span.past for span in spans):
        history.last_prompts = list(zip(record.ids, record.origins, strict=True))
