"""What was seen of one layer in one step."""

from dataclasses import dataclass

from ...records.schema import ShardRecord
from ..attention.call import AttentionCall, LayerAttention, Noted
from ..attention.masks import VisibleKeys
from ..attention.projections import Capture
from ..model.states import Found
from ..taps.methods import Arguments


@dataclass(slots=True)
class LayerVisit:
    index: int
    shard: ShardRecord
    arguments: Arguments | None  # until they are read
    noted: list[Noted] | None = None  # likewise
    attention: LayerAttention | None = None
    attended: AttentionCall | None = None
    entering: VisibleKeys | None = None  # the positions that enter its state
    found: Found | None = None
    cache_index: int = 0
    key_count: int | None = None  # of those that the cache gave back
    values: Capture | None = None
    query: Capture | None = None
    key: Capture | None = None
    has_opaque_kernel: bool = False  # it attends, through a kernel whose arguments cannot be followed
    has_false_state: bool = False  # what looked like its state has just changed its size
