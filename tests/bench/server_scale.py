"""Records a synthetic server with 256 live requests, and checks its trace at two lengths.

usage: server_scale.py TRACE [STEPS]
The trace takes 2.7 GB for the default 100,000 steps. It is left there, for `window-bench --server TRACE`.

The run takes about ten minutes. It records a scheduler with no model, with 32 layers and no layer outputs. A block is
allocated twice ten steps before the end, and the check must name it. The window's published memory is the `VmHWM` of
`genscope TRACE` under Xvfb once it shows the verdict, because window-bench also links LibTorch.
"""

import os
import pickle
import statistics
import subprocess
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "app" / "recorder"))
from synthetic_server import Server

from genscope.base.programs import find_checker
from genscope.recording.destination import output_at


def record(path, steps):
    """A bug is put in near the end. The peer only pickles the same batches."""
    output = output_at(path, ["synthetic"])
    server, ours, peer = Server(output), [], []
    for step in range(steps):
        scheduled = server.schedule(steals=step == steps - 10)
        started = time.thread_time()
        server.record(*scheduled)
        between = time.thread_time()
        pickle.dumps(scheduled)
        ours.append(between - started)
        peer.append(time.thread_time() - between)
    output.close()
    print(
        f"Recording a step takes {1e3 * statistics.mean(ours):.2f} ms of processor time (median "
        f"{1e3 * statistics.median(ours):.2f}), and pickling its batch {1e3 * statistics.mean(peer):.2f} ms. "
        f"It adds {path.stat().st_size / steps / 1e3:.0f} kB.",
        flush=True,
    )


def check(path, steps):
    # Through a shell of its own, since a child's peak memory starts at this process's.
    command = ["/usr/bin/time", "-f", "%U %S %M", find_checker(), "check", os.fspath(path)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    user, system, kilobytes = map(float, done.stderr.split()[-3:])
    assert f"At step {steps - 10}," in done.stdout, done.stdout + done.stderr
    print(
        f"Checking {steps} steps takes {user + system:.1f} s, and at most {kilobytes * 1024 / 1e6:.0f} MB.", flush=True
    )


if __name__ == "__main__":
    trace, most = Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 100_000
    for count in (most // 10, most):
        record(trace, count)
        check(trace, count)
