"""Calls one of its models a step at a time, with a cache that the model has chosen itself."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...base.errors import InputError, attempt, describe_error
from ...capture.model import anatomy
from ...capture.model.inputs import hidden_among, is_cache_name
from ...capture.taps.methods import Arguments
from ..driver import Feed, Parts, Unwatched
from . import edits


class ArgumentsCaptured(BaseException):
    """Ends a call once its arguments have been seen."""

    def __init__(self, arguments: Arguments) -> None:
        self.arguments = arguments


def arguments_of(module: nn.Module, work: Callable[[], Any]) -> Arguments:
    """Those with which `work` first calls the module. The call is not made."""

    def stop(_: nn.Module, args: tuple[Any, ...], kwargs: Arguments) -> None:
        raise ArgumentsCaptured({**{f"args[{index}]": each for index, each in enumerate(args)}, **kwargs})

    with module.register_forward_pre_hook(stop, with_kwargs=True, prepend=True):
        try:
            work()
        except ArgumentsCaptured as seen:
            return seen.arguments
    raise LookupError(f"{type(module).__name__} was never called")


def first_position(parts: Parts) -> int:
    """A table of positions that has a row for padding counts from the next one, as RoBERTa's does."""
    outside = anatomy.outside_layers(parts.stack, parts.layers)
    pads = [vars(part)["padding_idx"] for name, part in outside if anatomy.is_position_table(name, part)]
    return next((pad + 1 for pad in pads if pad is not None), 0)


class TransformersDriver:
    def __init__(self, parts: Parts, has_only_states: bool, unwatched: Unwatched) -> None:
        self._parts, self._has_only_states, self._unwatched = parts, has_only_states, unwatched
        self._takes = anatomy.parameters(parts.root)
        self._cache_name = next(filter(is_cache_name, self._takes), "")
        self.has_cache = bool(self._cache_name) and hasattr(parts.root, "generate")
        self._cache: Any = None
        self._uses_cache = False
        self._given: set[str] = set(self._takes)  # the arguments that `generate` passes
        self._first_slots: Tensor | None = None
        self._first_position = first_position(parts)

    def start(self, rows: int, kind: str, capacity: int) -> None:
        """`generate` knows which cache a model needs in this release, so it is run up to its first call."""
        self._cache, self._uses_cache = None, self.has_cache and kind != "none"
        if not self._uses_cache:
            return
        root: Any = self._parts.root
        ids = torch.ones(rows, 1, dtype=torch.int64, device=self._parts.device)
        settings: Arguments = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "use_cache": True}
        settings |= {"cache_implementation": "static"} if kind == "static" else {}
        generate = functools.partial(
            root.generate,
            input_ids=ids,
            attention_mask=ids,
            max_new_tokens=capacity,
            **settings,
        )
        try:
            given = self._unwatched(lambda: arguments_of(root, generate))
        except Exception as error:
            raise InputError(type(root).__name__, f"it cannot make a {kind} cache: {describe_error(error)}") from None
        self._cache = given.get(self._cache_name)
        self._given = {name for name, value in given.items() if value is not None}
        # Mamba once told a prefill by a cache position as long as its convolution.
        slots = given.get("cache_position")
        self._first_slots = slots if slots is not None and len(slots) != ids.shape[1] else None

    def _first_hidden(self, **tokens: Tensor) -> Tensor | None:
        given = arguments_of(self._parts.layers[0], lambda: self._parts.root(**self._plain(), **tokens))
        return hidden_among(given)

    @functools.cached_property
    def _scale(self) -> float:
        """Some models multiply their tokens' embeddings, and not the rows that they are given."""
        assert self._parts.table is not None
        ids = torch.arange(3, 7, device=self._parts.device)[None]
        rows = self._parts.table(ids)
        by_id, once, never = (
            attempt(functools.partial(self._first_hidden, **each))
            for each in ({"input_ids": ids}, {"inputs_embeds": rows.clone()}, {"inputs_embeds": rows * 0})
        )
        if by_id is None or once is None or never is None or torch.equal(by_id, once):
            return 1
        return float((by_id - never).float().norm() / (once - never).float().norm())

    def embed(self, ids: Tensor) -> Tensor:
        table = self._parts.table
        if table is None or "inputs_embeds" not in self._takes:
            raise InputError(
                type(self._parts.root).__name__, "it takes no inputs_embeds, so it cannot be fed embedding rows"
            )
        rows: Tensor = self._unwatched(lambda: table(ids.to(self._parts.device)) * self._scale)
        return rows

    def _plain(self) -> Arguments:
        usual = {"use_cache": False, "logits_to_keep": 1, "num_logits_to_keep": 1}
        return {name: value for name, value in usual.items() if name in self._takes}

    def call_alone(self, ids: Tensor) -> Any:
        return self._parts.root(input_ids=ids.to(self._parts.device), **self._plain())

    def _arguments(self, feed: Feed) -> Arguments:
        fed, device = feed.ids.shape[1], self._parts.device
        arguments = self._plain()
        if feed.embeddings:
            arguments["inputs_embeds"] = feed.with_rows(self.embed(feed.ids))
        else:
            arguments["input_ids"] = feed.ids.to(device)
        # A model without attention has no use for the past's padding, and some take it for that of the step.
        if not self._has_only_states or not feed.mask[:, -fed:].all():
            arguments["attention_mask"] = feed.mask[:, -fed if self._has_only_states else 0 :].to(device)
        if "position_ids" in self._given:
            positions = (feed.mask.cumsum(1) - 1).clamp(min=0)[:, -fed:]
            arguments["position_ids"] = (positions + self._first_position).to(device)
        if self._uses_cache:
            arguments |= {self._cache_name: self._cache, "use_cache": True}
            if self._first_slots is not None and not feed.past:
                arguments["cache_position"] = self._first_slots
            elif "cache_position" in self._given:
                arguments["cache_position"] = torch.arange(feed.past, feed.past + fed, device=device)
        return arguments

    def call(self, feed: Feed) -> Any:
        arguments = self._arguments(feed)
        with contextlib.ExitStack() as undo:
            for edit in feed.edits:
                edits.apply(edit, edits.PendingStep(self._parts, feed, arguments, undo))
            output = self._parts.root(**arguments)
        if self._uses_cache and (cache := getattr(output, self._cache_name, None)) is not None:
            self._cache = cache
        return output
