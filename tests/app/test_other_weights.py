"""A trace goes on only with the weights that made it, and weights that change under a run stop it."""

import json
import os
import shutil
import sqlite3
import subprocess

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

RUN = ("--ids", "5,6", "--ignore-eos", "--max-new-tokens", 3)


def retrain(folder):
    """Moves one inner matrix a little, in a new file."""
    weights = load_file(folder / "model.safetensors")
    weights[next(name for name in sorted(weights) if weights[name].ndim == 2 and "1.m" in name)] *= np.float32(1.1)
    save_file(weights, folder / "new")
    return folder / "new"


def test_other_weights_of_the_same_shape_are_refused(cli, checkpoints, tmp_path):
    model, trace = shutil.copytree(checkpoints / "gpt2", tmp_path / "model"), tmp_path / "a.gstrace"
    cli("run", model, *RUN, "--trace", trace)
    retrain(model).replace(model / "model.safetensors")
    for command in (("run", "--from", trace), ("run", model, "--from", trace), ("check", trace, "--model", model)):
        assert f"different weights than {model}" in cli(*command, status=2)

    # As a trace from before the digest.
    with sqlite3.connect(trace) as database:
        database.execute("UPDATE models SET info = json_remove(info, '$.weights_digest', '$.weights_hash')")
    database.close()
    assert len(cli("run", "--from", trace, "--max-new-tokens", 2)["rows"][0]["ids"]) == 2


def test_one_changed_value_is_noticed(cli, checkpoints, tmp_path):
    model, trace = shutil.copytree(checkpoints / "gpt2", tmp_path / "model"), tmp_path / "a.gstrace"
    cli("run", model, *RUN, "--trace", trace)
    weights, chance = load_file(checkpoints / "gpt2" / "model.safetensors"), np.random.default_rng(0)
    for name in chance.choice(sorted(weights), 6, replace=False):
        changed = weights[name].copy()
        changed.flat[chance.integers(changed.size)] += 0.5
        save_file(weights | {name: changed}, model / "model.safetensors")
        assert "different weights" in cli("run", "--from", trace, status=2), name


def test_the_same_weights_pass_in_any_form(cli, checkpoints, tmp_path):
    cli("run", checkpoints / "gpt2", *RUN, "--trace", tmp_path / "a.gstrace")
    other = shutil.copytree(checkpoints / "gpt2", tmp_path / "wide")
    weights = {
        k.removeprefix("transformer."): w.astype(float) for k, w in load_file(other / "model.safetensors").items()
    }
    save_file({**weights, "lm_head.weight": weights["wte.weight"].copy()}, other / "model.safetensors")
    for model in (other, *(checkpoints.parent / "checkpoint_forms" / form for form in ("sharded", "strided"))):
        assert cli("check", tmp_path / "a.gstrace", "--model", model)["findings"] == []


@pytest.mark.parametrize("how", ["cut short", "in place", "by renaming"])
def test_weights_that_are_replaced_during_a_run(build, cli, checkpoints, tmp_path, how):
    model, trace = shutil.copytree(checkpoints / "mamba", tmp_path / "model"), tmp_path / "a.gstrace"
    new, file = retrain(model), model / "model.safetensors"
    # The log fills its pipe long before the run's end, so the run waits for this test.
    run = [*RUN[:-1], "300"]
    command = [build / "bin" / "genscope-cli", "run", model, *run, "--trace", trace, "--json"]
    environment = {**os.environ, "SPDLOG_LEVEL": "debug", "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, bufsize=0, pipesize=4096, env=environment
    ) as process:
        assert any(b"step 5:" in line for line in process.stderr)
        if how == "by renaming":
            new.replace(file)
        else:
            with file.open("wb" if how == "cut short" else "r+b") as overwritten:
                overwritten.write(new.read_bytes()[: 100 if how == "cut short" else None])
        out, log = process.communicate(timeout=300)
    if how == "by renaming":
        assert (process.returncode, len(json.loads(out)["rows"][0]["ids"])) == (0, 300)
    else:
        assert (process.returncode, f"{file}: the file was overwritten" in log.decode()) == (2, True), log[-300:]
    assert len(cli("show", trace)["rows"][0]["ids"]) > 5
    assert not cli("replay", trace, "--model", checkpoints / "mamba")["diverged"]
