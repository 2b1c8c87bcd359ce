"""How much memory the reference could take without putting the program in danger."""

import torch

from ..base.host_memory import free_on_host
from ..capture.model.model import Model
from .refusal import NoReference

ACTIVATIONS = 32  # times the width, at each position
NEGLIGIBLE = 1 << 26


def free_bytes(device: torch.device) -> float:
    if device.type != "cuda":
        return free_on_host()
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def require_room(model: Model, device: torch.device, rows: int, length: int, cuts_logits: bool) -> None:
    """By a generous guess at a pass's peak. It may take half of what is free."""
    info = model.info
    modes = dict(model.behaviour.needs_mode)
    heads = max(info.width // 64, 8) if any(modes.values()) or not modes else 1
    scores = 3 * heads * length if any("attention" in kinds or not kinds for kinds in model.kinds) else 0
    needed = 4 * rows * length * (ACTIVATIONS * info.width + scores + (0 if cuts_logits else 2 * info.vocabulary))
    if needed > NEGLIGIBLE and needed > (free := free_bytes(device)) / 2:
        raise NoReference(
            f"a pass over {length} positions may take {needed / 1e9:.1f} GB, and only {free / 1e9:.1f} GB are free"
        )
