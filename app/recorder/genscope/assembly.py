"""Turns what a step was seen to do into its record."""

import time
from typing import Any

import torch
from torch import Tensor

from .anatomy import bidirectional_setting
from .caches import KeySample, cache_among, whole_digests
from .inputs import embeddings_among
from .lineage import Contents, Descent, Lineage
from .masks import Runs, Sight
from .model_info import FULL, RECURRENT
from .origins import add_origins, add_tokens
from .session import describe_error
from .step import LayerVisit, Step
from .tensors import local, top_k
from .writer import NO_TOKEN, Info, StepRecord, bytes_of


def past_by_attention(step: Step) -> int | None:
    """For a cache that cannot be read. A mask may hide the unused end of a buffer."""
    visit = next((visit for visit in step.visits.values() if visit.sight is not None), None)
    if visit is None or visit.sight is None:
        return None
    keys = visit.key_count or visit.sight.keys
    if keys > step.fed and not visit.sight.implied and visit.sight.keys == keys:
        keys = max((runs[-1][1] for runs in visit.sight.runs if runs), default=keys)
    return max(keys - step.fed, 0)


def follow_cache(step: Step, lineage: Lineage, failed: bool) -> Descent | None:
    states = {index: visit.shard.get("state", {}) for index, visit in step.visits.items()}
    found = Contents(step.rows, None, step.keys_before, {i: s["before"] for i, s in states.items() if "before" in s})
    left = Contents(step.rows, None, None, {index: s["after"] for index, s in states.items() if "after" in s})
    if step.view is not None:
        left.keys = step.view.sample()
        if step.past or left.keys is not None or not any(states.values()):
            found.length = step.past if step.past or step.visits or not step.model.has_only_states else None
        elif step.lacks_state:
            found.length = 0
    else:
        found.length = past_by_attention(step)
        if found.length is None and cache_among(step.arguments) is None:
            found.length = 0 if step.model.takes_use_cache or step.cache is not None else None
        if step.cache is None and not found.length and (step.model.takes_use_cache or found.length is None):
            return None
        if step.cache is not None:
            step.remarks.add(f"the cache, a {type(step.cache).__name__}, could not be read")
        if step.whole_state and found.length in (None, 0):
            found.states, left.states = step.whole_state, whole_digests(step.cache, step.rows)
        if (keys := step.attended_keys) is not None and found.length is not None:
            found.keys = KeySample(keys.layer, 0, keys.values[:, : found.length])
            left.keys = KeySample(keys.layer, 0, keys.values[:, : found.length + step.fed])
    mask = step.arguments.get("attention_mask")
    guess = mask.shape[1] - step.fed if isinstance(mask, Tensor) and mask.dim() == 2 else 1
    descent = lineage.follow(step.cache, found, max(guess, 1))
    step.remarks.add(descent.remark)
    if not failed:
        left.length = descent.past + step.fed
        descent.track.left = left
    return descent


def runs_of(slots: list[int]) -> Runs:
    runs: Runs = []
    for slot in slots:
        if runs and runs[-1][1] == slot:
            runs[-1][1] += 1
        elif slot >= 0:
            runs.append([slot, slot + 1])
    return runs


def add_positions(step: Step, record: StepRecord) -> None:
    if not step.is_reshaped:
        step.meet_positions(step.arguments.get("position_ids", step.arguments.get("input_pos")))
    if step.cache_positions is not None and not step.model.has_only_states:  # Mamba's are only a flag
        record.slots = step.cache_positions.flatten().tolist()
    elif record.cache is not None:
        record.slots = list(range(record.past, record.past + record.fed))
    positions = step.positions
    if positions is None or not 1 <= positions.dim() <= 3 or not positions.numel():
        return
    if positions.shape[-1] == step.fed or not (step.model.info["positions"] == "none" or step.is_reshaped):
        record.positions = positions.tolist()


def mask_record(step: Step, visit: LayerVisit, past: int) -> tuple[Sight, str, int] | None:
    layer = step.model.info["layers"][visit.index]
    if visit.sight is None:
        is_its_own = visit.recurrent_sight is not None and layer["mask"] == RECURRENT
        return (visit.recurrent_sight, RECURRENT, 0) if visit.recurrent_sight and is_its_own else None
    # A layer that borrows another's keys does not show how many it has, but its mask was made for them.
    keys = visit.key_count or (visit.sight.keys if layer["mask"] != FULL else past + step.fed)
    dropped = visit.shard.get("kv", {}).get("kind") not in ("dynamic", "static")
    return visit.sight, layer["mask"] or FULL, max(past + step.fed - keys, 0) if dropped else 0


def add_layers(step: Step, record: StepRecord) -> None:
    indices, summaries = step.summarize_layers()
    record.floats = bytes_of(summaries[..., :4]) + bytes_of(summaries[..., 4])
    count = record.rows * record.fed
    outputs = {
        index: {
            "projection": {"at": 4 * place * count, "shape": (record.rows, record.fed, 4)},
            "norm": {"at": (4 * len(indices) + place) * count, "shape": (record.rows, record.fed)},
            "non_finite": int(bad),
        }
        for place, (index, bad) in enumerate(zip(indices, summaries[..., 5].sum((1, 2)).tolist(), strict=True))
    }
    masks: list[tuple[Sight, str, int]] = []
    written = runs_of(record.slots)
    for index, visit in step.visits.items():
        layer: Info = {"layer": index, "shards": [visit.shard], **outputs.get(index, {})}
        if (kv := visit.shard.get("kv")) is not None and kv["length_after"] != kv["length_before"]:
            is_told = kv["kind"] == "static" and step.cache_positions is not None
            kv["written"] = written if is_told else [sorted((kv["length_before"], kv["length_after"]))]
        if (mask := mask_record(step, visit, record.past)) is not None:
            if mask not in masks:
                masks.append(mask)
            layer["mask"] = masks.index(mask)
        record.details["layers"].append(layer)
    record.details["masks"] = [vars(sight) | {"kind": kind, "first_key": first} for sight, kind, first in masks]


def reason_to_see_ahead(step: Step, record: StepRecord) -> str:
    """Empty unless some query does see a later key, and the model is built for that."""
    if record.fed == 1 or not any(
        runs and mask["first_key"] + runs[-1][1] > record.past + query % mask["queries"] + 1
        for mask in record.details["masks"]
        if mask["kind"] != RECURRENT
        for query, runs in enumerate(mask["runs"])
    ):
        return ""
    if name := bidirectional_setting(step.model.config):
        return f"the config sets {name}"
    if step.is_reshaped:
        return "the model added positions of its own"
    mask = step.arguments.get("attention_mask")
    for call in step.calls[:-1]:
        for name in ("token_type_ids", "mm_token_type_ids"):
            if call.arguments.get(name) is not None and step.arguments.get(name) is None:
                return f"{name} mark an image or a prefix"
        is_whole = isinstance(mask, dict) or getattr(mask, "ndim", 0) == 4
        is_stock = type(call.module).__module__.startswith("transformers.")
        if is_whole and is_stock and call.arguments.get("attention_mask") is not mask:
            return f"{type(call.module).__name__} built the mask"
    return ""


def add_logits(record: StepRecord, logits: Tensor, kept: Any) -> None:
    """`logits` are [rows, positions, vocabulary], of the last positions unless `kept` lists others."""
    index = int(kept[-1]) % record.fed if isinstance(kept, Tensor) and kept.dim() == 1 else record.fed - 1
    record.logits["top"] = local(logits)[:, -1].clone()
    for outcome in record.details["rows"]:
        outcome["choice_index"] = index


def rank_logits(record: StepRecord) -> None:
    """Before and after the processors in one go, which takes little longer than either."""
    waiting, record.logits = record.logits, {}
    raw, processed = waiting.get("top"), waiting.get("processed")
    if raw is None or processed is None or (raw.shape, raw.device) != (processed.shape, processed.device):
        tops = {name: top_k(logits) for name, logits in waiting.items()}
    elif processed is raw:
        tops = dict.fromkeys(waiting, top_k(raw))
    else:
        both = top_k(torch.cat([raw, processed]))
        tops = {"top": both[: len(raw)], "processed": both[len(raw) :]}
    for name, ranked in tops.items():
        for outcome, top in zip(record.details["rows"], ranked, strict=True):
            outcome[name] = top


def assemble(
    step: Step, lineage: Lineage, error: BaseException | None, entry: Any, before_4d: Tensor | None
) -> tuple[StepRecord, Descent | None]:
    """`entry` is the outermost call of all, which may be one of `generate`."""
    rows, fed = step.rows, step.fed
    details: Info = {"rows": [{} for _ in range(rows)], "layers": [], "masks": [], "inputs": step.inputs.records}
    details.update(transfers=step.transfers, remarks=step.remarks.notes)
    record = StepRecord(0, rows, fed, ["?" * fed] * rows, [NO_TOKEN] * rows, details)
    record.seconds = time.perf_counter() - step.started
    if error is not None:
        details["error"] = {"message": describe_error(error), "layer": step.visit and step.visit.index}
    descent = None
    with step.remarks:
        descent = follow_cache(step, lineage, failed=error is not None)
    if descent is not None:
        record.cache, record.past = descent.track.number, descent.past
        for row, parent in enumerate(descent.parents if descent.source is descent.track else ()):
            if parent != row:
                details["rows"][row]["parent"] = parent
    with step.remarks:
        add_positions(step, record)
    with step.remarks:
        add_layers(step, record)
    with step.remarks:
        add_tokens(step, record, given_embeddings=embeddings_among(entry.arguments) is not None)
    with step.remarks:
        add_origins(step, record, before_4d)
    with step.remarks:
        details["sees_ahead"] = reason_to_see_ahead(step, record)
    return record, descent
