"""What a step fed at each position: a token, an embedding row or padding."""

import torch
from torch import Tensor

from .inputs import ids_among
from .model_info import RECURRENT
from .step import Step
from .tensors import digest_sums, format_digests, local
from .writer import NO_TOKEN, StepRecord


def unseen_positions(record: StepRecord) -> list[list[bool]]:
    """Where the caller built the whole mask, padding is what no query sees."""
    mask = next((mask for mask in record.details["masks"] if mask["kind"] != RECURRENT), None)
    if mask is None or mask["queries"] != record.fed or mask["rows"] not in (1, record.rows):
        return []
    first = record.past - mask["first_key"]
    unseen = []
    for row in range(mask["rows"]):
        reach = [0] * (record.fed + 1)
        for runs in mask["runs"][row * record.fed : (row + 1) * record.fed]:
            for begin, end in runs:
                reach[min(max(begin - first, 0), record.fed)] += 1
                reach[min(max(end - first, 0), record.fed)] -= 1
        unseen.append((torch.tensor(reach[:-1], device="cpu").cumsum(0) == 0).tolist())
    # A step that sees nothing of itself has a wrong mask, and is not all padding.
    return [] if all(map(all, unseen)) else unseen * (record.rows // mask["rows"])


def padding_of(step: Step, record: StepRecord, before_4d: Tensor | None) -> list[list[bool]]:
    given = step.arguments.get("attention_mask")
    if given is None:
        return []
    end = record.past + record.fed
    if isinstance(given, Tensor) and given.dim() == 2 and not step.model.adds_positions:
        if len(given) == record.rows and given.shape[1] >= end:
            return (given[:, record.past : end] == 0).tolist()
        fits = len(given) == record.rows and given.shape[1] >= record.fed and step.model.has_only_states
        return (given[:, -record.fed :] == 0).tolist() if fits else []
    for mask in (*(call.arguments.get("attention_mask") for call in step.calls), before_4d):
        if isinstance(mask, Tensor) and mask.shape == (record.rows, end):
            return (mask[:, record.past :] == 0).tolist()
    return unseen_positions(record)


def add_embeddings(step: Step, record: StepRecord, embeddings: Tensor, computed: bool) -> None:
    rows = local(embeddings).reshape(record.rows * record.fed, -1)
    given = (ids_among(call.arguments) for call in reversed(step.calls))
    likely = next((ids.flatten() for ids in given if ids is not None and ids.shape == (record.rows, record.fed)), None)
    tokens = step.model.table.identify(rows, likely)
    record.ids = [tokens[row * record.fed : (row + 1) * record.fed] for row in range(record.rows)]
    rows = rows.to("cpu", torch.float32, copy=True)
    norms = torch.linalg.vector_norm(rows, dim=1)
    record.details["embeddings"] = fed = []
    for place, key in enumerate(format_digests(digest_sums(rows))):
        row, index = divmod(place, record.fed)
        fed.append({"row": row, "index": index, "digest": key, "norm": norms[place], "computed": computed})
        if tokens[place] == NO_TOKEN:
            record.new_embeddings[key] = rows[place]


def add_tokens(step: Step, record: StepRecord, given_embeddings: bool) -> None:
    ids = step.ids
    if step.is_reshaped:
        if ids is not None and ids.dim() == 2 and ids.shape[1] == record.fed and len(ids) % record.rows == 0:
            record.ids = ids.reshape(record.rows, -1, record.fed).transpose(1, 2).tolist()  # a row for each codebook
        elif ids is not None and ids.dim() == 3 and ids.shape[::2] == (record.rows, record.fed):
            record.ids = ids.transpose(1, 2).tolist()
        else:
            step.model.adds_positions = True
            step.remarks.add("the model ran other positions than it was given, so what each holds is not known")
    elif step.embeddings is not None:
        add_embeddings(step, record, step.embeddings, computed=not given_embeddings)
    elif ids is not None and ids.dim() <= 3 and ids.numel():
        record.ids = (ids if ids.dim() == 3 else ids.reshape(record.rows, record.fed)).long().tolist()
    if step.model.adds_positions:
        for each in step.inputs.records:
            each["path"] = "outer_attention_mask" if each["path"] == "attention_mask" else each["path"]


def add_origins(step: Step, record: StepRecord, before_4d: Tensor | None) -> None:
    token = "?" if record.past or not record.ids else "p"
    letters = [[token] * record.fed for _ in range(record.rows)]
    for fed in record.details.get("embeddings", ()):
        is_injected = record.ids[fed["row"]][fed["index"]] == NO_TOKEN
        if is_injected or not (fed["computed"] or record.past):
            letters[fed["row"]][fed["index"]] = "e"
    for row, hidden in enumerate(padding_of(step, record, before_4d)):
        letters[row] = ["_" if is_padding else letter for letter, is_padding in zip(letters[row], hidden, strict=True)]
    record.origins = ["".join(row) for row in letters]
