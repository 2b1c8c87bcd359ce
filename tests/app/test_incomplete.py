"""A trace that may lack steps never passes for a whole one, and opens wherever it lies."""

import contextlib
import json
import os
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

from genscope.records.locks import WriterLock

SAMPLES = Path(__file__).parents[1] / "core" / "trace" / "samples"
# Root may write anywhere, unless it gives that up.
ORDINARY = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []


@pytest.fixture(scope="module")
def killed(build, tmp_path_factory):
    """A folder with a run that was killed after its sixth step."""
    folder = tmp_path_factory.mktemp("killed")
    run = ["run", "--prompt", "Once", "--ignore-eos", "--max-new-tokens", "1000000", "--trace", folder / "a.gstrace"]
    environment = {**os.environ, "SPDLOG_LEVEL": "debug", "OMP_NUM_THREADS": "1"}
    with subprocess.Popen([build / "bin" / "genscope-cli", *run], stderr=subprocess.PIPE, env=environment) as process:
        assert any(b"step 6:" in line for line in process.stderr)
        process.kill()
    return folder


@pytest.fixture
def trace(killed, tmp_path):
    return shutil.copytree(killed, tmp_path / "copy") / "a.gstrace"


@pytest.fixture
def text(build):
    def run(*arguments):
        command = [*ORDINARY, build / "bin" / "genscope-cli", *arguments]
        done = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
        assert done.returncode == (3 if arguments[0] == "check" else 0), done.stderr
        return done.stdout

    return run


@pytest.mark.parametrize("lost", [[], ["-wal", "-shm", "-lock"]])
def test_every_command_says_so(trace, text, tmp_path, lost):
    for suffix in lost:
        os.unlink(f"{trace}{suffix}")
    reports = [["report", "-o", tmp_path / name] for name in ("a.md", "a.html")]
    for command in (["check"], ["show"], ["diff", trace], ["replay"], *reports):
        assert "incomplete: steps may be missing" in text(*command, trace)
        assert json.loads(text(*command, trace, "--json"))["complete"] is False
    assert text("check", trace).startswith("The verdict is incomplete.")
    assert (tmp_path / "a.md").read_text().splitlines()[0].endswith("in an incomplete trace")
    assert "in an incomplete trace</h1>" in (tmp_path / "a.html").read_text()


@pytest.mark.parametrize("flags", [[], ["--redact"]])
def test_a_zip_passes_it_on(trace, cli, tmp_path, flags):
    cli("report", trace, "-o", tmp_path / "a.zip", *flags)
    shutil.unpack_archive(tmp_path / "a.zip", tmp_path)
    for name in ("a.zip", "trace.gstrace"):
        assert cli("check", tmp_path / name, status=3)["complete"] is False


@pytest.mark.parametrize("mode", [0o555, 0o755])
def test_the_log_is_read_without_its_index_and_nothing_is_written(killed, trace, cli, text, mode):
    os.unlink(f"{trace}-shm")
    before = {each: each.read_bytes() for each in trace.parent.iterdir()}
    for each in (*before, trace.parent):
        each.chmod(mode)
    steps = json.loads(text("show", trace, "--json"))["steps"]
    assert len(steps) >= 6
    assert steps == cli("show", killed / "a.gstrace")["steps"]
    assert {each: each.read_bytes() for each in trace.parent.iterdir()} == before


def test_a_trace_that_another_machine_writes_is_refused_until_that_ends(trace, cli):
    lock, mark = WriterLock(trace, "run"), Path(f"{trace}-lock")
    here = cli("show", trace)["steps"]
    mark.write_text("another boot\nnode7\n")
    index = Path(f"{trace}-shm")
    index.write_bytes(b"node7's own")
    assert "being written on node7" in cli("check", trace, status=2)
    lock.release()
    mark.write_text("another boot\nnode7\n")  # as a kill leaves it
    assert cli("show", trace)["steps"] == here
    assert index.read_bytes() == b"node7's own"


def test_a_rank_that_was_killed_before_its_first_step_or_is_unreadable_counts(cli, tmp_path):
    for rank, change in enumerate(["", "DELETE FROM steps; DELETE FROM ending"]):
        path = shutil.copyfile(SAMPLES / "version-2.gstrace", tmp_path / f"a.rank{rank}.gstrace")
        with contextlib.closing(sqlite3.connect(path)) as database:
            database.executescript(
                f"UPDATE session SET info = json_set(info, '$.rank', {rank}, '$.group', 'a'); {change}"
            )
        assert cli("check", tmp_path / "a.rank0.gstrace", status=1)["complete"] is (rank == 0)
    assert cli("report", path, "-o", tmp_path / "a.md")["complete"] is False
    os.truncate(path, 5000)
    verdict = cli("check", tmp_path / "a.rank0.gstrace", status=1)
    assert verdict["complete"] is False
    assert any(
        why.startswith("a.rank1.gstrace was not checked: the trace is damaged") for why in verdict["incomplete_because"]
    )


def test_format_1_shows_by_its_files_that_it_was_not_closed(cli, tmp_path):
    path = shutil.copyfile(SAMPLES / "version-1.gstrace", tmp_path / "a.gstrace")
    assert cli("show", path)["complete"] is None
    script = "PRAGMA journal_mode = WAL; UPDATE steps SET seconds = 1"
    dies = f"import os, sqlite3, sys; c = sqlite3.connect(sys.argv[1]); c.executescript({script!r}); os._exit(0)"
    subprocess.run([sys.executable, "-c", dies, path], check=True, timeout=600)
    assert cli("show", path)["complete"] is False
    os.unlink(f"{path}-wal")
    assert cli("show", path)["complete"] is False
