"""Records as the JSON and the floats of a row."""

import json
from array import array
from typing import Any

from .pool import BlockCopy
from .steps import LayerRecord, StepRecord, Transfer


def encode(record: object, placed: bytes = b"") -> tuple[str, bytes]:
    """`placed` are floats that the record already points into."""
    floats = bytearray(placed)

    def fields_of(value: Any) -> dict[str, Any]:
        if type(value) is array and value.typecode == "i":
            floats.extend(value)
            return {"at": len(floats) // 4 - len(value), "integers": len(value)}
        if type(value) is Transfer or type(value) is BlockCopy:
            return {name.rstrip("_"): each for name, each in vars(value).items()}
        if not hasattr(value, "tobytes"):
            return {name: each for name, each in vars(value).items() if each is not None}
        at = len(floats) // 4
        floats.extend(value.tobytes())
        return {"at": at, "shape": [len(value)] if isinstance(value, array) else value.shape}

    text = json.dumps(record, default=fields_of, separators=(",", ":"), ensure_ascii=False, check_circular=False)
    return text.encode(errors="replace").decode(), bytes(floats)  # a file's name may not be valid Unicode


class Repeats:
    """Encodes records without floats, most of which equal the one before."""

    def __init__(self) -> None:
        self._last: dict[str, Any] | None = None
        self._text = "null"

    def __call__(self, record: object) -> str:
        fields = None if record is None else vars(record)
        if fields != self._last:
            self._last, self._text = fields, encode(record)[0]
        return self._text


def encode_layer(layer: LayerRecord, caches: Repeats) -> str:
    shard, projection, norm = layer.shards[0], layer.projection, layer.norm
    if projection is None or norm is None or shard.inputs is None:
        return encode(layer)[0]
    rows, fed = norm.shape
    return (
        f'{{"layer":{layer.layer},"mask":{"null" if layer.mask is None else layer.mask},'
        f'"projection":{{"at":{projection.at},"shape":[{rows},{fed},4]}},'
        f'"norm":{{"at":{norm.at},"shape":[{rows},{fed}]}},"non_finite":{layer.non_finite},'
        f'"shards":[{{"device":"{shard.device}","inputs":{shard.inputs},"kv":{caches(shard.kv)}}}]}}'
    )


def encode_details(record: StepRecord) -> tuple[str, bytes]:
    """Layers and inputs are most of a step, and the general way would cost a small model a fortieth of its time."""
    details = record.details
    if details.batch is not None or any(layer.shards[0].state is not None for layer in details.layers):
        return encode(details, record.floats)
    rest = {name: each for name, each in vars(details).items() if each is not None and name not in ("layers", "inputs")}
    text, floats = encode(rest, record.floats)
    caches = Repeats()
    layers = ",".join([encode_layer(layer, caches) for layer in details.layers])
    return f'{text[:-1]},"layers":[{layers}],"inputs":[{",".join(map(Repeats(), details.inputs))}]}}', floats
