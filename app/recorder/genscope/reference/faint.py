"""Finds the steps in which one part looks wrong, though half precision hides that in its layer's output.

This only chooses what to make sure of, so it is quicker to suspect than the checker is to accuse.
"""

import numpy as np

from ..capture.tensors import Floats
from .checks import PendingCheck
from .watch import Pass

JUMP = 2.4
NOISE = {"bfloat16": 0.008, "float16": 0.0015}


def distances_of_parts(check: PendingCheck, done: Pass, count: int) -> Floats | None:
    """[parts, positions], with 0 for a part that either side could not read."""
    parts, first = check.record.details.parts, check.nodes[0].depth
    if parts is None or done.added is None or len(parts) != len(done.added):
        return None
    ours, theirs = parts[:, check.sequence.row, check.indices[:count]], done.added[:, first : first + count]
    return parts_apart(ours, theirs)


def parts_apart(ours: Floats, theirs: Floats) -> Floats:
    with np.errstate(all="ignore"):
        difference = ours.astype(np.float64) - theirs
        apart = np.maximum(np.sqrt(np.square(difference[..., :4]).mean(-1)), np.abs(difference[..., 4]))
        found = np.nan_to_num(apart / np.maximum(ours[..., 4], theirs[..., 4]), posinf=0)
    return np.where(np.minimum(ours[..., 4], theirs[..., 4]) < 0, 0, found).astype(np.float32)


def faintly_wrong(counts: dict[PendingCheck, int], done: Pass, dtype: str) -> dict[PendingCheck, int]:
    """Each with the number of the part."""
    if dtype not in NOISE or done.rounds:
        return {}
    groups: dict[bool, dict[PendingCheck, Floats]] = {}
    for check, count in counts.items():
        if (found := distances_of_parts(check, done, count)) is not None:
            groups.setdefault(check.sequence.past > 0, {})[check] = found
    wrong: dict[PendingCheck, int] = {}
    for group in groups.values():
        every = np.concatenate(list(group.values()), 1)
        # A fault may set in only late.
        for chosen in (every, every[:, -max(6, every.shape[1] // 4) :]):
            typical = np.median(chosen, 1)
            limits = JUMP * np.maximum.accumulate(np.concatenate([[NOISE[dtype]], typical[:-1]]))
            if (over := np.flatnonzero(typical > limits * (1 if chosen.shape[1] > 2 else 2))).size:
                part = int(over[0])
                wrong = {check: part for check, each in group.items() if each[part].max() > limits[part]} | wrong
    return wrong
