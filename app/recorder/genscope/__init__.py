"""Records what a PyTorch language model is given at each step, as a trace that genscope checks and shows."""

from .recorder import record
from .session import VERSION as __version__
from .session import InputError

__all__ = ["InputError", "__version__", "record"]
