"""Cross-attention: which positions of an encoder's output each query saw, and whether its keys are that output's."""

from collections import OrderedDict

from ...capture.step.cross import CrossVisit, Encodings, remember
from ...capture.tensors import Floats, on_host
from ...records.rows import StepRecord
from ...records.schema import CrossRead, MaskRecord, StaleKeys
from ..keys import are_close


class CrossKeys:
    """The source that each row of keys was first seen with."""

    def __init__(self) -> None:
        self._origins: OrderedDict[int, tuple[Floats, list[int]]] = OrderedDict()
        self._unnumbered: list[list[int]] = []

    def stale_in(self, visit: CrossVisit) -> list[StaleKeys]:
        samples, found = visit.attended.samples, []
        if samples is None or visit.source is None or len(samples) != len(visit.source):
            return []
        for row, (keys, source) in enumerate(zip(on_host(samples), visit.source, strict=True)):
            first, step = remember(self._origins, hash((visit.layer, keys.tobytes())), (source, []))
            if first is source:
                self._unnumbered.append(step)
            elif keys.any() and (first.shape != source.shape or not are_close(first.flatten(), source.flatten())):
                found.append(StaleKeys(row, next(iter(step), None)))
        return found

    def note_number(self, number: int) -> None:
        while self._unnumbered:
            self._unnumbered.pop().append(number)


def add_cross(record: StepRecord, visits: list[CrossVisit], keys: CrossKeys, encodings: Encodings) -> None:
    reads: list[CrossRead] = []
    for visit in visits:
        seen = visit.attended.visible
        if seen.queries != record.fed or seen.rows not in (1, record.rows):
            continue
        mask = MaskRecord("cross_attention", seen.rows, seen.queries, seen.keys, runs=seen.runs)
        stale = keys.stale_in(visit)
        known = next((each for each in reads if (each.mask, each.stale) == (mask, stale)), None)
        if known is None:
            reads.append(known := CrossRead([], mask, stale))
        known.layers.append(visit.layer)
    source = next((visit.source for visit in visits if visit.source is not None), None)
    record.details.cross = reads
    record.details.sources = () if source is None else [encodings.of(row) for row in source]
