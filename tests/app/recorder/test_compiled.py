"""torch.compile stays on, and the model is watched from outside."""

import functools
import gc
import subprocess
import sys

import handwritten
import pytest
import torch
import zoo
from programs import NEW, loop, padded_batch
from torch import nn

import genscope

OUTSIDE = "nothing inside it was recorded"


class Backend:
    """It runs each graph as it is, and notes what was compiled and how often it ran."""

    def __init__(self):
        self.graphs, self.runs = [], 0

    def __call__(self, graph, inputs):
        self.graphs.append([str(node.target) for node in graph.graph.nodes if node.op.startswith("call")])

        def run(*given):
            self.runs += 1
            return graph(*given)

        return run


def as_a_module(model, **options):
    return torch.compile(model, **options)


def its_forward(model, **options):
    model.forward = torch.compile(model.forward, **options)
    return model


def in_place(model, **options):
    model.compile(**options)
    return model


def as_accelerate_left_it(model, **options):
    def moved(module, *given, **named):
        return module._old_forward(*given, **named)

    model._old_forward = model.forward
    model.forward = functools.update_wrapper(functools.partial(moved, model), model.forward)
    return its_forward(model, **options)


def its_layers(model, **options):
    for block in model.blocks:
        block.compile(**options)
    return model


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.mark.parametrize("form", [as_a_module, its_forward, in_place, as_accelerate_left_it, its_layers])
def test_the_compiler_sees_nothing_of_the_recorder(record, form):
    def program(model, backend):
        return handwritten.decode(form(model, backend=backend, fullgraph=True, dynamic=False), steps=2)

    alone, watched = Backend(), Backend()
    due = program(handwritten.Decoder(), alone)
    torch.compiler.reset()
    trace = record(handwritten.Decoder(), lambda model: program(model, watched), verify=True)
    assert torch.equal(trace.result, due)
    assert (watched.graphs, watched.runs) == (alone.graphs, alone.runs)
    assert alone.runs >= 2
    assert (trace.column("past"), trace.findings()) == ([0, 5], [])
    assert trace.is_verified()
    assert any(OUTSIDE in doubt for doubt in trace.doubts())
    assert "mask-causality" in trace.verdict()["unchecked_because"]


@pytest.mark.parametrize("form", [as_a_module, its_forward, in_place])
def test_a_model_that_was_warmed_up_is_not_compiled_again(record, form):
    model, backend = handwritten.Decoder(), Backend()
    compiled = form(model, backend=backend, fullgraph=True)
    handwritten.decode(compiled, steps=1)
    with torch.compiler.set_stance("fail_on_recompile"):
        trace = record(model, lambda _: handwritten.decode(compiled, steps=1), verify=True)
        handwritten.decode(compiled, steps=1)
    assert (len(trace.steps), len(backend.graphs), backend.runs) == (1, 1, 3)
    assert trace.is_verified()


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(16, 48)
        self.register_buffer("keys", torch.zeros(1, 1, 8, 16))
        self.register_buffer("values", torch.zeros(1, 1, 8, 16))

    def forward(self, x, input_pos):
        query, self.keys[:, :, input_pos], self.values[:, :, input_pos] = self.qkv(x)[:, None].chunk(3, -1)
        seen = torch.arange(8) <= input_pos[:, None]
        return x + nn.functional.scaled_dot_product_attention(query, self.keys, self.values, seen)[:, 0]


class Buffered(nn.Module):
    """It keeps its cache inside, and is told where to write."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.wte, self.layers, self.head = nn.Embedding(50, 16), nn.ModuleList([Layer(), Layer()]), nn.Linear(16, 50)

    def forward(self, idx, input_pos):
        x = self.wte(idx)
        for layer in self.layers:
            x = layer(x, input_pos)
        return self.head(x)


def frozen_at_warm_up(graph, inputs):
    """As a captured kernel does, it keeps the positions that it was first given."""
    first = []

    def run(*given):
        first[:] = first or given
        return graph(
            *(
                old if old.dim() == 1 and old.dtype == torch.int64 else new
                for old, new in zip(first, given, strict=True)
            )
        )

    return run


def test_a_value_frozen_by_a_warm_up_is_found_only_with_compilation_on(record):
    def program(model):
        compiled = torch.compile(model, backend=frozen_at_warm_up, fullgraph=True, dynamic=False)
        compiled(zoo.PROMPT[:, :1], torch.tensor([0]))
        compiled(zoo.PROMPT, torch.arange(6))
        compiled(zoo.PROMPT[:, :1], torch.tensor([6]))

    assert record(Buffered(), program, verify=True, compiled=False).findings() == []
    assert record(Buffered(), program, verify=True).findings() == [("reference-mismatch", 2)]


def test_a_model_of_transformers(load, record):
    backend = Backend()
    options = padded_batch() | NEW | dict(cache_implementation="static")
    due = load("llama").generate(**options)
    model = its_forward(load("llama"), backend=backend, fullgraph=True)
    trace = record(model, lambda model: model.generate(**options), verify=True)
    assert torch.equal(trace.result, due)
    assert (len(backend.graphs), backend.runs, trace.findings()) == (2, 4, [])
    assert trace.is_verified()
    assert trace.column("chosen") == due[:, -4:].T.tolist()
    assert trace.column("positions")[1] == [[10], [6]]


@pytest.mark.parametrize(
    ("name", "options"),
    [("llama", dict(num_beams=3)), ("llama", dict(prompt_lookup_num_tokens=3)), ("gemma3", {}), ("mamba2", {})],
)
def test_sequences_are_followed_by_what_their_caches_hold(load, record, name, options):
    ids = padded_batch()["input_ids"][:1]
    trace = record(
        its_forward(load(name), backend="eager"), lambda model: model.generate(ids, **NEW | options), verify=True
    )
    assert trace.findings() == []
    assert {gap["step"] for gap in trace.references if "indices" in gap} == set(range(len(trace.steps)))
    assert not any(each.get("guessed") for step in trace.steps for each in step["sequences"])


def test_a_wrong_position_is_named_from_outside(load, record):
    def stuck(ids):
        return dict(input_ids=ids[:, -1:], position_ids=torch.tensor([[3]]))

    trace = record(its_forward(load("llama"), backend="eager"), lambda model: loop(model, stuck))
    assert trace.findings() == [("position-continuity", 2)]


def test_a_mask_of_the_callers_is_not_held_against_the_model(load, record):
    mask = torch.block_diag(torch.ones(3, 3), torch.ones(3, 3)).tril().bool()[None, None]
    packed = dict(input_ids=zoo.PROMPT, attention_mask=mask, position_ids=torch.tensor([[0, 1, 2] * 2]))
    trace = record(its_forward(load("llama"), backend="eager"), lambda model: model(**packed), verify=True)
    assert trace.findings() == []
    assert "reference-mismatch" in trace.verdict()["unchecked_because"]


def test_steps_inside_a_compiled_function_are_said_to_be_missing(record):
    def program(model):
        def next_token(ids, cache):
            return model(ids, cache)[0].argmax(-1)

        logits, cache = model(zoo.PROMPT)
        return torch.compile(next_token, backend="eager", fullgraph=True)(logits[:, -1:].argmax(-1), cache)

    trace = record(handwritten.Decoder(), program, verify=True)
    assert len(trace.steps) == 1
    assert "next_token is compiled as a whole" in trace.verdict()["unchecked_because"]["reference-mismatch"]


SCRIPT = """
import torch, handwritten
model, sizes = handwritten.Decoder(), []
model.forward = torch.compile(model.forward, backend=lambda graph, _: sizes.append(len(graph.graph.nodes)) or graph)
with torch.no_grad():
    print(handwritten.decode(model, steps=2).sum().item(), sizes)
"""


def test_a_script_prints_the_same(tmp_path, read, capsys):
    exec(SCRIPT, {})
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "genscope", "record", "--check", "script.py"]
    environment = {"PYTHONPATH": handwritten.__file__.rpartition("/")[0], "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
    assert (done.returncode, done.stdout) == (0, capsys.readouterr().out)
    assert OUTSIDE in done.stderr
    assert read(tmp_path / "script.gstrace").is_verified()


def test_a_bug_of_the_compiler_is_found_by_default(record):
    def doubling(graph, inputs):
        return lambda *given: [2 * each for each in graph(*given)]

    def program(model):
        its_forward(model.blocks[1].mlp, backend=doubling)
        return handwritten.decode(model)

    due = program(handwritten.Decoder())
    assert not torch.equal(due, handwritten.decode(handwritten.Decoder()))
    torch.compiler.reset()
    trace = record(handwritten.Decoder(), program, verify=None)
    assert torch.equal(trace.result, due)
    assert trace.findings()[0] == ("reference-mismatch", 0)


@pytest.mark.parametrize(("is_late", "verify"), [(False, None), (True, True), (True, None)])
def test_an_eager_prefill_and_a_compiled_decode_are_one_sequence(record, is_late, verify):
    def program(model):
        early = None if is_late else torch.compile(model, backend="eager")
        logits, cache = model(zoo.PROMPT)
        compiled = torch.compile(model, backend="eager") if is_late else early
        for _ in range(2):
            logits, cache = compiled(logits[:, -1:].argmax(-1), cache)

    gc.collect()  # what earlier tests compiled
    trace = record(handwritten.Decoder(), program, verify=verify)
    if is_late and not verify and not trace.is_verified():
        assert "compiled after a sequence had begun" in trace.verdict()["incomplete_because"][0]
    else:
        assert (trace.verdict()["verdict"], trace.column("past"), trace.is_verified()) == ("clean", [0, 6, 7], True)


def test_compilation_is_back_after_blocks_that_overlap(tmp_path):
    backend, models = Backend(), [handwritten.Decoder(), handwritten.Decoder()]
    blocks = [genscope.record(model, tmp_path / str(id(model)), compiled=False) for model in models]
    for block in blocks:
        block.__enter__()
    for block in blocks:
        block.__exit__(None, None, None)
    handwritten.decode(torch.compile(models[0], backend=backend), steps=1)
    assert backend.runs == 1


@pytest.mark.parametrize(("verify", "due"), [(None, "incomplete"), (False, "clean")])
def test_compiled_steps_that_the_reference_cannot_judge_do_not_pass(record, verify, due):
    model = handwritten.Decoder()
    model.blocks[0].register_forward_hook(lambda module, given, output: output + 0.5)
    assert record(torch.compile(model, backend="eager"), handwritten.decode, verify=verify).verdict()["verdict"] == due
