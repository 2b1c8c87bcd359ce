"""What a session costs over ssh, beside the same session here and beside pdb over the same link.

usage: remote.py [MODEL]

The host is an sshd on loopback, behind a line that delays each direction by half the round trip. It shares this
machine's cores. Steps are timed through genscope.open, without the reference, as the median of 30. A run is 300 steps.
"""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from huggingface_hub import snapshot_download

import genscope

sys.path.append(str(Path(__file__).parents[1] / "support"))
from ssh_host import BUILD, SshHost

ROUND_TRIP, STEPS, RUN = 0.05, 30, 300
SCRIPT = """import torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained({model!r}, dtype=torch.float32)
cache, fed = None, torch.arange(100, 132)[None]
for step in range({count}):
    out = model(fed, past_key_values=cache)
    cache, fed = out.past_key_values, out.logits[:, -1:].argmax(-1)
"""


def seconds_of(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def median_ms(work):
    return 1e3 * statistics.median(seconds_of(work) for _ in range(STEPS))


def time_session(name, path, **options):
    start = time.perf_counter()
    with genscope.open(path, verify=False, **options) as session:
        opening = time.perf_counter() - start
        session.step(2)
        step = median_ms(session.step)
        run = 1e3 * seconds_of(lambda: session.step(RUN)) / RUN
    print(f"{name:28} opens in {opening:5.2f} s, a step {step:6.1f} ms, a step of a run {run:6.1f} ms", flush=True)


def time_pdb(host):
    """A command of pdb's that does nothing is one round trip, which is the least that any debugger needs."""
    (host.home / "idle.py").write_text("pass\n")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(["ssh", "box", "python3 -m pdb idle.py"], bufsize=0, **pipes) as pdb:

        def ask():
            pdb.stdin.write(b"p 6 * 7\n")
            while b"42" not in pdb.stdout.readline():
                pass

        print(f"pdb over the same link: a command {median_ms(ask):.1f} ms")


def time_copy(host, steps):
    cli, trace = BUILD / "bin" / "genscope-cli", host.home / "long.gstrace"
    rows = ["--ids", "1,2,3", "--ignore-eos", "--no-verify", "--max-new-tokens", str(steps)]
    subprocess.run([cli, "run", BUILD / "fixtures/checkpoints/mamba", *rows, "--trace", trace], capture_output=True)
    commands = {
        "check here": [cli, "check", trace],
        "check --ssh": [cli, "check", trace, "--ssh", "box"],
        "only copying it with ssh": ["ssh", "box", "cat long.gstrace"],
    }
    times = {name: seconds_of(lambda c=each: subprocess.run(c, capture_output=True)) for name, each in commands.items()}
    print(f"a trace of {trace.stat().st_size / 1e6:.0f} MB:", ", ".join(f"{n} {s:.2f} s" for n, s in times.items()))


def main():
    model = (
        sys.argv[1]
        if sys.argv[1:]
        else snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors"])
    )
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(SshHost(folder)) as host:
        os.environ.update(PATH=host.path, OMP_NUM_THREADS="1")
        host.engine()
        (script := host.home / "loop.py").write_text(SCRIPT.format(model=model, count=2 * RUN))
        endless = {"ids": range(100, 132), "ignore_eos": True, "max_new_tokens": 2 * RUN}
        for name, path, options in (("built-in", "", endless), ("engine", model, endless), ("script", script, {})):
            time_session(f"{name}, here", path, **options)
            for delay in (0, ROUND_TRIP):
                host.line.delay = delay / 2
                python = str(host.python) if name == "script" else None
                time_session(f"{name}, {1e3 * delay:.0f} ms away", path, ssh="box", python=python, **options)
        time_pdb(host)
        for steps in (1000, 100000):
            time_copy(host, steps)


if __name__ == "__main__":
    main()
