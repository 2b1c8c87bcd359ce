"""Whether padding changes what a logits processor gives. Only the library's own are run again, which keep no state."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ...records.schema import PaddingEffect

READ_THE_PROMPT = ("RepetitionPenaltyLogitsProcessor", "NoRepeatNGramLogitsProcessor")


def reads_padding(processor: Any) -> bool:
    kind = type(processor)
    is_stock = kind.__name__ in READ_THE_PROMPT and kind.__module__.startswith("transformers.")
    # Newer releases give it the length of each row's padding.
    ignored = getattr(processor, "prompt_ignore_length", None)
    return is_stock and not isinstance(ignored, Tensor) and not ignored


def padding_effects(
    processors: list[Any], ids: Tensor, scores: Tensor, mask: Tensor
) -> Iterator[tuple[int, PaddingEffect]]:
    """By row. `mask` is the prompt's, whose rows beams and samples repeat."""
    for row in range(len(ids)):
        is_real = torch.ones_like(ids[row], dtype=torch.bool)
        is_real[: mask.shape[1]] = mask[row * len(mask) // len(ids)] != 0
        for processor in () if is_real.all() else processors:
            padded, alone = (
                processor(each[None], scores[row, None].clone())[0] for each in (ids[row], ids[row, is_real])
            )
            changed = (padded != alone) & ~alone.isnan()
            if changed.any():
                token = int(alone.masked_fill(~changed, -torch.inf).argmax())
                yield row, PaddingEffect(type(processor).__name__, token, int(padded.argmax()), int(alone.argmax()))
                break
