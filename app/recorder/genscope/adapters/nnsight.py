"""nnsight edits activations from a `forward` of its own that it puts on each module, and not from a hook."""

from torch import nn

from ..base.errors import attempt

EDITS = "the call is inside an nnsight trace, and the reference cannot see whether that changes the model's result"


def doubt_about(stack: nn.Module) -> str:
    states = [value for name, value in vars(stack).items() if "nnsight" in name and hasattr(value, "active")]
    return EDITS if any(attempt(lambda: each.active()[0] is None) is not True for each in states) else ""  # noqa: B023 (it is called at once)
