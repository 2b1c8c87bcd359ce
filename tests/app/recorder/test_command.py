"""python -m genscope record"""

import copy
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import handwritten
import pytest
import torch

from genscope.recording.destination import output_at
from genscope.recording.recorder import Recorder

SCRIPT = handwritten.__file__
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]


def run(*arguments, launcher=()):
    command = [sys.executable, *launcher, "-m", "genscope", "record", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)


def test_the_script_keeps_its_arguments_output_and_exit_status(path, read):
    done = run("--verify", "-o", path, SCRIPT, "exit", "-o", "two words")
    assert done.returncode == 7, done.stderr
    assert done.stdout == f"['exit', '-o', 'two words'] {handwritten.decode(handwritten.Decoder()).argmax()}\n"
    trace = read(path)
    assert trace.findings() == []
    assert trace.is_verified()
    assert shlex.split(trace.session["command"]) == [SCRIPT, "exit", "-o", "two words"]


def test_an_exception_is_raised_and_recorded(path, read):
    done = run("-o", path, SCRIPT, "throw")
    assert done.returncode == 1
    assert "KeyError: 'after the loop'\ngenscope: the verdict" in done.stderr
    assert read(path).findings() == [("step-failed", 3)]


def test_a_killed_program_leaves_every_finished_step(path, cli):
    assert run("-o", path, SCRIPT, "kill").returncode == -signal.SIGKILL
    assert [step["past"] for step in cli("show", path)["steps"]] == [0, 5, 6]
    assert cli("check", path, status=3)["complete"] is False


def test_a_missing_script_is_bad_input(path):
    done = run("-o", path, "missing.py")
    assert (done.returncode, done.stderr) == (2, "genscope: missing.py: no such script\n")


def test_each_rank_writes_a_file_of_one_group(path, read):
    done = run("-o", path, SCRIPT, "ranks", launcher=TORCHRUN)
    assert done.returncode == 0, done.stderr
    traces = [read(path.with_name(f"run.rank{rank}.gstrace")) for rank in (0, 1)]
    assert [trace.session["rank"] for trace in traces] == [0, 1]
    assert traces[0].session["group"] == traces[1].session["group"] != ""
    assert [trace.findings() for trace in traces] == [[], []]


def test_every_decoder_that_is_built_or_copied_is_found(path, read, load):
    with Recorder(output_at(path), verify=False) as recorder:
        recorder.watch_new_models()
        model = load("llama")
        for each in (model, copy.deepcopy(model)):
            each.model.forward(torch.tensor([[3, 4]]))
        handwritten.decode(handwritten.Decoder(), steps=1)
    assert read(path).column("model") == [0, 1, 2]


@pytest.mark.parametrize(
    ("parallel", "seeds", "due"),
    [("tensor", "alike", []), ("tensor", "apart", ["rank-agreement"]), ("data", "apart", [])],
)
def test_ranks_that_share_a_model_choose_alike(path, cli, parallel, seeds, due):
    done = run("-o", path, Path(SCRIPT).with_name("sharded.py"), parallel, seeds, launcher=TORCHRUN)
    assert done.returncode == 0, done.stderr
    files = [path.with_name(f"run.rank{rank}.gstrace") for rank in (0, 1)]
    verdict = cli("check", files[1], status=len(due))
    assert [finding["rule"] for finding in verdict["findings"]] == due
    assert cli("check", *files, status=len(due)) == verdict
    files[0].unlink()
    verdict = cli("check", files[1], status=3)
    assert verdict["incomplete_because"] == ["the trace of rank 0 is missing"]
    assert ("rank-agreement" in verdict["unchecked"]) == (parallel == "tensor")
