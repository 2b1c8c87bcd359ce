"""Measures the peak resident memory of `genscope-cli run` on the CPU, and exits 1 if a target is missed.

large     Nemotron 3 Nano 4B in FP8, with random weights, against the size of its file. It needs 6 GB of disk a while.
context   a checkpoint at one length of prompt and at ten times that, against its weights and its cache.

usage: memory.py {large,context}
"""

import argparse
import json
import math
import os
import sqlite3
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[2]
NEMOTRON = dict(
    model_type="nemotron_h",
    torch_dtype="bfloat16",
    hybrid_override_pattern="M-M-M-MM-M-M*-M-M*-M-M-M*-M-M-MM*-MMM-M-M-",
    hidden_size=3136,
    intermediate_size=12544,
    vocab_size=131072,
    tie_word_embeddings=False,
    num_attention_heads=40,
    num_key_value_heads=8,
    head_dim=128,
    mamba_num_heads=96,
    mamba_head_dim=80,
    ssm_state_size=128,
    n_groups=8,
    conv_kernel=4,
    quantization_config=dict(quant_algo="FP8"),
)


def nemotron_tensors():
    """Name, type and shape. The Mamba and MLP projections are 8-bit."""
    width, heads, inner = NEMOTRON["hidden_size"], NEMOTRON["mamba_num_heads"], NEMOTRON["intermediate_size"]
    mamba = heads * NEMOTRON["mamba_head_dim"]
    channels = mamba + 2 * NEMOTRON["n_groups"] * NEMOTRON["ssm_state_size"]
    query, key = (NEMOTRON[count] * NEMOTRON["head_dim"] for count in ("num_attention_heads", "num_key_value_heads"))
    matrices = {
        "M": dict(in_proj=[mamba + channels + heads, width], out_proj=[width, mamba]),
        "-": dict(up_proj=[inner, width], down_proj=[width, inner]),
        "*": dict(q_proj=[query, width], k_proj=[key, width], v_proj=[key, width], o_proj=[width, query]),
    }
    small = {"conv1d.weight": [channels, 1, NEMOTRON["conv_kernel"]], "conv1d.bias": [channels], "norm.weight": [mamba]}
    small.update(A_log=[heads], D=[heads], dt_bias=[heads])
    yield "backbone.embeddings.weight", "BF16", [NEMOTRON["vocab_size"], width]
    yield "lm_head.weight", "BF16", [NEMOTRON["vocab_size"], width]
    yield "backbone.norm_f.weight", "BF16", [width]
    for index, kind in enumerate(NEMOTRON["hybrid_override_pattern"]):
        layer = f"backbone.layers.{index}"
        yield f"{layer}.norm.weight", "BF16", [width]
        for name, shape in matrices[kind].items():
            yield f"{layer}.mixer.{name}.weight", "BF16" if kind == "*" else "F8_E4M3", shape
            if kind != "*":
                yield f"{layer}.mixer.{name}.weight_scale", "F32", []
        for name, shape in small.items() if kind == "M" else ():
            yield f"{layer}.mixer.{name}", "BF16", shape


def write_nemotron(folder):
    """A block of random values, repeated, so that making the file takes little memory or time."""
    random = np.random.default_rng(0)
    blocks = {
        "BF16": (random.normal(0, 0.05, 1 << 20).astype("<f4").view("<u4") >> 16).astype("<u2"),
        "F8_E4M3": random.integers(0x20, 0x7F, 1 << 21, "u1") | random.integers(0, 2, 1 << 21, "u1") << 7,
        "F32": np.array([1e-4], "<f4"),
    }
    header, end = {}, 0
    for name, dtype, shape in nemotron_tensors():
        begin, end = end, end + math.prod(shape) * blocks[dtype].itemsize
        header[name] = dict(dtype=dtype, shape=shape, data_offsets=[begin, end])
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    (folder / "config.json").write_text(json.dumps(NEMOTRON))
    with open(folder / "model.safetensors", "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for entry in header.values():
            block, count = blocks[entry["dtype"]], math.prod(entry["shape"])
            for done in range(0, count, block.size):
                file.write(block[: count - done])


def run(cli, model, scratch, prompt, steps):
    """The peak in bytes, and the record of the last step."""
    ids = ",".join(str(3 + index % 1000) for index in range(prompt))
    trace = scratch / "run.gstrace"
    command = [
        cli,
        "run",
        model,
        "--ids",
        ids,
        "--max-new-tokens",
        str(steps),
        "--no-verify",
        "--ignore-eos",
        "--trace",
        trace,
    ]
    process = subprocess.Popen([*command, "--devices", "cpu:0"], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != 0:
        raise SystemExit(f"genscope-cli exited with {process.returncode}")
    with closing(sqlite3.connect(trace)) as database:
        query = "SELECT info, seconds FROM details JOIN steps USING (id) ORDER BY id DESC"
        info, seconds = database.execute(query).fetchone()
    return usage.ru_maxrss * 1024, {**json.loads(info), "seconds": seconds}


def cache_bytes(step):
    shards = [shard for layer in step["layers"] for shard in layer["shards"]]
    return sum(shard[kind]["bytes"] for shard in shards for kind in ("kv", "state") if kind in shard)


def measure_large(cli, scratch):
    write_nemotron(scratch)
    size = (scratch / "model.safetensors").stat().st_size
    peak, last = run(cli, scratch, scratch, 16, 8)
    print(f"file {size / 1e6:.0f} MB, cache {cache_bytes(last) / 1e6:.0f} MB, peak {peak / 1e6:.0f} MB: ", end="")
    print(f"{peak / size:.2f}× the file (at most 1.3×); last step {last['seconds']:.2f} s")
    return peak <= 1.3 * size


def measure_context(cli, scratch, model):
    weights = sum(file.stat().st_size for file in model.glob("*.safetensors"))
    holds = True
    for prompt in (500, 5000):
        peak, last = run(cli, model, scratch, prompt, 8)
        rest = peak - weights - cache_bytes(last)
        print(f"prompt {prompt}: weights {weights / 1e6:.0f} MB, cache {cache_bytes(last) / 1e6:.0f} MB, ", end="")
        print(f"the rest {rest / 1e6:.0f} MB (at most 400)")
        holds = holds and rest <= 400e6
    return holds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["large", "context"])
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    parser.add_argument("--model", type=Path, help="for `context`; default: BUILD/bench/smollm2, which speed.py makes")
    options = parser.parse_args()
    cli = options.build / "bin" / "genscope-cli"
    # Not in /tmp, which may itself be memory.
    with tempfile.TemporaryDirectory(dir=options.build) as scratch:
        if options.what == "large":
            return measure_large(cli, Path(scratch))
        return measure_context(cli, Path(scratch), options.model or options.build / "bench" / "smollm2")


if __name__ == "__main__":
    raise SystemExit(0 if main() else 1)
