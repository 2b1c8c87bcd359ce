"""The recorder's own tests, on the newest releases and on the oldest that the manual names. These download.

With GENSCOPE_UNPINNED set, the newest are whatever pip finds today. GENSCOPE_NEWEST_PYTHON and GENSCOPE_OLDEST_PYTHON
name Pythons with a torch of their own, which .ci/releases makes.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TESTS = ROOT / "tests" / "app" / "recorder"
NEWEST = {"transformers": "5.27.1", "peft": "0.22.0", "accelerate": "1.16.0", "psutil": "7.2.2"}
OLDEST = {"transformers": "4.44.0", "peft": "0.13.0", "accelerate": "0.34.2", "psutil": "7.2.2"}
# Between them they have each kind of cache, mask, position and attachment.
FAMILIES = "gpt2 llama mistral gemma2 qwen3_moe deepseek_v3 gpt_oss mamba2 jamba qwen3_next t5 whisper llava qwen2_vl"

PADDED_WITH_A_CACHE = """
import sys, warnings, torch, transformers as tf
sizes = dict(vocab_size=96, hidden_size=32, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2)
model = tf.LlamaForCausalLM(tf.LlamaConfig(**sizes)).eval()
ids = torch.tensor([[5, 17, 42, 8], [0, 0, 12, 30]])
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    model.generate(ids, attention_mask=ids != 0, max_new_tokens=4, past_key_values=tf.DynamicCache())
print([(each.filename, each.lineno) for each in caught if "past_key_values" in str(each.message)])
"""


def run(*command, **environment):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=os.environ | environment)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(folder, releases, is_pinned=True):
    """Gives the environment in which this Python has them. Only transformers brings its dependencies."""
    first, *others = (f"{name}=={version}" if is_pinned else name for name, version in releases.items())
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--target", folder]
    run(*pip, first)
    run(*pip, "--no-deps", *others)
    return {"PYTHONPATH": str(folder)}


def run_tests(python, names, *options, **environment):
    files = [TESTS / f"{name}.py" for name in names.split()]
    run(python, "-m", "pytest", "-q", "--disable-warnings", *files, *options, **environment)


@pytest.fixture(scope="module")
def newest(tmp_path_factory):
    return install(tmp_path_factory.mktemp("newest"), NEWEST, is_pinned="GENSCOPE_UNPINNED" not in os.environ)


def python_in(variable):
    return os.environ.get(variable) or pytest.skip(f"{variable} is not set")


@pytest.mark.parametrize(
    "names",
    [
        "test_right_programs test_wrong_programs test_sequences test_contents test_kernels",
        "test_requests test_attachments test_causes test_own_loop test_audit",
        "with_peft_and_accelerate",
    ],
)
def test_the_newest_transformers_and_peft(newest, names):
    run_tests(sys.executable, names, **newest)


def test_many_families_of_the_newest_transformers(newest):
    report = run(sys.executable, ROOT / "tests" / "sweep" / "sweep.py", *FAMILIES.split(), **newest)
    assert "no tiny model" not in report
    assert "unchecked: mask-causality" not in report


def test_a_deprecated_cache_is_judged_and_its_warning_names_the_same_line(newest, tmp_path):
    (script := tmp_path / "script.py").write_text(PADDED_WITH_A_CACHE)
    record = ["-m", "genscope", "record", "--require", "mask-padding", "-o", tmp_path / "run.gstrace"]
    assert run(sys.executable, *record, script, **newest) == run(sys.executable, script, **newest)


def test_the_oldest_transformers_and_peft(tmp_path):
    oldest = install(tmp_path, OLDEST)
    families = ["gpt2", "llama", "mistral", "bloom", "gpt_neox", "mamba"]
    report = run(sys.executable, ROOT / "tests" / "sweep" / "sweep.py", *families, **oldest)
    assert f"4.44.0, {len(families)} architectures" in report
    assert "unchecked" not in report
    # These releases cannot run a tuned prefix without a cache.
    run_tests(sys.executable, "with_peft_and_accelerate", "-k", "not prefix", **oldest)


@pytest.mark.parametrize("names", ["test_any_model test_kernels test_right_programs", "test_harmless test_compiled"])
def test_the_newest_python_and_torch(names):
    run_tests(python_in("GENSCOPE_NEWEST_PYTHON"), names)


def test_the_oldest_python_and_torch():
    python = python_in("GENSCOPE_OLDEST_PYTHON")
    by_hand = "not transformers and not bound and not lost_on_the_way and not what_their_caches_hold"
    run_tests(python, "test_any_model test_kernels test_compiled", "-k", by_hand)
    assert "3 architectures" in run(python, ROOT / "tests" / "sweep" / "sweep.py", "gpt2", "llama", "mamba")
