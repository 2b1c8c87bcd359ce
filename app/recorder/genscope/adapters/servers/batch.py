"""What an adapter tells of a server's requests and of one step, in no server's terms."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ...capture.attention.parts import LayerParts
from ...capture.step.logits import largest
from ...capture.tensors import Floats, Integers, on_host
from ...records.schema import NO_TOKEN, BlockCopy, PagedStates, RequestAttachment, StepError, Tops

TOP_K = 5  # they are most of a step's bytes
COMPILED = (
    "the server's model is compiled, so its layers' outputs were not recorded, and only its logits can be compared"
)


def tops_of(logits: Tensor, have_logits: list[bool] | None = None) -> Tops:
    """`logits` are [requests, vocabulary], for all of the batch's requests or for those that have some."""
    logits = logits.float()
    values, ids = (each[:, :TOP_K] for each in largest(logits))
    tops = on_host(torch.stack([ids.float(), values, (values - logits.logsumexp(1, keepdim=True)).exp()]))
    if have_logits is None:
        return Tops(*tops)
    spread = np.full((len(tops), len(have_logits), tops.shape[2]), NO_TOKEN, np.float32)
    spread[:, have_logits] = tops
    return Tops(*spread)


@dataclass
class ArrivedRequest:
    """A request as it arrived."""

    name: str
    ids: list[int]  # NO_TOKEN where a row stands
    rows: dict[int, Tensor] = field(default_factory=dict)  # the embeddings that were given, by position
    media: dict[int, str] = field(default_factory=dict)  # for the rows that the model makes, a digest of their source
    adapter: RequestAttachment | None = None
    settings: dict[str, str] = field(default_factory=dict)
    max_new_tokens: int | None = None
    stop_ids: list[int] = field(default_factory=list)
    is_whole: bool = True  # false if the server has kept the start of its prompt to itself


@dataclass
class Attention:
    """The layers that read the same blocks through the same window."""

    layers: list[int]
    block_size: int
    window: int | None  # that the kernel is given, with the query's own key
    slots: list[int]  # for each position fed
    lengths: list[int]  # for each request, the keys that the kernel is told of
    tables: Integers  # [requests, most blocks]
    copies: list[BlockCopy] = field(default_factory=list)
    has_plain_mask: bool = True  # whether the window and the lengths say all that its mask does
    loaded: list[int] = field(default_factory=list)  # the blocks of prefix hits that were filled from outside


@dataclass
class Batch:
    names: list[str]  # of its requests, in order
    starts: list[int]  # of each in the row, and then the row's end
    pasts: list[int]
    ids: list[int]
    positions: list[int]
    embeddings: Tensor | None = None  # [fed, width], if the model was given those
    attention: list[Attention] = field(default_factory=list)
    states: list[PagedStates] = field(default_factory=list)
    pool_failure: str = ""  # why those could not be read
    layers: list[int] = field(default_factory=list)  # whose outputs were read
    summaries: Floats | None = None  # [layers, fed, 6]
    parts: dict[int, LayerParts] = field(default_factory=dict)  # by layer, for the reference
    tops: Tops | None = None
    chosen: list[list[int]] = field(default_factory=list)
    seconds: float = 0
    remarks: list[str] = field(default_factory=list)
    error: StepError | None = None
