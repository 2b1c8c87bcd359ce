"""Nothing that happens beside a recording takes its trace from it."""

import shutil
import subprocess
import sys

import handwritten
import pytest

import genscope
from genscope.recording.destination import output_at
from genscope.records.order import Order
from genscope.records.output import Output

QUERY = "import sqlite3, sys; c = sqlite3.connect(sys.argv[1]); c.execute('SELECT * FROM steps').fetchall(); c.close()"


@pytest.fixture
def model():
    return handwritten.Decoder()


def test_a_second_writer_is_refused(model, path, cli, tmp_path):
    (script := tmp_path / "second.py").write_text("print('it ran')")
    with genscope.record(model, path) as run:
        handwritten.decode(model)
        with pytest.raises(genscope.InputError, match="another run is writing it"), genscope.record(model, path):
            pass
        command = [sys.executable, "-m", "genscope", "record", "-o", path, script]
        second = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
        assert (second.returncode, second.stdout) == (2, "")
        assert "another run is writing it" in second.stderr
        assert "another run is writing it" in cli("run", "--prompt", "Once", "--trace", path, status=2)
        handwritten.decode(model)
    assert run.complete
    assert len(cli("show", path)["steps"]) == 6
    assert set(tmp_path.iterdir()) == {path, script}


def test_a_path_is_taken_before_its_model_has_loaded(path):
    first = output_at(path)
    with pytest.raises(genscope.InputError, match="another run is writing it"):
        output_at(path)
    first.close()
    output_at(path).close()


def test_a_worker_shares_its_programs_path_and_no_other_runs(path, cli):
    program = output_at(path)
    own, foreign = Output(program.order, is_worker=True), Output(Order.of(path), is_worker=True)
    for worker in (foreign, own):
        worker.open()
        worker.mark_idle(True)
    assert (own.path, foreign.path) == (path, path.with_name("run.2.gstrace"))
    own.close()
    program.close()
    assert cli("show", path)["complete"] is True
    assert cli("show", foreign.path)["complete"] is False
    foreign.close()
    assert set(path.parent.iterdir()) == {own.path, foreign.path}


def test_the_forked_child_of_a_killed_program_does_not_keep_the_path(path):
    program = """if True:
        import os, sys
        from genscope.recording.destination import output_at
        output_at(sys.argv[1])
        if os.fork() == 0:
            print("forked", flush=True)
            sys.stdin.read()
        os._exit(0)
    """
    with subprocess.Popen([sys.executable, "-c", program, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as dead:
        assert dead.stdout.readline() == b"forked\n"
        dead.wait()
        output_at(path).close()
    assert list(path.parent.iterdir()) == [path]


def test_a_program_may_copy_its_live_trace_and_a_query_from_outside_leaves_the_log(model, path, cli, tmp_path_factory):
    with genscope.record(model, path):
        handwritten.decode(model)
        shutil.copytree(path.parent, tmp_path_factory.mktemp("copy"), dirs_exist_ok=True)
        subprocess.run([sys.executable, "-c", QUERY, path], check=True, timeout=600)
        handwritten.decode(model)
        assert path.with_name("run.gstrace-wal").exists()
        assert len(cli("show", path)["steps"]) == 6
