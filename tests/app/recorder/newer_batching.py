"""Run by tests/real, on transformers 5.18 and later, whose continuous batching has another cache."""

import pytest
import torch
import transformers
from transformers.generation.continuous_batching import cache
from transformers.generation.continuous_batching.cache_allocators import cache_allocator

PROMPTS = [[*range(3, 25), *[30 + index] * (index + 1)] for index in range(4)] + [[7], [7, 8]]


def generate_batch(model, prompts=PROMPTS, new=4, copies=1, **sizes):
    torch.manual_seed(0)
    settings = transformers.GenerationConfig(
        max_new_tokens=new, do_sample=copies > 1, num_return_sequences=copies, eos_token_id=-1, pad_token_id=0
    )
    pages = transformers.ContinuousBatchingConfig(**dict(num_blocks=40, page_size=8, max_batch_tokens=16) | sizes)
    manager = model.init_continuous_batching(settings, pages)
    manager.add_requests(prompts, max_new_tokens=new)
    manager.start()
    results = [manager.get_result(timeout=60) for _ in range(len(prompts) * copies)]
    manager.stop()
    assert not any(each.error for each in results)
    return {each.request_id: each.generated_tokens for each in results}


def first_pasts(trace):
    batches = trace.column("batch")[::-1]
    return {request: past for each in batches for request, past in zip(each["requests"], each["pasts"], strict=True)}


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
    sizes = dict(num_blocks=4, page_size=4, safety_margin=0.0)
    trace = record(load("llama"), lambda model: generate_batch(model, [[4, 5, 6], [7, 8, 9]], 8, **sizes), verify=True)
    assert (trace.findings(), trace.doubts(), trace.is_verified()) == ([], [], True)
    assert any(set(pool.get("released", ())) - set(pool.get("ended", ())) for pool in trace.column("pool"))


def test_a_hash_that_leaves_out_the_blocks_before(load, record, monkeypatch):
    for module in (cache, cache_allocator):
        monkeypatch.setattr(module, "compute_block_hash", lambda parent, tokens: hash((*tokens,)), raising=False)
    prompts = [[*range(40, 48), *range(10, 18)], [*range(10, 18), 3]]
    trace = record(load("llama"), lambda model: generate_batch(model, prompts))
    assert "Chain each block's hash" in trace.verdict()["findings"][0]["message"]
