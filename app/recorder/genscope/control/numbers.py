"""What the window shows of a step's real tensors."""

from array import array
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..adapters.driver import replacing
from ..base.errors import attempt
from ..capture.model import anatomy
from ..capture.model.states import head_norms
from ..capture.step.kept import KeptTensors, LastOutput
from ..capture.step.logits import logits_in
from ..capture.tensors import on_host
from ..records.schema import PinnedTensor, TopK
from ..reference.checks import looks_same
from .live_model import LiveModel

LENS_TOKENS = 5
TILE = 8192
MOST_PRINTED = 2000


def layer_tensors(kept: KeptTensors, end: int, row: int, layer: int, head: int) -> list[PinnedTensor]:
    """`end` is the slot after the last that the step fed."""
    found = []
    if (weights := kept.weights.get(layer)) is not None and row < len(weights) and head < weights.shape[1]:
        origin = [max(end - size, 0) for size in weights.shape[2:]]
        found.append(PinnedTensor("attention", row, layer, head, values=on_host(weights[row, head]), origin=origin))
    state = kept.states.get(layer)
    for each in () if state is None else state.recurrent:
        if row < len(each) and head < (heads := head_norms(each.float()).shape[1]):
            lines = each[row].reshape(heads, -1)[head].reshape(-1, each.shape[-1] if each.dim() > 2 else 1)
            found.append(PinnedTensor("state", row, layer, head, values=on_host(lines)))
    for each in () if state is None else state.convolution:
        if row < len(each) and each.dim() == 3:
            found.append(PinnedTensor("convolution", row, layer, head, values=on_host(each[row].T)))
    return found


def logits_after(live: LiveModel, output: LastOutput, row: int) -> Tensor | None:
    """The model's own norm and head do it, whatever they are: it is called with layers that only return this."""

    def stand_in(own: Any, *args: Any, **kwargs: Any) -> Any:
        parts = [None if each is None else each[row, None, None].to(device) for each in output.parts]
        return tuple(parts) if output.is_listed else parts[0]

    parts, driver = live.parts, live.driver
    device = next((each.device for each in parts.layers[-1].parameters() if not each.is_meta), parts.device)
    with replacing(parts.layers, stand_in):
        result = live.unwatched(lambda: driver.call_alone(torch.zeros(1, 1, dtype=torch.int64)))
    logits = logits_in(result, 1, live.model, anatomy.generates(parts.root))
    return None if logits is None else logits[0, -1].float().cpu()


def lens(live: LiveModel, kept: KeptTensors, row: int, report: Callable[[float], None]) -> PinnedTensor | None:
    """None unless the last layer's line is the step's own logits."""
    lines: list[Any] = []
    while (output := kept.outputs.get(len(lines))) is not None and row < kept.rows:
        report(len(lines) / len(kept.outputs))
        if (logits := attempt(lambda: logits_after(live, output, row))) is None:
            return None
        lines.append(logits.softmax(0).topk(min(LENS_TOKENS, len(logits))))
    if not lines:
        return None
    if kept.logits is not None:
        assert logits is not None
        own = on_host(kept.logits[row])
        if own.shape != logits.shape or not looks_same(on_host(logits), own, np.abs(own).max(), live.info.dtype):
            return None
    tokens = [token for line in lines for token in line.indices.tolist()]
    return PinnedTensor("lens", row, 0, 0, values=on_host(torch.stack([line.values for line in lines])), tokens=tokens)


def nearest_tokens(live: LiveModel, rows: Tensor, count: int, report: Callable[[float], None]) -> list[TopK]:
    """With their cosines in place of logits."""
    cosines, size = [], live.model.table.shape[0]
    for begin in range(0, size, TILE):
        report(begin / size)
        if (tokens := live.model.table.rows_of(torch.arange(begin, min(begin + TILE, size)))) is None:
            raise live.refusal("its embedding table cannot be read")
        unit = torch.nn.functional.normalize
        cosines.append((unit(rows.to(tokens.device), dim=1) @ unit(tokens.float(), dim=1).T).cpu())
    values, ids = torch.cat(cosines, 1).topk(min(count, size))
    return [
        TopK(best, array("f", each), array("f", each)) for best, each in zip(ids.tolist(), values.tolist(), strict=True)
    ]


def text_of(tensor: Tensor, shape: list[int]) -> str:
    """`shape` is that of the whole, of which it may be only the end."""
    values = (
        tensor.float() if tensor.is_floating_point() else tensor.long() if tensor.dtype == torch.bool else tensor
    ).numpy()
    is_long = tensor.is_floating_point() and tensor.dim() > 2
    text = np.array2string(values, 200, 4, threshold=64 if is_long else MOST_PRINTED, edgeitems=4 if is_long else 16)
    if tensor.is_floating_point() and values.size:
        text += f"\nfrom {values.min():.4g} to {values.max():.4g}"
    return (
        text if list(tensor.shape) == shape else f"{text}\nOnly the last part is shown, of shape {list(tensor.shape)}."
    )
