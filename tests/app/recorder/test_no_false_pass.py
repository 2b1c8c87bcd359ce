"""Nothing wrong or unjudged passes for clean, and nothing right is accused."""

import asyncio
import contextvars
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import handwritten
import pytest
import torch
from programs import NEW, PROMPT, generate
from torch import nn
from torch.utils.checkpoint import checkpoint
from zoo import Form, Net, decode

import genscope

GENERATES = """
import torch, transformers
transformers.AutoModelForCausalLM.from_pretrained({!r}).generate(torch.tensor([[5, 6, 7]]), max_new_tokens=5)
"""


def rules_of(trace):
    return [(each["rule"], each["severity"]) for each in trace.verdict()["findings"]]


def test_every_command_judges_a_branch(cli, checkpoints, path, tmp_path):
    (script := tmp_path / "run.py").write_text(GENERATES.format(str(checkpoints / "llama")))
    cli("run", script, "--python", sys.executable, "--edit", "2:shift-position by=3", "--trace", path, status=1)
    first = cli("check", path, status=1)["findings"][0]
    assert (first["rule"], first["branch"]) == ("position-continuity", 1)
    assert cli("show", path)["verdict"] == cli("report", path, "-o", tmp_path / "a.zip")["verdict"] == "errors"
    assert cli("check", tmp_path / "a.zip", status=1)["findings"][0]["step"] == 2
    assert cli("check", path, "--branch", 0)["verdict"] == "clean"


def test_an_error_is_found_after_many_warnings_of_its_rule(load, record):
    def program(model):
        for _ in range(110):
            model.generate(PROMPT, max_new_tokens=1, temperature=0.7)
        model.generation_config.max_new_tokens = 3
        model.generate(PROMPT, max_length=30)

    found = rules_of(record(load("llama"), program))
    assert (found[0], found[-1]) == (("generation-settings", "warning"), ("generation-settings", "error"))


def test_a_reference_that_was_asked_for_and_could_not_judge_passes_nothing(path):
    class Noisy(handwritten.Decoder):
        def forward(self, idx, cache=None):
            torch.randn(1)
            return super().forward(idx, cache)

    with genscope.record(model := Noisy(), path, verify=True) as run:
        handwritten.decode(model)
    assert (run.findings, run.complete) == ([], False)
    with pytest.raises(AssertionError, match=r"incomplete.*random numbers"):
        run.assert_clean()


def test_the_reference_reaches_the_last_turn_of_a_long_chat(load, record):
    def chat(model):
        ids, cache = PROMPT[:, :2], None
        for turn in range(14):
            if turn == 13:
                cache.layers[1].values[:, :, 0] *= 3
            out = model.generate(
                ids, attention_mask=torch.ones_like(ids), past_key_values=cache, return_dict_in_generate=True, **NEW
            )
            ids, cache = torch.cat([out.sequences, PROMPT[:, 2:4]], 1), out.past_key_values

    trace = record(load("llama", max_position_embeddings=128), chat, verify=True)
    assert min(step for _, step in trace.findings()) == 52
    assert {gap["step"] for gap in trace.references if "indices" in gap} == set(range(56))


@pytest.mark.parametrize("name", ["mamba", "mamba2", "nemotron-h"])
def test_padding_on_the_right_that_changes_a_state_is_an_error(load, record, name):
    def padded(side):
        ids = torch.cat([PROMPT, PROMPT])
        ids[1, side] = 0
        return lambda model: model.generate(ids, attention_mask=(ids != 0).long(), **NEW)

    assert ("mask-padding", "error") in rules_of(record(load(name), padded(slice(6, None))))
    assert rules_of(record(load(name), padded(slice(4)))) == []


POSITION = 0
HELD, SPACE, VARIABLE = {"position": 0}, types.SimpleNamespace(position=0), contextvars.ContextVar("position")
TENSOR, LISTED, CALLS = torch.tensor(0), [0], []


class Engine:
    position = 0


KEEPERS = {
    "global": (lambda: POSITION, lambda at: globals().update(POSITION=at)),
    "dict": (lambda: HELD["position"], lambda at: HELD.update(position=at)),
    "list": (lambda: LISTED[0], lambda at: LISTED.__setitem__(0, at)),
    "namespace": (lambda: SPACE.position, lambda at: setattr(SPACE, "position", at)),
    "class": (lambda: Engine.position, lambda at: setattr(Engine, "position", at)),
    "context": (lambda: VARIABLE.get(), VARIABLE.set),
    "tensor": (lambda: int(TENSOR), TENSOR.fill_),
}


@pytest.mark.parametrize("keeper", KEEPERS)
@pytest.mark.parametrize("slip", [0, 1])
def test_a_position_that_is_kept_outside_the_model_is_followed(record, keeper, slip):
    get, put = KEEPERS[keeper]

    class Outside(Net):
        def forward(self, text, kept=(None,) * 3):
            return super().forward(text, get(), kept)

    def program(model):
        fed, kept, at = torch.tensor([[5, 9, 17]]), (None,) * 3, 0
        for _ in range(4):
            put(at)
            logits, kept = model(fed, kept)
            at, fed = at + fed.shape[1] + slip, logits[:, -1:].argmax(-1)

    trace = record(Outside(Form(cache="tuple" if not slip else "buffer")), program, verify=True)
    assert (trace.verdict()["verdict"], get()) == (("errors", 8) if slip else ("clean", 5))
    assert trace.is_verified()


def test_a_pass_neither_prints_nor_adds_to_the_programs_lists(record, capsys):
    class Chatty(handwritten.Decoder):
        def forward(self, idx, cache=None):
            print("called")
            CALLS.append(idx.shape[1])
            return super().forward(idx, cache)

    assert record(Chatty(), handwritten.decode, verify=True).is_verified()
    assert (capsys.readouterr().out, CALLS) == ("called\n" * 3, [5, 1, 1])


def test_a_typo_is_not_blamed_on_a_release(load, record):
    def program(model):
        return model(PROMPT).past_key_values.get_seq_lenght()

    message = record(load("llama"), program, throws=AttributeError).verdict()["findings"][0]["message"]
    assert ("get_seq_length" in message, "written for" in message) == (True, False)


def test_blocks_in_threads_hold_only_their_own_calls(tmp_path, read):
    model, barrier = Net(Form(cache="tuple")), threading.Barrier(2)

    def serve(first):
        with genscope.record(model, tmp_path / f"{first}.gstrace"):
            barrier.wait(60)
            decode(model, torch.tensor([[first, 3]]), steps=first)
            barrier.wait(60)

    threads = [threading.Thread(target=serve, args=[first]) for first in (4, 5)]
    for act in (threading.Thread.start, threading.Thread.join):
        list(map(act, threads))
    for first in (4, 5):
        trace = read(tmp_path / f"{first}.gstrace")
        assert (len(trace.steps), trace.column("ids")[0]) == (first, [[first, 3]])


@pytest.mark.parametrize("how", ["to_thread", "run_in_executor"])
def test_blocks_in_tasks_hold_only_their_own_calls_in_a_shared_thread(tmp_path, read, how):
    model = Net(Form(cache="tuple"))

    async def serve(first, everyone):
        loop = asyncio.get_running_loop()
        with genscope.record(model, tmp_path / f"{first}.gstrace"):
            await asyncio.sleep(0)
            for _ in range(2):
                call = (model, torch.tensor([[first]]))
                await (asyncio.to_thread(*call) if how == "to_thread" else loop.run_in_executor(None, *call))
            everyone.remove(first)
            while everyone:
                await asyncio.sleep(0.01)

    async def both():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        everyone = {4, 5}
        await asyncio.gather(serve(4, everyone), serve(5, everyone))

    asyncio.run(both())
    assert [read(tmp_path / f"{first}.gstrace").column("ids") for first in (4, 5)] == [[[[4]]] * 2, [[[5]]] * 2]


def test_diff_compares_logits_by_token(load, tmp_path, cli):
    def traced(name, model):
        with genscope.record(model, tmp_path / name):
            model(PROMPT)
        return tmp_path / name

    swapped = load("llama")
    swapped.lm_head.weight = nn.Parameter(swapped.lm_head.weight.roll(1, 0))
    assert cli("diff", traced("a", load("llama")), traced("b", swapped), status=1)["diverged"] is True
    with genscope.record(model := load("llama"), tmp_path / "c"):
        generate(model)
    assert cli("diff", tmp_path / "a", tmp_path / "c")["diverged"] is False


class Scaled(handwritten.Decoder):
    """Its decode steps are wrong in a way that only a reference sees."""

    def forward(self, idx, cache=None):
        logits, cache = super().forward(idx, cache)
        return logits * (3 if idx.shape[1] == 1 else 1), cache


def test_steps_are_verified_before_other_weights_are_loaded(record):
    def program(model):
        handwritten.decode(model)
        model.load_state_dict(model.state_dict())

    assert record(Scaled(), program, verify=True).findings() == [("reference-mismatch", 1)]


@pytest.mark.parametrize("kind", [handwritten.Decoder, Scaled])
@pytest.mark.parametrize("change", [lambda weight: weight.mul_(2), lambda weight: weight.data[3].add_(1)])
def test_weights_that_change_before_the_pass_neither_accuse_nor_pass(record, kind, change):
    def program(model):
        handwritten.decode(model)
        change(model.wte.weight)

    verdict = record(kind(), program, verify=True).verdict()
    assert (verdict["verdict"], "weights" in verdict["incomplete_because"][0]) == ("incomplete", True)


def test_a_verdict_inside_the_block_has_the_reference():
    with genscope.record(model := Scaled(), verify=True) as run:
        handwritten.decode(model)
        with pytest.raises(AssertionError, match="reference-mismatch"):
            run.assert_clean()


@pytest.mark.parametrize("kernel", ["sdpa", "matmul"])
@pytest.mark.parametrize("mistake", ["", "top left", "rotation from 0"])
def test_a_recording_inside_another_takes_nothing_from_it(record, tmp_path, read, kernel, mistake):
    def program(model):
        with genscope.record(model, tmp_path / "inner.gstrace", verify=False):
            decode(model)

    form = Form(kernel=kernel, mistake=mistake)
    due = record(Net(form), decode).verdict()
    for trace in (record(Net(form), program), read(tmp_path / "inner.gstrace")):
        verdict = trace.verdict()
        assert [each["message"] for each in verdict["findings"]] == [each["message"] for each in due["findings"]]
        assert verdict["unchecked"] == due["unchecked"]


def test_a_call_that_a_backward_pass_repeats_is_no_step(record):
    def program(model):
        with torch.enable_grad():
            checkpoint(lambda ids: model(ids)[0], PROMPT % 50, use_reentrant=False).sum().backward()

    trace = record(handwritten.Decoder(), program)
    assert (len(trace.steps), trace.findings()) == (1, [])
