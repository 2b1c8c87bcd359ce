"""A run that is killed, interrupted or starved keeps its finished steps, and a failed export harms nothing."""

import contextlib
import json
import os
import re
import resource
import signal
import sqlite3
import subprocess
from pathlib import Path

import numpy as np
import pytest

PROMPT = ("--prompt", "Once upon a time,", "--ignore-eos")
ENDLESS = ("run", *PROMPT, "--max-new-tokens", 1_000_000)


@pytest.fixture
def start(build):
    """Starts genscope-cli with a line of log for each finished step."""
    with contextlib.ExitStack() as stack:

        def launch(*arguments, file_bytes=None, stdout=subprocess.PIPE):
            def prepare():
                signal.signal(signal.SIGINT, signal.SIG_DFL)
                if file_bytes is not None:
                    resource.setrlimit(resource.RLIMIT_FSIZE, (file_bytes, file_bytes))

            # Root may write anywhere, unless it gives that up.
            ordinary = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
            process = subprocess.Popen(
                [*ordinary, build / "bin" / "genscope-cli", *map(str, arguments), "--json"],
                stdout=stdout,
                stderr=subprocess.PIPE,
                bufsize=0,
                env={**os.environ, "SPDLOG_LEVEL": "debug", "OMP_NUM_THREADS": "1"},
                preexec_fn=prepare,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield launch


def await_step(process, step):
    assert any(f"step {step}:".encode() in line for line in process.stderr)


def finish(process, status):
    out, log = process.communicate(timeout=300)
    assert process.returncode == status, log[-500:]
    return json.loads(out) if out else None, log.decode()


def assert_holds_the_run(cli, trace, at_least):
    """The trace has that many steps, and going on from it gives what an unbroken run gives."""
    kept = cli("show", trace)["rows"][0]["ids"]
    assert len(kept) >= at_least
    rest = cli("run", "--from", trace, "--max-new-tokens", 2)["rows"][0]["ids"]
    assert kept + rest == cli("run", *PROMPT, "--max-new-tokens", len(kept) + 2)["rows"][0]["ids"]
    return kept


@pytest.mark.parametrize("step", [0, 7, 40])
def test_kill_leaves_every_finished_step(start, cli, tmp_path, step):
    process = start(*ENDLESS, "--trace", tmp_path / "a.gstrace")
    await_step(process, step)
    process.kill()
    _, log = finish(process, -signal.SIGKILL)
    finished = step + 1 + len(re.findall(r"step \d+:", log))
    cli("report", tmp_path / "a.gstrace", "-o", tmp_path / "a.zip")
    assert_holds_the_run(cli, tmp_path / "a.gstrace", finished)


def test_a_second_writer_is_refused_until_the_first_is_gone(start, cli, tmp_path):
    first = start(*ENDLESS, "--trace", tmp_path / "a.gstrace")
    await_step(first, 3)
    first.send_signal(signal.SIGSTOP)
    second = ("run", "--prompt", "Mia", "--max-new-tokens", 2, "--trace", tmp_path / "a.gstrace")
    assert "a.gstrace: another run is writing it" in cli(*second, status=2)
    first.kill()
    first.wait()
    assert_holds_the_run(cli, tmp_path / "a.gstrace", 3)
    cli(*second)
    assert os.listdir(tmp_path) == ["a.gstrace"]


def test_ctrl_c_hands_over_the_work_so_far(start, cli, tmp_path):
    process = start(*ENDLESS, "--trace", tmp_path / "a.gstrace", "--logits", tmp_path / "a.npy")
    await_step(process, 5)
    process.send_signal(signal.SIGINT)
    out, log = finish(process, 130)
    assert "interrupted" in log
    assert sorted(os.listdir(tmp_path)) == ["a.gstrace", "a.npy"]
    kept = assert_holds_the_run(cli, tmp_path / "a.gstrace", 6)
    assert out["rows"][0]["ids"] == np.load(tmp_path / "a.npy")[0].argmax(-1).tolist() == kept


def test_a_full_disk_stops_the_run_and_keeps_its_steps(start, cli, tmp_path):
    out, log = finish(start(*ENDLESS, "--trace", tmp_path / "a.gstrace", file_bytes=300_000), 2)
    assert re.search(r"error: .*a\.gstrace: .*(full|too large)", log), log[-500:]
    assert out["complete"] is cli("check", tmp_path / "a.gstrace", status=3)["complete"] is False
    assert out["rows"][0]["ids"] == assert_holds_the_run(cli, tmp_path / "a.gstrace", 5)


def test_running_out_of_memory_keeps_the_steps(start, cli, tmp_path):
    process = start(*ENDLESS, "--trace", tmp_path / "a.gstrace", "--logits", tmp_path / "a.npy")
    await_step(process, 5)
    in_use = int(Path(f"/proc/{process.pid}/statm").read_text().split()[0]) * resource.getpagesize()
    resource.prlimit(process.pid, resource.RLIMIT_AS, (in_use, in_use))
    out, log = process.communicate(timeout=300)
    # Within the forward pass it is a failed step; anywhere else it stops the program.
    assert process.returncode in (1, 2), log[-500:]
    assert re.search(rb"out of memory|allocate memory", out + log), log[-500:]
    kept = cli("show", tmp_path / "a.gstrace")["rows"][0]["ids"]
    assert len(kept) >= 6 + len(re.findall(rb"step \d+:", log)) - 1
    assert kept[:6] == cli("run", *PROMPT, "--max-new-tokens", 6)["rows"][0]["ids"]


@pytest.mark.parametrize("option", ["--trace", "--logits"])
def test_a_read_only_folder_is_refused_before_the_run(start, cli, tmp_path, option):
    cli("run", *PROMPT, "--max-new-tokens", 2, option, tmp_path / "a")
    before = (tmp_path / "a").read_bytes()
    tmp_path.chmod(0o555)
    _, log = finish(start(*ENDLESS, option, tmp_path / "a"), 2)
    assert log == f"error: {tmp_path}/a: it cannot be written: Permission denied\n"
    assert (tmp_path / "a").read_bytes() == before


def test_a_killed_run_opens_in_a_read_only_folder(start, tmp_path):
    process = start(*ENDLESS, "--trace", tmp_path / "a.gstrace")
    await_step(process, 5)
    process.kill()
    process.wait()
    for path in (*tmp_path.iterdir(), tmp_path):
        path.chmod(0o555)
    assert len(finish(start("show", tmp_path / "a.gstrace"), 0)[0]["steps"]) >= 6


@pytest.mark.parametrize("name", ["old.md", "old.zip", "old.npy"])
@pytest.mark.parametrize("obstacle", ["full disk", "read-only folder"])
def test_a_failed_export_leaves_the_older_file(start, cli, tmp_path, name, obstacle):
    run = ("run", *PROMPT, "--max-new-tokens", 3)
    cli(*run, "--trace", tmp_path / "a.gstrace")
    (tmp_path / name).write_text("older")
    if obstacle == "read-only folder":
        tmp_path.chmod(0o555)
    # The limit is on every file, and the reference would first meet it with its scratch trace.
    command = (*run, "--no-verify", "--logits") if name == "old.npy" else ("report", tmp_path / "a.gstrace", "-o")
    _, log = finish(start(*command, tmp_path / name, "--force", file_bytes=200 if obstacle == "full disk" else None), 2)
    assert re.search(r"error: .*(cannot be written|not exported)", log)
    assert (tmp_path / name).read_text() == "older"
    assert sorted(os.listdir(tmp_path)) == ["a.gstrace", name]


def test_output_that_cannot_be_written_is_an_error(start, tmp_path):
    with (tmp_path / "out.json").open("w") as out:
        _, log = finish(start("tokenize", "--prompt", "Once upon a time", stdout=out, file_bytes=10), 2)
    assert "standard output" in log


def test_a_later_format_is_refused_by_name(cli, tmp_path):
    cli("run", *PROMPT, "--max-new-tokens", 1, "--trace", tmp_path / "a.gstrace")
    with contextlib.closing(sqlite3.connect(tmp_path / "a.gstrace")) as database:
        database.execute("PRAGMA user_version = 99")
    assert "format version 99" in cli("show", tmp_path / "a.gstrace", status=2)
