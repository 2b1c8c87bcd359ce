"""--ssh, against a real sshd on loopback."""

import contextlib
import hashlib
import json
import os
import pty
import shlex
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import stepped
from safetensors.torch import load_file, save_file
from stepped import PROMPT

import genscope
from genscope.records.locks import WriterLock

sys.path.append(str(Path(__file__).parents[1] / "support"))
from ssh_host import PASSWORD, SshHost

IDS = ("--ids", ",".join(map(str, PROMPT)), "--ignore-eos")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with contextlib.closing(SshHost(tmp_path_factory.mktemp("host"))) as started:
        yield started


@pytest.fixture
def host(server, monkeypatch):
    monkeypatch.setenv("PATH", server.path)
    server.engine(False)
    server.line.delay = 0
    yield server
    server.line.cut()
    assert server.leftovers() == []


def start(build, *words, **options):
    command = [build / "bin" / "genscope-cli", *map(str, words)]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, text=True, start_new_session=True, **pipes | options)


def wait_for(is_met):
    last = time.monotonic() + 120
    while not is_met():
        assert time.monotonic() < last
        time.sleep(0.02)


def steps_in(trace):
    with (
        contextlib.suppress(sqlite3.Error),
        contextlib.closing(sqlite3.connect(f"file:{trace}?mode=ro", uri=True)) as db,
    ):
        return db.execute("SELECT count(*) FROM steps").fetchone()[0]
    return 0


def tables_of(trace):
    with contextlib.closing(sqlite3.connect(trace)) as db:
        names = [name for (name,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
        return {name: sorted(db.execute(f"SELECT * FROM {name}"), key=repr) for name in names}


@pytest.mark.parametrize("has_engine", [True, False])
def test_a_model_there_is_fed_a_file_from_here(cli, host, llama, answers, tmp_path, has_engine):
    host.engine(has_engine)
    (host.home / "my model").unlink(missing_ok=True)
    (host.home / "my model").symlink_to(llama)
    np.save(tmp_path / "rows.npy", rows := np.random.default_rng(0).normal(size=(3, 32)).astype(np.float32))
    python = () if has_engine else ("--python", "~/an env/bin/python")
    outputs = ("--trace", tmp_path / "a.gstrace", "--tensor", f"0:model.layers.1.mlp={tmp_path}/mlp.npy")
    inputs = ("--embeds", tmp_path / "rows.npy", *IDS, "--max-new-tokens", 5)
    told = cli("run", "~/my model", "--ssh", "behind", *python, *inputs, *outputs)
    assert told["rows"][0]["ids"] == answers.generate(5, rows, PROMPT)
    due = answers.output_of("model.layers.1.mlp", rows, PROMPT)
    np.testing.assert_allclose(np.load(tmp_path / "mlp.npy"), due, atol=2e-5)
    assert cli("check", tmp_path / "a.gstrace")["reference"]["judged"] == 5
    assert ("recorder" in tables_of(tmp_path / "a.gstrace")["session"][0][0]) != has_engine
    assert sorted(each.name for each in tmp_path.iterdir()) == ["a.gstrace", "mlp.npy", "rows.npy"]
    if has_engine:
        again = cli("run", "--ssh", "box", "--from", f"{tmp_path}/a.gstrace@1", "--max-new-tokens", 3)
        assert again["rows"][0]["ids"] == told["rows"][0]["ids"][2:]


def test_a_scripts_words_streams_and_line(build, host, llama, tmp_path):
    name = "it's $(touch ran) `touch ran`; a.py"
    ending = "import os; os.write(1, b'genscope-relay:\\0\\n' * 9999); sys.exit(int(input()))"
    stepped.loop(host.home / name, llama, is_right=False, ending=ending)
    words = ["$(touch ran)", "*", "", "a'b\"c\n", "-x", os.fsdecode(b"\xff")]
    # Like srun, this launcher holds each line back until it ends.
    launcher = shlex.join(["sh", "-c", '"$@" | sed -u ""', "launcher", str(host.python)])
    run = start(build, "run", name, "--ssh", "box", "--python", launcher, "--", *words, stdin=subprocess.PIPE)
    out, err = run.communicate("7\n")
    assert run.returncode == 1, err
    assert f"arguments {words!a}" in out
    assert out.count("genscope-relay:\0\n") == 9999
    assert "position 0, expected 5" in out
    assert f"{name}:{stepped.LINE_OF_CALL}" in out
    assert "the script ended with status 7" in err
    assert not (host.home / "ran").exists()


def test_a_scripts_workers_are_judged_too(cli, host, llama, tmp_path):
    stepped.loop(host.home / "worker.py", llama, is_right=False)
    (host.home / "parent.py").write_text("import subprocess, sys\nsubprocess.Popen([sys.executable, 'worker.py'])\n")
    told = cli("run", "parent.py", "--ssh", "box", "--python", host.python, "--trace", tmp_path / "a.gstrace", status=1)
    assert told["findings"][0]["rule"] == "position-continuity"
    assert told["complete"]


def test_a_worker_that_is_cut_off_or_damaged_makes_the_run_incomplete(build, cli, host, llama, tmp_path):
    ending = "__import__('subprocess').Popen(['sleep', '999'])"
    stepped.loop(host.home / "parent.py", llama, ending=ending)
    trace = tmp_path / "a.gstrace"
    run = start(build, "run", "parent.py", "--ssh", "box", "--python", host.python, "--trace", trace)
    wait_for(lambda: steps_in(trace) == 4 and not any("parent.py" in each for each in host.processes()))
    host.line.cut()
    assert "The connection to box was lost" in run.communicate()[1]
    assert run.returncode == 3
    cli("check", trace, status=3)

    cli("run", stepped.loop(tmp_path / "whole.py", llama), "--trace", there := host.home / "m.gstrace")
    cli("check", there.name, "--ssh", "box")
    (host.home / "m.2.gstrace").write_bytes(there.read_bytes()[:5000])
    assert "m.2.gstrace" in cli("check", there.name, "--ssh", "box", status=3)["incomplete_because"][0]


def test_a_script_that_fails_at_once_leaves_the_earlier_trace(cli, host, llama, tmp_path):
    cli("run", llama, *IDS, "--max-new-tokens", 2, "--trace", trace := tmp_path / "a.gstrace")
    earlier = trace.read_bytes()
    (host.home / "fails.py").write_text("import nothing_of_the_kind")
    cli("run", "fails.py", "--ssh", "box", "--python", host.python, "--trace", trace, status=1)
    assert (tmp_path / "a.earlier.gstrace").read_bytes() == earlier
    host.engine()
    cli("run", llama, *IDS, "--max-new-tokens", 2, "--trace", trace, "--ssh", "box")
    assert sorted(each.name for each in tmp_path.iterdir()) == ["a.earlier.gstrace", "a.gstrace"]


def test_diff_there_goes_down_to_the_line(cli, host, llama):
    stepped.wrong_mlp(host.home / "port.py", llama)
    told = cli("diff", "--ssh", "box", "--python", host.python, "--run", llama, "--run", "~/port.py", status=1)
    assert told["cause"]["places"][0]["line"] == stepped.LINE_OF_GELU


def test_two_checkpoints_there_are_never_taken_for_the_same(cli, host, llama):
    changed = shutil.copytree(llama, host.home / "changed")
    weights = load_file(changed / "model.safetensors")
    weights["model.layers.1.mlp.down_proj.weight"] *= 2
    save_file(weights, changed / "model.safetensors", {"format": "pt"})
    told = cli("diff", llama, "changed", "--ssh", "box", "--python", host.python, status=1)
    assert told["cause"]["part"] == "model.layers.1.mlp.down_proj"


@pytest.mark.parametrize("how", ["cut", "silent", "killed here"])
def test_a_dropped_link_keeps_the_steps_and_leaves_nothing_running(build, cli, host, llama, tmp_path, monkeypatch, how):
    """The script has a child that has left its session, as torchrun's workers do."""
    monkeypatch.setenv("GENSCOPE_SSH_TIMEOUT", "4" if how == "silent" else "60")
    hold = "step == 2 and (__import__('subprocess').Popen(['setsid', 'sleep', '999']), __import__('time').sleep(999))"
    stepped.loop(host.home / "long.py", llama, each_step=hold)
    trace = tmp_path / "a.gstrace"
    run = start(build, "run", "long.py", "--ssh", "box", "--python", host.python, "--trace", trace)
    wait_for(lambda: steps_in(trace) == 3 and any(each.startswith("sleep") for each in host.processes()))
    {"cut": host.line.cut, "silent": lambda: setattr(host.line, "is_silent", True), "killed here": run.kill}[how]()
    out, err = run.communicate()
    assert host.leftovers() == []
    assert how == "killed here" or "The connection to box was lost" in err
    assert run.returncode != 0
    verdict = cli("check", trace, status=3)
    assert how == "killed here" or "connection to its host was lost" in verdict["incomplete_because"][0]
    assert "No findings" not in out
    rescued = max((host.home / ".cache/genscope/interrupted").glob("*/a.gstrace"), key=os.path.getmtime)
    assert len(cli("show", trace)["steps"]) == len(cli("show", rescued)["steps"]) == 3


def test_ctrl_c_reaches_the_script(build, host, llama, tmp_path):
    stepped.loop(host.home / "long.py", llama, each_step="step == 1 and __import__('time').sleep(999)")
    run = start(build, "run", "long.py", "--ssh", "box", "--python", host.python, "--trace", tmp_path / "a.gstrace")
    wait_for(lambda: steps_in(tmp_path / "a.gstrace") == 2)
    os.killpg(run.pid, signal.SIGINT)
    assert "KeyboardInterrupt" in run.communicate()[1]
    assert run.returncode == 130


def test_a_trace_there_is_copied_whole_and_left_as_it_was(cli, host, llama, tmp_path):
    there = host.home / "done.gstrace"
    cli("run", llama, *IDS, "--fault", "full-positions-on-decode", "--trace", there, status=1)
    before = hashlib.sha256(there.read_bytes()).digest(), sorted(host.home.iterdir())
    assert cli("show", "done.gstrace", "--ssh", "box", "--step", 0) == cli("show", there, "--step", 0)
    cli("report", "done.gstrace", "--ssh", "box", "-o", tmp_path / "a.zip")
    assert (hashlib.sha256(there.read_bytes()).digest(), sorted(host.home.iterdir())) == before
    shutil.copy(tmp_path / "a.zip", host.home)
    assert cli("check", "a.zip", "--ssh", "box", status=1)["findings"] == cli("check", there, status=1)["findings"]
    (host.home / "cut.gstrace").write_bytes(there.read_bytes()[:20000])
    assert "box:" in cli("check", "cut.gstrace", "--ssh", "box", status=2)
    assert "none.gstrace: no such file" in cli("check", "none.gstrace", "--ssh", "box", status=2)


def test_a_trace_that_is_being_written_is_followed_to_its_end(cli, host, llama, tmp_path):
    script = stepped.loop(tmp_path / "slow.py", llama, each_step="step == 1 and input()")
    there = host.home / "live.gstrace"
    command = [sys.executable, "-m", "genscope", "record", "-o", there, script]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as writer:
        wait_for(lambda: steps_in(there) >= 1)
        assert cli("check", there.name, "--ssh", "box", status=3)["verdict"] == "incomplete"
        with genscope.open(there.name, ssh="box") as session:
            writer.communicate(b"\n")
            wait_for(lambda: session.check().verdict == "clean")
            assert tables_of(session.save(tmp_path / "copy.gstrace")) == tables_of(there)


def test_what_a_run_adds_to_a_workers_closed_trace_is_followed_too(cli, host, llama, tmp_path):
    """As a server's reference is."""
    cli("run", llama, *IDS, "--max-new-tokens", 2, "--trace", there := host.home / "late.2.gstrace")
    lock = WriterLock(host.home / "late.gstrace", "run")
    with genscope.open(there.name, ssh="box") as session:
        with contextlib.closing(sqlite3.connect(there, isolation_level=None)) as trace:
            trace.execute("""INSERT INTO attachments VALUES (NULL, 1, 'note', '{"step": 0, "text": "late"}', x'')""")
        lock.release()
        wait_for(lambda: tables_of(session.save(tmp_path / "copy.gstrace")) == tables_of(there))


def test_a_distant_run_passes_a_breakpoint_and_goes_back_to_it(host, answers, llama):
    host.engine()
    host.line.delay = 0.05
    with genscope.open(llama, ids=PROMPT, ssh="box", ignore_eos=True, max_new_tokens=400, verify=False) as session:
        assert session.step(40).steps == 40  # a stop that is known beforehand is never passed
        assert session.state.rows[0]["ids"] == answers.generate(40, PROMPT)
        assert session.run(until_finding=False).steps == 400
    with genscope.open(ssh="box", prompt="Once upon a time,", ignore_eos=True) as there:
        stopped = there.run(until_text=".")
        with genscope.open(prompt="Once upon a time,", ignore_eos=True) as here:
            assert (stopped.step, stopped.rows) == (here.run(until_text=".").step, here.state.rows)
        assert f"box had run on to step {stopped.steps - 1}" in stopped.news
        with pytest.raises(genscope.InputError, match="slot"):
            there.edit("hide-key slot=9999", count=5)
        assert there.step().step == stopped.step + 1


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (("--ssh", "stranger"), "The authenticity of host"),
        (("--ssh=-oProxyCommand=true",), "expected a host"),
        (("--ssh", "a b"), "expected a host"),
        (("--ssh", "box", "--python", "nowhere/python"), "Name the Python by its path"),
        (("--ssh", "box", "--python", "/usr/bin/python3"), "it lacks torch"),
        (("--ssh", "box"), "none was found that has torch"),
    ],
)
def test_refusals(build, host, llama, words, cause):
    run = start(build, "run", llama, *IDS, *words)
    assert cause in run.communicate()[1]
    assert run.returncode == 2
    assert "stranger" not in (host.folder / "known_hosts").read_text()


def test_a_changed_key_is_refused_and_a_terminal_is_asked_for_a_password(build, host, llama):
    host.engine()
    known = (hosts := host.folder / "known_hosts").read_text()
    try:
        hosts.write_text(f"known {(host.folder / 'user_key.pub').read_text()}")
        assert "Host key verification failed" in start(build, "run", llama, *IDS, "--ssh", "box").communicate()[1]
        ours, theirs = pty.openpty()
        words = ("run", llama, *IDS, "--max-new-tokens", 2, "--ssh", "stranger", "--json")
        run = start(build, *words, preexec_fn=lambda: os.close(os.open(os.ttyname(theirs), os.O_RDWR)))
        seen = b""
        for question, answer in ((b"(yes/no", "yes"), (b"password:", PASSWORD)):
            while question not in seen:
                seen += os.read(ours, 4096)
            os.write(ours, f"{answer}\n".encode())
        assert json.loads(run.communicate()[0])["verdict"] == "clean"
        assert PASSWORD.encode() not in os.read(ours, 4096)
    finally:
        hosts.write_text(known)
