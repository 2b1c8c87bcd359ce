"""Which keys each query of an attention layer saw."""

import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .taps import Arguments
from .tensors import local

Runs = list[list[int]]

MASK_NAMES = ("attention_mask", "attn_mask", "causal_mask", "mask")
HIDDEN_BELOW = -9000  # older models hide a key with -10000, which bfloat16 rounds to -9984


@dataclass
class Sight:
    rows: int
    queries: int
    keys: int
    runs: list[Runs]  # for each row and query
    implied: str = ""


def sight_of(visible: Tensor, implied: str = "") -> Sight:
    """From booleans [rows, queries, keys]."""
    rows, queries, keys = visible.shape
    padded = nn.functional.pad(visible.reshape(rows * queries, keys), (1, 1))
    edges = (padded[:, 1:] != padded[:, :-1]).nonzero().tolist()
    runs: list[Runs] = [[] for _ in range(rows * queries)]
    for (query, begin), (_, end) in zip(edges[::2], edges[1::2], strict=True):
        runs[query].append([begin, end])
    return Sight(rows, queries, keys, runs, implied)


def visible_in(mask: Tensor, fed: int, is_added: bool = False) -> Tensor:
    """Booleans [rows, queries, keys]. A key counts as seen if any head sees it."""
    mask = local(mask)
    visible = mask if mask.dtype == torch.bool and not is_added else ~(mask.float() <= HIDDEN_BELOW)
    visible = visible.reshape((1,) * (4 - visible.dim()) + visible.shape).any(1)
    return visible.expand(-1, fed, -1) if visible.shape[1] == 1 else visible


def sight_without_mask(fed: int, keys: int, is_causal: bool) -> Sight:
    if is_causal:
        runs = [[[0, min(query + 1, keys)]] for query in range(fed)]
        return Sight(1, fed, keys, runs, "no mask; is_causal aligned the queries to the top left")
    return Sight(1, fed, keys, [[[0, keys]] for _ in range(fed)], "no mask; each query saw every key")


def flash_sight(arguments: Arguments, fed: int, keys: int, window: int | None, is_causal: bool) -> Sight:
    """Flash attention takes a padding mask at most, and finds packed sequences from their positions."""
    padding, positions = arguments.get("attention_mask"), arguments.get("position_ids")
    slots = torch.arange(keys, device="cpu")
    distances = (slots[keys - fed :, None] - slots)[None]  # [1, fed, keys]
    visible = distances >= (0 if is_causal else -keys)
    if window is not None:
        visible = visible & (distances.abs() < window)
    starts = arguments.get("cu_seq_lens_q")
    if isinstance(padding, Tensor):
        given = padding.cpu().bool()[:, -keys:]
        visible = visible & nn.functional.pad(given, (0, keys - given.shape[1]))[:, None]
    elif keys == fed and (isinstance(starts, Tensor) or (isinstance(positions, Tensor) and positions.numel() == fed)):
        if isinstance(starts, Tensor):
            sequences = torch.bucketize(slots, starts.cpu(), right=True)
        else:
            flat = arguments["position_ids"].cpu().flatten()
            sequences = (flat == flat.min()).cumsum(0)
        visible = visible & (sequences[:, None] == sequences)
    return sight_of(visible, "no mask; flash attention aligned the queries to the bottom right")


class MaskReader:
    """Reads the masks of one step. Most layers share one, which is read once."""

    def __init__(self) -> None:
        self._recent: list[tuple[Any, Any, Sight]] = []  # with the tensor, so that its address is not used again

    def _recall(self, key: Any) -> Sight | None:
        for known, _, sight in self._recent:
            if known == key:
                return sight
        return None

    def _keep(self, key: Any, mask: Any, sight: Sight) -> Sight:
        self._recent = [(key, mask, sight), *self._recent[:3]]
        return sight

    def of_sdpa(self, mask: Tensor | None, fed: int, keys: int, is_causal: bool) -> Sight:
        key = (keys, is_causal, mask if mask is None else (local(mask).data_ptr(), mask.shape, mask.stride()))
        if (known := self._recall(key)) is not None:
            return known
        if mask is None:
            return self._keep(key, mask, sight_without_mask(fed, keys, is_causal))
        visible = visible_in(mask, fed)
        if visible.shape[2] == 1:
            visible = visible.expand(-1, -1, keys)
        return self._keep(key, mask, sight_of(visible.tril() if is_causal else visible))

    def of_module(
        self, module: nn.Module, arguments: Arguments, fed: int, keys: int, window: int | None
    ) -> Sight | None:
        """For attention that did not call SDPA. None where what it did with its mask cannot be known."""
        mask: Any = next((arguments[name] for name in MASK_NAMES if arguments.get(name) is not None), None)
        implementation = str(getattr(getattr(module, "config", None), "_attn_implementation", ""))
        triangle = module._buffers.get("bias")  # older models keep their causal mask to themselves
        if triangle is not None and (triangle.dim() != 4 or triangle.shape[-1] < keys):
            triangle = None
        key = (id(mask), keys, window, triangle is None)
        if (known := self._recall(key)) is not None:
            return known
        if "flash" in implementation and (mask is None or mask.dim() == 2):
            return self._keep(key, mask, flash_sight(arguments, fed, keys, window, vars(module).get("is_causal", True)))
        if hasattr(mask, "mask_mod"):
            from torch.nn.attention.flex_attention import create_mask

            rows, _, queries, width = mask.shape
            dense = create_mask(mask.mask_mod, rows, 1, queries, width, device=mask.kv_indices.device)
            return self._keep(key, mask, sight_of(visible_in(dense, fed)))

        is_added = hasattr(sys.modules.get(type(module).__module__), "eager_attention_forward")
        if mask is None and triangle is None and is_added and implementation == "eager":
            return self._keep(key, mask, sight_without_mask(fed, keys, is_causal=False))
        visible = None
        # Where a mask is not known to be added, True may mean seen or hidden.
        is_clear = isinstance(mask, Tensor) and mask.dim() == 4 and (is_added or mask.is_floating_point())
        if is_clear and (mask.shape[2] > 1 or fed == 1 or triangle is not None):
            visible = visible_in(mask, fed, is_added)
        if triangle is not None and (mask is None or visible is not None):
            own = triangle[:, 0, max(keys - fed, 0) : keys, :keys].bool()
            if visible is None:
                return self._keep(key, mask, sight_of(own, "no mask; the layer used its own triangle"))
            if visible[..., :keys].shape[1:] == own.shape[1:]:  # a wider mask is cut to size
                visible = visible[..., :keys] & own
        return None if visible is None else self._keep(key, mask, sight_of(visible))
