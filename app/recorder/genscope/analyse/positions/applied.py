"""Sets the positions that a step applied beside those that it was given."""

from typing import Any

import numpy as np

from ...capture.attention.call import AttentionCall
from ...capture.attention.projections import LEARNED_FROM, Capture
from ...capture.model import anatomy
from ...capture.model.model import Model
from ...capture.step.evidence import Step
from ...capture.tensors import Floats, Integers, Padding, by_position, on_host
from ...records.rows import StepRecord
from ..keys import KeyGroup
from .rotation import UNKNOWN, Rotation, RotationLearner
from .tables import position_tables, rows_added


def told_slots(step: Step) -> list[int]:
    """Where the caller said to write."""
    if step.model.library.has_standard_arguments:
        # A recurrent model's are only a flag.
        given = None if step.positions.slots is None or step.model.has_only_states else step.positions.slots
        return [] if given is None else step.copies.of(given).flatten().tolist()
    if step.positions.start is not None:
        return list(range(step.positions.start, step.positions.start + step.fed))
    slots: Any = step.arguments.get("input_pos")
    return step.copies.of(slots).flatten().tolist() if hasattr(slots, "numel") and slots.numel() == step.fed else []


def given_positions(step: Step, has_failed: bool) -> list[Any]:
    model = step.model
    given = step.positions.ids
    if given is not None and 1 <= given.dim() <= 3 and (given.numel() or has_failed):
        # A hand-written model may take one number for the start, or a whole table.
        must_fit = (
            (model.library.has_standard_arguments or has_failed)
            and model.info.positions != "none"
            and not step.is_reshaped
        )
        if given.shape[-1] == step.fed or must_fit:
            return step.copies.of(given).tolist()
    is_named = "start_pos" in step.arguments or "input_pos" in step.arguments
    return (
        list(range(step.positions.start, step.positions.start + step.fed))
        if step.positions.start is not None and is_named
        else []
    )


def plain_positions(given: list[Any], rows: int, fed: int) -> Integers:
    """[rows, fed]. An image's patches have one on each axis, and no one number stands for them."""
    axes = np.array(given, np.int64, ndmin=3)
    if axes.shape[2] != fed or axes.shape[1] not in (1, rows):
        return np.full((rows, fed), UNKNOWN)
    plain = axes[0] if len(axes) == 1 else np.where((axes == axes[0]).all(0), axes[0], UNKNOWN)
    return plain if len(plain) == rows else plain.repeat(rows, 0)


class AppliedPositions:
    """Reads the positions of one model's steps, and remembers how that model applies them."""

    def __init__(self, model: Model) -> None:
        self._learner = RotationLearner()
        self._rotation: Rotation | None = None
        self._query_changes = 0
        self._may_add_table = model.probes.wants_hidden
        self._table_misses = 0  # steps in a row whose positions were in no table
        self._were_read = False  # the positions that the last step applied
        self._have_differed = False  # the positions applied from those given

    def _of_queries(self, capture: Capture, attended: AttentionCall, likely: Integers) -> Integers | None:
        """[rows, fed]. None while it is not known how the model turns its queries."""
        if attended.query is None:
            return None
        query = on_host(attended.query)
        if self._rotation is None:
            capture.probe.tries += 1
            learned = self._learner.learn(capture.outputs(), query[0, -LEARNED_FROM:])
            capture.probe.source, self._rotation = learned or (None, None)
        channels = capture.channels()
        if self._rotation is None or channels is None or channels.shape != query.shape:
            return None
        projected = on_host(channels)
        found = np.stack([self._rotation.positions(*row) for row in zip(projected, query, likely, strict=True)])
        return None if (found == UNKNOWN).all() and not self._have_differed else found

    def _of_keys(self, capture: Capture, keys: Floats, of_queries: Integers) -> Integers | None:
        """The same for the step's own keys, [rows, fed, width], which should be turned as their queries are."""
        if self._rotation is None:
            return None
        if capture.probe.source is None:
            capture.probe.tries += 1
            last = slice(-LEARNED_FROM, None)
            capture.probe.source = self._rotation.find_keys(capture.outputs(), keys[0, last], of_queries[0, last])
        if (channels := capture.channels()) is None:
            return None
        return np.stack(
            [self._rotation.positions(*row) for row in zip(on_host(channels), keys, of_queries, strict=True)]
        )

    def _applied(self, step: Step, likely: Integers) -> Integers | None:
        """By the rotation of a query, or by the row of a table that was added to the embedding."""
        model, probes = step.model, step.model.probes
        for index in probes.of_query:
            visit = step.visits.get(index)
            if visit is not None and visit.query is not None and visit.attended is not None:
                found = self._of_queries(visit.query, visit.attended, likely)
                if found is not None:
                    return found
        hidden = (
            None
            if step.positions.first_hidden is None
            else by_position(step.positions.first_hidden, step.rows, step.fed)
        )
        if hidden is None or step.ids is None or step.ids.numel() != step.rows * step.fed:
            return None
        embedded, stack = model.table.rows_of(step.ids.reshape(step.rows, step.fed)), step.calls[-1].module
        if embedded is None or embedded.shape != hidden.shape:
            return None
        tables = position_tables(stack, anatomy.outside_layers(stack, model.layers), model.table)
        found = rows_added(tables, embedded, hidden)
        if found is not None and model.info.positions == "learned":
            model.revise_positions("")  # its first rows may be kept for other uses
        self._table_misses = 0 if found is not None else self._table_misses + 1
        return found

    def add_key_positions(self, step: Step, record: StepRecord, groups: list[KeyGroup], of_queries: Integers) -> None:
        for index in step.model.probes.of_key:
            visit, group = step.visits.get(index), next((each for each in groups if index in each.layers), None)
            if (
                visit is None
                or visit.key is None
                or visit.attended is None
                or visit.attended.key is None
                or group is None
            ):
                continue
            own = np.stack(group.own)
            if own.min() >= 0:
                keys = np.take_along_axis(on_host(visit.attended.key), own[..., None], 1)
                found = self._of_keys(visit.key, keys, of_queries)
                if found is not None and found.min() >= 0 and ((found != of_queries) & (of_queries >= 0)).any():
                    record.details.key_positions = found.tolist()

    def add_positions(self, step: Step, record: StepRecord, padding: Padding | None) -> Integers:
        """Gives [rows, fed]: the position that counts for each place, or UNKNOWN."""
        model = step.model
        if self._query_changes != model.probes.query_changes:
            self._query_changes = model.probes.query_changes
            self._learner = RotationLearner()
            self._rotation = None
        record.positions = given_positions(step, record.details.error is not None)
        given = plain_positions(record.positions, record.rows, record.fed)
        likely = given if record.positions else np.tile(record.past + np.arange(record.fed), (record.rows, 1))
        applied = self._applied(step, likely)
        model.probes.wants_hidden = self._may_add_table and self._rotation is None and self._table_misses < 2
        were_read, self._were_read = self._were_read, applied is not None
        if applied is None and self._have_differed:
            applied = np.full_like(given, UNKNOWN)
        if applied is None:
            attends = any("attention" in kinds for kinds in model.kinds)
            if model.has_only_states and not attends and not record.positions and not model.info.positions:
                model.revise_positions("none")
            return given
        if record.positions:
            counts = (given != UNKNOWN) if padding is None else (given != UNKNOWN) & ~padding
            # A row of which some positions fit nowhere is turned in a way that was not learned.
            is_read = ~((applied == UNKNOWN) & counts).any(1, keepdims=True)
            if not self._have_differed and ((applied != given) & counts & is_read).any():
                self._have_differed = True
                # The model may have added an offset all along, to positions that were only known as given.
                applied = applied if were_read else np.where(np.arange(record.fed) == 0, UNKNOWN, applied)
            if not self._have_differed:
                return given
        else:
            record.positions = np.maximum(applied, 0).tolist()
            if (applied != UNKNOWN).all():
                return applied
        record.details.applied_positions = applied.tolist()
        return applied
