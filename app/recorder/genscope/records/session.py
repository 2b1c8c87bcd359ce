"""What a trace says once: who wrote it, and its models."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

FULL, SLIDING, RECURRENT = "full_attention", "sliding_attention", "linear_attention"


@dataclass
class SessionRecord:
    writer: str
    versions: dict[str, str]
    command: str
    rank: int | None
    group: str | None
    script: str | None
    run_id: str
    part: int | None
    ranks: int | None
    options: list[str] | None
    verifies: bool | None
    holds_sequence: bool = False
    keeps: str | None = None


@dataclass
class Ending:
    remarks: list[str]
    lost: list[str]
    traces: int | None = None
    idle: bool | None = None


@dataclass
class Device:
    name: str
    description: str


@dataclass
class Holding:
    device: str
    bytes: int


@dataclass
class ModuleInfo:
    kind: str
    name: str
    sizes: dict[str, int] | None = None


@dataclass
class LayerInfo:
    name: str
    weights: list[Holding]
    mask: str = ""
    window: int | None = None
    may_have_window: bool | None = None
    chunk: int | None = None
    blocks: list[ModuleInfo] = field(default_factory=list)


@dataclass
class Placeholder:
    kind: str
    id: int
    is_declared: bool


@dataclass
class ChatForm:
    end_of_turn: int | None
    starts_with_bos: bool
    after_user: str
    generation_prompt: str
    specials: list[str]


@dataclass
class SpecialTokens:
    bos: int | None = None
    pad: int | None = None
    eos: int | None = None
    placeholders: list[Placeholder] = field(default_factory=list)
    chat: ChatForm | None = None
    adds_bos: bool | None = None


@dataclass
class HeadRecord:
    equals_embedding: bool
    in_checkpoint: int
    in_model: int


@dataclass
class ModelInfo:
    name: str
    family: str = ""
    path: str = ""
    dtype: str = ""
    positions: str = ""
    position_axes: int = 1
    width: int = 0
    vocabulary: int = 0
    context: int | None = None
    parameters: int = 0
    embedding_norm: float = 0
    eos_ids: list[int] = field(default_factory=list)
    devices: list[Device] = field(default_factory=list)
    embedding_weights: list[Holding] = field(default_factory=list)
    head_weights: list[Holding] = field(default_factory=list)
    layers: list[LayerInfo] = field(default_factory=list)
    tokens: SpecialTokens | None = None
    has_encoder: bool | None = None
    image_marker: str | None = None
    head: HeadRecord | None = None
    ranks: list[int] | None = None


@dataclass(eq=False)
class ModelRecord:
    """A row of `models`, with the source of its rows of `tokens`."""

    info: ModelInfo
    pieces_of: Callable[[Iterable[int]], dict[int, bytes]] = lambda tokens: {}
    number: int | None = None  # given when it is first written
    is_written: bool = False  # as `info` now stands
