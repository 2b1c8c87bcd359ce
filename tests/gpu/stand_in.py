"""Runs a program under the stand-in for the CUDA runtime, and counts what each of its steps asks of the GPU.

    python tests/gpu/stand_in.py {llama,nemotron} [--positions N] [--architecture 90] [-- OPTIONS OF `run`...]

Kernels do nothing, and whatever is read from a device is zero. So the kernels' check on first use passes only while it
reads both sides of each comparison from the device, and the findings of a run mean nothing.
"""

import argparse
import os
import re
import subprocess
import tempfile
from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path

import hollow

BUILD = Path(os.environ.get("GENSCOPE_BUILD", Path(__file__).parents[2] / "build"))
LIBRARY = BUILD / "tests" / "gpu" / "libcuda-stand-in.so"
ARCHITECTURES = (80, 89, 90, 120)
GB = 10**9
END_OF_STEP = re.compile(r"(debug: )?step \d+")  # the engine logs this, and a script prints it


@dataclass(frozen=True)
class Machine:
    architecture: int = 90
    devices: int = 1
    memory: int = 80 * GB  # of each device
    taken: int = 0  # bytes of the first device that other programs hold
    full: int = 0  # how many of the first devices have no room even for a context
    driver: int | None = None  # the CUDA version that it supports, as 12040 for 12.4; by default the toolkit's
    noise: bool = False  # reads give noise, as if the kernels were wrong
    keeps_values: bool = False  # device memory is plain host memory, and copies are made

    def environment(self):
        settings = {f"STAND_IN_{key.upper()}": str(int(value)) for key, value in asdict(self).items() if value}
        return {**settings, "LD_PRELOAD": str(LIBRARY), "SPDLOG_LEVEL": "debug", "OMP_NUM_THREADS": "1"}


@dataclass
class Counts:
    launches: Counter = field(default_factory=Counter)  # by the kernel's name
    products: int = 0  # of cuBLAS
    fills: int = 0
    copies: Counter = field(default_factory=Counter)  # by direction: to_device, to_host or within
    copied_bytes: Counter = field(default_factory=Counter)
    waits: int = 0  # of the host for a device that has work queued
    captured: int = 0  # operations that went into a graph
    replays: int = 0
    reached_cudnn: bool = False

    @property
    def operations(self):
        return self.launches.total() + self.products + self.fills + self.copies.total()

    def launches_of(self, pattern):
        return sum(count for name, count in self.launches.items() if re.search(pattern, name))

    @property
    def attention(self):
        """The backends of LibTorch's attention that ran. Only its float32 fallback launches a softmax."""
        marks = {"efficient": "fmha_cutlass", "flash": "flash_fwd", "fallback": "(?i)soft_?max"}
        return {name for name, mark in marks.items() if self.launches_of(mark)} | (
            {"cudnn"} if self.reached_cudnn else set()
        )

    def __str__(self):
        head = (
            f"{self.operations} operations: {self.launches.total()} launches, {self.products} products, "
            f"{self.fills} fills, copies {dict(self.copies)} of {dict(self.copied_bytes)} bytes; {self.waits} waits"
        )
        return "\n".join([head, *(f"{count:6} {name[:200]}" for name, count in self.launches.most_common())])


@dataclass
class Run:
    status: int
    output: str
    log: str = ""  # standard error, without the events
    steps: list[Counts] = field(default_factory=list)  # the first includes loading
    rest: Counts = field(default_factory=Counts)  # after the last step
    peak_bytes: dict[int, int] = field(default_factory=dict)  # by device, as reserved from CUDA
    contexts: list[int] = field(default_factory=list)  # the devices that were used
    misuses: list[str] = field(default_factory=list)


def read_events(done):
    result, names, log = Run(done.returncode, done.stdout), {}, []
    for line in done.stderr.splitlines():
        counts = result.rest
        if not line.startswith("stand-in: "):
            log.append(line)
            if END_OF_STEP.match(line):
                result.steps.append(counts)
                result.rest = Counts()
            continue
        match line.split(" ", 3)[1:]:
            case ["launch", number]:
                counts.launches[names[number]] += 1
            case ["kernel", number, name]:
                names[number] = name
            case ["copy", direction, size]:
                counts.copies[direction] += 1
                counts.copied_bytes[direction] += int(size)
            case ["product" | "fill" | "wait" | "replay" as kind]:
                setattr(counts, kind + "s", getattr(counts, kind + "s") + 1)
            case ["captured"]:
                counts.captured += 1
            case ["cudnn"]:
                counts.reached_cudnn = True
            case ["memory", device, used]:
                result.peak_bytes[int(device)] = max(result.peak_bytes.get(int(device), 0), int(used))
            case ["context", device]:
                result.contexts.append(int(device))
            case ["misuse", *what]:
                result.misuses.append(" ".join(what))
            case _:
                raise ValueError(line)
    result.log = "\n".join(log)
    return result


def run(command, machine, **environment):
    environment = {**os.environ, **machine.environment(), **environment}
    with tempfile.TemporaryFile("w+", errors="replace") as events:  # a pipe would wake this process for each
        done = subprocess.run(
            list(map(str, command)), env=environment, stdout=subprocess.PIPE, stderr=events, text=True, timeout=600
        )
        events.seek(0)
        done.stderr = events.read()
    return read_events(done)


def run_command(model, *options, positions, steps):
    """`genscope-cli run` on a prompt of that length. An empty `model` is the built-in one."""
    ids = ",".join(str(3 + index % 7) for index in range(positions))
    command = [BUILD / "bin" / "genscope-cli", "run", *([model] if model else []), "--ids", ids, "--ignore-eos"]
    return [*command, "--max-new-tokens", str(steps), "--no-verify", "--json", *options]


def generate(model, machine, *options, positions=512, steps=4, **environment):
    return run(run_command(model, *options, positions=positions, steps=steps), machine, **environment)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=hollow.MODELS)
    parser.add_argument("--positions", type=int, default=512)
    parser.add_argument("--architecture", type=int, default=90)
    parser.add_argument("--devices", type=int, default=1)
    given, options = parser.parse_known_args()
    options = [each for each in options if each != "--"]
    options += ["--devices", ",".join(f"cuda:{index}" for index in range(given.devices))]
    with tempfile.TemporaryDirectory() as folder:
        weights = hollow.write(given.model, Path(folder))
        result = generate(folder, Machine(given.architecture, given.devices), *options, positions=given.positions)
    print(result.log, *result.misuses, sep="\n")
    print(f"Weights: {weights / GB:.2f} GB. Peak:", *(f"{peak / GB:.2f} GB" for peak in result.peak_bytes.values()))
    if result.steps:
        print(f"Attention in prefill: {', '.join(result.steps[0].attention)}\nThe last step has {result.steps[-1]}")


if __name__ == "__main__":
    main()
