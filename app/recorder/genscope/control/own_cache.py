"""The cache of genscope's own loop, which is brought to any step by feeding again what that step left in it."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
import torch

from ..adapters.driver import Feed
from ..capture.tensors import on_host
from ..records.edits import Edit
from ..records.schema import RECURRENT
from ..reference.checks import looks_same
from .following import Following
from .journal import PADDING, Entry, Item
from .live_model import LiveModel
from .plan import Plan
from .sampling import RunOptions
from .watcher import UnwrittenStep

DIFFERS = (
    "genscope's own loop gives different logits for step {} than the program did, so your change is not the only "
    "difference between this branch and the program's run"
)
Report = Callable[[float], None]


def is_recurrent(live: LiveModel) -> bool:
    """Several of transformers' recurrent layers ignore their state in a step of more than one position."""
    return any(layer.mask == RECURRENT for layer in live.info.layers) or any(
        "recurrent" in kinds for kinds in live.model.kinds
    )


def feed_of(rows: Sequence[Sequence[Item]], mask: torch.Tensor, edits: Sequence[Edit]) -> Feed:
    ids = torch.tensor([[max(item.token, 0) for item in row] for row in rows])
    embeddings = {
        (row, index): torch.from_numpy(np.frombuffer(item.embedding, np.float32).copy())
        for row, items in enumerate(rows)
        for index, item in enumerate(items)
        if item.embedding
    }
    real = torch.tensor([[item.origin != PADDING for item in row] for row in rows])
    return Feed(ids, embeddings, torch.cat([mask, real], 1), [each for each in edits if each.kind != "choose"])


class OwnCache:
    def __init__(self) -> None:
        self.holds: Entry | None = None  # the step that left it as it is
        self._mask = torch.zeros(0, 0, dtype=torch.int64)
        self._kind, self._capacity = "", 0

    def run(
        self,
        live: LiveModel,
        rows: Sequence[Sequence[Item]],
        edits: Sequence[Edit],
        report: Report,
        following: Following | None = None,
    ) -> UnwrittenStep:
        feed, layers = feed_of(rows, self._mask, edits), len(live.info.layers)
        self.holds = None
        taken = live.take(feed, lambda layer: report((layer + 1) / layers), following)
        self._mask = feed.mask
        return taken

    def _can_go_on(self, plan: Plan, options: RunOptions) -> bool:
        has_room = options.cache != "static" or options.max_cache_len or plan.past + plan.waiting <= self._capacity
        is_there = self.holds is not None and self.holds is plan.source and self._mask.shape[1] == plan.past
        return bool(is_there and has_room and self._kind == options.cache)

    def prepare(self, live: LiveModel, plan: Plan, options: RunOptions, report: Report) -> UnwrittenStep | None:
        """Has it hold what the plan goes on from. Gives the last call that this took, if it took any."""
        if self._can_go_on(plan, options):
            return None
        self.holds, self._kind, self._mask = None, options.cache, torch.zeros(len(plan.rows), 0, dtype=torch.int64)
        self._capacity = options.max_cache_len or plan.past + plan.waiting + min(options.max_new_tokens, 1 << 12)
        live.driver.start(len(plan.rows), options.cache, self._capacity)

        edited = {each.past: each for each in plan.edited}
        cuts = {0, plan.past, *edited, *(each.end for each in plan.edited)}
        if is_recurrent(live):
            for begin, end in itertools.pairwise(sorted(cuts)[1:]):
                cuts.update(() if begin in edited else range(begin, end))
        held, last = [row.line.items() for row in plan.rows], None
        for begin, end in itertools.pairwise(sorted(cuts)):
            rows, edits = [items[begin:end] for items in held], edited[begin].edits if begin in edited else []
            last = self.run(live, rows, edits, lambda share: report((begin + share * (end - begin)) / plan.past))  # noqa: B023 (it is called at once)
            if (error := last.record.details.error) is not None:
                raise live.refusal(f"genscope's own loop could not fill its cache: {error.message}")
        if last is not None and plan.source is not None and not agrees(live, plan.source, last, plan.past):
            plan.remarks.append(DIFFERS.format(plan.source.place.step))
        return last


def agrees(live: LiveModel, source: Entry, again: UnwrittenStep, length: int) -> bool:
    """Rows may have been reordered since, so each is looked for among all."""
    logits, tops = again.kept.logits, [row.top for row in source.rows if row.top and row.line.length == length]
    if source.is_own or logits is None or len(tops) != len(logits):
        return True
    pairs = [(top.ids, np.asarray(top.logits)) for top in tops]
    return all(
        any(
            looks_same(on_host(row[ids]), then, np.maximum(np.abs(then).max(), 1), live.info.dtype)
            for ids, then in pairs
        )
        for row in logits
    )
