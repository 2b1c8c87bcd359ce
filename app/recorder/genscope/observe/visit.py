"""What was seen of one layer in one step."""

from dataclasses import dataclass

from ..records.schema import ShardRecord
from .attention import AttentionCall, LayerAttention, Noted
from .masks import VisibleKeys
from .projections import Capture
from .states import Found
from .taps import Arguments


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
