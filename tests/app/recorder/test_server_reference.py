"""A server's reference runs outside it, once its program has ended."""

import json
import os
import shutil
import tempfile
from types import SimpleNamespace

import pytest
import torch
from plain_engine import PlainEngine
from torch import nn

from genscope.adapters.outside import model, process
from genscope.adapters.outside.checkpoint import CheckpointFile, files_of
from genscope.adapters.servers import reference
from genscope.adapters.servers.outside import handover, supervision
from genscope.adapters.servers.outside.job import Job
from genscope.adapters.servers.served_model import References, why_incomparable
from genscope.recording.destination import Destination
from genscope.records.order import Order
from genscope.records.output import Output
from genscope.reference import budget
from genscope.reference.refusal import NoReference

RULE = "reference-mismatch"


@pytest.fixture
def folder(checkpoints, tmp_path):
    return shutil.copytree(checkpoints / "llama", tmp_path / "model")


@pytest.fixture
def serve(path, folder, cli):
    """Runs `program(engine)`, and gives the verdict."""

    def serve(program=PlainEngine.ask, verify=True, most_bytes=None, **options):
        order = Order.of(path, ["server"])
        order.verify, order.most_bytes = verify, most_bytes
        output = Output(order, Destination(order))
        program(PlainEngine(output, folder, **options))
        output.close()
        return cli("check", path, status=None)

    return serve


@pytest.fixture
def much_time(monkeypatch):
    monkeypatch.setattr(budget, "FREE_SECONDS", 1e6)
    monkeypatch.setattr(supervision, "MOST_SECONDS", 1e6)


def places_in(verdict):
    return [(each["rule"], each["step"], each["layer"]) for each in verdict["findings"]]


def test_it_runs_by_default_on_a_deleted_checkpoint_and_leaves_nothing(serve, folder, tmp_path, monkeypatch, much_time):
    def program(engine):
        shutil.rmtree(folder)
        engine.ask()
        engine.spoil(1)
        engine.ask([7, 8, 9])
        monkeypatch.setattr(tempfile, "tempdir", str(scratch))
        monkeypatch.setenv("TMPDIR", str(scratch))

    (scratch := tmp_path / "scratch").mkdir()
    assert places_in(serve(program, verify=None)) == [(RULE, 3, 1)]
    assert sorted(each.name for each in tmp_path.rglob("*")) == ["run.gstrace", "scratch"]
    links = [os.path.realpath(f"/proc/self/fd/{each}") for each in os.listdir("/proc/self/fd")]
    assert not [each for each in links if str(folder) in each]


RANKS = """
import multiprocessing, os, pathlib, shutil, signal
from genscope.recording.program.whole_process import ProcessRecording
from plain_engine import PlainEngine

def work(rank):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2")
    engine = PlainEngine(ProcessRecording.inherited.output, pathlib.Path("model").absolute(), is_first_rank=rank == 0)
    if rank == 1:
        engine.spoil(1)
    engine.ask()
    os.kill(os.getpid(), signal.SIGKILL)

if __name__ == "__main__":
    for rank in range(2):
        worker = multiprocessing.get_context("spawn").Process(target=work, args=[rank])
        worker.start()
        worker.join()
    shutil.rmtree("model")
"""


def test_every_rank_is_held_to_one_pass_though_all_were_killed(python, folder, tmp_path, cli):
    (tmp_path / "ranks.py").write_text(RANKS)
    done = python("genscope", "record", "--verify", "--check", "ranks.py")
    assert done.returncode == 1, done.stderr
    assert done.stderr.count("comparing the server's requests") == 1
    verdict = cli("check", tmp_path / "ranks.gstrace", status=1)
    assert [(each["rule"], each["rank"], each["layer"]) for each in verdict["findings"]] == [(RULE, 1, 1)]
    assert verdict["complete"]
    assert sorted(os.listdir(tmp_path)) == ["ranks.py", "ranks.rank0.gstrace", "ranks.rank1.gstrace"]


def test_steps_after_a_change_of_the_weights_are_not_blamed(serve, read, path):
    def program(engine):
        engine.ask()
        engine.model.model.layers[0].mlp.down_proj.weight.data[2] += 1
        engine.ask()

    verdict = serve(program)
    assert (verdict["findings"], verdict["unchecked_because"][RULE]) == ([], handover.NEW_WEIGHTS)
    assert [each["step"] for each in read(path).references if "indices" in each] == [0, 1, 2]


def test_a_hook_that_steers_is_not_blamed(serve):
    def program(engine):
        engine.model.model.layers[0].mlp.register_forward_hook(lambda part, given, output: output + 1)
        engine.ask()

    verdict = serve(program)
    assert (verdict["findings"], verdict["unchecked_because"][RULE]) == ([], reference.HAS_HOOKS)


def test_layers_that_hand_on_something_else_are_judged_by_the_logits(serve, read, path):
    def program(engine):
        engine.hands_on = lambda hidden: 2 * hidden
        engine.ask()

    verdict = serve(program)
    assert (verdict["findings"], verdict["complete"], read(path).is_verified()) == ([], True, True)


def test_its_figures_keep_to_the_size_of_the_trace(serve, path):
    verdict = serve(lambda engine: [engine.ask(range(3, 63), 1) for _ in range(150)], most_bytes=600_000)
    assert (verdict["findings"], verdict["unchecked_because"][RULE]) == ([], supervision.NO_ROOM)
    assert path.stat().st_size <= 600_000


def test_without_the_time_to_load_it_is_only_listed(serve, monkeypatch, much_time):
    monkeypatch.setattr(supervision, "MOST_SECONDS", 0)
    verdict = serve(verify=None)
    assert (verdict["complete"], verdict["unchecked_because"][RULE]) == (True, supervision.NOT_LOADED)


@pytest.mark.parametrize("verify", [None, True])
def test_what_is_not_comparable_is_incomplete_only_if_the_reference_was_asked_for(serve, verify):
    verdict = serve(verify=verify, problem="it is quantised")
    assert (verdict["complete"], verdict["unchecked_because"][RULE]) == (not verify, "it is quantised")


def test_a_worker_that_cannot_reach_its_program_says_so(path, folder, cli):
    output = Output(Order.of(path), is_worker=True)
    PlainEngine(output, folder).ask()
    output.close()
    assert cli("check", path)["unchecked_because"][RULE] == handover.NO_INBOX


def test_a_process_that_dies_is_named(serve, monkeypatch):
    monkeypatch.setattr(handover.sys, "executable", shutil.which("false"))
    assert serve()["unchecked_because"][RULE] == process.ENDED_EARLY


def test_none_is_run_if_that_is_asked(path):
    order = Order.of(path)
    order.verify = False
    assert References(Output(order)).of(SimpleNamespace(), set(), torch.float32) is None


def set_in_config(folder, **settings):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | settings))


class TestLoading:
    def job_for(self, folder):
        return Job(dtype="float32", files=[CheckpointFile.at(each) for each in files_of(folder)])

    def refusal_of(self, job, tmp_path):
        with pytest.raises(NoReference) as refusal:
            model.load(job, tmp_path / "laid-out")
        return str(refusal.value)

    def test_files_that_were_written_over(self, folder, tmp_path):
        job = self.job_for(folder)
        set_in_config(folder, rms_norm_eps=0.125)
        assert self.refusal_of(job, tmp_path) == model.FILES_CHANGED

    def test_too_little_memory(self, folder, tmp_path, monkeypatch):
        monkeypatch.setattr(model, "free_on_host", lambda: 1000)
        assert "GB are free" in self.refusal_of(self.job_for(folder), tmp_path)

    def test_code_of_its_own(self, folder, tmp_path):
        (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
        set_in_config(folder, model_type="own", auto_map={"AutoConfig": "own.Config"})
        assert self.refusal_of(self.job_for(folder), tmp_path) == model.OWN_CODE
        assert not (tmp_path / "ran").exists()

    def test_a_quantised_checkpoint(self, folder, tmp_path):
        set_in_config(folder, quantization_config={"quant_method": "fp8"})
        assert self.refusal_of(self.job_for(folder), tmp_path) == model.QUANTISED

    def test_a_failure_is_told_in_plain_words(self, folder, tmp_path):
        (folder / "model.safetensors").write_bytes(b"no weights")
        assert self.refusal_of(self.job_for(folder), tmp_path) == model.UNLOADABLE


@pytest.mark.parametrize(
    ("changes", "says"),
    [
        ({}, ""),
        ({"quantization": "awq"}, "quantised"),
        ({"dtype": torch.float8_e4m3fn}, "quantised"),
        ({"format": "dummy"}, "'dummy'"),
        ({"is_overridden": True}, "overrides"),
        ({"rope": "longrope"}, "RoPE"),
    ],
    ids=str,
)
def test_settings_that_make_an_engine_differ_from_its_checkpoint(changes, says):
    given = {"quantization": None, "dtype": torch.float16, "format": "auto", "is_overridden": False, "rope": "yarn"}
    given |= changes
    text = SimpleNamespace(rope_parameters={"rope_type": given["rope"]})
    config = SimpleNamespace(quantization=given["quantization"], hf_text_config=text)
    why = why_incomparable(config, given["format"], given["is_overridden"], nn.Linear(2, 2).to(given["dtype"]))
    assert says in why
    assert bool(why) == bool(says)
