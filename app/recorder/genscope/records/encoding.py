"""Records as the JSON and the floats of a row."""

import dataclasses
import functools
import json
import typing
from array import array
from collections.abc import Sequence
from typing import Any


@functools.cache
def layout_of(kind: type) -> tuple[set[str], dict[str, str | None]] | None:
    """A record's fields that are left out when empty, and those that are stored under another name or not at all."""
    if not dataclasses.is_dataclass(kind):
        return None
    optional, renamed = set(), {}
    for each in dataclasses.fields(kind):
        origin = typing.get_origin(each.type) or each.type
        has_default = each.default is not dataclasses.MISSING or each.default_factory is not dataclasses.MISSING
        if has_default and origin in (bool, str, list, dict, Sequence):
            optional.add(each.name)
        if origin is typing.Annotated:
            renamed[each.name] = typing.get_args(each.type)[1]
    return optional, renamed


def encode(record: object, placed: bytes = b"") -> tuple[str, bytes]:
    """`placed` are floats that the record already points into."""
    floats = bytearray(placed)

    def as_json(value: Any) -> dict[str, Any]:
        if (layout := layout_of(type(value))) is not None:  # type: ignore[arg-type]
            optional, renamed = layout
            fields = {
                name: each for name, each in vars(value).items() if (each if name in optional else each is not None)
            }
            for name, stored_name in renamed.items():
                if (each := fields.pop(name, None)) is not None and stored_name:
                    fields[stored_name] = each
            return fields
        at = len(floats) // 4
        floats.extend(value.tobytes())
        if type(value) is not array:
            return {"at": at, "shape": value.shape}
        return {"at": at, "integers": len(value)} if value.typecode == "i" else {"at": at, "shape": [len(value)]}

    text = json.dumps(record, default=as_json, separators=(",", ":"), ensure_ascii=False, check_circular=False)
    return text.encode(errors="replace").decode(), bytes(floats)  # a file's name may not be valid Unicode
