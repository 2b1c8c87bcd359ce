"""Asks a GPU, as a step ends, for all that its record will be made of."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from ..attention.call import AttentionCall, sample_of
from ..attention.masks import AwaitedKeys
from ..readback import later, set_later
from ..tensors import local
from .evidence import Step


def ids_beside(step: Step) -> Tensor | None:
    """Those that a step's embeddings were probably made from."""
    given = [call.ids for call in reversed(step.calls) if call.ids is not None]
    return next((ids for ids in given if ids.shape == (step.rows, step.fed)), None)


def send_samples(step: Step) -> None:
    """Those that are alike go in one copy."""
    alike: dict[Any, list[tuple[AttentionCall, Tensor]]] = defaultdict(list)
    own = [visit.attended for visit in step.visits.values() if visit.attended is not None]
    for call in own + [each.attended for each in step.crossings]:
        samples = call.samples if call.unsampled is None else sample_of(*call.unsampled)
        if samples is not None and samples.is_cuda:
            alike[samples.device, samples.shape].append((call, samples))
            call.samples = call.unsampled = None
    for pairs in alike.values():

        def receive(stacked: Tensor, calls: tuple[AttentionCall, ...] = tuple(call for call, _ in pairs)) -> None:
            for call, samples in zip(calls, stacked, strict=True):
                call.samples = samples

        later(receive, torch.stack([samples for _, samples in pairs]))


def send_embeddings(step: Step) -> None:
    if step.embeddings is not None and step.embeddings.is_cuda and step.rows * step.fed and not step.is_reshaped:
        step.copies.ask(step.embeddings)
        rows, ids = local(step.embeddings).reshape(step.rows * step.fed, -1), ids_beside(step)
        tokens = step.model.table.tokens_of(rows, None if ids is None else ids.flatten())
        later(lambda found: setattr(step, "embedded_tokens", found.tolist()), tokens)


def send_projections(step: Step) -> None:
    for visit in step.visits.values():
        if visit.attended is not None:
            set_later(visit.attended, "query", visit.attended.query)
            set_later(visit.attended, "key", visit.attended.key)
        for capture in filter(None, (visit.values, visit.query, visit.key)):
            capture.send()


def gather(step: Step) -> None:
    for send in (send_embeddings, send_projections, send_samples):
        with step.remarks:
            send(step)
    with step.remarks:
        step.outputs.send()
        step.added.send()


def drop_lost(step: Step) -> None:
    """After a GPU has failed, a layer whose mask never arrived is one whose attention was not seen."""
    for visit in step.visits.values():
        if visit.attended is not None and isinstance(visit.attended.visible, AwaitedKeys):
            visit.attended = None
    step.crossings = [each for each in step.crossings if not isinstance(each.attended.visible, AwaitedKeys)]
