"""How a model's head compares with the checkpoint that it was loaded from."""

import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...records.schema import HeadRecord

ROWS = 8


def head_record(owner: Any, folder: Path) -> HeadRecord | None:
    head, table = owner.get_output_embeddings(), owner.get_input_embeddings()
    if type(head) is not nn.Linear or not isinstance(getattr(table, "weight", None), Tensor) or head.weight.is_meta:
        return None
    stored: list[Tensor] = []
    files = sorted(folder.glob("model*.safetensors"))
    for file in files:
        with sys.modules["safetensors"].safe_open(file, "pt") as tensors:
            parts = map(tensors.get_slice, tensors.keys())
            # Names change between releases, so the table and the head are known by their shape.
            stored += [part[:ROWS].float() for part in parts if part.get_shape() == list(head.weight.shape)]
    if not stored:
        return None
    kinds = [each for place, each in enumerate(stored) if not any(torch.equal(each, other) for other in stored[:place])]
    alike = [each for each in owner.parameters() if each.shape == head.weight.shape]
    is_same = torch.equal(head.weight[:ROWS].cpu(), table.weight[:ROWS].cpu())
    return HeadRecord(is_same, len(kinds), len(alike))
