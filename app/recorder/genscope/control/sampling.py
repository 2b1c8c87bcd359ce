"""Chooses a token as genscope's engine does: by the seed, the row and the token's ordinal alone."""

import math
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError


@dataclass(frozen=True)
class Sampling:
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float | None = None
    seed: int = 0

    @property
    def is_greedy(self) -> bool:
        return self.temperature == 0 or (self.temperature, self.top_k, self.top_p) == (None, None, None)

    def settings(self) -> dict[str, str]:
        given = {each.name: getattr(self, each.name) for each in fields(self) if each.name != "seed"}
        return {name: f"{value:g}" for name, value in given.items() if value is not None}


@dataclass(frozen=True)
class RunOptions:
    cache: str = "dynamic"
    max_cache_len: int | None = None
    prefill_chunk: int | None = None
    max_new_tokens: int = 100
    ignore_eos: bool = False
    sampling: Sampling = field(default_factory=Sampling)

    @staticmethod
    def of(given: dict[str, Any]) -> "RunOptions":
        sampling = Sampling(**given.pop("sampling", {}))
        options = RunOptions(**given, sampling=sampling)
        for name, is_met, expected in (
            ("the kind of cache", options.cache in ("dynamic", "static", "none"), "dynamic, static or none"),
            ("the limit of new tokens", options.max_new_tokens >= 1, "1 or more"),
            ("the prefill chunk", options.prefill_chunk is None or options.prefill_chunk >= 1, "1 or more"),
            ("the static cache's length", options.max_cache_len is None or options.max_cache_len >= 2, "2 or more"),
            ("the temperature", 0 <= (sampling.temperature or 0) < math.inf, "0 or more"),
            ("top-k", (sampling.top_k or 0) >= 0, "0 (no limit) or more"),
            ("top-p", 0 <= (sampling.top_p or 0) <= 1, "a number from 0 to 1"),
            (
                "the repetition penalty",
                sampling.repetition_penalty is None or sampling.repetition_penalty > 0,
                "over 0",
            ),
        ):
            if not is_met:
                raise InputError(name, f"expected {expected}")
        return options


def processed(logits: Tensor, sampling: Sampling, earlier: list[int]) -> Tensor:
    """The scores of one row, with -inf for the tokens that are ruled out."""
    scores = logits.float().clone()
    if penalty := sampling.repetition_penalty:
        seen = scores[earlier]
        scores[earlier] = torch.where(seen < 0, seen * penalty, seen / penalty)
    if sampling.is_greedy or not scores.max().isfinite():
        return scores
    scores /= sampling.temperature or 1
    ranked, order = scores.sort(descending=True, stable=True)
    if sampling.top_k:
        ranked[ranked < ranked[min(sampling.top_k, len(ranked)) - 1]] = -math.inf
    if sampling.top_p is not None and sampling.top_p < 1:
        ranked[1:][ranked.double().softmax(0).cumsum(0)[:-1] >= sampling.top_p] = -math.inf
    return scores.scatter(0, order, ranked)


def draw(scores: Tensor, sampling: Sampling, row: int, ordinal: int) -> int:
    if sampling.is_greedy or not scores.max().isfinite():
        return int(scores.argmax())
    chances = scores.double().softmax(0).numpy()
    return int(np.random.default_rng([sampling.seed % (1 << 64), row, ordinal]).choice(len(chances), p=chances))
