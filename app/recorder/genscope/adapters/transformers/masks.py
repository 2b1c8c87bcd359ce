"""What an attention module does with its mask, for kernels that cannot be watched, and where the others are kept."""

import bisect
import functools
import sys
from typing import Any

import torch
from torch import Tensor, nn

from ...capture.attention.masks import (
    MaskReader,
    Reach,
    VisibleKeys,
    from_bottom_right,
    read_flex,
    read_in_slices,
    read_mask,
    runs_in,
    within,
    without_mask,
)
from ...capture.taps.methods import Arguments

MASK_NAMES = ("attention_mask", "attn_mask", "causal_mask", "mask")
FLASH_UTILITIES = "transformers.modeling_flash_attention_utils"


def implementation_in(module: nn.Module) -> str:
    return str(getattr(getattr(module, "config", None), "_attn_implementation", ""))


def registered_as(implementation: str) -> Any:
    return getattr(sys.modules.get("transformers.modeling_utils"), "ALL_ATTENTION_FUNCTIONS", {}).get(implementation)


def kernel_homes(module: nn.Module) -> list[dict[str, Any]]:
    """The library binds flash attention to its own globals. A checkpoint's code or a registered function imports it."""
    implementation = implementation_in(module)
    if implementation == "eager":
        return []
    names = {FLASH_UTILITIES, type(module).__module__, getattr(registered_as(implementation), "__module__", "")}
    return [vars(sys.modules[name]) for name in names if name in sys.modules]


def flash_mask(arguments: Arguments, fed: int, keys: int, window: int | None, is_causal: bool) -> VisibleKeys:
    """It takes a padding mask at most, and finds packed sequences from their positions."""
    padding, positions, starts = (arguments.get(name) for name in ("attention_mask", "position_ids", "cu_seq_lens_q"))
    reach = -1 if window is None else window - 1
    # A static cache's spare slots are cut off.
    read = min(keys, padding.shape[1]) if isinstance(padding, Tensor) else keys
    visible = from_bottom_right(fed, read, Reach(reach, 0 if is_causal else reach))
    visible.keys = keys
    if isinstance(padding, Tensor):
        real = runs_in(padding[:, -keys:].bool().cpu().numpy())
        visible.runs = [[part for run in line for part in within(runs, *run)] for runs in real for line in visible.runs]
        visible.rows = len(real)
    elif keys == fed and (isinstance(starts, Tensor) or (isinstance(positions, Tensor) and positions.numel() == fed)):
        flat = arguments["position_ids"].flatten() if starts is None else starts
        edges = sorted({0, fed, *((flat == flat.min()).nonzero().flatten() if starts is None else starts).tolist()})
        ends = [bisect.bisect(edges, query) for query in range(fed)]
        visible.runs = [within(runs, edges[end - 1], edges[end]) for runs, end in zip(visible.runs, ends, strict=True)]
    return visible


def with_triangle(mask: Tensor | None, triangle: Tensor, fed: int, keys: int) -> VisibleKeys:
    def read(begin: int, end: int) -> Tensor:
        return triangle[:, 0, max(keys - fed, 0) + begin : max(keys - fed, 0) + end, :keys].bool()

    own = read_in_slices(1, fed, keys, 1, read)
    if mask is None:
        return VisibleKeys(1, fed, keys, own.runs, "No mask was passed, so the layer used its own causal mask.")
    given = read_mask(mask[..., :keys], fed)
    given.runs = [
        [part for run in own.runs[place % fed] for part in within(runs, *run)] for place, runs in enumerate(given.runs)
    ]
    return given


def declared_mask(
    masks: MaskReader, module: nn.Module, arguments: Arguments, fed: int, keys: int, window: int | None
) -> VisibleKeys | None:
    """None where what it did with its mask cannot be known."""
    mask: Any = next((arguments[name] for name in MASK_NAMES if arguments.get(name) is not None), None)
    implementation = implementation_in(module)
    triangle = module._buffers.get("bias")  # older models keep their causal mask to themselves
    if triangle is not None and (triangle.dim() != 4 or triangle.shape[-1] < keys):
        triangle = None
    once = functools.partial(masks.once, (id(mask), keys, window, triangle is None), mask)
    if "flash" in implementation and (mask is None or mask.dim() == 2):
        if "cu_seq_lens_k" in arguments and not torch.equal(arguments["cu_seq_lens_k"], arguments["cu_seq_lens_q"]):
            return None  # a paged cache, whose keys the module does not show
        return once(lambda: flash_mask(arguments, fed, keys, window, vars(module).get("is_causal", True)))
    if hasattr(mask, "mask_mod"):
        rows, _, queries, width = mask.shape
        return once(lambda: read_flex(mask.mask_mod, None, rows, queries, width, mask.kv_indices.device))
    is_added = hasattr(sys.modules.get(type(module).__module__), "eager_attention_forward")
    # Where a mask is not known to be added, True may mean seen or hidden.
    is_clear = isinstance(mask, Tensor) and mask.dim() == 4 and (is_added or mask.is_floating_point())
    if triangle is not None and (mask is None or (is_clear and mask.shape[2] in (1, fed) and mask.shape[3] >= keys)):
        return once(lambda: with_triangle(mask, triangle, fed, keys))
    if mask is None and is_added and implementation == "eager":
        return once(lambda: without_mask(fed, keys, is_causal=False))
    return once(lambda: read_mask(mask, fed, is_added)) if is_clear and (mask.shape[2] > 1 or fed == 1) else None
