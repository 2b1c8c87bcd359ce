"""The step that began a sequence: a pass takes its settings from it, and proves itself on it."""

import functools
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from ..base.identity import ByIdentity
from ..capture.model import anatomy
from ..capture.model.inputs import Call, is_slight
from .arguments import FirstCall, Row, is_by_row, is_loops
from .model_copy import is_programs

Settings = dict[str, Any]  # an argument that differs by row has a `ByRow`


class ByRow(tuple[Any, ...]):
    def at(self, row: int) -> Any:
        return self[row % len(self)]


def plain(value: Any, rows: int) -> Any:
    values = value.tolist() if isinstance(value, Tensor) else value
    return ByRow(values) if is_by_row(value, rows) else tuple(values) if type(values) is list else values


def settings_of(call: Call, rows: int, fed: int) -> Settings:
    """The arguments that say what the model is to compute, and not where in the sequence."""
    found, parameters = {}, anatomy.parameters(call.module)
    for name, value in call.arguments.items():
        if value is None or name in call.names or is_loops(name) or not is_slight(value):
            continue
        if isinstance(value, Tensor) and (value.is_meta or value.dim() > 1 or value.shape == (fed,) != (rows,)):
            continue
        setting, default = plain(value, rows), getattr(parameters.get(name), "default", None)
        if type(default) is not type(setting) or default != setting:
            found[name] = setting
    return found


def sources_of(calls: Iterable[Call], rows: int, marks: ByIdentity[object]) -> tuple[tuple[object, int], ...]:
    """A mark for each tensor that a model reads beside its tokens, such as an encoder's output, and its rows."""
    found = []
    for call in calls:
        for name, value in call.arguments.items():
            if isinstance(value, Tensor) and value.dim() > 1 and name not in call.names and not is_loops(name):
                if value not in marks:
                    marks[value] = object()
                found.append((marks.get(value), rows if rows in value.shape[:2] else 1))
    return tuple(found)


def row_lists(module: nn.Module) -> list[tuple[dict[str, Any], str]]:
    """The lists that a library's hooks hand to a module, each as its hook's keywords and its name there."""
    hooks = [each for each in module._forward_pre_hooks.values() if type(each) is functools.partial]
    given = [each.keywords for each in hooks if not is_programs(each)]
    return [(each, name) for each in given for name, value in each.items() if type(value) is list and is_slight(value)]


def of_row(settings: Settings, row: int) -> Settings:
    return {name: value.at(row) if type(value) is ByRow else value for name, value in settings.items()}


@dataclass(eq=False)
class FirstStep:
    calls: dict[int, FirstCall]  # by the id of the stack, or of a module around it, the outermost first
    settings: list[Settings]  # of those calls, in that order
    of_hooks: Settings  # what a library's hooks gave its modules, such as an adapter for each row
    end: int  # the slot after its last
    fed: int
    sources: tuple[tuple[object, int], ...] = ()
    checks: list[Any] = field(default_factory=list)  # its `PendingCheck`s, if no earlier step was unseen


@dataclass(eq=False)
class Beginning:
    """One row of a first step."""

    step: FirstStep
    row: Row

    @functools.cached_property
    def key(self) -> Hashable:
        """Equal for the sequences that one pass can answer for."""
        lists = [of_row(each, self.row.index) for each in (*self.step.settings, self.step.of_hooks)]
        sources = tuple((mark, self.row.index % rows) for mark, rows in self.step.sources)
        length = self.step.end - self.row.padding if lists[-1] else None
        return tuple(repr(each) for each in lists if each), length, sources

    def doubt(self) -> str:
        """A number for each row may count its padding, which a pass does not have."""
        counts = [
            name for name, value in self.step.settings[-1].items() if type(value) is ByRow and type(value[0]) is int
        ]
        return (
            f"the model is given {counts[0]} for each row, which may count its padding"
            if counts and self.row.padding
            else ""
        )

    def changed_in(self, settings: Settings, which: int, row: int, past: int, fed: int) -> str:
        """Why a later step, whose call has these `settings`, may rightly differ."""
        then, now = of_row(self.step.settings[which], self.row.index), of_row(settings, row)
        for name in sorted(then.keys() | now.keys()):
            before, after = then.get(name), now.get(name)
            counts = (
                type(after) is int
                and abs(after - past) <= fed + 1
                and before in (None, 0, self.step.fed - 1, self.step.fed)
            )
            if before != after and not counts:
                return f"the model is given a different {name} than at the sequence's first step"
        return ""
