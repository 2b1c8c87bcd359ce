"""A recorded script behaves as it does under `python`."""

import contextlib
import copy
import gc
import itertools
import re
import signal
import subprocess
import sys
import textwrap
import warnings
from warnings import warn

import handwritten
import pytest
import torch
from programs import generate
from zoo import Form, Net, decode

import genscope

PRELUDE = """import torch, handwritten
torch.set_grad_enabled(False)
run = lambda: handwritten.decode(handwritten.Decoder())
"""
SCRIPTS = {
    "main": """
        import os, sys
        print(sorted(globals()), __name__, __file__, __spec__, __package__)
        print(sys.argv, sys.path[0], "torch" in sys.modules, "numpy" in sys.modules)
        os.environ["OMP_NUM_THREADS"] = "1"
        PRELUDE
        os.chdir("/")
        print(run().argmax(), torch.get_num_threads(), sys.modules["__main__"].run is run)
        """,
    "exit handlers and threads": """
        import atexit, threading
        PRELUDE
        atexit.register(lambda: print("at exit", run().argmax()))
        threading.Thread(target=lambda: (threading.main_thread().join(), print("late", run().argmax()))).start()
        raise SystemExit("gone")
        """,
    "traceback": """
        PRELUDE
        model = handwritten.Decoder()
        model.blocks[1].mlp = None
        model(torch.tensor([[1]]))
        """,
    "Ctrl-C": """
        PRELUDE
        run()
        raise KeyboardInterrupt
        """,
    "fork": """
        import os, sys
        PRELUDE
        torch.set_num_threads(1)
        run()
        if not os.fork():
            sys.exit(run() is None)
        print(os.wait()[1], run().argmax())
        """,
    "compiled": """
        PRELUDE
        handwritten.decode(torch.compile(handwritten.Decoder(), backend="eager", fullgraph=True), steps=1)
        """,
    "TorchScript": """
        PRELUDE
        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.words = torch.nn.Embedding(9, 4)
                self.body = torch.nn.ModuleList([torch.nn.Sequential(torch.nn.Linear(4, 4))])
            def forward(self, idx):
                return torch.relu(self.body[0](self.words(idx)))
        torch.manual_seed(0)
        net, ids = Net(), torch.tensor([[1, 2]])
        print(net(ids), torch.jit.script(net)(ids), torch.jit.trace(net, ids)(ids), torch.fx.symbolic_trace(net)(ids))
        print(torch.export.export(net, (ids,)).module()(ids))
        """,
}


def outcome(folder, *words):
    environment = {"PYTHONPATH": str(handwritten.__file__.rpartition("/")[0]), "PYTHONWARNINGS": "ignore"}
    done = subprocess.run(
        [sys.executable, *words], cwd=folder, env=environment, capture_output=True, text=True, timeout=600
    )
    return done.returncode, done.stdout, re.split("genscope: the (verdict|trace so far)", done.stderr)[0]


@pytest.mark.parametrize(("name", "words"), [*((name, ["script.py"]) for name in SCRIPTS), ("main", ["-m", "script"])])
def test_the_same_output_errors_and_exit(tmp_path, path, cli, name, words):
    (tmp_path / "script.py").write_text(
        textwrap.dedent(SCRIPTS[name]).replace("PRELUDE", PRELUDE).replace("__spec__", "__spec__ and __spec__.name")
    )
    words = [*words, "-o", "--", "x"]
    assert outcome(tmp_path, "-m", "genscope", "record", "--verify", "-o", path, *words) == outcome(tmp_path, *words)
    shown = cli("show", path)
    assert shown["complete"] is (name != "Ctrl-C")  # which does not wait for the reference
    assert shown["steps"]


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_an_exception_from_a_signal_arrives_and_costs_at_most_its_step(path, read, error):
    def handler(*_):
        signal.signal(signal.SIGUSR1, signal.SIG_DFL)
        raise error("from the handler")

    def interrupt_at(call):
        """Generators are left out: Python itself ignores what is raised as one is finalised."""
        calls = itertools.count()

        def count(frame, event, argument):
            if event == "call" and not frame.f_code.co_flags & 0x20 and next(calls) == call:
                sys.setprofile(None)
                raised.append(call)
                signal.signal(signal.SIGUSR1, handler)
                signal.raise_signal(signal.SIGUSR1)

        sys.setprofile(count)

    model, raised, caught = handwritten.Decoder(), [], []
    due = handwritten.decode(model)
    gc.collect()  # Python also ignores what is raised in the callbacks of other tests' garbage
    with genscope.record(model, path, verify=True):
        handwritten.decode(model)
        for call in itertools.count(3, 11):
            try:
                interrupt_at(call)
                model(torch.tensor([[3, 4]]))
                sys.setprofile(None)
                break
            except error:
                caught.append(call)
        assert torch.equal(handwritten.decode(model), due)
    assert len(caught) > 50
    assert caught == raised
    assert not torch._C._len_torch_function_stack()
    assert not any(part._forward_hooks for part in model.modules())
    trace = read(path)
    assert {rule for rule, _ in trace.findings()} <= {"step-failed"}
    assert trace.column("past")[-3:] == [0, 5, 6]
    assert {each["step"] for each in trace.references if "indices" in each} >= set(trace.column("step")[-3:])


@pytest.mark.parametrize("level", [1, 2, 4, 5, 7])
@pytest.mark.parametrize("is_imported", [False, True])
def test_a_warning_names_the_same_line(load, path, level, is_imported):
    model = load("llama")

    class Warns(type(model)):
        def generate(self, *args, **kwargs):
            (warn if is_imported else warnings.warn)("in generate", stacklevel=level)
            return super().generate(*args, **kwargs)

    class LayerWarns(type(model.model.layers[0])):
        def forward(self, *args, **kwargs):
            (warn if is_imported else warnings.warn)("in a layer", stacklevel=level)
            return super().forward(*args, **kwargs)

    model.__class__, model.model.layers[0].__class__ = Warns, LayerWarns
    lines, before = [], warnings.warn
    for recording in (contextlib.nullcontext(), genscope.record(model, path, verify=False)):
        with recording, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            generate(model)
            assert warnings.warn is warn is before
        lines.append([(str(each.message), each.filename, each.lineno) for each in caught])
    assert lines[0] == lines[1] != []


def test_an_annotation_that_only_a_type_checker_can_read_costs_no_names(record):
    """From Python 3.14 on, it needs no quotes."""
    unknown = "Unknown" if sys.version_info >= (3, 14) else "'Unknown'"
    space = {"Net": Net}
    source = f"""class Annotated(Net):
        def forward(self, text: {unknown}, start_pos: {unknown} = 0, kept=(None,) * 3):
            return Net.forward(self, text, start_pos, kept)"""
    exec(source, space)
    trace = record(space["Annotated"](Form(positions="none")), decode)
    assert trace.column("positions")[1:3] == [[6], [7]]
    assert trace.steps[0]["inputs"][0]["path"] == "text"


def test_a_shallow_copy_runs_its_own_parts(load, record):
    def program(model):
        twin = copy.copy(model)
        twin._modules = twin._modules | {"lm_head": torch.nn.Linear(model.config.hidden_size, 5)}
        return twin(torch.tensor([[3]])).logits.shape

    assert record(load("llama"), program).result == (1, 1, 5)


def test_the_reference_leaves_a_model_s_own_cache_and_counters_alone(record):
    model, twin = Net(Form("ring")), Net(Form("ring"))
    assert record(model, decode, verify=True).is_verified()
    decode(twin)
    assert all(map(torch.equal, model.buffers(), twin.buffers()))


@pytest.mark.parametrize("steers", [False, True])
def test_the_program_s_hooks_fire_only_for_its_own_calls(load, record, steers):
    model, calls = load("llama"), []
    model.model.layers[0].mlp.register_forward_hook(lambda *given: calls.append(1) or given[2] + steers)
    trace = record(model, generate, verify=True)
    assert len(calls) == 4
    assert trace.findings() == []
    assert trace.is_verified()


def test_the_reference_draws_no_random_number(record):
    class Noisy(handwritten.Decoder):
        def forward(self, idx, cache=None):
            torch.rand(1)
            return super().forward(idx, cache)

    handwritten.decode(Noisy())
    due = torch.get_rng_state()
    trace = record(Noisy(), handwritten.decode, verify=True)
    assert torch.equal(torch.get_rng_state(), due)
    assert "random" in trace.doubts()[0]
