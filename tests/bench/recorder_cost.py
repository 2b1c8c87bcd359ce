"""What recording adds to `generate`. usage: recorder_cost.py [--model NAME --dtype TYPE --prompt N] [--rounds N]

Unrecorded runs take turns with recorded ones, with and without the reference, so that all meet the machine in the same
state. Each is timed whole: the prefill, the decode steps, and starting and closing the recording.

The published figures come from `--rounds 7`. Those runs are so short that the reference and the witnesses are limited
by their two seconds, and not by their share of the time.
"""

import argparse
import statistics
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import genscope

CASES = [
    ("openai-community/gpt2", "float32", 32),
    ("openai-community/gpt2", "float32", 960),
    ("HuggingFaceTB/SmolLM2-135M-Instruct", "bfloat16", 32),
    ("HuggingFaceTB/SmolLM2-135M-Instruct", "bfloat16", 4000),
]


WAYS = {"unrecorded": None, "recording": {"verify": False}, "with the reference": {}}


def seconds_of(model, prompt, tokens, trace, way):
    started = time.perf_counter()
    with nullcontext() if WAYS[way] is None else genscope.record(model, trace, **WAYS[way]):
        options = dict(max_new_tokens=tokens, min_new_tokens=tokens, do_sample=False, pad_token_id=0)
        model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)
    return time.perf_counter() - started


def measure(name, dtype, length, options):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype))
    prompt = torch.randint(100, 20000, (1, length), generator=torch.Generator().manual_seed(0))
    with tempfile.TemporaryDirectory() as folder:
        trace, ways = Path(folder) / "run.gstrace", list(WAYS)
        for way in ways:
            seconds_of(model, prompt[:, :32], 4, trace, way)
        rounds = [
            {way: seconds_of(model, prompt, options.tokens, trace, way) for way in ways[turn % 3 :] + ways[: turn % 3]}
            for turn in range(options.rounds)
        ]
    plain = statistics.median(each["unrecorded"] for each in rounds)
    print(f"{name} {dtype}, {length} + {options.tokens} tokens: {plain:.2f} s")
    for way in ways[1:]:
        low, middle, high = statistics.quantiles([each[way] / each["unrecorded"] - 1 for each in rounds])
        print(f"  {way}: {middle:.1%} more (half of {len(rounds)} rounds from {low:.1%} to {high:.1%})", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--prompt", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=60)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    for case in [(options.model, options.dtype, options.prompt)] if options.model else CASES:
        measure(*case, options)


if __name__ == "__main__":
    main()
