"""Runs Llama 3 8B and Nemotron 3 Nano 4B, with weights of zeros, at 32,000 positions on cuda:0. Exits 1 if one fails.

Some kernels are chosen, and some indices overflow, only at such sizes. A model whose weights do not fit is left out.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import hollow
from stand_in import run_command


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


if __name__ == "__main__":
    sys.exit(0 if all([check(name) for name in hollow.MODELS]) else 1)
