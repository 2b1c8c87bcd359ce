"""How much of this machine's own memory is free."""

import math
import re
from pathlib import Path

from .errors import attempt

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
