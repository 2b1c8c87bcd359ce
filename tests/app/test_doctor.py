import numpy as np
import pytest
from safetensors.numpy import load_file


def test_doctor_holds_the_kernels_to_libtorch(cli):
    report = cli("doctor")
    host = report["devices"][0]
    assert host["name"] == "cpu:0"
    assert (len(host["kernels"]) == 24) == (report["instruction_set"] != "none")
    assert all(0 <= kernel["error"] <= kernel["tolerance"] for kernel in host["kernels"])
    assert [each["subject"] for each in host["rehearsals"]] == [
        "attention in prefill",
        "attention in decode",
        "whole steps",
    ]
    assert all(0 <= each["error"] <= each["tolerance"] for each in host["rehearsals"])
    assert (report["gpu_problem"] is None) == (len(report["devices"]) > 1)


def test_the_kernels_can_be_turned_off(cli, monkeypatch):
    arguments = ["run", "--prompt", "Once", "--max-new-tokens", 12]
    tuned = cli(*arguments)
    monkeypatch.setenv("GENSCOPE_KERNELS", "off")
    assert cli("doctor")["devices"][0]["kernels"] == []
    assert cli(*arguments)["rows"] == tuned["rows"]


@pytest.mark.parametrize("name", ["gpt2", "llama", "gemma3", "qwen3", "mamba", "nemotron-h-fp8"])
def test_a_whole_model_runs_through_the_gpus_grids(cli, checkpoints, tmp_path, monkeypatch, name):
    answers = load_file(checkpoints / f"{name}.answers")
    ids = ",".join(str(int(token)) for token in answers["ids"][0, :9])

    def logits():
        options = ("--prefill-chunk", 4, "--max-new-tokens", 1, "--logits", tmp_path / "logits.npy")
        cli("run", checkpoints / name, "--ids", ids, *options)
        return np.load(tmp_path / "logits.npy")

    usual = logits()
    monkeypatch.setenv("GENSCOPE_KERNELS", "cuda")
    found = logits()
    np.testing.assert_allclose(found, answers["logits"][:1, 8:9], atol=1e-3)
    assert not np.array_equal(found, usual)  # other kernels round otherwise
