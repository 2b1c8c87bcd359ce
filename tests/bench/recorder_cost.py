"""What recording adds to `generate`. usage: recorder_cost.py [--model NAME --dtype TYPE --prompt N] [--rounds N]

Runs with and without the recorder take turns, so that a pair meets the machine in the same state. Each is timed whole:
the prefill, the decode steps, and starting and closing the recording.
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


def seconds_of(model, prompt, tokens, trace):
    started = time.perf_counter()
    with genscope.record(model, trace) if trace else nullcontext():
        options = dict(max_new_tokens=tokens, min_new_tokens=tokens, do_sample=False, pad_token_id=0)
        model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)
    return time.perf_counter() - started


def measure(name, dtype, length, options):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype))
    prompt = torch.randint(100, 20000, (1, length), generator=torch.Generator().manual_seed(0))
    with tempfile.TemporaryDirectory() as folder:
        traces = [None, Path(folder) / "run.gstrace"]
        for trace in traces:
            seconds_of(model, prompt[:, :32], 4, trace)
        rounds = [
            {trace: seconds_of(model, prompt, options.tokens, trace) for trace in traces[:: 1 if turn % 2 else -1]}
            for turn in range(options.rounds)
        ]
    plain = statistics.median(each[None] for each in rounds)
    low, middle, high = statistics.quantiles([each[traces[1]] / each[None] - 1 for each in rounds])
    print(f"{name} {dtype}, {length} + {options.tokens} tokens: {plain:.2f} s, and {middle:.1%} more recorded", end="")
    print(f" (half of {len(rounds)} pairs from {low:.1%} to {high:.1%})", flush=True)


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
