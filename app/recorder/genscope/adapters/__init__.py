"""What is known of particular libraries, one folder each. Nothing of them is known elsewhere, and none is imported."""

from torch import nn

from ..engines import ENGINES
from ..observe.driver import Driver, Parts, Unwatched
from ..observe.library import Library
from ..observe.model import Model
from .transformers import loading
from .transformers.driver import TransformersDriver
from .transformers.generation import GenerateTaps, Generation
from .transformers.library import Transformers
from .transformers.loading import Encode

__all__ = [
    "BATCHING",
    "ENGINE_PACKAGES",
    "Encode",
    "GenerateTaps",
    "Generation",
    "driver_for",
    "encoder_for",
    "is_engines",
    "library_of",
]

ENGINE_PACKAGES = tuple(engine.package for engine in ENGINES)
BATCHING = "transformers.generation.continuous_batching.continuous_api"

PLAIN, TRANSFORMERS = Library(), Transformers()


def library_of(module: nn.Module) -> Library:
    return TRANSFORMERS if TRANSFORMERS.has(module) else PLAIN


def driver_for(parts: Parts, model: Model, unwatched: Unwatched) -> Driver | None:
    """None for a model of no library."""
    return TransformersDriver(parts, model.has_only_states, unwatched) if model.library is TRANSFORMERS else None


def encoder_for(model: Model) -> Encode | None:
    return loading.encoder_for(model.info)


def is_engines(module: nn.Module) -> bool:
    """Whether a serving engine runs it, which is recorded as a whole."""
    return any(base.__module__.partition(".")[0] in ENGINE_PACKAGES for base in type(module).__mro__)
