"""What the next step of genscope's own loop feeds. It is always what the cache has not seen."""

from dataclasses import dataclass, field, replace

from ..base.errors import InputError
from .journal import FILLER, GENERATED, PADDING, Edited, Entry, Item, Line, Row


@dataclass
class Plan:
    """Each row's `line` is what its cache holds, and `due` is all that it waits to be fed."""

    rows: list[Row]
    source: Entry | None  # whose cache that is
    edited: tuple[Edited, ...] = ()
    has_input: bool = False
    is_anew: bool = False  # it starts from an empty cache, and its sequences are new
    was_padded_anew: bool = False
    request: int | None = None  # that it goes on serving
    settings: object = None
    cache: int | None = None
    remarks: list[str] = field(default_factory=list)

    @property
    def past(self) -> int:
        return self.rows[0].line.length

    @property
    def waiting(self) -> int:
        return len(self.rows[0].due)


def repeating(entry: Entry, before: Entry | None) -> Plan:
    """Feeds what that step did."""
    past = entry.rows[0].line.past
    served = before if before is not None and entry.is_own and before.request == entry.request else None
    rows = []
    for index, row in enumerate(entry.rows):
        is_chosen = not entry.has_failed and row.due and row.due[0].origin in (GENERATED, FILLER)
        again = Row(
            Line(row.line.earlier, past, []), row.sequence, row.parent, row.line.fed + ([] if is_chosen else row.due)
        )
        again.produced, again.has_stopped = served.rows[index].produced if served else 0, again.due[-1].origin == FILLER
        rows.append(again)
    plan = Plan(rows, before, tuple(each for each in entry.edited if each.end <= past), entry.has_input, past == 0)
    plan.request, plan.settings, plan.cache = served.request if served else None, entry.settings, entry.cache
    return plan


def going_on(entry: Entry | None, inputs: list[list[Item]]) -> Plan:
    """Feeds what that step left due, and then the `inputs` of each row."""
    rows = [replace(row, parent=row.parent if entry.has_failed else None) for row in entry.rows] if entry else []
    rows += [Row(Line(None, 0, []), 0) for _ in inputs[len(rows) :]]
    for row, items in zip(rows, inputs, strict=False):
        if items:
            row.due, row.has_stopped = [each for each in row.due if each.origin != FILLER] + items, False
    for index in range(len(rows) or 1):
        if not rows or not rows[index].due:
            raise InputError(f"row {index}", "there is nothing to feed; give it text, token ids or embeddings")
    plan = Plan(rows, entry, has_input=any(inputs), is_anew=rows[0].line.length == 0)
    if entry is not None:
        plan.edited, plan.settings, plan.cache = entry.edited, entry.settings, entry.cache
        plan.request = None if plan.has_input else entry.request
    return plan


def is_ragged(plan: Plan) -> bool:
    """Whether the rows no longer make a rectangle, or one would go on after its filler."""
    is_filled = any(row.line.fed and row.line.fed[-1].origin == FILLER and not row.has_stopped for row in plan.rows)
    return is_filled or len({(row.line.length, len(row.due)) for row in plan.rows}) > 1


def from_the_start(plan: Plan, pad: int) -> Plan:
    """Feeds all again to an empty cache, padded on the left."""
    wholes = [
        [
            each
            for each in row.line.items() + row.due
            if each.origin != PADDING and (row.has_stopped or each.origin != FILLER)
        ]
        for row in plan.rows
    ]
    length = max(map(len, wholes))
    rows = [
        replace(row, line=Line(None, 0, []), parent=None, due=[Item(PADDING, pad)] * (length - len(whole)) + whole)
        for row, whole in zip(plan.rows, wholes, strict=True)
    ]
    return replace(plan, rows=rows, source=None, edited=(), is_anew=True, was_padded_anew=True)
