"""Sorts a step's attention layers into those that read alike, and finds the step's own keys in each."""

import functools

import numpy as np
import torch
from torch import nn

from ...capture.attention.call import CHANNELS, AttentionCall, samples_of
from ...capture.attention.masks import VisibleKeys
from ...capture.attention.projections import Capture
from ...capture.step.evidence import Step
from ...capture.step.visit import LayerVisit
from ...capture.tensors import Floats, on_host
from ...records.schema import FULL_ATTENTION
from ..keys import KeyGroup, find_own, find_values
from ..sequences.history import History


def is_readable(attended: AttentionCall, rows: int, fed: int) -> bool:
    has_keys = attended.unsampled is not None or (attended.samples is not None and len(attended.samples) == rows)
    return has_keys and attended.visible.queries == fed and attended.visible.rows in (1, rows)


def samples_in(calls: list[AttentionCall], rows: int) -> Floats:
    samples = np.empty((len(calls), rows, calls[0].visible.keys, 2 * CHANNELS), np.float32)
    taken = {line: call.samples for line, call in enumerate(calls) if call.samples is not None}
    waiting = {line: call.unsampled for line, call in enumerate(calls) if call.unsampled is not None}
    if taken:
        is_spread = len({each.device for each in taken.values()}) > 1
        samples[list(taken)] = on_host(torch.stack([each.cpu() if is_spread else each for each in taken.values()]))
    if waiting:
        samples[list(waiting)] = samples_of(list(waiting.values()))
    for call in calls:
        call.unsampled = None
    return samples


def own_values(capture: Capture, attended: AttentionCall) -> Floats | None:
    """[rows, fed, CHANNELS]: the step's own, as its projection gave them."""
    if capture.probe.source is None and attended.samples is not None:
        capture.probe.tries += 1
        runs = attended.visible.of(0, attended.queries - 1)
        values = on_host(attended.samples[0, :, CHANNELS:])
        capture.probe.source = find_values(capture.outputs(), values, attended.value_width, runs[-1][1] if runs else 0)
    channels = capture.channels()
    return None if channels is None else on_host(channels)


def projected_values(step: Step, visits: list[LayerVisit]) -> tuple[int, Floats] | None:
    """Of the deepest of these layers that is probed, with its place among them. A group without one gets one."""
    probes = step.model.probes
    for line, visit in reversed(list(enumerate(visits))):
        if visit.values is not None and visit.attended is not None:
            values = own_values(visit.values, visit.attended)
            if values is not None:
                return line, values
    if visits[-1].index not in probes.of_values and visits[-1].attention is not None:
        probes.watch_values(visits[-1].index, step.model.layers[visits[-1].index])
    return None


def has_zero_keys(layer: nn.Module, count: int) -> bool:
    """As a learned memory has before it is trained, or a sink that a setting adds."""
    has_sink = any("zero" in name and value is True for part in layer.modules() for name, value in vars(part).items())
    memories = [each for each in layer.parameters() if each.dim() > 2 and count in each.shape[-3:-1]]
    return (count == 1 and has_sink) or any(not each.any() for each in memories)


def group_of(step: Step, history: History, visits: list[LayerVisit], told: list[int]) -> KeyGroup | None:
    calls = [visit.attended for visit in visits if visit.attended is not None]
    group = KeyGroup([visit.index for visit in visits], calls[0].visible, samples_in(calls, step.rows))
    if step.cache.view is None:
        group.own_zeros = functools.partial(has_zero_keys, step.model.layers[visits[-1].index])
    probe, count, deepest = projected_values(step, visits), visits[-1].key_count or 0, group.layers[-1]
    # It may attend to keys of its own making, after those that a growing cache gave back, which end with the step's.
    kv = visits[-1].shard.kv
    has_more = step.fed <= count < group.visible.keys and kv is not None and kv.kind != "static"
    last = history.last_keys.get(deepest)
    history.last_keys[deepest] = group.samples[-1].copy()
    for row in range(step.rows):
        earlier = last[row] if last is not None and len(last) == step.rows else None
        is_known = functools.partial(history.holds, deepest)
        own = np.arange(count - step.fed, count) if has_more else find_own(group, row, told, probe, earlier, is_known)
        if own is None:
            return None
        group.own.append(own)
    return group


def key_groups(step: Step, history: History, told: list[int]) -> list[KeyGroup]:
    """The one that sees furthest comes first. `told` are the slots that the caller said to write."""
    masks: list[VisibleKeys] = []
    alike: list[list[LayerVisit]] = []
    for visit in step.visits.values():
        if (attended := visit.attended) is not None and is_readable(attended, step.rows, step.fed):
            if attended.visible not in masks:
                masks.append(attended.visible)
                alike.append([])
            alike[masks.index(attended.visible)].append(visit)

    def reach(group: KeyGroup) -> tuple[bool, int, int]:
        seen = sum(end - begin for begin, end in group.visible.of(0, step.fed - 1))
        return step.model.info.layers[group.layers[-1]].mask == FULL_ATTENTION, seen, group.layers[-1]

    return sorted(filter(None, [group_of(step, history, visits, told) for visits in alike]), key=reach, reverse=True)
