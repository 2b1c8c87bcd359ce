"""Tells what a model's steps change in it, such as a cache, from what the program changes between them."""

import functools
import itertools
import operator
import weakref
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ..capture.model import anatomy
from ..capture.model.inputs import is_slight
from ..capture.taps import code
from ..capture.taps.methods import without_taps
from .arguments import is_loops
from .frozen import frozen, is_as_frozen
from .model_copy import HOOKS, SCALARS, is_programs

Place = tuple[str, str]  # a module's name, and an attribute of it
Spaces = list[tuple[str, dict[str, Any]]]  # each module's name, and its attributes
MISSING = object()
MOST_SETTINGS = 16
TABLES = operator.itemgetter("_modules", "_parameters", "_buffers")
HOOK_TABLES = operator.itemgetter(*HOOKS)


def spaces_of(parts: anatomy.Named) -> Spaces:
    return [(name, vars(part) | part._buffers) for name, part in parts]


def by_place(spaces: Spaces) -> dict[Place, Any]:
    return {(name, key): space[key] for name, space in spaces for key in space.keys() - anatomy.TORCHS_OWN}


def version_of(weight: Tensor) -> int:
    return 0 if weight.is_inference() else weight._version


def is_table_of_settings(part: nn.Module, value: Any) -> bool:
    """As an adapter keeps its scale. In the program's own module, one may be the loop's bookkeeping."""
    is_small = type(value) is dict and len(value) <= MOST_SETTINGS and SCALARS.issuperset(map(type, value.values()))
    return is_small and not code.is_programs(type(part).__module__)


def is_vector(name: str, value: Any) -> bool:
    """As one that steers is, which the program may overwrite in place."""
    is_plain = type(value) is Tensor and not value.is_inference() and not value.is_meta
    return is_plain and value.dim() <= 1 and value.is_floating_point() and not is_loops(name)


def token_of(part: nn.Module, name: str, value: Any) -> Any:
    """Equal for as long as the attribute is the same. It keeps nothing alive that may be large, or hold the model."""
    if is_table_of_settings(part, value):
        return dict(value)
    if type(value) in SCALARS:
        return value if value == value else "nan"
    return id(without_taps(value)), is_vector(name, value) and value._version


def token_of_hook(number: int, hook: Any) -> Any:
    """A library may add the same hook anew for each call."""
    if type(hook) is not functools.partial or hook.args:
        return number
    is_plain = all(is_slight(each) and not isinstance(each, Tensor) for each in hook.keywords.values())
    return (id(hook.func), repr(hook.keywords)) if is_plain else number


class Stamp:
    """Says in a fraction of a millisecond that nothing in a model has been set, which holds at nearly every step."""

    def __init__(self, stack: nn.Module) -> None:
        parts = anatomy.parts_of(stack)
        self._names, self._parts = [name for name, _ in parts], [weakref.ref(part) for _, part in parts]
        held = [(part, value) for _, part in parts for value in anatomy.attributes_of(part).values()]
        self._settings = [value for part, value in held if is_table_of_settings(part, value)]
        weights = [each for _, part in parts for each in part._parameters.values() if each is not None]
        # Offloaded ones are made anew at each call.
        self._weights = [weakref.ref(each) for each in weights if not each.is_meta and not each.is_inference()]
        named = [each for _, part in parts for each in anatomy.attributes_of(part).items()]
        self._weights += [weakref.ref(value) for name, value in named if is_vector(name, value)]
        self.kinds = list({type(part): 0 for _, part in parts})
        # While these live, nothing else can have their addresses.
        values = [*(value for _, value in held), *(each for table in self._settings for each in table.values())]
        self._kept = [each if type(each) in SCALARS else weakref.ref(each) for each in values if self._is_kept(each)]
        self._tensors = [each for each in self._kept if type(each) is weakref.ref]
        self._marks = self._take()

    @staticmethod
    def _is_kept(value: Any) -> bool:
        return type(value) in SCALARS or issubclass(type(value), Tensor)

    def parts(self) -> anatomy.Named:
        return [
            (name, part) for name, each in zip(self._names, self._parts, strict=True) if (part := each()) is not None
        ]

    def _take(self) -> list[int]:
        spaces = [vars(part) for each in self._parts if (part := each()) is not None]
        tables = itertools.chain(spaces, self._settings, *map(TABLES, spaces))
        marks = list(map(id, itertools.chain.from_iterable(each.values() for each in tables)))
        marks += itertools.chain.from_iterable(itertools.chain.from_iterable(map(HOOK_TABLES, spaces)))
        marks += [-1 if (weight := each()) is None else weight._version for each in self._weights]
        return marks + [id(each.forward) for each in self.kinds]

    def holds(self) -> bool:
        return self._take() == self._marks and all(each() is not None for each in self._tensors)


@dataclass
class Snapshot:
    """A model's attributes before one step."""

    parts: anatomy.Named
    spaces: Spaces
    copies: dict[Place, Any]
    was_set: bool  # by the program since the last step, among those that steps leave alone


class Changes:
    """Learns which attributes a model's steps change, and what each held before any did."""

    def __init__(self) -> None:
        self.initial: dict[Place, Any] = {}
        self.hooked: list[weakref.ref[nn.Module]] = []  # the modules that have hooks of the program's
        self.has_agreed = False  # a pass with a sequence's first step, since the program last set anything
        self._settled: Any = None  # all else, as the last step left it
        self._stamp: Stamp | None = None
        self._steps_to_compare = 0

    def _look(self, stack: nn.Module) -> bool:
        """Whether anything has been set since the last look, but for what steps change."""
        self._stamp = stamp = Stamp(stack)
        parts, before = stamp.parts(), self._settled
        tokens = {
            (name, key): token_of(part, key, value)
            for name, part in parts
            for key, value in anatomy.attributes_of(part).items()
            if (name, key) not in self.initial
        }
        weights = [each for _, part in parts for each in part._parameters.values() if each is not None]
        tables = [(part, table) for _, part in parts for table in HOOK_TABLES(vars(part))]
        hooks = [
            (part, token_of_hook(at, hook), is_programs(hook))
            for part, table in tables
            for at, hook in table.items()
            if at >= 0
        ]
        self.hooked = list(map(weakref.ref, {id(part): part for part, _, is_own in hooks if is_own}.values()))
        self._settled = (
            tokens,
            [(id(each), version_of(each)) for each in weights if not each.is_meta],
            [token for _, token, is_own in hooks if not is_own],
            [id(without_taps(each.forward)) for each in stamp.kinds],
        )
        return bool(self._settled != before)

    def before_step(self, stack: nn.Module, is_thorough: bool) -> Snapshot:
        was_set = (self._stamp is None or not self._stamp.holds()) and self._look(stack)
        self.has_agreed = self.has_agreed and not was_set
        assert self._stamp is not None
        spaces = spaces_of(parts := self._stamp.parts())
        # A change in place shows only against a copy. A prefill and one decode step make all the kinds that there are.
        self._steps_to_compare = 2 if was_set else self._steps_to_compare
        values = by_place(spaces) if is_thorough and self._steps_to_compare > 0 else {}
        copies = {at: frozen(value) for at, value in values.items() if at not in self.initial and at[1] != "config"}
        return Snapshot(parts, spaces, copies, was_set)

    def after_step(self, stack: nn.Module, before: Snapshot) -> None:
        self._steps_to_compare -= 1
        if not before.copies and not self.initial and self._stamp is not None and self._stamp.holds():
            return
        values, known = by_place(before.spaces), len(self.initial)
        for place, value in by_place(spaces_of(before.parts)).items():
            then = before.copies.get(place, values.get(place, MISSING))
            if place in self.initial:
                self._follow_size(place, values.get(place), value)
            elif not is_as_frozen(value, then) and not callable(value):
                self.initial[place] = then
        # A first call may also rescale weights, or add a library's hooks.
        if len(self.initial) > known or self._stamp is None or not self._stamp.holds():
            self._look(stack)

    def _follow_size(self, place: Place, before: Any, after: Any) -> None:
        """The program may have made itself a buffer of another size."""
        initial = self.initial[place]
        if after is before and isinstance(after, Tensor) and getattr(initial, "shape", None) not in (None, after.shape):
            self.initial[place] = after.new_zeros(()).expand(after.shape)

    def set_back(self, stack: nn.Module) -> None:
        """Gives a copy of the model what it held before any step."""
        parts = dict(anatomy.parts_of(stack)) if self.initial else {}
        for (name, key), value in list(self.initial.items()):
            if name in parts:
                table = parts[name]._buffers if key in parts[name]._buffers else vars(parts[name])
                table.pop(key, None)
                if value is not MISSING:
                    table[key] = frozen(value, thaws=True)
