"""Sets the positions that a step applied beside those that it was given."""

from typing import Any

import numpy as np

from ..records.rows import StepRecord
from . import anatomy
from .keys import KeyGroup
from .origins import Padding
from .positions import plain_positions, position_tables, rows_added
from .rotation import UNKNOWN
from .step import Step
from .tensors import Integers, by_position, on_host


def told_slots(step: Step) -> list[int]:
    """Where the caller said to write."""
    if step.model.library.is_regular:
        # A recurrent model's are only a flag.
        given = None if step.cache_positions is None or step.model.has_only_states else step.cache_positions
        return [] if given is None else step.copies.of(given).flatten().tolist()
    if step.start is not None:
        return list(range(step.start, step.start + step.fed))
    slots: Any = step.arguments.get("input_pos")
    return step.copies.of(slots).flatten().tolist() if hasattr(slots, "numel") and slots.numel() == step.fed else []


def given_positions(step: Step, has_failed: bool) -> list[Any]:
    model = step.model
    given = step.positions
    if given is not None and 1 <= given.dim() <= 3 and (given.numel() or has_failed):
        # A hand-written model may take one number for the start, or a whole table.
        must_fit = (model.library.is_regular or has_failed) and model.info.positions != "none" and not step.is_reshaped
        if given.shape[-1] == step.fed or must_fit:
            return step.copies.of(given).tolist()
    is_named = "start_pos" in step.arguments or "input_pos" in step.arguments
    return list(range(step.start, step.start + step.fed)) if step.start is not None and is_named else []


def applied_positions(step: Step, likely: Integers) -> Integers | None:
    """By the rotation of a query, or by the row of a table that was added to the embedding."""
    model, probes = step.model, step.model.probes
    for index in probes.of_query:
        visit = step.visits.get(index)
        if visit is not None and visit.query is not None and visit.attended is not None:
            found = probes.positions(visit.query, visit.attended, likely)
            if found is not None:
                return found
    hidden = None if step.first_hidden is None else by_position(step.first_hidden, step.rows, step.fed)
    if hidden is None or step.ids is None or step.ids.numel() != step.rows * step.fed:
        return None
    embedded, stack = model.table.rows_of(step.ids.reshape(step.rows, step.fed)), step.calls[-1].module
    if embedded is None or embedded.shape != hidden.shape:
        return None
    tables = position_tables(stack, anatomy.outside_layers(stack, model.layers), model.table)
    found = rows_added(tables, embedded, hidden)
    if found is not None and model.info.positions == "learned":
        model.info.positions, model.record.is_written = "", False  # its first rows may be kept for other uses
    probes.table_misses = 0 if found is not None else probes.table_misses + 1
    return found


def add_key_positions(step: Step, record: StepRecord, groups: list[KeyGroup], of_queries: Integers) -> None:
    for index in step.model.probes.of_key:
        visit, group = step.visits.get(index), next((each for each in groups if index in each.layers), None)
        if visit is None or visit.key is None or visit.attended is None or visit.attended.key is None or group is None:
            continue
        own = np.stack(group.own)
        if own.min() >= 0:
            keys = np.take_along_axis(on_host(visit.attended.key), own[..., None], 1)
            found = step.model.probes.key_positions(visit.key, keys, of_queries)
            if found is not None and found.min() >= 0 and ((found != of_queries) & (of_queries >= 0)).any():
                record.details.key_positions = found.tolist()


def add_positions(step: Step, record: StepRecord, padding: Padding | None) -> Integers:
    """Gives [rows, fed]: the position that counts for each place, or UNKNOWN."""
    model, probes = step.model, step.model.probes
    record.positions = given_positions(step, record.details.error is not None)
    given = plain_positions(record.positions, record.rows, record.fed)
    likely = given if record.positions else np.tile(record.past + np.arange(record.fed), (record.rows, 1))
    applied = applied_positions(step, likely)
    were_read, probes.were_read = probes.were_read, applied is not None
    if applied is None and probes.have_differed:
        applied = np.full_like(given, UNKNOWN)
    if applied is None:
        attends = any("attention" in kinds for kinds in model.kinds)
        if model.has_only_states and not attends and not record.positions and not model.info.positions:
            model.info.positions, model.record.is_written = "none", False
        return given
    if record.positions:
        counts = (given != UNKNOWN) if padding is None else (given != UNKNOWN) & ~padding
        # A row of which some positions fit nowhere is turned in a way that was not learned.
        is_read = ~((applied == UNKNOWN) & counts).any(1, keepdims=True)
        if not probes.have_differed and ((applied != given) & counts & is_read).any():
            probes.have_differed = True
            # The model may have added an offset all along, to positions that were only known as given.
            applied = applied if were_read else np.where(np.arange(record.fed) == 0, UNKNOWN, applied)
        if not probes.have_differed:
            return given
    else:
        record.positions = np.maximum(applied, 0).tolist()
        if (applied != UNKNOWN).all():
            return applied
    record.details.applied_positions = applied.tolist()
    return applied
