"""Chooses a token as genscope's engine does: by the seed, the row and the token's ordinal alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..base.errors import InputError


@dataclass(frozen=True)
class TokenLimits:
    min_p: float | None = None
    no_repeat_ngram_size: int = 0
    min_new_tokens: int = 0
    min_length: int = 0
    bad_words_ids: list[list[int]] = field(default_factory=list)
    suppress_tokens: list[int] = field(default_factory=list)
    begin_suppress_tokens: list[int] = field(default_factory=list)

    def ruled_out(self, tokens: list[int], length: int, produced: int, eos_ids: Sequence[int]) -> list[int]:
        """`length` counts embedding rows and padding too, and `produced` the tokens since the last input."""
        size = self.no_repeat_ngram_size
        phrases = [tokens[at : at + size] for at in range(len(tokens) - size + 1)] if size else []
        phrases += [
            each
            for each in self.bad_words_ids
            if (each[0] not in eos_ids if len(each) == 1 else len(each) <= len(tokens))
        ]
        banned = [each[-1] for each in phrases if tokens[len(tokens) - len(each) + 1 :] == each[:-1]]
        banned += eos_ids if produced < self.min_new_tokens or length < self.min_length else []
        return banned + self.suppress_tokens + ([] if produced else self.begin_suppress_tokens)


@dataclass(frozen=True)
class Sampling:
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float | None = None
    seed: int = 0
    limits: TokenLimits = field(default_factory=TokenLimits)

    @property
    def is_greedy(self) -> bool:
        return self.temperature == 0 or (self.temperature, self.top_k, self.top_p) == (None, None, None)

    def settings(self) -> dict[str, str]:
        given = {each.name: getattr(self, each.name) for each in fields(self) if each.name not in ("seed", "limits")}
        limits = {name: str(value) for name, value in vars(self.limits).items() if value}
        return {name: f"{value:g}" for name, value in given.items() if value is not None} | limits


@dataclass(frozen=True)
class RunOptions:
    cache: str = "dynamic"
    max_cache_len: int | None = None
    prefill_chunk: int | None = None
    max_new_tokens: int = 100
    ignore_eos: bool = False
    max_length: int | None = None
    sampling: Sampling = field(default_factory=Sampling)

    @staticmethod
    def of(given: dict[str, Any]) -> "RunOptions":
        chosen = given.pop("sampling", {})
        sampling = Sampling(limits=TokenLimits(**chosen.pop("limits", {})), **chosen)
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


def processed(logits: Tensor, sampling: Sampling, earlier: list[int], banned: list[int]) -> Tensor:
    """The scores of one row, with -inf for the tokens that are ruled out."""
    scores = logits.float().clone()
    if penalty := sampling.repetition_penalty:
        seen = scores[earlier]
        scores[earlier] = torch.where(seen < 0, seen * penalty, seen / penalty)
    scores[[each for each in banned if 0 <= each < len(scores)]] = -math.inf
    if sampling.is_greedy or not scores.max().isfinite():
        return scores
    scores /= sampling.temperature or 1
    ranked, order = scores.sort(descending=True, stable=True)
    if sampling.top_k:
        ranked[ranked < ranked[min(sampling.top_k, len(ranked)) - 1]] = -math.inf
    if sampling.top_p is not None and sampling.top_p < 1:
        ranked[1:][ranked.double().softmax(0).cumsum(0)[:-1] >= sampling.top_p] = -math.inf
    if sampling.limits.min_p:
        ranked[ranked < ranked[0] + math.log(sampling.limits.min_p)] = -math.inf
    return scores.scatter(0, order, ranked)


def draw(scores: Tensor, sampling: Sampling, row: int, ordinal: int) -> int:
    if sampling.is_greedy or not scores.max().isfinite():
        return int(scores.argmax())
    chances = scores.double().softmax(0).numpy()
    return int(np.random.default_rng([sampling.seed % (1 << 64), row, ordinal]).choice(len(chances), p=chances))
