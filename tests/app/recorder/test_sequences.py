"""Requests, and the sequences of beams, evicting caches and flattened batches."""

import pytest
import torch
import transformers
from programs import NEW, PROMPT, generate, loop, padded_batch, prefill


def test_generate_is_a_request(load, record):
    trace = record(load("llama"), lambda model: model.generate(**padded_batch(), repetition_penalty=1.5, **NEW))
    [request] = trace.requests
    assert [prompt["ids"] for prompt in request["prompts"]] == padded_batch()["input_ids"].tolist()
    assert request["prompts"][1]["padding"] == [[0, 4]]
    assert request["returned"] == trace.result[:, 10:].tolist()
    assert (request["given"]["repetition_penalty"], request["settings"]["mode"]) == ("1.5", "greedy_search")
    assert (request["max_new_tokens"], request.get("inferred")) == (4, None)
    assert {each["request"] for step in trace.steps for each in step["sequences"]} == {request["id"]}


def test_a_loop_s_request_is_inferred(load, record, cli):
    trace = record(load("llama"), loop)
    [request] = cli("show", trace.path)["requests"]
    assert (request["inferred"], request["step"], request["prompts"]) == (
        True,
        0,
        [{"ids": PROMPT[0].tolist(), "past": 0}],
    )


@pytest.mark.parametrize("name", ["mistral", "mamba2", "nemotron-h"])
def test_each_beam_has_its_own_history_and_the_returned_ones_are_verified(load, record, name):
    model = load(name)
    trace = record(model, lambda _: model.generate(PROMPT, num_beams=3, max_new_tokens=8, min_new_tokens=8), True)
    held, verified = {}, {(each["step"], each["row"]) for each in trace.references if "indices" in each}
    returned, on_its_way = trace.result[0].tolist(), set()
    for step in trace.steps:
        for each in step["sequences"]:
            tokens = held.get(each.get("parent", each["id"]), [])[: each["past"]] + step["ids"][each["row"]]
            held[each["id"]] = tokens
            top = step["rows"][each["row"]]["top"]
            due = model(torch.tensor([tokens]), use_cache=False).logits[0, -1, top["ids"]]
            torch.testing.assert_close(torch.tensor(top["logits"]), due, atol=1e-4, rtol=0)
            if tokens == returned[: len(tokens)]:
                on_its_way.add((step["step"], each["row"]))
    assert verified == on_its_way
    assert trace.findings() == []
    assert trace.doubts() == ["only the beams that were returned were run again; the other rules check the rest"]


@pytest.mark.parametrize(("position", "findings"), [(10, []), (7, [("position-continuity", 1)])])
def test_eviction_must_keep_the_true_positions(load, record, position, findings):
    def evict(model):
        cache = prefill(model)
        for layer in cache.layers:
            kept = [0, *range(4, 10)]
            layer.keys, layer.values = layer.keys[:, :, kept], layer.values[:, :, kept]
        model(PROMPT[:, :1], past_key_values=cache, position_ids=torch.tensor([[position]]))

    trace = record(load("llama"), evict, verify=True)
    assert trace.findings() == findings
    assert (trace.steps[1]["past"], trace.steps[1]["sequences"][0]["past"]) == (7, 10)
    assert trace.steps[1]["masks"][0]["runs"] == [[[0, 1], [4, 11]]]
    assert all("evicted" in doubt for doubt in trace.doubts())
    assert len(trace.doubts()) == 2


def test_rows_that_share_their_keys_by_mistake(load, record):
    def mix(model):
        cache = prefill(model, torch.cat([PROMPT, PROMPT.flip(1)]))
        for layer in cache.layers:
            layer.keys[1, :, 2], layer.values[1, :, 2] = layer.keys[0, :, 2], layer.values[0, :, 2]
        model(PROMPT[:, :2].T, past_key_values=cache)

    [finding] = record(load("llama"), mix).verdict()["findings"]
    assert (finding["rule"], finding["step"], finding["row"]) == ("mask-causality", 1, 1)
    assert "slot 2 of the KV cache, which step 0 wrote for another sequence" in finding["message"]


@pytest.mark.parametrize(
    ("use_cache", "findings"), [(False, []), (True, [("position-encoding", 3), ("reference-mismatch", 3)])]
)
def test_rope_that_depends_on_the_length(record, use_cache, findings):
    """Beyond 12 positions the base changes at each step, and cached keys keep the old one."""
    torch.manual_seed(0)
    sizes = dict(vocab_size=80, hidden_size=32, intermediate_size=32, num_hidden_layers=2, num_attention_heads=4)
    rope = dict(rope_type="dynamic", rope_theta=100.0, factor=4.0)
    config = transformers.LlamaConfig(**sizes, initializer_range=0.2, max_position_embeddings=12, rope_parameters=rope)
    options = dict(use_cache=use_cache, max_new_tokens=6, min_new_tokens=6)
    trace = record(transformers.LlamaForCausalLM(config).eval(), lambda model: generate(model, **options), True)
    assert trace.findings() == findings
    assert use_cache or trace.is_verified()


def test_verifying_stays_within_five_times_the_program(load, record, monkeypatch):
    def branch_out(model):
        cache = prefill(model, PROMPT.repeat(1, 4))
        for token in range(3, 23):
            model(torch.tensor([[token]]), past_key_values=cache)
            cache.crop(-1)

    # With eager attention no witness runs the model, so each pass is the reference's.
    model, lengths = load("llama", attn_implementation="eager"), []
    monkeypatch.setattr("genscope.reference.passes.require_room", lambda *given: lengths.append(given[2] * given[3]))
    trace = record(model, branch_out, verify=True)
    assert 4 * 60 < sum(lengths) <= 5 * 60
    assert trace.findings() == []
    assert "5 times" in trace.doubts()[0]
