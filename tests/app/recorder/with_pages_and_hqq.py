"""Run by tests/real, which installs what continuous batching and quantised caches need."""

import pytest
import torch
import transformers
from programs import NEW, padded_batch

# The first five begin alike, so their blocks are shared. All are cut into chunks that share a row.
PROMPTS = [[*range(3, 25), *[30 + index] * (index + 1)] for index in range(5)] + [[7], [7, 8]]


def generate_batch(model):
    settings = transformers.GenerationConfig(max_new_tokens=5, do_sample=False, eos_token_id=-1, pad_token_id=0)
    pages = transformers.ContinuousBatchingConfig(num_blocks=40, block_size=8, max_batch_tokens=16)
    results = model.generate_batch(PROMPTS, settings, continuous_batching_config=pages, progress_bar=False)
    return sorted(result.generated_tokens for result in results.values())


@pytest.mark.parametrize(("name", "kernel"), [("llama", "sdpa"), ("llama", "eager"), ("gemma3", "sdpa")])
def test_a_flattened_paged_batch(load, record, name, kernel):
    model = load(name, attn_implementation=kernel)
    alone = [
        model.generate(torch.tensor([ids]), **NEW | dict(max_new_tokens=5, min_new_tokens=0, eos_token_id=-1))
        for ids in PROMPTS
    ]
    trace = record(model, generate_batch, verify=True)
    assert trace.result == sorted(ids[0, -5:].tolist() for ids in alone)
    assert (trace.findings(), trace.doubts()) == ([], [])
    assert max(len(step["batch"]["requests"]) for step in trace.steps) > 2
    assert {step["row_count"] for step in trace.steps} == {1}


@pytest.mark.parametrize("bits", [2, 8])
def test_a_quantised_cache_is_followed_and_not_blamed(load, record, bits):
    cache = dict(backend="hqq", nbits=bits, q_group_size=8, residual_length=2, axis_key=1, axis_value=1)
    options = dict(cache_implementation="quantized", cache_config=cache)
    trace = record(load("llama"), lambda model: model.generate(**padded_batch(), **NEW, **options), verify=True)
    assert trace.findings() == []
    assert [[each["id"] for each in step["sequences"]] for step in trace.steps] == [[0, 1]] * 4
    assert all("quantised" in doubt for doubt in trace.doubts())
