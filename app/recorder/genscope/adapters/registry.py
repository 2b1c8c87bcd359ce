"""Which library a module belongs to. Only the adapters are imported, and never a library itself."""

import importlib
from collections.abc import Callable, Iterable

from torch import nn

from ..base.errors import attempt
from ..base.libraries import MODEL_LIBRARIES, SERVERS
from ..capture.model.library import Library
from ..capture.model.model import Model
from ..records.schema import ModelInfo
from .driver import Driver, Parts, Unwatched
from .transformers import loading
from .transformers.driver import TransformersDriver
from .transformers.library import Transformers
from .transformers.loading import Encode
from .transformers.tokens import TokenPieces, tokenizer_among_variables, tokenizer_for

BATCHING = "transformers.generation.continuous_batching.continuous_api"


class Plain(Library):
    """A model of no library. Its program may still use a library's tokenizer."""

    def token_pieces(self, info: ModelInfo) -> Callable[[Iterable[int]], dict[int, bytes]]:
        return TokenPieces(tokenizer_for(info) or attempt(lambda: tokenizer_among_variables(info))).take


PLAIN = Plain()
ADAPTERS: list[Library] = [
    importlib.import_module(f".{name}", __package__).LIBRARY for name in MODEL_LIBRARIES.values()
]


def library_of(module: nn.Module) -> Library:
    return next((library for library in ADAPTERS if library.has(module)), PLAIN)


def driver_for(parts: Parts, model: Model, unwatched: Unwatched) -> Driver | None:
    """None for a model of no library."""
    return (
        TransformersDriver(parts, model.has_only_states, unwatched) if isinstance(model.library, Transformers) else None
    )


def encoder_for(model: Model) -> Encode | None:
    return loading.encoder_for(model.info)


def is_served(module: nn.Module) -> bool:
    """Whether a server runs it, which is recorded as a whole."""
    return any(base.__module__.partition(".")[0] == each.package for base in type(module).__mro__ for each in SERVERS)
