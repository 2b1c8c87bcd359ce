"""Runs Llama 3 8B and Nemotron 3 Nano 4B, with weights of zeros, at 32,000 positions on cuda:0. Exits 1 if one fails.

A model whose weights do not fit is left out. With --time, it times their steps after 512 positions instead.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import hollow
from stand_in import BUILD, run_command


def check(name):
    with tempfile.TemporaryDirectory() as folder:
        hollow.write(name, Path(folder))
        command = run_command(folder, "--devices", "cuda:0", positions=32000, steps=4)
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    print(done.stderr, end="", file=sys.stderr)
    answer = json.loads(done.stdout) if done.returncode in (0, 1) else {}
    if "will not fit" in done.stderr:
        print(f"--   {name}: it does not fit this GPU")
        return True
    failures = [each["message"] for each in answer.get("findings", ()) if each["rule"] in ("step-failed", "non-finite")]
    tokens = len(answer["rows"][0]["ids"]) if answer else 0
    passed = tokens == 4 and not failures
    print(f"{'ok  ' if passed else 'FAIL'} {name}: {tokens} tokens", *failures)
    return passed


def time(name):
    """A decode step must read all the weights but the embedding's, which bounds its speed."""
    with tempfile.TemporaryDirectory() as folder:
        size = hollow.write(name, Path(folder))
        command = [BUILD / "bin" / "step-timer", folder, "cuda:0"]
        done = subprocess.run(command, input="steps 512 64\n" * 2, stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode != 0:
        print(f"FAIL {name}: status {done.returncode}")
        return False
    prefill, *steps = json.loads(done.stdout.splitlines()[-1])["seconds"]
    config, step = hollow.MODELS[name][0], statistics.median(steps)
    read = size - 2 * config["vocab_size"] * config["hidden_size"]
    print(f"ok   {name}: prefill {1e3 * prefill:.1f} ms, decode {1e3 * step:.2f} ms, or {read / step / 1e9:.0f} GB/s")
    return True


if __name__ == "__main__":
    sys.exit(0 if all([(time if "--time" in sys.argv else check)(name) for name in hollow.MODELS]) else 1)
