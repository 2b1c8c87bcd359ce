"""How much memory the reference could take without putting the program in danger."""

import math
import re
from pathlib import Path

import torch

from ..base.errors import attempt
from ..capture.model.model import Model
from .refusal import NoReference

ACTIVATIONS = 32  # times the width, at each position
NEGLIGIBLE = 1 << 26
# A group's limit, its use, and the name in its statistics of the cached files that it can drop.
CGROUPS = (
    ("/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def figure_in(path: Path, name: str) -> int:
    return int(re.findall(rf"^{name}:?\s+(\d+)", path.read_text(), re.MULTILINE)[0])


def free_in_group(folder: Path, limit: str, used: str, droppable: str) -> int:
    room = int((folder / limit).read_text()) - int((folder / used).read_text())
    return room + figure_in(folder / "memory.stat", droppable)


def free_on_host() -> float:
    """Within the limit of a container, or of a batch job's group, if there is one."""
    found = [attempt(lambda: 1024 * figure_in(Path("/proc/meminfo"), "MemAvailable"))]
    lines = attempt(lambda: Path("/proc/self/cgroup").read_text().splitlines()) or []
    own = {Path(line.split(":", 2)[2].lstrip("/")) for line in lines if line.split(":")[1] in ("", "memory")}
    for group in {each for path in own for each in (path, *path.parents)}:
        for root, *names in CGROUPS:
            if (folder := root / group).joinpath(names[0]).exists():
                found.append(attempt(lambda: free_in_group(folder, *names)))  # noqa: B023 (it is called at once)
    return min((each for each in found if each is not None), default=math.inf)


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
