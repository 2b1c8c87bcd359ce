"""What each step of each branch fed and chose: enough to go on from any of them."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from ..base.errors import InputError
from ..records.edits import Edit
from ..records.rows import StepRecord
from ..records.schema import NO_TOKEN, TopK

if TYPE_CHECKING:
    from ..capture.step.items import Items
    from ..capture.step.kept import KeptTensors
    from .live_model import LiveModel

PROMPT, EMBEDDING, GENERATED, PADDING, FILLER = "peg_."
MOST_KEPT_BYTES = 1 << 29


class Place(NamedTuple):
    """Just after that step. Step -1 is the start."""

    branch: int
    step: int


class Item(NamedTuple):
    """One position."""

    origin: str
    token: int = NO_TOKEN
    embedding: bytes = b""  # float32
    segment: int | None = None
    segment_row: int | None = None


@dataclass(eq=False)
class Line:
    """A sequence as one step left it. It shares its past with the line that it went on from."""

    earlier: "Line | None"
    past: int
    fed: list[Item]

    @property
    def length(self) -> int:
        return self.past + len(self.fed)

    def items(self) -> list[Item]:
        parts, end = [], self.length
        line: Line | None = self
        while line is not None:
            parts.append(line.fed[: max(end - line.past, 0)])
            end, line = min(end, line.past), line.earlier
        return [item for part in reversed(parts) for item in part]


@dataclass
class Row:
    line: Line
    sequence: int
    parent: int | None = None  # the sequence that it went on from, if not itself
    due: list[Item] = field(default_factory=list)  # the rest of its prompt, or the token that it chose
    top: TopK | None = None
    produced: int = 0  # tokens, for its request
    has_stopped: bool = False


@dataclass(frozen=True)
class Counts:
    """The first numbers that a branch has not used."""

    segments: int = 0
    requests: int = 0
    sequences: int = 0
    caches: int = 0

    def after(self, record: StepRecord, segments: int) -> "Counts":
        sequences = record.details.sequences
        return Counts(
            max(self.segments, segments),
            max([self.requests, *(each.request + 1 for each in sequences if each.request is not None)]),
            max([self.sequences, *(each.id + 1 for each in sequences)]),
            max(self.caches, 0 if record.cache is None else record.cache + 1),
        )


@dataclass(frozen=True)
class Edited:
    """An edited step whose keys or states a cache still holds."""

    past: int
    end: int
    edits: list[Edit]


@dataclass(eq=False)
class Entry:
    """One step."""

    place: Place
    live: "LiveModel | None"
    counts: Counts
    rows: list[Row] = field(default_factory=list)
    obstacle: str = ""  # why genscope's loop cannot go on from it
    has_failed: bool = False
    is_own: bool = False  # genscope's loop took it, and not the program
    has_input: bool = False
    end: int = 0  # the slot after the last that it fed
    stops: list[str | None] = field(default_factory=list)
    request: int | None = None
    settings: object = None  # that the request was made with
    cache: int | None = None
    edited: tuple[Edited, ...] = ()
    kept: "KeptTensors | None" = None


@dataclass
class Keeping:
    """Which tensors a program's steps are to keep. core/target/target.h explains it."""

    paths: list[str] = field(default_factory=list)
    everything: bool = False

    @property
    def is_on(self) -> bool:
        return self.everything or bool(self.paths)


class Journal:
    def __init__(self) -> None:
        self._forks: list[Place] = [Place(0, -1)]  # what each branch goes on from
        self._entries: dict[Place, Entry] = {}
        self._keeping: list[tuple[Entry, int]] = []
        self._insides: list[tuple[Items, int]] = []

    def find(self, place: Place) -> Entry | None:
        branch, step = place
        if not 0 <= branch < len(self._forks):
            raise InputError(f"branch {branch}", "there is no such branch")
        while branch and step <= self._forks[branch].step:
            branch = self._forks[branch].branch
        return self._entries.get(Place(branch, step))

    def at(self, place: Place) -> Entry:
        if (entry := self.find(place)) is None:
            raise InputError(f"step {place.step}", "there is no such step")
        return entry

    def after(self, place: Place) -> Entry | None:
        return self.find(Place(place.branch, place.step + 1))

    def fork(self, place: Place) -> int:
        self._forks.append(place)
        return len(self._forks) - 1

    def add(self, entry: Entry) -> None:
        self._entries[entry.place] = entry
        self.note_numbers(entry)

    def note_numbers(self, entry: Entry) -> None:
        """The oldest steps give theirs up to make room."""
        if entry.kept is not None:
            self._keeping = [each for each in self._keeping if each[0] is not entry]
            self._keeping.append((entry, entry.kept.byte_count()))
            if entry.kept.items is not None:
                self._insides.append((entry.kept.items, entry.kept.items.byte_count()))
        total = sum(size for _, size in (*self._keeping, *self._insides))
        while total > MOST_KEPT_BYTES and len(self._insides) > 1:
            items, size = self._insides.pop(0)
            items.keep_only_wanted()
            total -= size
        while total > MOST_KEPT_BYTES and len(self._keeping) > 1:
            oldest, size = self._keeping.pop(0)
            oldest.kept, total = None, total - size
