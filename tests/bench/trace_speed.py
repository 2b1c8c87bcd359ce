"""How `check`, `diff` and `check --model` grow with a trace, beside Python's `json` only parsing its steps.

usage: trace_speed.py [GENSCOPE-CLI]

The traces are of a two-layer Llama, and each time is the least of three runs of the whole command. A reader holds 256
steps, so the sizes lie on both sides of that. `diff` compares 32 rows with 4 rows that use no cache.
"""

import subprocess
import tempfile
import time
from pathlib import Path

import torch
import transformers
from files_bench import CLI, read_details

MANY_STEPS, LARGE_BATCH = 100_000, 32
AROUND_WHAT_IS_KEPT = (250, 300, 600)  # a reader holds 256 steps


def seconds(work):
    """The least of three."""
    times = []
    for _ in range(3):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)


def cli(*arguments):
    subprocess.run([CLI, *map(str, arguments)], check=True, capture_output=True)


def generate(model, trace, steps, *inputs):
    cli("run", model, *inputs, "--no-verify", "--ignore-eos", "--max-new-tokens", steps, "--trace", trace)


def report(what, trace, *arguments):
    ours, peer = seconds(lambda: cli(*arguments)), seconds(lambda: read_details(trace))
    print(f"{what}: {ours:.2f} s; Python parses the trace in {peer:.2f} s", flush=True)


def main(folder):
    torch.manual_seed(0)
    sizes = dict(vocab_size=256, hidden_size=32, intermediate_size=64, num_attention_heads=2, num_key_value_heads=1)
    config = transformers.LlamaConfig(num_hidden_layers=2, max_position_embeddings=2 * MANY_STEPS, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(model := folder / "model")
    stepped, whole = folder / "stepped.gstrace", folder / "whole.gstrace"
    rows = [word for row in range(LARGE_BATCH) for word in ("--next-row", "--ids", 3 + row)][1:]
    for steps in AROUND_WHAT_IS_KEPT:
        generate(model, stepped, steps, *rows)
        # Each of its later steps has its counterparts in all the earlier steps of the other.
        generate(model, whole, steps, *rows[: 3 * 4 - 1], "--cache", "none")
        report(f"check --model, {LARGE_BATCH} rows, {steps} steps", stepped, "check", stepped, "--model", model)
        report(f"diff, {steps} steps against a run with no cache", whole, "diff", whole, stepped)
    generate(model, stepped, MANY_STEPS, "--ids", 3)
    report(f"check, {MANY_STEPS} steps", stepped, "check", stepped)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
