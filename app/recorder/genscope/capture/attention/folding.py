"""Attention whose grouped heads stand where its queries do, which saves repeating the keys for each head."""

from torch import Tensor

from ..taps.methods import Arguments
from .call import LayerAttention
from .masks import VisibleKeys


def folded_heads(attention: LayerAttention, query: Tensor) -> int:
    """How many heads may lie along the queries of [batch, heads, queries, width], going by its sizes alone."""
    heads, rest = divmod(query.shape[2], attention.fed or 1)
    return heads if len(query) == attention.rows and heads > 1 and not rest and not attention.calls else 1


def unfolded(tensor: Tensor, fed: int, is_by_head: bool = True) -> Tensor:
    """[batch, all heads, fed, width]. `is_by_head` says that each head's queries lay together."""
    split: Tensor = tensor.unflatten(2, (-1, fed)) if is_by_head else tensor.unflatten(2, (fed, -1)).transpose(2, 3)
    return split.flatten(1, 2)


def seen_by_each_head(visible: VisibleKeys, fed: int, is_by_head: bool) -> VisibleKeys | None:
    """None unless all the heads see the same keys in that order, which the queries of other positions would not."""
    heads, runs = visible.queries // fed, []
    for row in range(visible.rows):
        for query in range(fed):
            places = range(query, heads * fed, fed) if is_by_head else range(query * heads, (query + 1) * heads)
            runs.append(visible.of(row, places[0]))
            if any(visible.of(row, place) != runs[-1] for place in places):
                return None
    return VisibleKeys(visible.rows, fed, visible.keys, runs, visible.implied)


def add_call(
    attention: LayerAttention, query: Tensor, key: Tensor, value: Tensor, visible: VisibleKeys, given: Arguments
) -> None:
    """As `LayerAttention.add`, for a call whose heads may be folded."""
    fed, queries = attention.fed, query.shape[2]
    is_folded = queries > fed and folded_heads(attention, query) > 1
    if not is_folded or visible.queries != queries or query.shape[1] % key.shape[1]:
        attention.add(query, key, value, visible, given)
        return
    orders = {order: seen_by_each_head(visible, fed, order) for order in ((True,) if fed == 1 else (True, False))}
    fitting = [(order, seen) for order, seen in orders.items() if seen is not None]
    if len(fitting) != 1:
        return
    is_by_head, seen = fitting[0]
    given = dict(given)
    for name in ("attn_mask", "scores") if attention.keep is not None else ():
        if (lines := given.get(name)) is not None:
            whole = lines.expand(*query.shape[:3], -1) if name == "attn_mask" else lines
            given[name] = unfolded(whole, fed, is_by_head)
    attention.add(unfolded(query, fed, is_by_head), key, value, seen, given)
