"""The verdict covers every process of a run, however it is started and however it ends."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

PRELUDE = """
import multiprocessing, os, subprocess, sys, time
from concurrent.futures import ProcessPoolExecutor
from zoo import Form, Net, decode

MISTAKE = sys.argv[1]

def work(mistake="", wait=0):
    time.sleep(wait)
    decode(Net(Form(mistake=mistake)))

def forked(then):
    if (child := os.fork()) == 0:
        then()
        os._exit(0)
    return child

def process(how):
    child = multiprocessing.get_context(how).Process(target=work, args=[MISTAKE])
    child.start()
    child.join()

def pool():
    with multiprocessing.get_context("fork").Pool(1) as workers:
        workers.map(work, ["", MISTAKE])

def executor():
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as workers:
        workers.submit(work, MISTAKE).result()

AGAIN = [sys.executable, "-c", f"from zoo import *; decode(Net(Form(mistake={MISTAKE!r})))"]

if __name__ == "__main__":
    work()
"""
WAYS = {
    "fork": "os.waitpid(forked(lambda: work(MISTAKE)), 0)",
    "spawn": "process('spawn')",
    "pool": "pool()",
    "executor": "executor()",
    "shell": "subprocess.run(['sh', '-c', '\"$@\"', 'sh', *AGAIN], check=True)",
    "own environment": "subprocess.run(AGAIN, env={'PYTHONPATH': os.environ['PYTHONPATH']}, check=True)",
    "own PYTHONPATH": "subprocess.run(['env', f'PYTHONPATH={sys.path[1]}', *AGAIN], check=True)",
    "outlives its parent": "forked(lambda: work(MISTAKE, wait=2))",
    "_exit": "work(MISTAKE); os._exit(0)",
    "exec of another program": "work(MISTAKE); os.execvp('true', ['true'])",
    "exec of a Python": "os.execv(sys.executable, AGAIN)",
}


@pytest.fixture
def check(python, tmp_path):
    def check(*lines, mistake=""):
        (tmp_path / "run.py").write_text(PRELUDE + "".join(f"    {line}\n" for line in lines))
        return python("genscope", "record", "--check", "run.py", mistake)

    return check


@pytest.mark.parametrize("way", WAYS)
def test_an_error_in_any_process_fails_the_check(check, cli, path, way):
    done = check(WAYS[way], mistake="rotation from 0")
    assert (done.returncode, "error [position-continuity]" in done.stderr) == (1, True), done.stderr
    for each in path.parent.glob("*.gstrace"):
        verdict = cli("check", each, status=1)
        causes = [finding["rule"] for finding in verdict["findings"] if not finding["follows"]]
        assert (causes, verdict["complete"]) == (["position-continuity"], True)


def test_right_processes_are_clean_until_a_trace_is_missing(check, cli, path):
    done = check(*list(WAYS.values())[:8], WAYS["exec of a Python"])
    assert done.returncode == 0, done.stderr
    assert len(list(path.parent.glob("*.gstrace"))) == 10
    path.with_name("run.4.gstrace").unlink()
    assert "only 9 of them are here" in cli("check", path, status=3)["incomplete_because"][0]


def test_a_child_that_is_killed_makes_the_run_incomplete(check):
    done = check("os.waitpid(forked(lambda: (work(), os.kill(os.getpid(), 9))), 0)")
    assert (done.returncode, "incomplete: in run.2.gstrace" in done.stderr) == (3, True), done.stderr


def test_a_rerun_with_fewer_processes_is_not_judged_by_the_last_ones_traces(check, cli, path):
    assert check(WAYS["fork"], mistake="rotation from 0").returncode == 1
    assert check().returncode == 0
    assert cli("check", path)["verdict"] == "clean"


def test_a_child_sees_the_environment_that_it_was_given(check):
    probe = "import json, os; print(json.dumps([os.environ['PYTHONPATH'], [x for x in os.environ if 'RECORD' in x]]))"
    done = check(f"subprocess.run([sys.executable, '-c', {probe!r}], env=os.environ | {{'PYTHONPATH': 'mine'}})")
    assert json.loads(done.stdout) == ["mine", []]


def test_a_slow_rank_is_waited_for(python, tmp_path):
    (tmp_path / "run.py").write_text(PRELUDE + "    if os.environ['RANK'] == '1': work(MISTAKE, wait=4)")
    launcher = ("torch.distributed.run", "--standalone", "--nproc-per-node", 2, "-m")
    done = python(*launcher, "genscope", "record", "--check", "run.py", "rotation from 0")
    assert (done.returncode != 0, done.stderr.count("error [position-continuity]")) == (True, 1), done.stderr


def test_run_waits_for_what_its_script_has_left_running(build, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent))
    (tmp_path / "run.py").write_text(
        PRELUDE + "    subprocess.Popen(AGAIN, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)"
    )
    done = subprocess.run(
        [
            build / "bin" / "genscope-cli",
            "run",
            tmp_path / "run.py",
            "--python",
            sys.executable,
            "--",
            "rotation from 0",
        ],
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert (done.returncode, "position-continuity" in done.stdout + done.stderr) == (1, True)
