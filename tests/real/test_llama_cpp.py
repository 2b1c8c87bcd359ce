"""llama.cpp's own programs under the recorder, in two builds that are eleven months apart."""

import json
import os
import re
import shlex
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download
from llama_builds import BUILD, convert, programs, python_with_bindings, quantise, serving
from published import CLI, fetch, genscope

sys.path.append(str(Path(__file__).parents[1] / "app"))
from gguf_families import make_checkpoint

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OPENING = "You are a careful assistant who answers questions about geography and history. "
QUESTIONS = ["What is the capital of France?", "Name three rivers.", "Who built the pyramids, and how?", "What is 2+2?"]
PROMPT = [
    "-p",
    "the quiet harbour lay under a grey sky",
    "-n",
    "12",
    "-c",
    "256",
    "--temp",
    "0",
    "--ignore-eos",
    "-no-cnv",
]


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    folder, checkpoint = tmp_path_factory.mktemp("smol"), fetch(SMOL)
    snapshot_download(SMOL, allow_patterns=["merges.txt"])
    whole = convert(checkpoint, folder / "F16.gguf", "F16")
    return checkpoint, {"F16": whole} | {
        kind: quantise(whole, folder / f"{kind}.gguf", kind) for kind in ("Q8_0", "Q4_0")
    }


def tiny(name, folder):
    model = make_checkpoint(name, folder / "checkpoint")
    return model, convert(folder / "checkpoint", folder / "model.gguf", pre="gpt-2")


def completion(build=9222):
    return programs(build) / ("llama-completion" if build == 9222 else "llama-cli")


def record(trace, *command):
    words = [CLI, "record", "-o", trace, "--", *command]
    subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, check=True)
    return trace


def rows(trace, query):
    with closing(sqlite3.connect(trace)) as database:
        return [json.loads(row[0]) for row in database.execute(query)]


def assert_clean(trace, checkpoint):
    verdict = genscope("check", trace, "--model", checkpoint)
    assert (verdict["findings"], verdict["unchecked_because"], verdict["verdict"]) == ([], {}, "clean")
    assert verdict["reference"]["judged"] == verdict["reference"]["steps"]


def ask(post, prompt, **more):
    return post("/completion", prompt=prompt, n_predict=8 + len(prompt) % 7, temperature=0, ignore_eos=True, **more)


@pytest.mark.parametrize("kind", ["F16", "Q8_0", "Q4_0"])
@pytest.mark.parametrize("build", [5649, 9222])
def test_concurrent_requests_are_clean(smol, tmp_path, build, kind):
    trace, prompts = tmp_path / "run.gstrace", [OPENING + each for each in QUESTIONS * 2]
    server = [programs(build) / "llama-server", "-m", smol[1][kind], "-np", "3", "-c", "1536", "-ub", "24", "-t", "2"]
    with serving(CLI, "record", "-o", trace, "--", *server) as post, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda prompt: ask(post, prompt), prompts))
        due = [post("/tokenize", content=prompt, add_special=True)["tokens"] for prompt in prompts]
    assert sorted(each["prompts"][0]["ids"] for each in rows(trace, "SELECT info FROM requests")) == sorted(due)
    sequences = [each["sequences"] for each in rows(trace, "SELECT info FROM details")]
    assert max(map(len, sequences)) == 3
    assert sorted(tmp_path.iterdir()) == [trace]
    assert_clean(trace, smol[0])


@pytest.mark.parametrize("build", [5649, 9222])
def test_the_probabilities_are_bit_for_bit_those_of_an_unrecorded_run(smol, tmp_path, build):
    server, answers = [programs(build) / "llama-server", "-m", smol[1]["Q8_0"], "-c", "256", "-t", "2"], []
    for before in ([], [CLI, "record", "-o", tmp_path / "run.gstrace", "--"]):
        with serving(*before, *server) as post:
            answers.append(ask(post, OPENING + QUESTIONS[0], n_probs=20)["completion_probabilities"])
    assert answers[0] == answers[1]
    top = rows(tmp_path / "run.gstrace", "SELECT info FROM details")[-1]["sequences"][0]["outcome"]["top"]["ids"]
    assert top == [each["id"] for each in answers[0][-1]["top_logprobs"][:5]]


def test_a_slot_that_is_restored_elsewhere_is_followed(smol, tmp_path):
    trace = tmp_path / "run.gstrace"
    server = [
        programs(9222) / "llama-server",
        "-m",
        smol[1]["F16"],
        "-np",
        "2",
        "-c",
        "512",
        "--slot-save-path",
        tmp_path,
    ]
    with serving(CLI, "record", "-o", trace, "--", *server) as post:
        ask(post, OPENING + QUESTIONS[0], id_slot=0)
        post("/slots/0?action=save", filename="slot.bin")
        ask(post, "Once upon a time", id_slot=1)
        post("/slots/1?action=restore", filename="slot.bin")
        assert ask(post, OPENING + QUESTIONS[1], id_slot=1)["timings"]["cache_n"] > 10
    assert_clean(trace, smol[0])


@pytest.mark.parametrize("name", ["gemma3_text", "qwen3_5_text", "mamba", "qwen3_moe", "gpt2", "granite"])
def test_other_kinds_of_layer_are_clean(tmp_path, name):
    trace = record(tmp_path / "run.gstrace", completion(), "-m", tiny(name, tmp_path)[1], *PROMPT)
    assert_clean(trace, tmp_path / "checkpoint")


@pytest.mark.parametrize("build", [5649, 9222])
def test_a_shifted_context_raises_no_alarm(tmp_path, build):
    shifts = ["--context-shift"] if build == 9222 else []
    trace = record(
        tmp_path / "run.gstrace", completion(build), "-m", tiny("llama", tmp_path)[1], *PROMPT, "-n", "450", *shifts
    )
    verdict = genscope("check", trace)
    assert verdict["findings"] == []
    assert "mask-causality" in verdict["unchecked_because"]


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        (["--rope-freq-base", "500"], "differs is ROPE Qcur-0 .*base of 500, but the file asks for 10000"),
        (
            ["--override-kv", "llama.attention.layer_norm_rms_epsilon=float:0.01"],
            r"MUL attn_norm-0 .*RMS_NORM \(eps=0.01\)",
        ),
    ],
)
def test_the_first_wrong_node_is_named(tmp_path, flags, says):
    trace = record(tmp_path / "run.gstrace", completion(), "-m", tiny("llama", tmp_path)[1], *PROMPT, *flags)
    first = genscope("check", trace, "--model", tmp_path / "checkpoint")["findings"][0]
    assert (first["rule"], first["layer"]) == ("reference-mismatch", 0)
    assert re.search(says, first["message"])
    assert genscope("diff", tmp_path / "checkpoint", trace)["message"] == first["message"]


def test_a_file_that_has_changed_is_not_taken_for_the_one_that_ran(tmp_path):
    file = tiny("llama", tmp_path)[1]
    trace = record(tmp_path / "run.gstrace", completion(), "-m", file, *PROMPT)
    moved = file.rename(tmp_path / "moved.gguf")
    quantise(moved, file, "Q8_0")
    check = ["check", trace, "--model", tmp_path / "checkpoint"]
    assert (
        "is not the file that ran" in subprocess.run([CLI, *check], capture_output=True, text=True, check=False).stderr
    )
    assert genscope(*check, "--gguf", moved)["verdict"] == "clean"


def test_diff_sets_builds_and_flags_side_by_side(tmp_path):
    arguments = shlex.join(["-m", str(tiny("llama", tmp_path)[1]), *PROMPT])
    old, new = (f"{completion(build)} {arguments}" for build in (5649, 9222))
    assert genscope("diff", "--run", old, "--run", new)["diverged"] is False
    told = genscope("diff", "--run", new, "--run", f"{new} --rope-freq-base 500")
    assert "freq_base=500, where the first run's has freq_base=10000" in told["message"]


def test_a_command_is_stepped_with_its_tensors(tmp_path):
    model, file = tiny("llama", tmp_path)
    trace, out = tmp_path / "run.gstrace", tmp_path / "out.npy"
    wanted = ["--tensor", f"0:blk.0/ffn_out-0={out}", "--trace", trace]
    subprocess.run([CLI, "run", completion(), *wanted, "--", "-m", file, *PROMPT], stdin=subprocess.DEVNULL, check=True)
    seen = []
    model.model.layers[0].mlp.register_forward_hook(lambda module, given, output: seen.append(output[0].detach()))
    model(torch.tensor([rows(trace, "SELECT info FROM requests")[0]["prompts"][0]["ids"]]))
    np.testing.assert_allclose(np.load(out), seen[0].numpy(), atol=0.01)
    picture = ["--step", "3", "--screenshot", tmp_path / "window.png"]
    subprocess.run([BUILD / "bin" / "genscope", completion(), *picture, "--", "-m", file, *PROMPT], check=True)


def under_bindings(folder, body, options="", name="llama"):
    opening = f"from llama_cpp import Llama\nllm = Llama({str(tiny(name, folder)[1])!r}, verbose=False, {options})\n"
    (folder / "app.py").write_text(opening + body)
    environment = os.environ | {"PYTHONPATH": str(BUILD / "share" / "genscope" / "python")}
    command = [python_with_bindings(), "-m", "genscope", "record", "app.py"]
    subprocess.run(command, cwd=folder, env=environment, check=False)
    return folder / "app.gstrace"


def test_the_python_bindings_are_recorded(tmp_path):
    trace = under_bindings(
        tmp_path, "for end in ('lay', 'waited'): llm('the quiet harbour ' + end, max_tokens=6, temperature=0)"
    )
    assert len(rows(trace, "SELECT info FROM requests")) == 2
    assert_clean(trace, tmp_path / "checkpoint")


@pytest.mark.parametrize(
    ("mistake", "options", "rule", "step", "says"),
    [
        ("llm._ctx.kv_cache_clear()", "", "cache-growth", 1, "empty KV cache, .* left 23 positions"),
        ("llm.reset(); llm._ctx.kv_cache_seq_rm = lambda *all: None", "", "step-failed", 1, "X = 22 .* Y = 0"),
        ("", "rope_freq_base=10000.0", "weight-loading", 0, "freq_base to 500000, but .* base of 10000"),
    ],
)
def test_a_mistake_of_the_bindings_user_is_named(tmp_path, mistake, options, rule, step, says):
    body = f"llm.eval(list(range(9, 32)))\n{mistake}\nllm.eval([40, 41])"
    [first] = genscope("check", under_bindings(tmp_path, body, options, "llama:scaled"))["findings"]
    assert (first["rule"], first["step"]) == (rule, step)
    assert re.search(says, first["message"])
