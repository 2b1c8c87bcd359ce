"""Times prefill and decode beside transformers, llama.cpp and the memory's bandwidth, and prints Markdown tables.

A contender is a program in one type of arithmetic. They take turns, with the same weights, prompt and threads, and each
program is judged by its fastest. docs/performance.md has the results.

    cmake --build build --target genscope-cli step-timer
    build/venv/bin/python tests/bench/speed.py    # about eight minutes, and 4.4 GB in build/bench

llama.cpp takes part if this Python has `gguf` and `llama-cpp-python` (0.3.38 for the published results). Build it for
your CPU with `pip install --no-binary llama-cpp-python llama-cpp-python gguf`. It gets a file of each dtype, and runs
with and without flash attention. transformers makes bare forward calls, and has no fused Mamba kernels on a CPU. If its
prefill takes over five seconds, that is timed once, and its decode is timed after a short prompt.

The models have the published shapes and random weights, and the hybrid is a small model of its family. GPT-2's file is
float32, and the others are bfloat16. Decode is the median of the 32 steps after the prefill. A figure is the best of
three rounds at a length that the program has already seen. A first visit also pays for any planning that a program does
for each shape, and its figure is the median over prompts of 479, 512 and 545 tokens. A dtype that is 20% behind its
program's best in everything gets only one round of each kind. A shared machine can drift by half between rounds.

To measure the cost of tracing, two runs take turns of eight steps. One has the trace and the rules. The other has
neither and takes no summaries, digests or top-k, though it still notes shapes. The figure is the median ratio over 36
stretches of 32 steps, or over nine prefills. Nine are accurate only to a few points, so SmolLM2's published prefill
figure is the median of 41.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

import numpy as np
import torch
import transformers as tf
from safetensors import safe_open
from speed_models import MODELS, make_checkpoint, make_gguf

ROOT = Path(__file__).resolve().parents[2]
STRETCH = 32
DTYPES = ("float32", "bfloat16", "float16")
# A contender leaves the race when it takes this many times as long as its program's best, in every figure.
HOPELESS = 1.2
# A prefill that takes transformers this many seconds on a CPU is timed only once.
TEDIOUS = 5
FIRST_TOKEN = """import sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
model.generate(torch.tensor([[3, 4, 5, 6]]), max_new_tokens=1)"""


class Genscope:
    """With the trace and all the rules on."""

    def __init__(self, build, folder, dtype, device):
        command = [build / "bin" / "step-timer", folder, device, dtype]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def ask(self, order):
        print(order, file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def run(self, ids, steps):
        return self.ask(f"steps {len(ids)} {steps}")

    def cost_of_watching(self, prompt, rounds):
        """Of decode and of prefill. Decode is summed in stretches, so that what only some steps do counts too."""
        runs = [self.ask(f"watching {prompt} {4 * STRETCH}") for _ in range(rounds)]
        watched, bare = (np.array([run[side] for run in runs]) for side in ("watched", "bare"))
        decode = np.median(watched[:, 1:].reshape(-1, STRETCH).sum(1) / bare[:, 1:].reshape(-1, STRETCH).sum(1))
        return decode - 1, np.median(watched[:, 0] / bare[:, 0]) - 1


class Peer:
    def run(self, ids, steps):
        self.reset()
        result = {"seconds": [], "logits": None}
        for _ in range(steps + 1):
            started = time.perf_counter()
            logits = self.logits_after(ids)
            ids = [int(logits.argmax())]
            result["seconds"].append(time.perf_counter() - started)
            result["logits"] = result["logits"] or logits[:256].tolist()
        return result


class Transformers(Peer):
    """Bare forward calls, which cost less than `generate`."""

    def __init__(self, folder, dtype, device):
        self.model = tf.AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype)).to(device).eval()

    def reset(self):
        self.cache = None

    @torch.inference_mode()
    def logits_after(self, ids):
        ids = torch.tensor([ids], device=self.model.device)
        out = self.model(ids, past_key_values=self.cache, use_cache=True, logits_to_keep=1)
        self.cache = out.past_key_values
        return out.logits[0, -1]


class LlamaCpp(Peer):
    """Through the C interface, so that Python adds one call a step."""

    def __init__(self, folder, dtype, threads, context, flash_attention):
        import llama_cpp

        self.api = llama_cpp
        llama_cpp._logger.set_verbose(False)
        llama_cpp.llama_backend_init()
        path = bytes(make_gguf(folder, dtype))
        model = llama_cpp.llama_model_load_from_file(path, llama_cpp.llama_model_default_params())
        if not model:
            raise SystemExit(f"llama.cpp cannot load {folder}")
        options = llama_cpp.llama_context_default_params()
        options.n_ctx, options.n_threads, options.n_threads_batch = context, threads, threads
        options.n_batch, options.flash_attn_type = max(context, 512), flash_attention
        self.context = llama_cpp.llama_init_from_model(model, options)
        self.vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

    def reset(self):
        self.api.llama_memory_clear(self.api.llama_get_memory(self.context), True)

    def logits_after(self, ids):
        tokens = (self.api.llama_token * len(ids))(*ids)
        if self.api.llama_decode(self.context, self.api.llama_batch_get_one(tokens, len(ids))) != 0:
            raise SystemExit("llama.cpp failed a step")
        logits = self.api.llama_get_logits_ith(self.context, -1)
        return np.ctypeslib.as_array(logits, (self.vocabulary,))


@dataclass(eq=False)
class Contender:
    program: str
    dtype: str
    runner: Genscope | Peer
    setting: str = ""
    slow_prefill: float | None = None  # then it gets a short prompt, which flatters its decode
    logits: np.ndarray | None = None
    first: list = field(default_factory=list)  # the seconds of (decode, prefill), at lengths that it had not met
    repeated: list = field(default_factory=list)

    @property
    def variant(self):
        return ", ".join(filter(None, [self.dtype, self.setting]))

    def run(self, length, steps, times):
        time.sleep(0.1)  # for the last one's threads to stop spinning
        run = self.runner.run(list(range(3, 3 + (4 if self.slow_prefill else length))), steps)
        decode, prefill = median(run["seconds"][1:]), self.slow_prefill or run["seconds"][0]
        print(f"{self.program}, {self.variant}, {length}: {1e3 * decode:.2f}, {1e3 * prefill:.0f} ms", file=sys.stderr)
        times.append((decode, prefill))
        if self.logits is None:
            self.logits = np.array([np.nan] if self.slow_prefill else run["logits"])

    def figures(self):
        """Decode and prefill at their best, then on a first visit, which pays for whatever is planned for a shape."""
        return np.concatenate([np.min(self.repeated, 0), np.median(self.first, 0)])


def bytes_read_by_a_step(folder, dtype):
    """All the weights but the tables of which it needs one row."""
    with safe_open(folder / "model.safetensors", "pt") as file:
        names = file.keys()
        tables = ("wpe.", "embed") if "lm_head.weight" in names else ("wpe.",)
        weights = (file.get_tensor(name) for name in names if not any(table in name for table in tables))
        return sum(each.numel() * min(each.itemsize, getattr(torch, dtype).itemsize) for each in weights)


def contenders_for(folder, options):
    on_cpu = options.device.startswith("cpu")
    for dtype in DTYPES:
        yield Contender("genscope", dtype, Genscope(options.build, folder, dtype, options.device))
        yield Contender("transformers", dtype, Transformers(folder, dtype, "cpu" if on_cpu else options.device))
        if on_cpu and importlib.util.find_spec("llama_cpp"):
            context = options.prompt + 2 * (options.steps + 1)
            for flash, setting in enumerate(("plain attention", "flash attention")):
                yield Contender("llama.cpp", dtype, LlamaCpp(folder, dtype, options.threads, context, flash), setting)


def best_of(contenders, *programs):
    """For each figure, the contender of those programs that is the fastest in it."""
    rivals = [each for each in contenders if each.program in programs]
    return [rivals[index] for index in np.argmin([each.figures() for each in rivals], 0)] if rivals else []


def best_figures(contenders, *programs):
    return np.array([each.figures()[index] for index, each in enumerate(best_of(contenders, *programs))])


def race(contenders, reference, options):
    short = list(range(3, 3 + min(options.prompt, 64)))
    warm_up = [[each.runner.run(short, 1) for _ in range(2)][1]["seconds"][0] for each in contenders]
    for each, seconds in zip(contenders, warm_up, strict=True):
        may_crawl = each.program == "transformers" and options.device.startswith("cpu")
        # torch can take minutes to prefill in a type that the CPU lacks.
        if may_crawl and seconds > 2 * warm_up[contenders.index(reference)]:
            each.slow_prefill = np.inf
        each.run(options.prompt, options.steps, each.first)
        if may_crawl and each.first[0][1] > TEDIOUS:
            each.slow_prefill = each.first[0][1]
        each.run(options.prompt, options.steps, each.repeated)
    left = [each for each in contenders if any(each.figures() < HOPELESS * best_figures(contenders, each.program))]
    # One on each side of the prompt, so far off that decode too meets only new lengths.
    for length in (max(options.prompt - options.steps - 1, 1), options.prompt + options.steps + 1):
        for each in left:
            each.run(length, options.steps, each.first)
    for _ in range(options.rounds - 1):
        for each in left:
            each.run(options.prompt, options.steps, each.repeated)


def launch_seconds(command):
    def once():
        started = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        return time.perf_counter() - started

    return min(once() for _ in range(3))


def print_table(heading, rows):
    for row in [heading, ["---"] * len(heading), *rows]:
        print("| " + " | ".join(row) + " |")
    print()


def row_of(contender, reference):
    figures = [f"{1e3 * each:.{digits}f}" for each, digits in zip(contender.figures(), (2, 0, 2, 0), strict=True)]
    error = np.linalg.norm(contender.logits - reference.logits) / np.linalg.norm(reference.logits)
    cells = [each.replace("inf", "not run") for each in figures]
    return [f"{contender.program}, {contender.variant}", *cells, f"{error:.0e}".replace("nan", "")]


def print_leads(contenders):
    """Each cell names the two contenders that won."""

    def lead(programs, figure):
        theirs, ours = best_of(contenders, *programs), best_of(contenders, "genscope")[figure]
        if not theirs:
            return "not run"
        ratio = theirs[figure].figures()[figure] / ours.figures()[figure]
        return f"{ratio:.2f}× ({ours.dtype}; {theirs[figure].program}, {theirs[figure].variant})"

    goals = [
        ("decode, over transformers", ["transformers"], 0),
        ("decode, over llama.cpp", ["llama.cpp"], 0),
        ("prefill, over the faster", ["transformers", "llama.cpp"], 1),
    ]
    rows = [[goal, lead(programs, figure), lead(programs, figure + 2)] for goal, programs, figure in goals]
    print_table(["genscope's lead", "Repeated", "First visit"], rows)


def measure(name, options):
    folder = options.scratch / name
    make_checkpoint(name, folder)
    contenders = list(contenders_for(folder, options))
    reference = next(each for each in contenders if (each.program, each.dtype) == ("transformers", "float32"))
    race(contenders, reference, options)
    contenders.sort(key=lambda each: each.program)
    heading = [name, "Decode, ms", "Prefill, ms", "First decode", "First prefill", "Logits off by"]
    print_table(heading, [row_of(each, reference) for each in contenders])
    print_leads(contenders)

    ours = best_of(contenders, "genscope")[0]
    decode, prefill = ours.runner.cost_of_watching(options.prompt, 3 * options.rounds)
    print(f"In {ours.dtype}, watching adds {decode:.1%} to decode and {prefill:.1%} to prefill.")
    print(f"Decode reads weights at {bytes_read_by_a_step(folder, ours.dtype) / ours.figures()[0] / 1e9:.1f} GB/s.")
    if options.device.startswith("cpu"):
        print(f"A bare read of memory runs at {ours.runner.ask('bandwidth') / 1e9:.1f} GB/s.")
    print(flush=True)
    for each in contenders:
        if each.program == "genscope":
            each.runner.process.communicate()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    parser.add_argument("--scratch", type=Path, help="where the models are kept (4.4 GB); default: BUILD/bench")
    parser.add_argument("--device", default="cpu:0")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--prompt", type=int, default=512)
    parser.add_argument("--steps", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    options.scratch = options.scratch or options.build / "bench"
    os.environ["OMP_NUM_THREADS"] = str(options.threads)
    torch.set_num_threads(options.threads)
    tf.logging.set_verbosity_error()
    tf.logging.disable_progress_bar()

    print(f"{options.device}, {options.threads} threads, a prompt of {options.prompt}, {options.steps} decode steps\n")
    for name in options.models:
        measure(name, options)
    if "gpt2" in options.models:
        folder = options.scratch / "gpt2"
        run = [
            options.build / "bin" / "genscope-cli",
            "run",
            folder,
            "--ids",
            "3,4,5,6",
            "--no-verify",
            "--max-new-tokens",
            "1",
        ]
        run += ["--devices", "cpu:0", "--trace", options.scratch / "launch.gstrace"]
        ours = [f"{launch_seconds([*run, '--dtype', dtype]):.2f} s in {dtype}" for dtype in DTYPES[:2]]
        theirs = launch_seconds([sys.executable, "-c", FIRST_TOKEN, folder])
        print(f"Launch to first token, GPT-2, CPU: {', '.join(ours)}; transformers {theirs:.2f} s")


if __name__ == "__main__":
    main()
