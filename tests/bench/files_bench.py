"""Processor time and peak memory to read embedding files of two sizes, and to refuse oversized ones.

usage: files_bench.py [GENSCOPE-CLI]
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

sys.path.insert(0, str(Path(__file__).parents[1] / "app"))
from test_limits import PAST_A_LIMIT, WIDTH

CLI = sys.argv[1] if len(sys.argv) > 1 else "build/bin/genscope-cli"
USUAL_ROWS = 100 * 4096 // WIDTH  # as many values as a 100-token soft prompt of a 7B model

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


def cost(*inputs, says):
    """Seconds and megabytes, the least of three. The last input is bad, so nothing is generated."""
    costs = []
    for _ in range(3):
        command = ["/usr/bin/time", "-f", "%U %S %M", CLI, "run", *inputs, "--ids", "-1"]
        log = subprocess.run(command, capture_output=True, text=True, check=False).stderr
        assert says in log, log
        user, system, kilobytes = map(float, log.split()[-3:])
        costs.append((user + system, kilobytes / 1000))
    return np.min(costs, axis=0)


def main():
    idle = cost(says="token id")
    print(f"with no file: {idle[0]:.2f} s, {idle[1]:.0f} MB; the rest is beyond that")
    with tempfile.TemporaryDirectory() as folder:
        for name, (write, read) in FORMS.items():
            for times in (1, 10):
                path = Path(folder, name)
                write(path, np.random.default_rng(0).standard_normal((times * USUAL_ROWS, WIDTH), np.float32))
                seconds, megabytes = cost("--embeds", path, says="token id") - idle
                started = time.process_time()
                read(path)
                peer = time.process_time() - started
                print(f"{name} x{times}: {seconds:.2f} s, {megabytes:.0f} MB; Python {peer:.2f} s", flush=True)
        for says, write in PAST_A_LIMIT.items():
            write(Path(folder, "file"))
            seconds, megabytes = cost("--embeds", Path(folder, "file"), says=says) - idle
            print(f"{says}: {seconds:.2f} s, {megabytes:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
