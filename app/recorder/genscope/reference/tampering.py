"""Ways to put a suspected fault into a reference pass. Each changes only the copy of the model that runs it."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..capture.attention.kernels import SDPA_NAMES
from ..capture.attention.masks import HIDDEN_BELOW
from ..capture.model import anatomy
from ..capture.taps.modes import Mode
from ..capture.tensors import hashes

Proceed = Callable[[], Any]


class Tampering:
    """This one does nothing."""

    was_applied = False
    needs_all_logits = False

    def prepare(self, stack: nn.Module, layers: list[nn.Module]) -> None:
        pass

    def around_layer(self, index: int, places: list[int], proceed: Proceed) -> Any:
        """`places` are where the sequence's positions lie in the pass."""
        return proceed()

    def around_model(self, root: nn.Module, proceed: Proceed) -> Any:
        return proceed()


def chunked_parts(stack: nn.Module) -> list[nn.Module]:
    return [
        part for part in stack.modules() if anatomy.is_recurrent(part) and type(vars(part).get("chunk_size")) is int
    ]


class OwnChunks(Tampering):
    """The plain pass scans in chunks of twice the size."""

    def prepare(self, stack: nn.Module, layers: list[nn.Module]) -> None:
        for part in chunked_parts(stack):
            vars(part)["chunk_size"] //= 2
            self.was_applied = True


class RoundingNoise(Tampering):
    """Moves a quarter of the first layer's input by one step of its type, so that everything after rounds anew."""

    def __init__(self, step: float) -> None:
        self._step = step

    def prepare(self, stack: nn.Module, layers: list[nn.Module]) -> None:
        def nudged(value: Any) -> Any:
            if self.was_applied or not isinstance(value, Tensor) or not value.is_floating_point():
                return value
            self.was_applied = True
            bits = hashes(0, value.shape[-1], value.device) >> 16 & 7
            return (value.float() * (1 + self._step * ((bits == 0).float() - (bits == 1).float()))).to(value.dtype)

        change_arguments(layers[0], nudged)


def change_arguments(module: nn.Module, change: Callable[[Any], Any]) -> None:
    def hook(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return tuple(map(change, args)), {name: change(value) for name, value in kwargs.items()}

    module._forward_pre_hooks[-2], module._forward_pre_hooks_with_kwargs = (
        hook,
        {**module._forward_pre_hooks_with_kwargs, -2: True},
    )


class OtherPositions(Tampering):
    def __init__(self, positions: list[int]) -> None:
        """Of the sequence's last positions. A negative one is left as it is."""
        self._positions = positions

    def prepare(self, stack: nn.Module, layers: list[nn.Module]) -> None:
        def replaced(given: Any) -> Any:
            count = len(self._positions)
            if not isinstance(given, Tensor) or given.is_floating_point() or not given.dim() or given.shape[-1] < count:
                return given
            ours, self.was_applied = given.new_tensor(self._positions), True
            return torch.cat([given[..., :-count], torch.where(ours < 0, given[..., -count:], ours)], -1)

        for name, part in anatomy.parts_of(stack):
            if anatomy.is_rotary(part) or anatomy.is_position_table(name, part):
                change_arguments(part, replaced)


class NoState(Tampering):
    """The recurrent layers start anew at the last `fed` positions."""

    def __init__(self, layers: list[int], fed: int) -> None:
        self._layers, self._fed = layers, fed

    def prepare(self, stack: nn.Module, layers: list[nn.Module]) -> None:
        for layer in (layers[index] for index in self._layers):
            # In a hybrid layer, the attention beside it keeps its past.
            for part in [mixer for kind, _, mixer in anatomy.mixers(layer) if kind == "recurrent"] or [layer]:
                vars(part)["forward"] = functools.partial(self._in_two_parts, part.forward)

    def _in_two_parts(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        length = next(each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)).shape[1]

        def run(places: slice) -> Any:
            def cut(value: Any) -> Any:
                # A hand-written layer fills the cache that it is handed, even in a whole pass.
                value = copy.deepcopy(value) if type(value) in (list, dict) else value
                return value[:, places] if isinstance(value, Tensor) and value.shape[1:2] == (length,) else value

            return forward(*map(cut, args), **{name: cut(value) for name, value in kwargs.items()})

        first, second = run(slice(-self._fed)), run(slice(-self._fed, None))
        self.was_applied = True
        return (
            torch.cat([first, second], 1)
            if isinstance(first, Tensor)
            else (torch.cat([first[0], second[0]], 1), *second[1:])
        )


class NoWindow(Tampering, Mode):
    """The convolutions see zeros before the last `fed` positions."""

    def __init__(self, fed: int) -> None:
        Mode.__init__(self)
        self._fed, self._past = fed, 0

    def around_layer(self, index: int, places: list[int], proceed: Proceed) -> Any:
        self._past = len(places) - self._fed
        return self.around(proceed) if places[-1] + 1 == len(places) else proceed()

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        whole = func(*args, **kwargs or {})
        if not self.is_on or getattr(func, "__name__", "") != "conv1d" or not args:
            return whole
        alone, self.was_applied = args[0].clone(), True
        alone[..., : -self._fed] = 0
        return torch.cat([whole[..., : self._past], func(alone, *args[1:], **kwargs or {})[..., self._past :]], -1)


class OtherKeys(Tampering, Mode):
    def __init__(self, seen: dict[int, Tensor]) -> None:
        """By layer, booleans [queries, length] for the last queries."""
        Mode.__init__(self)
        self._seen = seen
        self._lines: Tensor | None = None

    def around_layer(self, index: int, places: list[int], proceed: Proceed) -> Any:
        self._lines = self._seen.get(index)
        return self.around(proceed) if self._lines is not None and places[-1] + 1 == len(places) else proceed()

    def _changed(self, scores: Tensor) -> Tensor:
        assert self._lines is not None
        lines, scores, self._lines, self.was_applied = self._lines.to(scores.device), scores.clone(), None, True
        lines = nn.functional.pad(lines, (0, scores.shape[-1] - lines.shape[1]))  # a buffer's spare slots
        last = scores[..., -len(lines) :, :]
        last.copy_(last.masked_fill(last <= HIDDEN_BELOW, 0).masked_fill(~lines, torch.finfo(scores.dtype).min))
        return scores

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "") if self.is_on and self._lines is not None else "", kwargs or {}
        length = 0 if self._lines is None else self._lines.shape[1]
        if name == "softmax" and args and args[0].shape[-2:-1] == (length,) and args[0].shape[-1] >= length:
            return func(self._changed(args[0]), *args[1:], **kwargs)
        if name != "scaled_dot_product_attention":
            return func(*args, **kwargs)
        given = dict(zip(SDPA_NAMES, args, strict=False)) | kwargs
        query, mask, keys = given["query"], given.get("attn_mask"), given["key"].shape[-2]
        if not query.shape[-2] == length <= keys:
            return func(*args, **kwargs)
        if mask is None:
            mask = torch.ones(length, keys, dtype=torch.bool, device=query.device)
            mask = mask.tril() if given.get("is_causal") else mask
        added = query.new_zeros(mask.shape).masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else mask
        return func(**given | {"attn_mask": self._changed(added), "is_causal": False})
