"""What is known of particular libraries, one folder each. Nothing of them is known elsewhere, and none is imported."""

from torch import nn

from ..observe.library import Library
from .transformers.generation import GenerateTaps, Generation
from .transformers.library import Transformers

__all__ = ["GenerateTaps", "Generation", "library_of"]

PLAIN, TRANSFORMERS = Library(), Transformers()


def library_of(module: nn.Module) -> Library:
    return TRANSFORMERS if TRANSFORMERS.has(module) else PLAIN
