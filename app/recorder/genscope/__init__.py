"""Records what a PyTorch language model computes at each step, as a trace that genscope checks and shows.

Importing this package does not import torch, which reads the environment that a script may yet set.
"""

from .agent.commands import diff
from .agent.session import Session
from .agent.session import open as open
from .base.errors import InputError
from .base.process import VERSION as __version__
from .recording.api import record
from .recording.run import Finding, Run

__all__ = ["Finding", "InputError", "Run", "Session", "__version__", "diff", "record"]  # `open` would hide Python's own
