"""Holds the recorder on a GPU to the recorder on the CPU. Exits 0 if all agree, 1 if not, and 77 if there is no GPU.

Each check has a process of its own, since a device-side assert ends a process's use of CUDA.
"""

import argparse
import contextlib
import functools
import json
import multiprocessing
import os
import sqlite3
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch
import transformers

sys.path.insert(0, str(Path(__file__).parents[2] / "app" / "recorder"))

import genscope
import genscope.recording.recorder
from genscope.audit.tiny import tiny_model
from genscope.recording.checker import verdict_of
from genscope.reference import fence

SKIPPED = 77
PROMPT = [[5, 17, 42, 8, 23, 61, 9], [0, 0, 0, 44, 12, 30, 7]]
# Digests of floats, times and near ties are not the same on a GPU.
INEXACT = {"before", "after", "digest", "seconds", "top", "processed", "likeliest"}


@functools.cache
def model_of(family, **changes):
    model = tiny_model(transformers.AutoConfig.for_model(family))
    for name, value in changes.items():
        setattr(model.config, name, value)
    return model


def generate(model, steps, rows=1, **options):
    ids = torch.tensor(PROMPT[:rows], device=model.device)
    options |= dict(max_new_tokens=steps, min_new_tokens=steps, do_sample=False, disable_compile=True)
    model.generate(ids, attention_mask=(ids != 0).long(), **options)


def loop(model, steps, cache=None, embeds=False, shift=0):
    """It never waits for the GPU between its steps."""
    ids, past = torch.tensor(PROMPT[:1], device=model.device), 0
    for _ in range(steps):
        given = dict(inputs_embeds=model.get_input_embeddings()(ids)) if embeds else dict(input_ids=ids)
        positions = torch.arange(ids.shape[1], device=model.device)[None] + past + (shift if past else 0)
        output = model(**given, position_ids=positions, past_key_values=cache, use_cache=True)
        ids, cache, past = output.logits[:, -1:].argmax(-1), output.past_key_values, past + ids.shape[1]
    ids.tolist()


def overflow(model, steps):
    loop(model, steps, transformers.StaticCache(model.config, max_cache_len=len(PROMPT[0]) + 3))


# A model, a program, and the rule that its first finding has.
PROGRAMS = {
    "greedy": (("llama",), generate, None),
    "padded": (("mistral",), functools.partial(generate, rows=2), None),
    "static": (("llama",), functools.partial(generate, cache_implementation="static"), None),
    "beams": (("gpt2",), functools.partial(generate, num_beams=2), None),
    "eager": (("qwen3", "eager"), generate, None),
    "hybrid": (("nemotron_h",), functools.partial(generate, rows=2), None),
    "inference mode": (("llama",), torch.inference_mode()(generate), None),
    "embeddings": (("llama",), functools.partial(loop, embeds=True), None),
    "wrong positions": (("llama",), functools.partial(loop, shift=1), "position-continuity"),
}
OVERFLOWS = {
    "static cache": ("llama", overflow, 4),
    "learned positions": ("gpt2", functools.partial(loop, shift=256 - len(PROMPT[0])), 1),
}


def placed(family, attention="sdpa", *, devices):
    """With two devices, the layers after the first are on the second."""
    model = model_of(family, _attn_implementation=attention).to(devices[0])

    def send(module, args, kwargs):
        device = next(module.parameters()).device
        return torch.utils._pytree.tree_map_only(torch.Tensor, lambda each: each.to(device), (args, kwargs))

    if len(devices) > 1:
        for layer in model.model.layers[1:]:
            layer.to(devices[1]).register_forward_pre_hook(send, with_kwargs=True)
        model.model.norm.register_forward_pre_hook(send, with_kwargs=True)
    return model


def exact_part(value):
    if isinstance(value, dict):
        hidden = INEXACT | {"device", "transfers"}
        return {key: each is not None if key in hidden else exact_part(each) for key, each in value.items()}
    return [exact_part(each) for each in value] if isinstance(value, list) else None if type(value) is float else value


def record(model, program, steps, path, verify=False):
    """Each step's exact fields, and all their floats."""
    with genscope.record(model, path, verify=verify):
        program(model, steps)
    with contextlib.closing(sqlite3.connect(path)) as trace:
        query = "SELECT past, origins, ids, positions, slots, chosen, info, floats FROM steps JOIN details USING (id)"
        rows = trace.execute(query + " ORDER BY id").fetchall()
    fields = [(*row[:-2], exact_part(json.loads(row[-2]) | {"transfers": None, "source": None})) for row in rows]
    return fields, np.frombuffer(b"".join(row[-1] for row in rows), "<f4")


def waits_in(work, stand_in):
    """As torch counts them, or as the stand-in does, which also sees those that CUDA makes unasked."""
    before = stand_in.standInWaits() if stand_in else 0
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        work()
        torch.cuda.set_sync_debug_mode("default")
    counted = sum("called a synchronizing" in str(each.message) for each in caught)
    return np.array([counted, stand_in.standInWaits() - before if stand_in else counted])


def first_finding(path):
    return next(((each["rule"], each["step"]) for each in verdict_of(path)["findings"]), (None, None))


def check_program(name, devices, path, stand_in):
    kind, program, rule = PROGRAMS[name]
    due, due_floats = record(placed(*kind, devices=["cpu"]), program, 5, path)
    model = placed(*kind, devices=devices)
    fields, floats = record(model, program, 5, path)
    for step, (ours, theirs) in enumerate(zip(fields, due, strict=True)):
        assert len(devices) > 1 or ours == theirs, f"step {step} is\n{ours}\nand on the CPU\n{theirs}"
        assert ours[:-1] == theirs[:-1], f"step {step} is {ours[:-1]}, and on the CPU {theirs[:-1]}"
    np.testing.assert_allclose(floats, due_floats, rtol=1e-3, atol=1e-3)
    assert first_finding(path)[0] == rule, first_finding(path)
    if devices == ["cpu"]:
        return "the same trace twice"

    def added(steps):
        alone = waits_in(lambda: program(model, steps), stand_in)
        return waits_in(lambda: record(model, program, steps, path), stand_in) - alone

    counted, seen = (added(5) - added(3)) / 2
    assert counted == len(devices) >= seen, f"the recorder waits {counted} times a step, or {seen} by the stand-in"
    return "the CPU's trace, with one wait a step for each GPU"


def check_verification(devices, path, stand_in):
    record(placed("llama", devices=devices), functools.partial(generate, rows=2), 3, path, verify=True)
    verdict = verdict_of(path)
    assert (verdict["findings"], verdict["unchecked"], verdict["remarks"]) == ([], [], []), verdict
    return "clean, with nothing unchecked"


def check_overflow(name, devices, path, stand_in):
    family, program, step = OVERFLOWS[name]
    try:
        record(placed(family, devices=devices), program, 8, path)
    except (RuntimeError, IndexError) as error:
        assert devices == ["cpu"] or "device-side assert" in str(error), error  # noqa: PT017
    else:
        raise AssertionError("the program did not fail")
    assert first_finding(path) == ("cache-overflow", step), verdict_of(path)
    return "cache-overflow is named"


def check_graph(devices, path, stand_in):
    if devices == ["cpu"]:
        return "not checked, as only a GPU has graphs"
    model, graph = placed("llama", devices=devices), torch.cuda.CUDAGraph()
    ids = torch.tensor(PROMPT[:1], device=model.device)
    with genscope.record(model, path, verify=True), torch.cuda.device(model.device):
        due = model(ids, use_cache=False).logits
        with torch.cuda.graph(graph):
            logits = model(ids, use_cache=False).logits
        graph.replay()
    torch.testing.assert_close(logits.cpu(), due.cpu(), rtol=1e-3, atol=1e-3)
    verdict = verdict_of(path)
    with contextlib.closing(sqlite3.connect(path)) as trace:
        assert trace.execute("SELECT count(*) FROM steps").fetchone() == (1,)
    assert verdict["findings"] == [], verdict
    assert "could not see the replays" in verdict["incomplete_because"][0], verdict
    assert "could not see the replays" in verdict["unchecked_because"]["reference-mismatch"], verdict
    return "the capture works, and the verdict says that could not see the replays"


def in_child(title, check, devices, architecture=None, asserts_at_once=False):
    stand_in, arithmetic = None, contextlib.nullcontext()
    if architecture:
        import arithmetic as module

        os.environ["STAND_IN_ARCHITECTURE"] = str(architecture)
        stand_in, arithmetic = module.STAND_IN, module.Arithmetic(asserts_at_once)
        # A pass leaves out the program's dispatch modes, but this one is the GPU.
        fence._disable_current_modes = contextlib.nullcontext
    if devices != ["cpu"] and torch.cuda.device_count() < len(devices):
        print(f"--   {title}: there are too few GPUs", flush=True)
        sys.exit(SKIPPED)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad(), arithmetic:
        print(f"ok   {title}: {check(devices, Path(folder) / 'run.gstrace', stand_in)}", flush=True)


def run(title, *arguments, **options):
    child = multiprocessing.get_context("fork").Process(target=in_child, args=(title, *arguments), kwargs=options)
    child.start()
    child.join()
    if child.exitcode not in (0, SKIPPED):
        print(f"FAIL {title}", flush=True)
    return child.exitcode


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0", choices=["cuda:0", "cpu"])
    parser.add_argument("-k", default="", help="only the checks whose titles hold this")
    parser.add_argument(
        "--stand-in", type=int, nargs="+", default=[None], help="architectures: all checks on the first"
    )
    given = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    for family in ("llama", "gpt2"):  # imported once, for all the children
        model_of(family, _attn_implementation="sdpa")
    one, (first, *others) = [given.device], given.stand_in
    checks = [(name, functools.partial(check_program, name), one, first) for name in PROGRAMS]
    greedy = checks[0][1]
    checks += [(f"greedy on sm_{each}", greedy, one, each) for each in others]
    checks += [("greedy on two GPUs", greedy, ["cuda:0", "cuda:1"], first)] if given.device != "cpu" else []
    checks += [("verification", check_verification, one, first), ("graph", check_graph, one, first)]
    for name in OVERFLOWS:
        check = functools.partial(check_overflow, name)
        checks += [(f"overflow of {name}", check, one, first)]
        checks += [(f"overflow of {name}, seen at once", check, one, first, True)] if first else []
    statuses = {run(*each) for each in checks if given.k in each[0]}
    return 1 if statuses - {0, SKIPPED} else 0 if 0 in statuses else SKIPPED


if __name__ == "__main__":
    sys.exit(main())
