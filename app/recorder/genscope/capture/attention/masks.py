"""Which of the keys that attention was handed each query could see."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...records.schema import Runs
from ..readback import later, sync
from ..tensors import local

HIDDEN_BELOW = -9000  # older models hide a key with -10000, which bfloat16 rounds to -9984
LOWEST_SCORE = -1e8  # the next usual mask is -1e9
MOST_CELLS = 1 << 22  # of a mask, read at once
BOTTOM_RIGHT = "No mask was passed, so flash attention aligned the queries to the bottom right."

T = TypeVar("T")


@dataclass
class VisibleKeys:
    rows: int
    queries: int
    keys: int
    runs: Sequence[Runs]  # for each row and query
    implied: str = ""

    def of(self, row: int, query: int) -> Runs:
        return self.runs[(row if self.rows > 1 else 0) * self.queries + query]

    def rewrite(self, change: Callable[[Sequence[Runs]], list[Runs]]) -> None:
        self.runs = change(self.runs)


class AwaitedKeys(VisibleKeys):
    """Its runs are on their way from a GPU, and reading them waits. Once they are there it is a plain `VisibleKeys`."""

    def __init__(self, lines: Tensor) -> None:
        self.rows, self.queries, self.keys = lines.shape
        self._changes: list[Callable[[Sequence[Runs]], list[Runs]]] = []
        later(self._arrive, lines)

    def _arrive(self, lines: Tensor) -> None:
        self.runs = runs_in(lines.flatten(0, 1).numpy())
        for change in self._changes:
            self.runs = change(self.runs)
        self.__class__ = VisibleKeys  # type: ignore[assignment]

    def rewrite(self, change: Callable[[Sequence[Runs]], list[Runs]]) -> None:
        self._changes.append(change)

    def __getattr__(self, name: str) -> Any:
        if name == "runs":
            sync()
        return object.__getattribute__(self, name)


def runs_in(lines: NDArray[np.bool_]) -> list[Runs]:
    """For each line of [lines, width]."""
    count, width = lines.shape
    padded = np.zeros((count, width + 2), bool)
    padded[:, 1:-1] = lines
    edges = np.flatnonzero(padded[:, 1:] != padded[:, :-1]).tolist()
    runs: list[Runs] = [[] for _ in range(count)]
    for begin, end in zip(edges[::2], edges[1::2], strict=True):
        line, first = divmod(begin, width + 1)
        runs[line].append([first, first + end - begin])
    return runs


def runs_of(indices: list[int]) -> Runs:
    """Negative ones are left out."""
    runs: list[list[int]] = []
    for index in indices:
        if runs and runs[-1][1] == index:
            runs[-1][1] += 1
        elif index >= 0:
            runs.append([index, index + 1])
    return runs


def holds(runs: Runs, index: int) -> bool:
    for begin, end in runs:  # noqa: SIM110 (it runs for each position of a prompt)
        if begin <= index < end:
            return True
    return False


def within(runs: Runs, low: int, high: int) -> Runs:
    return [[max(begin, low), min(end, high)] for begin, end in runs if max(begin, low) < min(end, high)]


def read_in_slices(rows: int, queries: int, keys: int, heads: int, read: Callable[[int, int], Tensor]) -> VisibleKeys:
    """`read` gives booleans [rows, end - begin, keys] for some queries, so that no whole mask is ever made."""
    by_row: list[list[Runs]] = [[] for _ in range(rows)]
    count = max(MOST_CELLS // max(rows * keys * heads, 1), 1)
    for begin in range(0, queries, count):
        part = read(begin, min(begin + count, queries))
        if part.is_cuda and part.shape == (rows, queries, keys):
            return AwaitedKeys(part)
        lines = part.cpu().numpy()
        for row, runs in enumerate(by_row):
            runs += runs_in(lines[row])
    return VisibleKeys(rows, queries, keys, [each for runs in by_row for each in runs])


def read_mask(mask: Tensor, fed: int, is_added: bool = False, has_scores: bool = False) -> VisibleKeys:
    """Of one that broadcasts to [rows, heads, queries, keys]. A key counts as seen if any head sees it."""
    mask = local(mask)
    mask = mask.reshape((1,) * (4 - mask.dim()) + mask.shape) if mask.dim() < 4 else mask.flatten(1, -3)

    def read(begin: int, end: int) -> Tensor:
        part = mask[:, :, begin:end]
        if has_scores:
            # All of a query's scores may lie far below zero, as Pythia's do, without a mask.
            most = part.amax(-1, keepdim=True).float()
            is_sunk = (most < 1.25 * HIDDEN_BELOW) & (most > max(torch.finfo(part.dtype).min / 2, LOWEST_SCORE))
            part = torch.where(is_sunk, part - most, part)
        is_plain = part.dtype == torch.bool and not is_added
        return (part if is_plain else ~(part.float() <= HIDDEN_BELOW)).any(1)

    rows, heads, queries, keys = mask.shape
    visible = read_in_slices(rows, queries, keys, heads, read)
    if queries == 1 and fed != 1:
        visible.queries = fed
        visible.rewrite(lambda lines: [runs for runs in lines for _ in range(fed)])
    return visible


def without_mask(fed: int, keys: int, is_causal: bool) -> VisibleKeys:
    if is_causal:
        runs = [[[0, min(query + 1, keys)]] for query in range(fed)]
        return VisibleKeys(1, fed, keys, runs, "No mask was passed, so is_causal aligned the queries to the top left.")
    return VisibleKeys(
        1, fed, keys, [[[0, keys]] for _ in range(fed)], "No mask was passed, so each query attends to all keys."
    )


class Reach(NamedTuple):
    """How many keys a query sees on either side of its own, or all of them for a negative number."""

    left: int = -1
    right: int = 0

    def runs(self, queries: int, keys: int) -> list[Runs]:
        """For each query, of which the last has the last key, as flash attention aligns them."""
        left, right = (keys + queries if each < 0 else each for each in self)
        return [within([[0, keys]], own - left, own + right + 1) for own in range(keys - queries, keys)]


def from_bottom_right(fed: int, keys: int, reach: Reach) -> VisibleKeys:
    return VisibleKeys(1, fed, keys, reach.runs(fed, keys), BOTTOM_RIGHT)


def read_flex(mask_mod: Any, score_mod: Any, rows: int, queries: int, keys: int, device: torch.device) -> VisibleKeys:
    """Of the first head."""
    from torch.nn.attention.flex_attention import create_mask

    def read(begin: int, end: int) -> Tensor:
        def sees(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            query = query + begin
            seen = key >= 0 if mask_mod is None else mask_mod(row, head, query, key)
            if score_mod is not None:
                seen = seen & (
                    score_mod(torch.zeros_like(key, dtype=torch.float32), row, head, query, key) > HIDDEN_BELOW
                )
            return seen

        return create_mask(sees, rows, 1, end - begin, keys, device=str(device))[:, 0]

    return read_in_slices(rows, queries, keys, 8, read)


class MaskReader:
    """Reads the masks of one step. Most layers share one, which is read once."""

    def __init__(self, arguments: dict[str, Any] | None = None) -> None:
        self.arguments = arguments or {}  # of the nearest call around attention, among which is any padding mask
        self._recent: list[tuple[Any, Any, Any]] = []  # with the mask, so that its address is not used again

    def once(self, key: Any, mask: Any, read: Callable[[], T]) -> T:
        visible: T
        for known, _, visible in self._recent:
            if known == key:
                return visible
        visible = read()
        # A mask of a layer's own would outlive the layer here, and it may be large.
        is_large = isinstance(mask, Tensor) and mask.numel() > MOST_CELLS
        self._recent = [(key, mask, visible), *([] if is_large else self._recent[:3])]
        return visible

    def of_sdpa(self, mask: Tensor | None, fed: int, keys: int, is_causal: bool) -> VisibleKeys:
        if mask is None:
            return self.once((fed, keys, is_causal), None, lambda: without_mask(fed, keys, is_causal))
        if type(mask).__name__ == "CausalBias":  # torch's stand-in for a triangle, which holds no values
            is_lower_right = vars(mask)["variant"].name == "LOWER_RIGHT"
            return from_bottom_right(fed, keys, Reach()) if is_lower_right else without_mask(fed, keys, True)

        def read() -> VisibleKeys:
            visible = read_mask(mask.expand(*mask.shape[:-1], keys) if mask.shape[-1] == 1 else mask, fed)
            if is_causal:
                count = visible.queries
                visible.rewrite(lambda lines: [within(runs, 0, place % count + 1) for place, runs in enumerate(lines)])
            return visible

        version = 0 if mask.is_inference() else mask._version
        return self.once((fed, keys, is_causal, local(mask).data_ptr(), version, mask.shape, mask.stride()), mask, read)
