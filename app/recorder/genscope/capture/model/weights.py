"""Fingerprints of a model's weights and buffers. The formulas are in docs/trace-format.md."""

import itertools
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from ...base.errors import attempt
from ...records.schema import WEIGHT_LINES, WeightPrint
from ..taps.modes import without_modes
from ..tensors import Floats, dtype_name, local, signs

MOST_TENSORS = 4096
GROUP = 32  # no common quantisation shares a scale among fewer values
GRAIN_VALUES = 4 * GROUP  # of each line
PLAIN_TYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


def is_readable(tensor: Tensor) -> bool:
    """A sharded weight's memory is freed between calls."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.dtype in PLAIN_TYPES and not tensor.is_meta
    return is_plain and tensor.layout == torch.strided and tensor.numel() > 0 and tensor.untyped_storage().size() > 0


def as_matrix(tensor: Tensor) -> Tensor:
    if tensor.dim() > 1:
        return tensor.flatten(0, -2) if tensor.shape[-1] >= WEIGHT_LINES else tensor.flatten(1)
    return nn.functional.pad(tensor.reshape(-1), (0, -tensor.numel() % WEIGHT_LINES)).view(-1, WEIGHT_LINES)


def grain_of(lines: Floats) -> float:
    """Zeros do not count, since pruning makes them too."""
    size = min(GROUP, lines.shape[1])
    groups = np.sort(lines[:, : lines.shape[1] // size * size].reshape(-1, size))
    pairs, gap = 0, 1
    while gap < size and (equal := np.count_nonzero((groups[:, gap:] == groups[:, :-gap]) & (groups[:, gap:] != 0))):
        pairs += int(equal)
        gap += 1
    return pairs / max(groups.size * (size - 1) / 2, 1)


def fill(found: WeightPrint, tensor: Tensor) -> None:
    matrix = as_matrix(tensor)
    sums, grains = np.zeros((4, WEIGHT_LINES), np.float32), []
    for side, lines in enumerate((matrix.T[:WEIGHT_LINES], matrix[:WEIGHT_LINES])):
        values = lines.to("cpu", torch.float32).numpy()
        with np.errstate(all="ignore"):
            sums[2 * side, : len(values)] = values.sum(1)
            sums[2 * side + 1, : len(values)] = values @ signs_of(values.shape[1])
            if side == 0:
                found.mean = np.array(sums[0].sum() / values.size, np.float32)
                found.spread = np.array(np.linalg.norm(values) / np.sqrt(values.size), np.float32)
        grains.append(grain_of(values[:, :GRAIN_VALUES]))
    found.sums, found.grain = sums, np.array(max(grains), np.float32)


class Signs:
    """Those of a longer line begin with those of a shorter one."""

    longest: Floats = np.zeros(0, np.float32)


def signs_of(count: int) -> Floats:
    if len(Signs.longest) < count:
        Signs.longest = signs.__wrapped__(count, torch.device("cpu"))[:, 0].float().numpy()
    return Signs.longest[:count]


def fingerprint(name: str, tensor: Tensor, is_buffer: bool = False) -> WeightPrint:
    tensor = local(tensor)
    found = WeightPrint(name, tuple(tensor.shape), dtype_name(tensor.dtype), is_buffer)
    if is_readable(tensor):
        fill(found, tensor)
    return found


def stored_fingerprint(name: str, tensor: Tensor) -> WeightPrint:
    """Eight-bit codes count as numbers, which shows whether a model has taken them without their scale."""
    found = fingerprint(name, tensor)
    if type(tensor) is Tensor and tensor.dim() > 1 and tensor.itemsize == 1 and tensor.dtype.is_signed:
        fill(found, tensor)
    return found


def applied_fingerprints(model: nn.Module) -> list[WeightPrint]:
    """A quantised or adapted projection counts as the matrix that it applies, which running it shows.

    Only a model that genscope has loaded may be run for this.
    """
    applied: dict[str, WeightPrint] = {}
    like = next(each for each in model.parameters() if is_readable(local(each)))
    for name, module in model.named_modules():
        width, weight = getattr(module, "in_features", None), getattr(module, "weight", None)
        is_plain = type(module) is nn.Linear and isinstance(weight, Tensor) and is_readable(local(weight))
        if type(width) is not int or (is_plain and len(module.state_dict()) <= 2) or name.startswith(tuple(applied)):
            continue
        with torch.no_grad():
            ones = torch.eye(width + 1, width, dtype=like.dtype, device=like.device)  # the last row gives the bias
            if (found := attempt(lambda: module(ones))) is not None:  # noqa: B023 (it is called at once)
                applied[f"{name}."] = fingerprint(f"{name}.weight", (found[:-1] - found[-1]).T)
    plain = [each for each in fingerprints(model) if not each.name.startswith(tuple(applied)) or is_bias(each.name)]
    return plain + list(applied.values())


def is_bias(name: str) -> bool:
    return name.endswith(".bias") and "lora_" not in name


def fingerprints(model: nn.Module) -> list[WeightPrint]:
    def each() -> Iterator[WeightPrint | None]:
        for is_buffer, named in enumerate((model.named_parameters(), model.named_buffers())):
            for name, tensor in named:
                yield attempt(lambda: fingerprint(name, tensor, bool(is_buffer)))  # noqa: B023 (it is called at once)

    with without_modes():
        return list(filter(None, itertools.islice(each(), MOST_TENSORS)))
