"""Which of a model's arguments hold an image, a video, audio or an encoder's output."""

import functools
import re

from torch import Tensor

KINDS = {
    "source": "^encoder_(outputs|hidden_states)|^cross_attention_states",
    "video": "video",
    "audio": "audio|speech|^input_(features|values)",
    "image": "pixel|image|flattened_patches",
}


@functools.cache
def kind_named(path: str) -> str:
    if re.search("mask|grid|size|position|second|length", path):
        return ""
    return next((kind for kind, pattern in KINDS.items() if re.search(pattern, path)), "")


def kind_of(path: str, tensor: Tensor) -> str:
    """Empty for anything else."""
    return kind_named(path) if tensor.is_floating_point() and tensor.dim() > 1 and tensor.numel() else ""
