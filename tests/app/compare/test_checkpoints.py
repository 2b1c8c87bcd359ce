"""`diff` on a checkpoint and a copy that a conversion has changed."""

import json
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

IDS = ["--ids", "1,17,42,9,33,58,21,7,50,12,29,44"]
OUT = "model.layers.1.self_attn.o_proj.weight"
GATE, UP = (f"model.layers.1.mlp.{name}_proj.weight" for name in ("gate", "up"))


@pytest.fixture
def good(checkpoints):
    return checkpoints / "llama"


@pytest.fixture
def converted(good, tmp_path):
    def convert(change=lambda weights: {}, **config):
        folder = shutil.copytree(good, tmp_path / "converted")
        weights = load_file(good / "model.safetensors")
        weights |= {name: each.contiguous().clone() for name, each in change(weights).items()}
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_text(json.dumps(json.loads((good / "config.json").read_text()) | config))
        return folder

    return convert


def rounded(weights):
    scales = {name: each.abs().amax(1, keepdim=True) / 127 for name, each in weights.items() if each.dim() == 2}
    return {name: (weights[name] / scale.clamp_min(1e-9)).round() * scale for name, scale in scales.items()}


@pytest.mark.parametrize("options", [IDS, ["--files-only"]], ids=["run", "files"])
@pytest.mark.parametrize(
    ("change", "names", "word"),
    [
        (lambda weights: {OUT: weights[OUT].T}, [OUT], "transpose"),
        (lambda weights: {OUT: weights[OUT] * 2}, [OUT], "2"),
        (lambda weights: {GATE: weights[UP], UP: weights[GATE]}, [GATE, UP], "swapped"),
    ],
    ids=["transposed", "scaled", "swapped"],
)
def test_a_wrong_tensor_is_named(cli, good, converted, options, change, names, word):
    told = cli("diff", good, converted(change), *options, status=1)
    assert told["cause"]["rule"] == "weight-mismatch"
    assert all(name in told["message"] for name in names)
    assert word in told["cause"]["cause"] + told["cause"]["facts"]
    assert sorted(each["name"] for each in told["differences"]) == names


def test_the_users_transformers_can_run_both(cli, good, converted):
    told = cli("diff", good, converted(lambda weights: {OUT: weights[OUT].T}), "--python", sys.executable, status=1)
    assert (told["cause"]["rule"], told["layer"]) == ("weight-mismatch", 1)
    assert told["kl_divergence"] > 0


def test_quantisation_is_measured_and_is_no_divergence(cli, good, converted):
    told = cli("diff", good, converted(rounded), *IDS, status=0)
    assert told["diverged"] is False
    assert 0 < told["kl_divergence"] < 0.05


def test_a_changed_config_key_is_named(cli, good, converted):
    told = cli("diff", good, converted(rms_norm_eps=0.5), *IDS, status=1)
    assert "rms_norm_eps is 0.5 in the second" in told["message"]


def test_a_lora_folder_gives_the_logits_of_its_merged_weights(cli, good, converted, tmp_path):
    torch.manual_seed(0)
    width = load_file(good / "model.safetensors")[OUT].shape[0]
    down, up = torch.randn(4, width) / 4, torch.randn(width, 4) / 4
    lora = tmp_path / "lora"
    lora.mkdir()
    stem = "base_model.model." + OUT.removesuffix("weight")
    save_file({stem + "lora_A.weight": down, stem + "lora_B.weight": up}, lora / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": ["o_proj"], "layers_to_transform": [1]}
    (lora / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": str(good)}))
    merged = converted(lambda weights: {OUT: weights[OUT] + 2 * up @ down})

    assert cli("diff", merged, lora, *IDS, status=0)["kl_divergence"] < 1e-6
    assert cli("diff", good, lora, *IDS, status=1)["layer"] == 1
