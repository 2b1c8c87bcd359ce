"""A step's records of its layers and their masks."""

from ...capture.attention.masks import runs_of
from ...capture.step.evidence import Step
from ...capture.step.visit import LayerVisit
from ...capture.tensors import Floats
from ...records.rows import PlacedFloats, StepRecord
from ...records.schema import FULL_ATTENTION, RECURRENT, LayerRecord, MaskRecord, ShardRecord
from ..sequences.compiled import NOT_WATCHED


def mask_as_given(step: Step, record: StepRecord, visit: LayerVisit) -> MaskRecord | None:
    """Where the keys could not be told apart, a library's cache is taken to hold them in order."""
    layer = step.model.info.layers[visit.index]
    if visit.attended is None:
        seen = visit.entering if layer.mask == RECURRENT else None
        return None if seen is None else MaskRecord(RECURRENT, seen.rows, 1, seen.keys, runs=seen.runs)
    is_in_order = step.model.library.has_explicit_cache or record.details.error is not None
    if len(record.details.sequences) > step.rows or not is_in_order:
        return None
    seen, end = visit.attended.visible, record.past + step.fed
    # A layer that borrows another's keys does not show how many it has, but its mask was made for them.
    keys = visit.key_count or (seen.keys if layer.mask != FULL_ATTENTION else end)
    first = 0 if visit.shard.kv is not None and visit.shard.kv.kind != "ring" else max(end - keys, 0)
    return MaskRecord(
        layer.mask or FULL_ATTENTION,
        seen.rows,
        seen.queries,
        seen.keys,
        runs=seen.runs,
        implied=seen.implied,
        first_key=first,
    )


def add_summaries(record: StepRecord, layers: list[LayerRecord], summaries: Floats) -> None:
    record.floats = summaries[..., :4].tobytes() + summaries[..., 4].tobytes()
    count, shape, wide = record.rows * record.fed, (record.rows, record.fed), (record.rows, record.fed, 4)
    for place, (layer, bad) in enumerate(zip(layers, summaries[..., 5].sum((1, 2)).tolist(), strict=True)):
        layer.projection, layer.non_finite = PlacedFloats(4 * place * count, wide), int(bad)
        layer.norm = PlacedFloats((4 * len(layers) + place) * count, shape)


def add_layers(step: Step, record: StepRecord, masks: dict[int, MaskRecord]) -> dict[int, LayerRecord]:
    """`masks` are those of the layers whose keys were told apart."""
    details, written, layers = record.details, runs_of(record.slots), {}
    for index, visit in step.visits.items():
        layers[index] = layer = LayerRecord(index, shards=[visit.shard])
        if (kv := visit.shard.kv) is not None and kv.length_after != kv.length_before:
            is_told = kv.kind == "static" and step.positions.slots is not None
            kv.written = written if is_told else [sorted((kv.length_before, kv.length_after))]
        if (mask := masks.get(index) or mask_as_given(step, record, visit)) is not None:
            if mask not in details.masks:
                details.masks.append(mask)
            layer.mask = details.masks.index(mask)
    details.layers = list(layers.values())
    return layers


def add_unwatched_layers(step: Step, record: StepRecord) -> None:
    """A layer without a mask or a state leaves the rules that need them unchecked."""
    record.details.layers = [
        LayerRecord(index, shards=[ShardRecord(home or "")]) for index, home in enumerate(step.model.homes)
    ]
    step.remarks.add(NOT_WATCHED)


def remark_on_layers(step: Step) -> None:
    model = step.model
    if not step.visits:
        step.remarks.add("none of the model's layers was seen to run; name them with record(..., layers=...)")
    for index in () if model.library.has_known_layers else step.visits:
        if not model.info.layers[index].mask and not model.is_pointwise[index]:
            step.remarks.add(
                "genscope saw no attention and no state in some layers, so it did not check how they mix positions"
            )


def sees_ahead(record: StepRecord) -> bool:
    """Whether some real query sees a later key."""
    for mask in record.details.masks if record.fed > 1 else ():
        for sequence in record.details.sequences if mask.kind != RECURRENT and mask.queries == record.fed else ():
            first = (sequence.row if mask.rows == record.rows else 0) * mask.queries + sequence.begin
            lines = zip(
                mask.runs[first : first + sequence.fed], record.origins[sequence.row][sequence.begin :], strict=False
            )
            for end, (runs, origin) in enumerate(lines, sequence.past + 1 - mask.first_key):
                if runs and runs[-1][1] > end and origin != "_":
                    return True
    return False
