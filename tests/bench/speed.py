"""Times prefill and decode beside transformers, llama.cpp and the memory's bandwidth, and prints Markdown tables.

The contenders take turns, with the same weights, prompt and threads. See docs/performance.md.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import numpy as np
import torch
import transformers as tf
from safetensors import safe_open
from speed_models import MODELS, make_checkpoint, make_gguf

ROOT = Path(__file__).resolve().parents[2]
STRETCH = 32
FIRST_TOKEN = """import sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
model.generate(torch.tensor([[3, 4, 5, 6]]), max_new_tokens=1)"""


class Genscope:
    """With the trace and all the rules on."""

    def __init__(self, build, folder, device):
        command = [build / "bin" / "step-timer", folder, device]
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
        self.model = tf.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device).eval()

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

    def __init__(self, folder, threads, context, flash_attention):
        import llama_cpp

        self.api = llama_cpp
        llama_cpp._logger.set_verbose(False)
        llama_cpp.llama_backend_init()
        model = llama_cpp.llama_model_load_from_file(bytes(make_gguf(folder)), llama_cpp.llama_model_default_params())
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


def bytes_read_by_a_step(folder):
    """All the weights but the tables of which it needs one row."""
    with safe_open(folder / "model.safetensors", "pt") as file:
        names = file.keys()
        tables = ("wpe.", "embed") if "lm_head.weight" in names else ("wpe.",)
        return sum(file.get_tensor(name).nbytes for name in names if not any(table in name for table in tables))


def contenders_for(folder, options):
    contenders = {("genscope", "traced"): Genscope(options.build, folder, options.device)}
    for dtype in (torch.float32, torch.bfloat16):
        device = "cpu" if options.device.startswith("cpu") else options.device
        contenders["transformers", str(dtype).removeprefix("torch.")] = Transformers(folder, dtype, device)
    if options.device.startswith("cpu") and importlib.util.find_spec("llama_cpp"):
        for flash, setting in enumerate(("plain attention", "flash attention")):
            contenders["llama.cpp", setting] = LlamaCpp(folder, options.threads, options.prompt + options.steps, flash)
    return contenders


def race(contenders, options):
    """Each one's best round: its prefill, and its median decode step."""
    ids = list(range(3, 3 + options.prompt))
    rounds = {key: [] for key in contenders}
    warm_up = {key: [each.run(ids[:16], 1) for _ in range(2)][1]["seconds"][0] for key, each in contenders.items()}
    for _ in range(options.rounds):
        for key, contender in contenders.items():
            # bfloat16 on a CPU without it takes minutes to prefill. It gets a short prompt, which flatters its decode.
            crawls = warm_up[key] > 2 * warm_up["transformers", "float32"] and key == ("transformers", "bfloat16")
            time.sleep(0.2)  # for the last one's threads to stop spinning
            run = contender.run(ids[:4] if crawls else ids, options.steps)
            print(*key, f"{run['seconds'][0]:.2f} s, {1e3 * median(run['seconds'][1:]):.1f} ms", file=sys.stderr)
            if crawls:
                run["seconds"][0], run["logits"] = np.inf, [np.nan]
            rounds[key].append(run)
    return {key: figures_of(runs) for key, runs in rounds.items()}


def figures_of(runs):
    return {
        "prefill": min(run["seconds"][0] for run in runs),
        "decode": min(median(run["seconds"][1:]) for run in runs),
        "logits": np.array(runs[0]["logits"]),
    }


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


def measure(name, options):
    folder = options.scratch / name
    make_checkpoint(name, folder)
    contenders = contenders_for(folder, options)
    figures = race(contenders, options)
    ours = figures["genscope", "traced"]
    watching = contenders["genscope", "traced"].cost_of_watching(options.prompt, 3 * options.rounds)
    bandwidth = contenders["genscope", "traced"].ask("bandwidth")
    contenders["genscope", "traced"].process.communicate()

    def lead(programs, phase):
        times = [each[phase] for key, each in figures.items() if key[0] in programs]
        return f"{min(times) / ours[phase]:.2f}×" if times else "not run"

    due = figures["transformers", "float32"]["logits"]
    times = [
        [
            name,
            ", ".join(key),
            f"{1e3 * each['decode']:.1f}",
            f"{1e3 * each['prefill']:.0f}".replace("inf", "not run"),
            f"{np.linalg.norm(each['logits'] - due) / np.linalg.norm(due):.0e}".replace("nan", ""),
        ]
        for key, each in figures.items()
    ]
    reading = bytes_read_by_a_step(folder) / ours["decode"] / 1e9
    return times, [
        name,
        lead(["transformers"], "decode"),
        lead(["llama.cpp"], "decode"),
        lead(["transformers", "llama.cpp"], "prefill"),
        "{:.1%}, {:.1%}".format(*watching),
        f"{reading:.1f} of {bandwidth / 1e9:.1f}" if options.device.startswith("cpu") else f"{reading:.1f}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    parser.add_argument("--scratch", type=Path, help="where the models are kept (2.2 GB); default: BUILD/bench")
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

    results = [measure(name, options) for name in options.models]
    print(f"{options.device}, {options.threads} threads, a prompt of {options.prompt}, {options.steps} decode steps\n")
    heading = ["Model", "Program", "Decode, ms", "Prefill, ms", "Logits off by"]
    print_table(heading, [row for times, _ in results for row in times])
    heading = ["Model", "Decode, to transformers", "Decode, to llama.cpp", "Prefill, to the faster"]
    print_table([*heading, "Watching: decode, prefill", "Weights read, GB/s"], [leads for _, leads in results])
    if "gpt2" in options.models:
        folder = options.scratch / "gpt2"
        run = [options.build / "bin" / "genscope-cli", "run", folder, "--ids", "3,4,5,6", "--max-new-tokens", "1"]
        ours = launch_seconds([*run, "--devices", "cpu:0", "--trace", options.scratch / "launch.gstrace"])
        theirs = launch_seconds([sys.executable, "-c", FIRST_TOKEN, folder])
        print(f"Launch to first token, GPT-2, CPU: {ours:.2f} s; transformers {theirs:.2f} s ({theirs / ours:.1f}×)")


if __name__ == "__main__":
    main()
