"""What recording adds to a decode step of `generate`. usage: recorder_cost.py [MODEL] [--threads N]

Runs with and without the recorder take turns, and are short so that a pair meets the machine in the same state. Each
step is timed from one token to the next.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import genscope


class Clock:
    """A streamer, which `generate` calls once for the prompt and once for each token."""

    def __init__(self, now):
        self.now, self.times = now, []

    def put(self, _):
        self.times.append(self.now())

    def end(self):
        pass


def step_times(model, tokens, now):
    clock = Clock(now)
    prompt = torch.arange(100, 132)[None]
    model.generate(prompt, max_new_tokens=tokens, min_new_tokens=tokens, do_sample=False, streamer=clock)
    return [after - before for before, after in itertools.pairwise(clock.times[1:])]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="openai-community/gpt2")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--tokens", type=int, default=12)
    parser.add_argument("--rounds", type=int, default=150)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with --threads 1")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    now = time.process_time if options.cpu_time else time.perf_counter
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    step_times(model, 4, now)

    times = {False: [], True: []}
    with tempfile.TemporaryDirectory() as folder:
        for turn in range(options.rounds):
            for is_recorded in (False, True) if turn % 2 else (True, False):
                with genscope.record(model, Path(folder) / "run.gstrace") if is_recorded else nullcontext():
                    times[is_recorded].append(statistics.median(step_times(model, options.tokens, now)))
    costs = [recorded / plain - 1 for plain, recorded in zip(times[False], times[True], strict=True)]
    plain, recorded = (1000 * statistics.median(times[each]) for each in (False, True))
    print(f"{options.model}, {options.threads} threads: {plain:.1f} ms a step, and {recorded:.1f} ms recorded")
    low, middle, high = statistics.quantiles(costs)
    print(f"cost: {middle:.1%}, the median of {len(costs)} rounds; half of them are from {low:.1%} to {high:.1%}")


if __name__ == "__main__":
    main()
