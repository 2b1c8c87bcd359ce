"""Asks a copy of a stopping criterion about one row, without the rest of its batch."""

from typing import Any

from torch import Tensor, nn

from ..base.errors import attempt
from ..base.identity import ByIdentity
from .fence import Fence, fenced
from .guard import Guard
from .model_copy import ModelCopy
from .passes import RUNNING
from .undo import is_alone, undone


def stops_alone(criterion: Any, ids: Tensor, scores: Any) -> bool | None:
    """None if it cannot be asked without the program noticing."""

    def ask() -> bool:
        made = ModelCopy(nn.Module(), {})
        own, guard = made.copy_of(criterion), Guard()
        try:
            RUNNING.is_in_pass = True
            with undone(made.shared()):
                return bool(fenced(Fence(made, ByIdentity()), lambda: guard.around(lambda: own(ids, scores))))
        finally:
            RUNNING.is_in_pass = False
            made.release()

    return attempt(ask) if is_alone() else None
