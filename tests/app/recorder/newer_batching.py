"""Run by tests/real, on transformers 5.18 and later, whose continuous batching has another cache."""

import batches
import pytest
from transformers.generation.continuous_batching import cache
from transformers.generation.continuous_batching.cache_allocators import cache_allocator


def generate_batch(model, *args, **options):
    results = batches.generate_batch(model, *args, **options)
    assert all(isinstance(tokens, list) for tokens in results.values()), results
    return results


def first_pasts(trace):
    steps = trace.column("batch")[::-1]
    return {request: past for each in steps for request, past in zip(each["requests"], each["pasts"], strict=True)}


@pytest.mark.parametrize("copies", [1, 3])
@pytest.mark.parametrize(("name", "kernel"), [("llama", "sdpa"), ("gemma3", "eager"), ("mistral", "sdpa")])
def test_shared_prefixes_windows_and_samples_are_clean(load, record, name, kernel, copies):
    model = load(name, attn_implementation=kernel)
    trace = record(model, lambda model: generate_batch(model, copies=copies), verify=True)
    assert trace.result == generate_batch(model, copies=copies)
    assert (trace.findings(), trace.doubts(), trace.is_verified()) == ([], [], True)
    assert all(trace.column("pool"))
    assert any(first_pasts(trace).values()) == (name == "llama" or copies > 1)


def test_preemption_is_clean(load, record):
    sizes = dict(num_blocks=4, block_size=4, safety_margin=0.0)
    trace = record(load("llama"), lambda model: generate_batch(model, [[4, 5, 6], [7, 8, 9]], 8, **sizes), verify=True)
    assert (trace.findings(), trace.doubts(), trace.is_verified()) == ([], [], True)
    assert any(set(pool.get("released", ())) - set(pool.get("ended", ())) for pool in trace.column("pool"))


def test_a_hash_that_leaves_out_the_blocks_before(load, record, monkeypatch):
    for module in (cache, cache_allocator):
        monkeypatch.setattr(module, "compute_block_hash", lambda parent, tokens: hash((*tokens,)), raising=False)
    prompts = [[*range(40, 48), *range(10, 18)], [*range(10, 18), 3]]
    trace = record(load("llama"), lambda model: generate_batch(model, prompts))
    assert "Chain each block's hash" in trace.verdict()["findings"][0]["message"]
