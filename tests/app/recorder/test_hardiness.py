"""The program goes on as it would have, whatever it or the recorder meets."""

import copy
import gc
import pickle
import sqlite3
import threading
import traceback
import weakref

import handwritten
import pytest
import torch
import transformers
from programs import PROMPT, generate, loop

import genscope
from genscope.adapters.transformers import caches
from genscope.recording.destination import output_at
from genscope.recording.recorder import Recorder
from genscope.records import writer


def test_an_exception_in_a_layer_is_the_last_step(load, record):
    def fail(module, arguments):
        if arguments[0].shape[1] == 1:
            raise ValueError("no room")

    model = load("llama")
    model.model.layers[1].mlp.register_forward_pre_hook(fail)
    trace = record(model, generate, throws=ValueError)
    assert trace.findings() == [("step-failed", 1)]
    thrower = {"function": "fail", "statement": 'raise ValueError("no room")'}
    assert trace.steps[1]["error"].pop("places")[0]["function"].endswith("fail")
    assert trace.column("error") == [None, {"message": "ValueError: no room", "layer": 1} | thrower]
    assert "taps.py" not in "".join(traceback.format_exception(trace.result))


def test_an_exception_outside_the_model_is_a_step_that_feeds_nothing(load, record):
    trace = record(load("llama"), lambda model: generate(model)[7], verify=True, throws=IndexError)
    assert trace.findings() == [("step-failed", 4)]
    assert trace.steps[4]["fed"] == 0
    assert trace.steps[4]["error"]["message"].startswith("IndexError")
    assert "generate(model)[7]" in trace.steps[4]["source"]


@pytest.mark.parametrize("ids", [torch.zeros(1, 0, dtype=torch.long), torch.tensor([[10**6]]), torch.ones(1, 2)])
def test_bad_ids_fail_as_they_would_have(load, record, ids):
    model = load("gpt2")
    with pytest.raises((RuntimeError, IndexError)) as expected:
        model(ids)
    trace = record(model, lambda _: model(ids), verify=True, throws=Exception)
    assert repr(trace.result) == repr(expected.value)
    assert trace.findings()[-1] == ("step-failed", 0)


@pytest.mark.recorder_fails
def test_what_cannot_be_read_is_a_remark(load, record, monkeypatch):
    monkeypatch.setattr(caches.Cache, "describe", lambda *_: 1 / 0)
    model = load("llama")
    trace = record(model, generate)
    assert torch.equal(trace.result, generate(model))
    assert trace.findings() == []
    assert "ZeroDivisionError" in trace.verdict()["remarks"][0]


def test_a_full_disk_ends_the_trace_and_not_the_program(load, record, monkeypatch, capsys):
    insert = writer.TraceWriter._insert

    def fill(self, table, *values):
        if table == "details" and self.steps == 2:
            raise sqlite3.OperationalError("database or disk is full")
        insert(self, table, *values)

    monkeypatch.setattr(writer.TraceWriter, "_insert", fill)
    trace = record(load("llama"), generate, verify=True)
    assert trace.result.shape == (1, 14)
    assert len(trace.query("SELECT * FROM steps")) == 2
    assert trace.verdict()["complete"] is False
    assert "disk is full" in capsys.readouterr().err
    with genscope.record(model := load("llama"), trace.path) as run:
        model(PROMPT)
        run.assert_clean()
        generate(model)
    with pytest.raises(AssertionError, match="incomplete"):
        run.assert_clean()


def test_nothing_is_left_on_the_model(load, record, path):
    model, sdpa = load("nemotron-h"), torch.nn.functional.scaled_dot_product_attention
    generate(model)
    before = [set(vars(module)) for module in model.modules()]
    trace = record(model, lambda _: generate(model, return_dict_in_generate=True), verify=True)
    assert [set(vars(module)) for module in model.modules()] == before
    assert "update" not in vars(trace.result.past_key_values)
    assert torch.nn.functional.scaled_dot_product_attention is sdpa
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_runs_its_own_weights(record, duplicate):
    def program(model):
        handwritten.decode(model)
        twin = duplicate(model)
        twin.head.weight.zero_()
        twin.head.bias.zero_()
        return handwritten.decode(twin)

    trace = record(handwritten.Decoder(), program)
    assert not trace.result.any()
    assert len(trace.steps) == 3


def test_a_dropped_cache_or_model_is_freed_at_once(load, path):
    gc.disable()
    try:
        with Recorder(output_at(path), verify=True) as recorder:
            recorder.watch_new_models()
            out = load("llama").generate(PROMPT, max_new_tokens=2, return_dict_in_generate=True)
            cache = weakref.ref(out.past_key_values)
            del out
            assert cache() is None
            model = load("gpt2")
            weight = weakref.ref(model.lm_head.weight)
            generate(model)
            del model
            assert weight() is None
    finally:
        gc.enable()


def test_a_replica_for_data_parallel_runs_itself(path):
    model = handwritten.Decoder()
    with genscope.record(model, path):
        assert model._replicate_for_data_parallel().forward.__self__ is not model


def test_threads_are_told_apart(load, record):
    def program(model):
        threads = [threading.Thread(target=generate, args=[model]) for _ in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    trace = record(load("llama"), program)
    assert trace.findings() == []
    assert sorted(trace.column("cache")) == [0] * 4 + [1] * 4 + [2] * 4


def test_gradients_are_unchanged(load, record):
    def gradient(model):
        model.zero_grad()
        with torch.enable_grad():
            model(PROMPT, labels=PROMPT, use_cache=False).loss.backward()
        return model.get_input_embeddings().weight.grad.clone()

    model = load("llama").train()
    model.gradient_checkpointing_enable()
    trace = record(model, gradient, verify=True)
    assert torch.equal(trace.result, gradient(model))
    assert (len(trace.steps), trace.findings()) == (1, [])


def test_a_compiled_model_runs_eagerly_if_that_is_asked_for(record):
    graphs = []
    compiled = torch.compile(handwritten.Decoder(), backend=lambda graph, _: graphs.append(graph) or graph)
    trace = record(compiled, handwritten.decode, compiled=False)
    assert (trace.column("past"), trace.findings(), graphs) == ([0, 5, 6], [], [])
    handwritten.decode(compiled, steps=1)
    assert graphs


def test_each_step_can_be_read_as_soon_as_it_ends(load, record, cli, path):
    counts = []

    def look(ids):
        counts.append(len(cli("show", path)["steps"]))
        return dict(input_ids=ids[:, -1:])

    record(load("llama"), lambda model: loop(model, look))
    assert counts == [1, 2, 3]


def test_bad_arguments_are_refused_at_once(path):
    sizes = dict(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8, vocab_size=9)
    encoder = transformers.BertModel(transformers.BertConfig(**sizes))
    path.write_text("my notes")
    for model, target, cause in [
        ("gpt2", path, "not a torch.nn.Module"),
        (encoder, path, "no decoder"),
        (handwritten.Decoder(), path, "is not a trace"),
        (handwritten.Decoder(), path.parent, "not a regular file"),
        (handwritten.Decoder(), path.parent / "missing" / "run.gstrace", "cannot be written"),
    ]:
        with pytest.raises(genscope.InputError, match=cause), genscope.record(model, target):
            pytest.fail("the block ran")
    assert path.read_text() == "my notes"
