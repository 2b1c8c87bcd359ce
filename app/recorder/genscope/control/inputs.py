"""Text, ids and embedding rows, as the positions that they become."""

from dataclasses import dataclass
from typing import Any

from ..base.errors import InputError
from .journal import EMBEDDING, PROMPT, Item
from .live_model import LiveModel

MOST_ROWS = 4096


@dataclass
class Segment:
    """A row of the trace's `segments`."""

    info: dict[str, Any]
    floats: bytes


def ids_of(text: str, live: LiveModel, is_start: bool) -> list[int]:
    if live.encode is None:
        raise live.refusal("no tokenizer was found for it, so give token ids")
    return live.encode(text, is_start)


def require_tokens(ids: list[int], live: LiveModel) -> None:
    for token in ids:
        if not 0 <= token < live.info.vocabulary:
            raise InputError(f"token id {token}", f"out of range: {live.info.name} has {live.info.vocabulary} tokens")


def items_of(segments: list[Segment], live: LiveModel, lengths: list[int], first: int) -> list[list[Item]]:
    """For each row, of which some have these `lengths` already. The segments are numbered from `first`."""
    rows: list[list[Item]] = [[] for _ in lengths]
    for number, segment in enumerate(segments, first):
        info, row = segment.info, segment.info["row"]
        if row > len(rows) or row >= MOST_ROWS:
            cause = "the row before it has no input" if row > len(rows) else f"a batch has at most {MOST_ROWS} rows"
            raise InputError(f"row {row}", cause)
        if info["kind"] == "text" and not info.get("ids"):
            info["ids"] = ids_of(info.get("text", ""), live, row == len(rows))
        rows += [[]] * (row == len(rows))
        require_tokens(info.get("ids", []), live)
        rows[row] += [Item(PROMPT, token) for token in info.get("ids", ())]
        if info["kind"] == "embeddings":
            shape, size = info["embeddings"]["shape"], 4 * live.model.table.shape[1]
            if shape[1:] != [size // 4]:
                cause = f"its shape is {shape}, but {live.info.name} takes rows of {size // 4} values"
                raise InputError(info.get("source", "the embeddings"), cause)
            rows[row] += [
                Item(EMBEDDING, embedding=segment.floats[at * size : (at + 1) * size], segment=number, segment_row=at)
                for at in range(shape[0])
            ]
    return rows
