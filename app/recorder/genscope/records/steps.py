"""What one forward call leaves behind."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from .attachments import Floats, Request, RequestAttachment, Runs
from .pool import BatchColumns, PoolRecord

NO_TOKEN = -1
UNWRITTEN, FOREIGN, REPEATED, UNKNOWN = "unwritten", "foreign", "repeated", "unknown"

Shape = Sequence[int]


@dataclass
class PlacedFloats:
    """A float field that points into `StepRecord.floats`."""

    at: int
    shape: Shape


@dataclass
class TopTokens:
    ids: list[int]
    logits: "array[float]"
    probabilities: "array[float]"


@dataclass
class PaddingEffect:
    processor: str
    token: int
    best: int
    best_alone: int


@dataclass
class Outcome:
    """What came of a row, or of one sequence in it."""

    request: str | None = None
    parent: int | None = None
    choice_index: int | None = None
    top: TopTokens | None = None
    processed: TopTokens | None = None
    stop: str | None = None
    likeliest: list[int] | None = None
    recent: list[int] | None = None
    padding_effect: PaddingEffect | None = None


@dataclass
class SequenceRecord:
    id: int
    row: int
    begin: int
    fed: int
    past: int
    parent: int | None = None
    request: int | None = None
    guessed: bool | None = None
    overwrites: bool | None = None
    outcome: Outcome | None = None


@dataclass
class FedEmbedding:
    row: int
    index: int
    digest: str
    norm: Floats
    computed: bool
    segment: int | None = None
    segment_row: int | None = None
    token: int | None = None


@dataclass
class StrayKeys:
    kind: str
    query: int
    places: Runs
    step: int | None = None


@dataclass
class KeyRead:
    sequence: int
    written: Runs | None = None
    lost: Runs | None = None
    rotated: Runs | None = None
    altered: Runs | None = None
    drift: float | None = None
    strays: list[StrayKeys] | None = None


@dataclass
class MaskRecord:
    kind: str
    rows: int
    queries: int
    keys: int
    runs: list[Runs]
    implied: str = ""
    first_key: int = 0
    reads: list[KeyRead] | None = None


@dataclass
class Source:
    length: int
    padding: Runs | None = None
    unmasked: Runs | None = None


@dataclass
class StaleKeys:
    row: int
    step: int | None


@dataclass
class CrossRead:
    layers: list[int]
    mask: MaskRecord
    stale: list[StaleKeys] | None


@dataclass
class Scatter:
    places: int
    rows: int


@dataclass
class Dropout:
    rate: float
    layer: int | None
    in_kernel: bool
    training: bool


@dataclass
class InputRecord:
    path: str
    shape: Shape
    dtype: str
    device: str
    bytes: int
    before: str | None = None
    after: str | None = None


@dataclass
class Transfer:
    what: str
    from_: str
    to: str
    bytes: int
    layer: int


@dataclass
class KvRecord:
    kind: str
    dtype: str
    k_proj: Shape
    v_proj: Shape
    length_before: int
    length_after: int
    shape: Shape | None = None
    capacity: int | None = None
    written: Runs | None = None
    bytes: int = 0


@dataclass
class StateRecord:
    length: int
    padding: list[int] | None = None
    before: list[str] | None = None
    after: list[str] | None = None
    dtype: str | None = None
    shape: Shape | None = None
    conv_shape: Shape | None = None
    norm: Floats | None = None
    change: Floats | None = None
    bytes: int = 0
    dropped: bool | None = None
    rebuilt: list[str] | None = None


@dataclass
class ShardRecord:
    device: str = ""
    inputs: list[int] | None = None
    kv: KvRecord | None = None
    state: StateRecord | None = None


@dataclass
class LayerRecord:
    layer: int
    shards: list[ShardRecord]
    mask: int | None = None
    projection: PlacedFloats | None = None
    norm: PlacedFloats | None = None
    non_finite: int | None = None
    output_shape: Shape | None = None


@dataclass
class NamedTensor:
    name: str
    shape: Shape
    dtype: str
    device: str
    in_statement: bool
    extremes: list[int] | None = None
    flaw: str | None = None


@dataclass
class MissingName:
    owner: str
    name: str
    library: str
    version: str
    nearest: list[str]


@dataclass
class Frequencies:
    name: str
    is_blank: bool
    values: Floats | None = None
    configured: Floats | None = None


@dataclass
class StepError:
    message: str
    layer: int | None = None
    function: str | None = None
    statement: str | None = None
    tensors: list[NamedTensor] | None = None
    missing: MissingName | None = None
    owner: str | None = None
    is_stop: bool | None = None


@dataclass
class StepDetails:
    rows: list[Outcome] = field(default_factory=list)
    sequences: list[SequenceRecord] = field(default_factory=list)
    layers: list[LayerRecord] = field(default_factory=list)
    masks: list[MaskRecord] = field(default_factory=list)
    inputs: list[InputRecord] = field(default_factory=list)
    transfers: list[Transfer] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    embeddings: list[FedEmbedding] | None = None
    applied_positions: list[list[int]] | None = None
    key_positions: list[list[int]] | None = None
    source: str | None = None
    edits: list[str] | None = None
    settings: dict[str, str] | None = None
    sees_ahead: str | None = None
    needs_reference: bool | None = None
    attachments: list[RequestAttachment] | None = None
    side_inputs: list[str] | None = None
    sources: list[Source] | None = None
    cross: list[CrossRead] | None = None
    dropout: Dropout | None = None
    scatter: Scatter | None = None
    frequencies: list[Frequencies] | None = None
    pool: PoolRecord | None = None
    batch: BatchColumns | None = None
    error: StepError | None = None


@dataclass(eq=False)
class StepRecord:
    """A row of `steps`, with its details and with the requests and embedding rows that it is the first to meet."""

    rows: int
    fed: int
    origins: list[str]
    chosen: list[int]
    details: StepDetails = field(default_factory=StepDetails)
    cache: int | None = None
    past: int = 0
    seconds: float = 0
    ids: list[list[Any]] = field(default_factory=list)  # an id, or one for each codebook
    positions: list[Any] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)
    floats: bytes = b""
    requests: list[Request] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)  # that only `details.batch` mentions
    new_embeddings: dict[str, bytes] = field(default_factory=dict)  # float32, by digest
    number: int | None = None  # given when it is written

    def outcome_of(self, sequence: SequenceRecord) -> Outcome | None:
        outcome = sequence.outcome or self.details.rows[sequence.row]
        index = outcome.choice_index
        return outcome if index is not None and 0 <= index - sequence.begin < sequence.fed else None
