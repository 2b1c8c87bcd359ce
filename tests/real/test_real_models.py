"""Published models against transformers. They are downloaded, so these run from .ci/full alone."""

import json
import subprocess

import numpy as np
import pytest
import torch
from published import CLI, fetch, genscope
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPT = "The old lighthouse keeper counted 1,204 ships, and"
NEW_TOKENS = 50


def generate(name, *inputs):
    return genscope("run", name, *inputs, "--dtype", "float32", "--max-new-tokens", NEW_TOKENS, "--ignore-eos")


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
@torch.no_grad()
def test_greedy_tokens_equal_those_of_transformers(name, tmp_path):
    folder = fetch(name)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model.generation_config.eos_token_id = None
    ids = AutoTokenizer.from_pretrained(folder)(PROMPT, return_tensors="pt").input_ids
    prefix = model.get_input_embeddings()(ids[:, :3]).mean(1, keepdim=True)
    np.save(tmp_path / "prefix.npy", prefix.numpy())

    options = dict(max_new_tokens=NEW_TOKENS, do_sample=False)
    from_text = generate(name, "--prompt", PROMPT, "--trace", tmp_path / "a.gstrace")
    assert from_text["rows"][0]["ids"] == model.generate(ids, **options)[0, -NEW_TOKENS:].tolist()
    from_prefix = generate(name, "--embeds", tmp_path / "prefix.npy")
    assert from_prefix["rows"][0]["ids"] == model.generate(inputs_embeds=prefix, **options)[0].tolist()
    assert from_prefix["findings"] == genscope("check", tmp_path / "a.gstrace", "--model", name)["findings"] == []


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_token_ids_equal_those_of_auto_tokenizer(name):
    text = "a  1 <|im_start|>user\n  12,345  naïve e\u0301 東京 🙂<|endoftext|>  7\t\n\n x"
    expected = AutoTokenizer.from_pretrained(fetch(name)).encode(text)
    assert genscope("tokenize", name, "--prompt", text)["ids"] == expected


def test_the_refeed_fault_is_the_bug_of_transformers_4_57(tmp_path):
    python = CLI.parents[1] / "venv-4.57" / "bin" / "python"
    script = f"""
import numpy, torch, transformers
assert transformers.__version__ == "4.57.1"
model = transformers.AutoModelForCausalLM.from_pretrained({fetch("openai-community/gpt2")!r})
model.generation_config.eos_token_id = None
prefix = model.get_input_embeddings()(torch.tensor([[464]])).detach()
numpy.save({str(tmp_path / "prefix.npy")!r}, prefix.numpy())
print(model.generate(inputs_embeds=prefix, max_new_tokens={NEW_TOKENS}, do_sample=False)[0].tolist())
"""
    theirs = json.loads(subprocess.run([python, "-c", script], capture_output=True, text=True, check=True).stdout)
    inputs = ("openai-community/gpt2", "--embeds", tmp_path / "prefix.npy")
    assert generate(*inputs, "--fault", "refeed-single-embedding")["rows"][0]["ids"] == theirs
    assert generate(*inputs)["rows"][0]["ids"] != theirs
