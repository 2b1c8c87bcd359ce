"""How near right runs of published models come to the tolerance in half precision, and the smallest bug that is found.

usage: rounding.py [MODEL...]

The six right runs sample from two prompts, and use padding, a static cache, beams and chunked prefill. The bugs scale
up the middle layer's attention output in decode steps, or shift a position by one.
"""

import itertools
import json
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
import transformers as tf

import genscope
from genscope.capture.model.anatomy import find_layers
from genscope.recording.checker import verdict_of
from genscope.reference.checks import distances

MODELS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
TEXT = (Path(__file__).parents[2] / "ui/LICENSE").read_text()
TIMES_THE_FLOOR = 3
SIZES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1)


def stored(trace, query):
    with closing(sqlite3.connect(trace)) as database:
        for info, blob in database.execute(query):
            floats = np.frombuffer(blob, "<f4")

            def resolve(field, floats=floats):
                is_array = set(field) == {"at", "shape"}
                return (
                    floats[field["at"] :][: int(np.prod(field["shape"]))].reshape(field["shape"]) if is_array else field
                )

            yield json.loads(info, object_hook=resolve)


def tolerance_and_share(trace):
    """By layer; and the largest part of it that a step takes."""
    floors = [each["layers"] for each in stored(trace, "SELECT info, floats FROM attachments WHERE kind = 'rounding'")]
    tolerance, share = TIMES_THE_FLOOR * np.max(floors, 0), 0
    steps = list(stored(trace, "SELECT info, floats FROM steps JOIN details USING (id) ORDER BY step"))
    for due in stored(trace, "SELECT info, floats FROM attachments WHERE kind = 'reference_output'"):
        places = np.concatenate([np.arange(*run) for run in due["indices"]])
        layers = steps[due["step"]]["layers"]
        ours = np.stack([np.dstack([each["projection"], each["norm"]])[due["row"], places] for each in layers])
        share = max(share, (distances(ours, np.dstack([due["projection"], due["norm"]])).max(1) / tolerance).max())
    return tolerance, share


def decode(model, ids, chunk=None, shift=0, steps=12):
    cache = tf.DynamicCache()
    for part in ids.split(chunk or ids.shape[1], 1):
        logits = model(part, past_key_values=cache).logits
    for _ in range(steps):
        position = torch.tensor([[cache.get_seq_length() + shift]])
        logits = model(logits[:, -1:].argmax(-1), past_key_values=cache, position_ids=position).logits


def right_runs(model, ids):
    few = dict(max_new_tokens=24, min_new_tokens=24, pad_token_id=0)
    mask = (torch.arange(40) >= torch.tensor([[0], [11], [30]])).long()
    yield lambda: model.generate(ids[:, :3], do_sample=True, **few)
    yield lambda: model.generate(ids[:, 50:90], do_sample=True, **few)
    yield lambda: model.generate(ids[0, 100:220].view(3, 40), attention_mask=mask, **few)
    yield lambda: model.generate(ids[:, 300:330], cache_implementation="static", **few)
    yield lambda: model.generate(ids[:, 400:420], num_beams=3, **few)
    yield lambda: decode(model, ids[:, 500:800], chunk=64)


def is_found(model, program, trace):
    with genscope.record(model, trace, verify=True):
        program()
    return any(each["rule"] == "reference-mismatch" for each in verdict_of(trace)["findings"])


def smallest_found(model, ids, trace):
    """The middle layer's attention gives too much, by that share, in decode steps alone."""
    layers = find_layers(model.base_model)
    attention = next(part for name, part in layers[len(layers) // 2][1].named_children() if "attn" in name)
    kind = type(attention)

    class Spoiled(kind):
        def forward(self, *args, **kwargs):
            output, *rest = super().forward(*args, **kwargs)
            return output * (1 + size * (output.shape[1] == 1)), *rest

    try:
        attention.__class__ = Spoiled
        for size in SIZES:
            if is_found(model, lambda: decode(model, ids[:, 50:90]), trace):
                return f"{size:.0%}"
        return "none"
    finally:
        attention.__class__ = kind


@torch.no_grad()
def main(names):
    tf.logging.set_verbosity_error()
    trace = Path(tempfile.mkdtemp()) / "run.gstrace"
    for name, dtype in itertools.product(names, (torch.bfloat16, torch.float16)):
        torch.manual_seed(0)
        model = tf.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        ids = tf.AutoTokenizer.from_pretrained(name)(" ".join(TEXT.split()[:800]), return_tensors="pt").input_ids
        runs = [(is_found(model, run, trace), *tolerance_and_share(trace)) for run in right_runs(model, ids)]
        alarms, tolerances, shares = zip(*runs, strict=True)
        first, last = np.median(tolerances, 0)[[0, -1]]
        shifted = is_found(model, lambda: decode(model, ids[:, 50:90], shift=1), trace)  # noqa: B023 (called at once)
        print(
            f"{name}, {dtype}: tolerance {first:.2%} to {last:.2%}, right runs take {max(shares):.0%} of it, "
            f"{sum(alarms)} false alarms in {len(runs)}; a position off by one is found: {shifted}; "
            f"smallest error in one attention: {smallest_found(model, ids, trace)}",
            flush=True,
        )


if __name__ == "__main__":
    main(sys.argv[1:] or MODELS)
