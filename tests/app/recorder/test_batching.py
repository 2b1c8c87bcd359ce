"""transformers' continuous batching is recorded as an engine is."""

import pytest
import torch
from batches import PROMPTS, generate_batch
from transformers.generation.continuous_batching import cache, cache_manager, continuous_api, input_outputs

from genscope.adapters.servers import own_reference
from genscope.reference import budget


@pytest.fixture(autouse=True)
def memory(monkeypatch):
    """Without psutil the library takes the machine to have none."""
    monkeypatch.setattr(cache.PagedAttentionMemoryHandler, "get_available_memory", lambda *_: 1 << 30)


def starts_of(trace, name):
    """What the request's cache held at each of its steps."""
    (number,) = [each["id"] for each in trace.requests if each["name"] == name]
    batches = trace.column("batch")
    return [
        past for each in batches for own, past in zip(each["requests"], each["pasts"], strict=True) if own == number
    ]


def assert_clean(trace):
    assert (trace.findings(), trace.doubts()) == ([], [])
    assert trace.is_verified()
    assert all(trace.column("pool"))


@pytest.mark.parametrize(("name", "kernel"), [("llama", "sdpa"), ("gemma3", "eager"), ("mistral", "sdpa")])
def test_chunks_shared_blocks_and_windows_are_clean(load, record, name, kernel):
    model = load(name, attn_implementation=kernel)
    trace = record(model, generate_batch, verify=True)
    assert trace.result == generate_batch(model)
    assert_clean(trace)
    assert {each["name"]: each["prompts"][0]["ids"] for each in trace.requests} == {
        f"req_{index}": ids for index, ids in enumerate(PROMPTS)
    }
    assert starts_of(trace, "req_0")[0] == (16 if name == "llama" else 0)


def test_preemption_and_a_second_pool_are_clean(load, record):
    def program(model):
        generate_batch(model, [[4, 5, 6], [7, 8, 9]], new=8, num_blocks=4, block_size=4, safety_margin=0.0)
        generate_batch(model, PROMPTS[:1])
        model.generate(torch.tensor(PROMPTS[-1:]), max_new_tokens=2)

    trace = record(load("llama"), program, verify=True)
    assert (trace.findings(), trace.doubts(), trace.is_verified()) == ([], [], True)
    assert any(
        set(pool.get("released", ())) - set(pool.get("ended", ())) for pool in filter(None, trace.column("pool"))
    )


@pytest.mark.parametrize("name", ["llama", "gemma3"])
def test_a_fork_copies_its_blocks(load, record, name):
    # The second is left with one token of its prompt, and so forks in a step that feeds it nothing.
    prompts = [list(range(40, 53)), list(range(3, 8))]
    trace = record(load(name), lambda model: generate_batch(model, prompts, new=2, copies=2), verify=True)
    assert_clean(trace)
    assert [starts_of(trace, f"req_{index}__child#0")[0] for index in (0, 1)] == [12, 4]


def first_finding(trace):
    finding = trace.verdict()["findings"][0]
    return finding["rule"], finding["message"]


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_a_block_that_is_given_out_twice(load, record, monkeypatch, name):
    allocate = cache_manager.BlockManager.get_free_blocks

    def leaves_it_free(manager, *arguments):
        blocks = allocate(manager, *arguments)
        manager._uninit_block_ids.appendleft(blocks[0])
        return blocks

    monkeypatch.setattr(cache_manager.BlockManager, "get_free_blocks", leaves_it_free)
    monkeypatch.setattr(cache.PagedAttentionCache, "free_blocks", lambda self, request_id: None)
    trace = record(load(name), lambda model: generate_batch(model, [[4, 5, 6], [7, 8]], allow_block_sharing=False))
    rule, message = first_finding(trace)
    assert rule == "slot-ownership"
    assert all(words in message for words in ("(req_0)", "(req_1)", "given to both"))


def test_a_hash_that_leaves_out_the_blocks_before(load, record, monkeypatch):
    monkeypatch.setattr(
        cache_manager.BlockManager, "compute_hash", lambda _, parent, tokens, group_id: hash((*tokens,))
    )
    prompts = [[*range(40, 48), *range(10, 18)], [*range(10, 18), 3]]
    trace = record(load("llama"), lambda model: generate_batch(model, prompts), verify=True)
    rule, message = first_finding(trace)
    assert rule == "input-continuity"
    assert all(words in message for words in ("(req_0)", "(req_1)", "Chain each block's hash"))
    assert [rule for rule, _ in trace.findings()] == ["input-continuity", "reference-mismatch"]


@pytest.mark.parametrize("is_window", [True, pytest.param(False, marks=pytest.mark.recorder_fails)])
def test_a_wrong_mask(load, record, monkeypatch, is_window):
    build = input_outputs.build_attention_mask

    def wrongly(attention_mask, **given):
        build(attention_mask, **given | {"sliding_window": 2})
        if not is_window:
            attention_mask[..., :5, :5] = torch.full((5, 5), torch.finfo(torch.float32).min).triu(1)

    monkeypatch.setattr(input_outputs, "build_attention_mask", wrongly)
    trace = record(load("llama"), lambda model: generate_batch(model, [[4, 5, 6], [7, 8]]), verify=True)
    assert any(trace.column("pool")) == is_window
    assert first_finding(trace)[0] == ("mask-causality" if is_window else "position-continuity")


def scale_values_of_second_layer(monkeypatch):
    update = cache.PagedAttentionCache.update

    def scaled(self, key_states, value_states, layer_idx, **indices):
        return update(self, key_states, value_states * (1 + 0.2 * layer_idx), layer_idx, **indices)

    monkeypatch.setattr(cache.PagedAttentionCache, "update", scaled)


def test_a_mismatch_is_followed_to_the_part_of_its_layer(load, record, monkeypatch):
    scale_values_of_second_layer(monkeypatch)
    trace = record(load("llama"), lambda model: generate_batch(model, [[4, 5, 6], [7, 8]]), verify=True)
    rule, message = first_finding(trace)
    assert rule == "reference-mismatch"
    assert all(words in message for words in ("layer 1", "the attention in self_attn"))


def test_another_release_is_recorded_as_any_program_is(load, record, monkeypatch):
    monkeypatch.delattr(continuous_api.OffloadingManager, "restore_scheduled_requests")
    monkeypatch.setattr(continuous_api.OffloadingManager, "__getattr__", lambda *_: lambda *_: None, raising=False)
    trace = record(load("llama"), lambda model: generate_batch(model, PROMPTS[4:]), verify=True)
    assert (trace.findings(), trace.is_verified(), any(trace.column("pool"))) == ([], True, False)
    assert ["without its requests and blocks" in doubt for doubt in trace.doubts()] == [True]


@pytest.mark.parametrize(
    ("verify", "has_time", "is_found"),
    [(None, True, True), (None, False, False), (True, False, True), (False, True, False)],
)
def test_the_reference_runs_unasked_while_it_has_time(load, record, monkeypatch, verify, has_time, is_found):
    scale_values_of_second_layer(monkeypatch)
    monkeypatch.setattr(budget.Account, "left", lambda _: 1e6 if has_time else 0)
    trace = record(load("llama"), lambda model: generate_batch(model, [[4, 5, 6], [7, 8]]), verify=verify)
    assert [rule for rule, _ in trace.findings()] == ["reference-mismatch"] * is_found
    assert trace.verdict()["complete"]
    assert (budget.OUT_OF_TIME in trace.doubts()) == (verify is None and not has_time)


def test_unasked_it_follows_only_some_of_a_busy_engines_requests(load, record, monkeypatch):
    monkeypatch.setattr(budget.Account, "left", lambda _: 1e6)
    monkeypatch.setattr(own_reference, "MOST_FOLLOWED", 1)
    trace = record(load("llama"), lambda model: generate_batch(model, [[4, 5, 6], [7, 8]]), verify=None)
    assert [each["step"] for each in trace.references if "indices" in each] == [0, 1, 2, 3]
    assert (trace.findings(), trace.doubts()) == ([], [budget.OUT_OF_TIME])


def test_a_hook_that_steers_is_not_blamed(load, record):
    model = load("llama")
    model.model.layers[0].mlp.register_forward_hook(lambda part, given, output: output + 1)
    trace = record(model, lambda model: generate_batch(model, [[4, 5, 6], [7, 8]]), verify=True)
    assert trace.findings() == []
    assert ["has hooks" in doubt for doubt in trace.doubts()] == [True]
