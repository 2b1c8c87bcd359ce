"""`diff` on checkpoints that only the user's transformers can read. These download the libraries that it needs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

CLI = Path(os.environ.get("GENSCOPE_BUILD", Path(__file__).parents[2] / "build")) / "bin" / "genscope-cli"
PACKAGES = ["peft==0.22.0", "accelerate==1.16.0", "psutil==7.2.2", "bitsandbytes==0.51.0"]
MAKE = """
import os, peft, torch, transformers as tf

torch.manual_seed(0)
sizes = dict(vocab_size=128, hidden_size=64, intermediate_size=128, num_hidden_layers=3, num_attention_heads=4)
tf.OlmoForCausalLM(tf.OlmoConfig(**sizes, initializer_range=0.1, eos_token_id=None)).save_pretrained("base")
load = lambda **options: tf.AutoModelForCausalLM.from_pretrained(os.path.abspath("base"), **options)
load(quantization_config=tf.BitsAndBytesConfig(load_in_4bit=True), device_map="cpu").save_pretrained("packed")
config = peft.LoraConfig(r=4, target_modules=["o_proj"], layers_to_transform=[1], init_lora_weights=False)
adapted = peft.get_peft_model(load(), config)
adapted.save_pretrained("lora")
adapted.merge_and_unload().save_pretrained("merged")
"""


@pytest.fixture(scope="module")
def diff(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layouts")
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder / "site", *PACKAGES]
    subprocess.run(install, check=True)
    there = dict(cwd=folder, env=os.environ | {"PYTHONPATH": str(folder / "site")})
    subprocess.run([sys.executable, "-c", MAKE], check=True, **there)

    def compare(a, b):
        command = [CLI, "diff", a, b, "--python", sys.executable, "--json"]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False, **there).stdout)

    return compare


def test_packed_weights_are_measured_and_are_no_fault(diff):
    told = diff("base", "packed")
    assert told["diverged"] is False
    assert told["kl_divergence"] > 0
    assert [each["name"] for each in told["differences"] if "quant" in each["name"]] == [
        "quantization_config.quant_method"
    ]


def test_an_adapter_is_what_merging_it_gives(diff):
    assert diff("merged", "lora")["kl_divergence"] < 1e-6
    assert diff("base", "lora")["cause"]["part"] == "model.layers.1.self_attn.o_proj"
