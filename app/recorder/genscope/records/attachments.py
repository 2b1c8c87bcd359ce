"""What a trace holds beside its steps."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Protocol

Runs = list[list[int]]


class Floats(Protocol):
    """An array of float32, which the writer turns into a float field."""

    @property
    def shape(self) -> Sequence[int]: ...

    def tobytes(self) -> bytes: ...


@dataclass
class Prompt:
    ids: list[int]
    digests: list[str] | None = None
    padding: Runs | None = None
    past: int | None = None


@dataclass
class RequestAttachment:
    name: str
    shape: Sequence[int]
    digest: str | None
    kind: str
    places: int | None = None


@dataclass(eq=False)
class Request:
    id: int
    source: str
    inferred: bool = False
    prompts: list[Prompt] = field(default_factory=list)
    attachments: list[RequestAttachment] | None = None
    given: dict[str, str] | None = None
    settings: dict[str, str] | None = None
    eos_ids: list[int] | None = None
    max_new_tokens: int | None = None
    returned: list[list[int]] | None = None
    drafts_for: int | None = None
    name: str | None = None
    step: int | None = None  # the first that served it, once that is written


@dataclass
class ReferenceProblem:
    KIND: ClassVar[str] = "reference"

    step: int
    row: int
    problem: str
    out_of_time: bool | None = None


@dataclass
class ReferenceOutput:
    KIND: ClassVar[str] = "reference_output"

    step: int
    row: int
    indices: Runs
    layers: list[int]
    projection: Floats  # [layers, indices, 4]
    norm: Floats  # [layers, indices]
    past: int
    windows: list[int]
    logits: Floats | None
    without_hooks: bool
    made_mask: bool
    unseen_past: bool


@dataclass
class Rounding:
    KIND: ClassVar[str] = "rounding"
    step: int
    row: int
    layers: Floats  # for each of the model's
    logits: Floats | None


@dataclass
class Trial:
    kind: str
    numbers: list[int] | None
    layers: list[int]
    projection: Floats  # [layers, 4]
    norm: Floats  # [layers]
    logits: Floats | None


@dataclass
class Diagnosis:
    KIND: ClassVar[str] = "diagnosis"
    step: int
    row: int
    index: int
    layer: int
    trials: list[Trial] = field(default_factory=list)
    parts: list[str] | None = None
    ours: Floats | None = None  # [parts, 5]
    theirs: Floats | None = None
    keys: Floats | None = None  # [positions]
    values: Floats | None = None


@dataclass
class PinnedTensor:
    KIND: ClassVar[str] = "tensor"
    name: str
    row: int
    layer: int
    head: int
    values: Floats  # two axes
    origin: list[int] = field(default_factory=lambda: [0, 0])
    tokens: list[int] | None = None


Attachment = ReferenceProblem | ReferenceOutput | Rounding | Diagnosis
