"""`run --python` and `run SCRIPT.py`, with no genscope-engine at hand."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, Lfm2Config

PROMPT = [5, 6, 7, 30]
SCRIPT = """
import sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
print(sys.argv[2:], input())
model.generate(torch.tensor([[5, 6, 7, 30]]), max_new_tokens=12)
sys.exit(3)
"""


@pytest.fixture(scope="module")
def alone(build, tmp_path_factory):
    """Runs a copy of genscope-cli that has no engine beside it."""
    home = tmp_path_factory.mktemp("alone")
    shutil.copytree(build / "share", home / "share", symlinks=True)
    (home / "bin").mkdir()
    program = shutil.copy(build / "bin" / "genscope-cli", home / "bin")

    def run(*arguments, status=0):
        command = [program, "run", "--json", "--python", sys.executable, *map(str, arguments)]
        done = subprocess.run(command, input="typed", capture_output=True, text=True, timeout=600, check=False)
        assert done.returncode == status, done.stderr + done.stdout
        return json.loads(done.stdout or "null"), done.stderr

    return run


@pytest.fixture(scope="module")
def model():
    """Of a family that the engine lacks."""
    torch.manual_seed(0)
    sizes = dict(vocab_size=64, hidden_size=32, intermediate_size=48, num_attention_heads=4, num_key_value_heads=2)
    config = Lfm2Config(**sizes, num_hidden_layers=2, layer_types=["conv", "full_attention"], initializer_range=0.3)
    made = AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    made.generation_config.update(eos_token_id=63, repetition_penalty=1.5)
    return made


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    model.save_pretrained(saved := tmp_path_factory.mktemp("lfm2"))
    return saved


def test_another_family_gives_the_logits_of_a_cache_free_pass(alone, cli, model, folder, tmp_path):
    assert "--python" in cli("run", folder, "--ids", 5, status=2)
    rows = torch.randn(2, 32, generator=torch.Generator().manual_seed(0))
    np.save(tmp_path / "rows.npy", rows.numpy())
    inputs = ("--ids", "5,6,7,30", "--next-row", "--ids", 9, "--embeds", tmp_path / "rows.npy")
    outputs = ("--logits", tmp_path / "logits.npy", "--trace", tmp_path / "a.gstrace", "--verify")
    out, _ = alone(folder, *inputs, "--generation-config", "--max-new-tokens", 8, "--ignore-eos", *outputs)
    assert out["rows"][0]["ids"] == model.generate(torch.tensor([PROMPT]), max_new_tokens=8)[0, 4:].tolist()
    embed, logits = model.get_input_embeddings(), np.load(tmp_path / "logits.npy")
    for row, prompt in enumerate([embed(torch.tensor(PROMPT)), torch.cat([embed(torch.tensor([9])), rows])]):
        whole = torch.cat([prompt, embed(torch.tensor(out["rows"][row]["ids"][:-1]))])
        due = model(inputs_embeds=whole[None], use_cache=False).logits[0, -8:]
        np.testing.assert_allclose(logits[row], due, atol=1e-3)

    checked = cli("check", tmp_path / "a.gstrace")
    assert (out["findings"], checked["findings"], checked["complete"]) == ([], [], True)
    assert checked["reference"]["judged"] == checked["reference"]["steps"] == 8
    assert "check --model" in cli("replay", tmp_path / "a.gstrace", status=2)


def test_a_script_runs_to_its_end_and_its_edits_are_a_branch(alone, cli, model, folder, tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    trace, edit = tmp_path / "a.gstrace", ("--edit", "2:choose token=11")
    out, printed = alone(script, *edit, "--trace", trace, "--verify", "--", folder, "--json", "[a,b]", "", status=1)
    assert "['--json', '[a,b]', ''] typed" in printed
    own = model.generate(torch.tensor([PROMPT]), max_new_tokens=12)[0].tolist()
    program = cli("show", trace, "--branch", 0)
    assert (program["rows"][0]["ids"], program["findings"], program["unchecked"]) == (own[4:], [], [])
    branch = model.generate(torch.tensor([[*own[:6], 11]]), max_new_tokens=9)[0, 4:].tolist()
    assert (out["branch"], out["script_status"], out["rows"][0]["ids"], out["findings"]) == (1, 3, branch, [])


def test_refusals_need_no_wait_for_torch(alone, folder, tmp_path):
    for flag, value in (("--fault", "refeed-single-embedding"), ("--from", "a.gstrace"), ("--tp", 2)):
        assert f"error: {flag}: " in alone(folder, "--ids", 5, flag, value, status=2)[1]
    (script := tmp_path / "script.py").write_text("raise SystemExit(4)")
    assert "error: --prompt: " in alone(script, "--prompt", "text", status=2)[1]
    assert "script.py: it ended with status 4, and called no model" in alone(script, status=2)[1]
    assert "absent.py: no such script" in alone(tmp_path / "absent.py", status=2)[1]
