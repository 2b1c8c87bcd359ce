"""Processor time and peak memory to read embeddings, tokenizers and traces of two sizes, and to refuse larger files.

usage: files_bench.py [GENSCOPE-CLI]

Each figure is the least of three runs, less the program's startup, and is printed beside Python's time for that file.
"""

import json
import shutil
import sqlite3
import string
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

sys.path.insert(0, str(Path(__file__).parents[1] / "app"))
from test_limits import PAST_A_LIMIT, WIDTH

CLI = sys.argv[1] if len(sys.argv) > 1 else "build/bin/genscope-cli"
USUAL_ROWS = 100 * 4096 // WIDTH  # as many values as a 100-token soft prompt of a 7B model
USUAL_TOKENS = 128_000  # Llama 3's vocabulary
USUAL_STEPS = 2000

# How each is written, and how Python reads it.
FORMS = {
    "rows.npy": (np.save, np.load),
    "rows.npz": (np.savez_compressed, lambda path: np.load(path)["arr_0"]),
    "rows.safetensors": (lambda path, rows: save_file({"rows": rows}, path), load_file),
    "rows.txt": (np.savetxt, np.loadtxt),
    "rows.json": (
        lambda path, rows: path.write_text(json.dumps(rows.tolist())),
        lambda path: np.array(json.loads(path.read_text()), np.float32),
    ),
}


def cost(*arguments, says):
    """Seconds and megabytes, the least of three."""
    costs = []
    for _ in range(3):
        command = ["/usr/bin/time", "-f", "%U %S %M", CLI, *arguments]
        log = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False).stdout
        assert says in log, log
        user, system, kilobytes = map(float, log.split()[-3:])
        costs.append((user + system, kilobytes / 1000))
    return np.min(costs, axis=0)


def cost_of_inputs(*inputs, says="token id"):
    """The last input is bad, so nothing is generated."""
    return cost("run", *inputs, "--ids", "-1", says=says)


def report(name, ours, read, path):
    started = time.process_time()
    read(path)
    peer, size = time.process_time() - started, path.stat().st_size / 1e6
    print(f"{name}, {size:.0f} MB: {ours[0]:.2f} s, {ours[1]:.0f} MB; Python {peer:.2f} s", flush=True)


def write_tokenizer(path, size):
    """Each merge adds a letter to an earlier token."""
    tokens, merges = list(string.ascii_letters), []
    for stem in tokens:
        if len(tokens) >= size:
            break
        merges += [(stem, letter) for letter in string.ascii_letters]
        tokens += [stem + letter for letter in string.ascii_letters]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.save(str(path))


def write_trace(path, steps):
    """Of the built-in model, whose context is a number in its config and nothing else."""
    model = shutil.copytree(Path(__file__).parents[2] / "resources" / "demo", path.parent / "demo", dirs_exist_ok=True)
    config = json.loads((model / "config.json").read_text()) | {"max_position_embeddings": steps}
    (model / "config.json").write_text(json.dumps(config))
    run = [
        CLI,
        "run",
        model,
        "--ids",
        "5",
        "--no-verify",
        "--ignore-eos",
        "--max-new-tokens",
        str(steps),
        "--trace",
        path,
    ]
    subprocess.run(run, check=True, capture_output=True)


def read_details(trace):
    with closing(sqlite3.connect(trace)) as database:
        for info, _ in database.execute("SELECT info, floats FROM details"):
            json.loads(info)


def main():
    idle = cost_of_inputs()
    print(f"with no file: {idle[0]:.2f} s, {idle[1]:.0f} MB; the rest is beyond that")
    with tempfile.TemporaryDirectory() as folder:
        for name, (write, read) in FORMS.items():
            for times in (1, 10):
                path = Path(folder, name)
                write(path, np.random.default_rng(0).standard_normal((times * USUAL_ROWS, WIDTH), np.float32))
                report(f"{name} x{times}", cost_of_inputs("--embeds", path) - idle, read, path)
        for size in (USUAL_TOKENS, 10 * USUAL_TOKENS):
            write_tokenizer(path := Path(folder, "tokenizer.json"), size)
            ours = cost("tokenize", folder, "--prompt", "word", says="word") - idle
            report(f"a tokenizer of {size}", ours, lambda path: Tokenizer.from_file(str(path)), path)
        without_engine = cost("--help", says="check")
        for steps in (USUAL_STEPS, 10 * USUAL_STEPS):
            write_trace(path := Path(folder, "run.gstrace"), steps)
            ours = cost("check", path, "--json", says="findings") - without_engine
            report(f"checking {steps} steps", ours, read_details, path)
        for says, write in PAST_A_LIMIT.items():
            write(Path(folder, "file"))
            seconds, megabytes = cost_of_inputs("--embeds", Path(folder, "file"), says=says) - idle
            print(f"{says}: {seconds:.2f} s, {megabytes:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
