"""Records what a PyTorch language model computes at each step, as a trace that genscope checks and shows.

Importing this package does not import torch, which reads the environment that a script may yet set.
"""

from .base.errors import InputError
from .base.process import VERSION as __version__
from .recording.api import record
from .recording.run import Finding, Run

__all__ = ["Finding", "InputError", "Run", "__version__", "record"]
