"""Writes messages for the protocol's fuzzer to start from, with the records of the sample traces.

usage: protocol_seeds.py FOLDER
"""

import json
import sqlite3
import struct
import sys
from pathlib import Path

FLOATS = struct.pack("<8f", *range(8))
ARRAY = {"at": 0, "shape": [2, 4]}


def frame(text, floats):
    parts = [json.dumps({"is": "answer", "record": [0, 1]}).encode(), text.encode(), floats or b""]
    return struct.pack("<Q", 2) + b"".join(struct.pack("<Q", len(part)) + part for part in parts)


def records():
    yield json.dumps(ARRAY), FLOATS
    yield json.dumps({"ids": [3, 4], "logits": {"at": 0, "shape": [2]}}), FLOATS
    for sample in sorted((Path(__file__).parents[1] / "core/trace/samples").glob("*.gstrace")):
        trace = sqlite3.connect(f"{sample.as_uri()}?immutable=1", uri=True)
        yield from trace.execute("SELECT info, NULL FROM models UNION ALL SELECT info, floats FROM segments")
        yield from trace.execute("SELECT info, floats FROM attachments GROUP BY kind")
        session = json.loads(trace.execute("SELECT info FROM session").fetchone()[0])
        yield from ((json.dumps(value), None) for value in session.values() if isinstance(value, dict))


for number, record in enumerate(records()):
    (Path(sys.argv[1]) / f"seed-{number}").write_bytes(frame(*record))
