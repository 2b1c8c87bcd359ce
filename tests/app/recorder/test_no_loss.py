"""Nothing of the user's is replaced or deleted."""

import shutil
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from zoo import Form, Net, decode

import genscope

RUN = ("run", "--ids", "1,2,3", "--max-new-tokens", 2)
RIGHT = "from zoo import *; decode(Net(Form()), steps={})"


@pytest.mark.parametrize("name", ["mine.md", "mine.html", "mine.zip", "mine.npy", "mine.gstrace"])
def test_an_output_replaces_only_one_of_its_own_kind(cli, path, tmp_path, name):
    cli(*RUN, "--trace", path)
    target = tmp_path / name
    flags = {".npy": (*RUN, "--logits"), ".gstrace": (*RUN, "--trace")}
    command = (*flags.get(target.suffix, ("report", path, "-o")), target)
    target.write_text("my notes")
    assert f"{name}: it exists" in cli(*command, status=2)
    assert target.read_text() == "my notes"
    cli(*command, "--force")
    cli(*command)
    assert target.read_bytes() != b"my notes"


def test_not_even_force_replaces_an_input(cli, checkpoints, path, tmp_path):
    model = shutil.copytree(checkpoints / "llama", tmp_path / "model")
    np.save(rows := tmp_path / "rows.npy", np.ones((1, 2, 32), np.float32))
    (tmp_path / "link.npy").symlink_to(rows)
    run = ("run", model, "--embeds", rows, "--max-new-tokens", 1, "--force")
    cli(*run, "--trace", path)
    cli("report", path, "-o", archive := tmp_path / "bug.zip")
    before = {each: each.read_bytes() for each in tmp_path.rglob("*.*")}
    for target in (rows, tmp_path / "link.npy", model / "config.json", model / "model.safetensors"):
        for flag in ("--logits", "--trace"):
            cli(*run, flag, target, status=2)
    cli("report", archive, "-o", archive, "--force", status=2)
    assert {each: each.read_bytes() for each in tmp_path.rglob("*.*")} == before


def test_an_earlier_trace_outlives_a_rerun_that_records_nothing_and_a_namesake(python, tmp_path, path, read):
    def record(script, text):
        (tmp_path / script).parent.mkdir(exist_ok=True)
        (tmp_path / script).write_text(text)
        python("genscope", "record", script)
        return sorted(len(read(each).steps) for each in tmp_path.glob("*.gstrace"))

    assert record("run.py", RIGHT.format(2)) == [2]
    assert record("run.py", "pass") == [2]
    assert 2 in record("run.py", "import a_typo")
    assert 2 in record("run.py", "import os; os.kill(os.getpid(), 9)")
    assert 3 in record("run.py", RIGHT.format(3))
    assert {3, 4} <= set(record("other/run.py", RIGHT.format(4)))


def test_a_block_without_a_step_leaves_the_earlier_trace(record):
    record(Net(Form()), decode)
    assert len(record(Net(Form()), lambda model: None).steps) == 7


def test_no_strangers_file_beside_the_trace_is_deleted(python, tmp_path):
    (tmp_path / "run.py").write_text(RIGHT.format(1))
    names = ["run.2.gstrace", "run.rank0.gstrace", "run.earlier.gstrace", "run.gstrace.bak"]
    for name in names:
        (tmp_path / name).write_text("my notes")
    assert [python("genscope", "record", "--check", "run.py").returncode for _ in range(2)] == [0, 0]
    assert [(tmp_path / name).read_text() for name in names] == ["my notes"] * 4


@pytest.mark.parametrize("suffix", ["-wal", "-shm", "-lock"])
def test_a_strangers_file_with_a_side_files_name_stays(cli, path, suffix):
    (theirs := path.with_name(path.name + suffix)).write_text("my notes")
    with pytest.raises(genscope.InputError, match=suffix), genscope.record(model := Net(Form()), path):
        decode(model)
    assert suffix in cli(*RUN, "--trace", path, status=2)
    assert theirs.read_text() == "my notes"


def test_a_reports_zip_opens_in_every_command(cli, path, tmp_path):
    due = cli(*RUN, "--trace", path)
    cli("report", path, "-o", archive := tmp_path / "bug.zip")
    assert cli("show", archive)["rows"] == due["rows"]
    assert cli("check", archive)["verdict"] == "clean"
    assert cli("diff", archive, path)["diverged"] is cli("replay", archive)["diverged"] is False
    assert cli("run", "--from", f"{archive}@0", "--max-new-tokens", 1)["rows"][0]["ids"] == due["rows"][0]["ids"][1:]
    cli("report", archive, "-o", tmp_path / "again.md")
    archive.write_bytes(archive.read_bytes()[:-40])
    assert "bug.zip: " in cli("check", archive, status=2)


def test_scoring_without_a_cache_keeps_no_call_alive(load, record):
    def score(model):
        alive = []
        for first in range(3, 33):
            alive.append(weakref.ref(model(torch.tensor([[first, 4, 5]]), use_cache=False).logits))
        return sum(each() is not None for each in alive)

    assert record(load("llama"), score).result <= 1


def test_logits_do_not_replace_a_soft_prompt(cli, tmp_path):
    np.save(tmp_path / "prefix.npy", np.ones((1, 3, 96), np.float32))
    assert "left alone" in cli(*RUN, "--logits", tmp_path / "prefix.npy", status=2)


READER = """
import contextlib, glob, sqlite3
while True:
    for log in glob.glob("*.gstrace-wal"):
        with contextlib.suppress(sqlite3.Error):
            with contextlib.closing(sqlite3.connect(f"file:{log[:-4]}?mode=rw", uri=True, timeout=0)) as trace:
                trace.execute("SELECT count(*) FROM steps").fetchall()
"""


def test_a_reader_that_comes_as_a_trace_is_closed_costs_it_no_step(tmp_path, read, cli):
    model, paths = Net(Form()), [tmp_path / f"{number}.gstrace" for number in range(50)]
    with subprocess.Popen([sys.executable, "-c", READER], cwd=tmp_path) as reader:
        try:
            for path in paths[:40]:
                with genscope.record(model, path):
                    decode(model, steps=2)
            for path in paths[40:]:
                cli(*RUN, "--trace", path)
        finally:
            reader.kill()
    assert [len(read(path).query("SELECT * FROM steps")) for path in paths] == [2] * 50
