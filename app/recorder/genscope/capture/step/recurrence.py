"""Reads a recurrent layer whose state lies in a cache of a known layout. `entry` is the layer's place in that."""

from collections.abc import Callable

from torch import Tensor

from ...records.schema import StateRecord
from ..attention.masks import VisibleKeys, runs_in
from ..model.states import set_digests, sums_of
from ..readback import later
from ..taps.methods import Arguments
from ..tensors import ZERO_DIGEST
from .evidence import Step
from .visit import LayerVisit


def read_padding(step: Step, visit: LayerVisit, state: StateRecord, arguments: Arguments) -> None:
    def receive(lines: Tensor) -> None:
        real = lines.numpy()
        state.padding = (~real).sum(1).tolist()
        visit.entering = VisibleKeys(step.rows, 1, real.shape[1], runs_in(real))

    mask = next((value for name, value in arguments.items() if "mask" in name and isinstance(value, Tensor)), None)
    if mask is None:
        state.padding = [0] * step.rows
    elif mask.dim() == 2 and len(mask) == step.rows:
        later(receive, mask[:, -step.fed :] != 0)


def read_state_before(step: Step, state: StateRecord, entry: int, starts_anew: Callable[[], bool]) -> Tensor | None:
    """Gives a copy of the state that the layer starts from, if it has one."""
    if (view := step.cache.view) is None:
        return None
    state.before = [ZERO_DIGEST] * step.rows
    if not view.has_state(entry):
        return None
    held = view.state(entry, step.rows)
    if starts_anew():
        if step.model.has_only_states:
            later(lambda sums: setattr(state, "dropped", bool(sums.any())), held.sums(step.rows))
        return None
    step.cache.has_state = True
    set_digests(state, "before", held.sums(step.rows))
    if step.fed > 1 and held.recurrent:
        set_digests(state, "recurrent_before", sums_of(held.recurrent, step.rows))
    return None if (main := held.main()) is None else main.clone()


def read_state_after(step: Step, visit: LayerVisit, state: StateRecord, entry: int, before: Tensor | None) -> None:
    if step.cache.view is None:
        return
    held = step.cache.view.state(entry, step.rows)
    held.describe(state, before, step.rows)
    if step.fed > 1 and held.recurrent:
        set_digests(state, "recurrent_after", sums_of(held.recurrent, step.rows))
    if step.parts is not None:
        step.parts.add_state(held.convolution, held.recurrent)
    if step.kept is not None:
        step.kept.add_state(visit.index, held)
