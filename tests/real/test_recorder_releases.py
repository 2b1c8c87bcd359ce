"""The recorder on published weights, on older transformers, and with other libraries. These download."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

ROOT = Path(__file__).parents[2]
CLI = Path(os.environ.get("GENSCOPE_BUILD", ROOT / "build")) / "bin" / "genscope-cli"
OLD_PYTHON = ROOT / "build" / "venv-4.57" / "bin" / "python"

PREFIX_PROGRAM = """
import sys, torch
from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
prefix = 0.1 * torch.randn(1, int(sys.argv[2]), 768, generator=torch.Generator().manual_seed(0))
model.generate(inputs_embeds=prefix, max_new_tokens=4, min_new_tokens=4)
"""
STATE_PROGRAM = """
import torch, transformers as tf

model = tf.Mamba2ForCausalLM(tf.Mamba2Config(hidden_size=32, num_heads=8, head_dim=8, num_hidden_layers=2)).eval()
ids, start = torch.arange(5, 9)[None], torch.arange(4)
with torch.no_grad():
    cache = model(ids, use_cache=True).cache_params
    model(ids + 1, cache_params=cache, cache_position=start, use_cache=True)  # anew, on purpose
model.generate(ids + 2, cache_params=cache, cache_position=start, max_new_tokens=1)  # likewise
model.generate(ids + 3, cache_params=cache, max_new_tokens=1)
"""


def run(*command, **environment):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=os.environ | environment)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip(*arguments):
    return run(sys.executable, "-m", "pip", "--disable-pip-version-check", *arguments, "--quiet", "--no-deps")


def check(trace, *options):
    done = subprocess.run([CLI, "check", trace, "--json", *options], capture_output=True, text=True, check=False)
    assert done.returncode != 2, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def gpt2():
    try:
        patterns = dict(allow_patterns=["*.json", "model.safetensors"], ignore_patterns=["onnx/*"])
        return snapshot_download("openai-community/gpt2", **patterns)
    except OSError as error:
        pytest.skip(f"GPT-2 cannot be downloaded here: {error}")


def record_prefix(python, gpt2, rows, folder):
    script, trace = folder / "prefix.py", folder / "prefix.gstrace"
    script.write_text(PREFIX_PROGRAM)
    run(python, "-m", "genscope", "record", "--verify", "-o", trace, script, gpt2, rows)
    return trace


def test_transformers_4_57_feeds_a_one_row_prefix_again(gpt2, tmp_path):
    finding = check(record_prefix(OLD_PYTHON, gpt2, 1, tmp_path))["findings"][0]
    assert (finding["rule"], finding["step"]) == ("input-continuity", 1)
    assert "prefix.py:7" in finding["source"]


@pytest.mark.parametrize(("python", "rows"), [(OLD_PYTHON, 2), (sys.executable, 1)], ids=["4.57", "5"])
def test_other_prefixes_are_clean_and_agree_with_the_core(gpt2, tmp_path, python, rows):
    trace = record_prefix(python, gpt2, rows, tmp_path)
    for verdict in (check(trace), check(trace, "--model", gpt2)):
        assert not verdict["findings"]
        assert not verdict["unchecked"]


def test_a_state_that_generate_drops(tmp_path):
    (tmp_path / "state.py").write_text(STATE_PROGRAM)
    run(OLD_PYTHON, "-m", "genscope", "record", "-o", tmp_path / "state.gstrace", tmp_path / "state.py")
    findings = check(tmp_path / "state.gstrace")["findings"]
    assert [(each["rule"], each["severity"], each["step"]) for each in findings] == [("state-continuity", "warning", 3)]


def test_the_caches_of_transformers_4_57():
    report = run(OLD_PYTHON, ROOT / "tests" / "sweep" / "sweep.py", "mistral", "mamba2", "jamba", "gpt_neo")
    assert "4.57.1, 4 architectures" in report
    assert "unchecked" not in report


def test_a_mask_that_counts_an_audio_clip_as_one_id():
    """The mask's width is also that of a head, plus one, which must not be blamed."""
    report = run(sys.executable, ROOT / "tests" / "sweep" / "sweep.py", "qwen2_audio", VERBOSE="1")
    assert report.count("The mask covers only the tokens, and leaves out the 4 positions") == 3


@pytest.mark.parametrize("release", ["transformers==5.18.0", "transformers"])
def test_continuous_batching_in_newer_releases(tmp_path, release):
    run(sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--target", tmp_path, release, "psutil")
    tests = ROOT / "tests" / "app" / "recorder" / "newer_batching.py"
    run(sys.executable, "-m", "pytest", "-q", tests, PYTHONPATH=str(tmp_path))


def test_with_other_libraries(tmp_path):
    libraries = ["peft==0.22.0", "accelerate==1.16.0", "psutil==7.2.2", "hqq==0.2.8.post1", "einops==0.8.2"]
    pip("install", "--no-compile", "--target", tmp_path, *libraries, "termcolor==3.4.0")
    tests = (ROOT / "tests" / "app" / "recorder").glob("with_*.py")
    run(sys.executable, "-m", "pytest", "-q", *tests, PYTHONPATH=str(tmp_path))


OLMO_CHECKPOINT = """
import sys, torch, transformers as tf

torch.manual_seed(0)
sizes = dict(vocab_size=128, hidden_size=64, intermediate_size=96, num_hidden_layers=4, num_attention_heads=4)
tf.Olmo3ForCausalLM(tf.Olmo3Config(**sizes, rope_theta=10000, initializer_range=0.2)).save_pretrained(sys.argv[1])
"""
OLMO_PROGRAM = """
import sys, torch, transformers as tf

tf.AutoModelForCausalLM.from_pretrained(sys.argv[1]).generate(torch.arange(3, 33)[None], max_new_tokens=4)
"""


def test_diff_finds_that_transformers_5_17_loses_the_rope_theta_of_olmo_3(tmp_path):
    run(OLD_PYTHON, "-c", OLMO_CHECKPOINT, tmp_path)
    (script := tmp_path / "app.py").write_text(OLMO_PROGRAM)
    sides = [word for python in (OLD_PYTHON, sys.executable) for word in ("--run", f"{python} {script} {tmp_path}")]
    done = subprocess.run([CLI, "diff", "--json", *sides], capture_output=True, text=True, check=False)
    assert done.returncode == 1, done.stderr
    cause = json.loads(done.stdout)["cause"]
    assert "500000 (the rope_theta of its config), where the first gives it 10000" in cause["message"]
    assert cause["places"][0]["function"].endswith("compute_default_rope_parameters")
