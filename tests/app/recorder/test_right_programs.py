"""Legitimate programs give no finding, and the same results as without the recorder."""

import copy
import random

import handwritten
import pytest
import torch
from programs import NEW, PROMPT, feed, generate, loop, padded_batch, prefill
from transformers import DynamicCache, ProphetNetConfig, ProphetNetForCausalLM


def padded(model):
    return model.generate(**padded_batch(), **NEW)


def static_and_padded(model):
    return model.generate(**padded_batch(), cache_implementation="static", **NEW)


def chunked_and_padded(model):
    return model.generate(**padded_batch(), prefill_chunk_size=3, **NEW)


def no_cache(model):
    return generate(model, use_cache=False)


def sampling(model):
    return generate(model, do_sample=True, top_p=0.9, num_return_sequences=2)


def prompt_lookup(model):
    return generate(model, prompt_lookup_num_tokens=3)


def guidance(model):
    return generate(model, guidance_scale=2.0, negative_prompt_ids=PROMPT[:, :3])


def soft_prefix(model):
    rows = model.get_input_embeddings()(PROMPT)
    return model.generate(inputs_embeds=torch.cat([rows[:, :2].flip(2), rows], 1), **NEW)


def second_turn(model):
    first = generate(model, return_dict_in_generate=True)
    ids = torch.cat([first.sequences, PROMPT[:, :3]], 1)
    return model.generate(ids, attention_mask=torch.ones_like(ids), past_key_values=first.past_key_values, **NEW)


def copied_prefix(model):
    cache = prefill(model)
    return torch.cat([feed(model, copy.deepcopy(cache), token) for token in (3, 4)] + [feed(model, cache, 5)])


def interleaved(model):
    caches = [prefill(model), prefill(model, PROMPT.flip(1))]
    return torch.cat([feed(model, cache, token) for token in (3, 4) for cache in caches])


def packed(model):
    return model(PROMPT, position_ids=torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4, 5]]), use_cache=False).logits


def speculation_tree(model):
    cache = prefill(model)
    tree = torch.tensor([[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 0, 1, 1]])
    mask = torch.cat([torch.ones(4, 10), tree], 1).bool()[None, None]
    positions = torch.tensor([[10, 11, 11, 12]])
    model(torch.tensor([[3, 4, 5, 6]]), attention_mask=mask, position_ids=positions, past_key_values=cache)
    cache.crop(-2)
    return feed(model, cache, 7)


def forward_called_directly(model):
    cache = model.model.forward(PROMPT, use_cache=True).past_key_values
    return model.model.forward(PROMPT[:, :1], past_key_values=cache).last_hidden_state


def loop_of_embeddings(model):
    return loop(model, lambda ids: dict(inputs_embeds=model.get_input_embeddings()(ids[:, -1:])))


def under_autocast(model):
    with torch.autocast("cpu", torch.bfloat16):
        return generate(model)


def in_inference_mode(model):
    with torch.inference_mode():
        return soft_prefix(model)


CASES = {
    generate: "gpt2 gemma3 mamba mamba2 nemotron-h-moe qwen3-vl",
    padded: "gpt2 mistral mamba2 nemotron-h",
    static_and_padded: "gpt2 gemma3 nemotron-h",
    chunked_and_padded: "mistral",
    no_cache: "llama",
    sampling: "llama",
    prompt_lookup: "llama gemma3",
    guidance: "llama",
    soft_prefix: "gpt2 gemma3",
    second_turn: "llama nemotron-h",
    copied_prefix: "llama mamba2 nemotron-h",
    interleaved: "mistral mamba",
    packed: "llama gpt2",
    speculation_tree: "llama",
    forward_called_directly: "llama",
    loop: "mistral mamba",
    loop_of_embeddings: "gemma3",
    under_autocast: "llama",
    in_inference_mode: "llama",
}


@pytest.mark.parametrize(("program", "name"), [(key, name) for key, names in CASES.items() for name in names.split()])
def test_clean_verified_and_unchanged(load, record, program, name):
    model = load(name)
    torch.manual_seed(0)
    expected, random_state = program(model), torch.get_rng_state()
    torch.manual_seed(0)
    trace = record(model, program, verify=True)
    assert torch.equal(trace.result, expected)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert trace.findings() == []
    assert not any(trace.column("remarks"))
    assert trace.is_verified(), trace.references


@pytest.mark.parametrize("name", ["gpt2", "gemma3"])
def test_eager_attention_has_its_masks_read(load, record, name):
    trace = record(load(name, attn_implementation="eager"), padded)
    assert trace.findings() == []
    assert all("mask" in layer for step in trace.steps for layer in step["layers"])


def test_an_assistant_is_a_second_model_and_its_drafts_are_cropped(load, record):
    models = [load("llama"), load("llama-linear")]
    models[1].generation_config.assistant_confidence_threshold = 0
    trace = record(models, lambda _: generate(models[0], assistant_model=models[1]), verify=True)
    assert trace.findings() == []
    assert trace.is_verified()
    assert len(set(trace.column("model"))) == 2
    main = [step for step in trace.steps if step["model"] == trace.steps[-1]["model"]]
    assert len({step["cache"] for step in main}) == 1
    assert main[1]["past"] < main[0]["fed"]
    assert all(step["chosen"] == [-1] for step in main)


@pytest.mark.parametrize("name", ["llama", "mamba2", "nemotron-h"])
def test_a_cache_filled_before_the_recording(load, record, name):
    model = load(name)
    cache = prefill(model)
    trace = record(model, lambda _: [feed(model, cache, token) for token in (3, 4)], verify=True)
    assert trace.findings() == []
    assert trace.steps[0]["past"] > 0
    assert all("did not see" in gap["problem"] for gap in trace.references)


@pytest.mark.parametrize("seed", range(12))
def test_any_crops_copies_and_reorderings_are_followed(load, record, seed):
    choose, parents = random.Random(seed), []

    def shuffle(model):
        cache, rows = DynamicCache(), 2
        for _ in range(8):
            order = [choose.randrange(rows) for _ in range(choose.randint(1, 3))]
            cache.batch_select_indices(torch.tensor(order))
            parents.append(order)
            if cache.get_seq_length() > 2 and choose.random() < 0.3:
                cache.crop(-1)
            if choose.random() < 0.2:
                cache = copy.deepcopy(cache)
            rows, fed = len(order), choose.randint(2, 3)
            feed(model, cache, *[[choose.randrange(3, 60) for _ in range(fed)] for _ in order])

    trace = record(load("llama"), shuffle, verify=True)
    assert trace.findings() == []
    assert trace.is_verified()
    for before, step, order in zip(trace.steps, trace.steps[1:], parents[1:], strict=False):
        if step["cache"] == before["cache"]:
            assert [row.get("parent", index) for index, row in enumerate(step["rows"])] == order


def test_an_image_in_a_multimodal_model(load, record):
    model = load("qwen3-vl")
    vision, image = model.config.vision_config, 60
    model.config.image_token_id, model.config.vision_start_token_id = image, 61
    side = 2 * vision.spatial_merge_size
    ids = torch.tensor([[5, model.config.vision_start_token_id, *[image] * 4, 17, 42]])
    pixels = torch.randn(side * side, 3 * vision.temporal_patch_size * vision.patch_size**2)
    inputs = dict(pixel_values=pixels, image_grid_thw=torch.tensor([[1, side, side]]))
    trace = record(model, lambda _: model.generate(ids, mm_token_type_ids=(ids == image).int(), **inputs, **NEW), True)
    assert trace.findings() == []
    assert trace.steps[0]["origins"] == ["ppeeeepp"]
    assert all(fed["computed"] for fed in trace.steps[0]["embeddings"])
    assert len(trace.steps[0]["positions"]) == 3


@pytest.mark.parametrize("codebooks", [None, 3])
def test_a_hand_written_decoder(record, codebooks):
    trace = record(handwritten.Decoder(), lambda model: handwritten.decode(model, codebooks=codebooks), verify=True)
    assert trace.findings() == []
    assert trace.is_verified()
    assert (trace.column("past"), trace.column("cache")) == ([0, 5, 6], [0, 0, 0])
    assert trace.steps[0]["ids"][0][0] == (3 if codebooks is None else [3, 4, 5])


def test_a_decoder_that_expands_placeholders(record):
    trace = record(handwritten.Decoder(expands=True), handwritten.decode, verify=True)
    assert trace.findings() == []
    assert (trace.steps[0]["fed"], trace.steps[1]["past"]) == (7, 7)


def test_streams_of_queries_are_not_positions(record):
    sizes = dict(vocab_size=80, hidden_size=16, num_decoder_layers=1, num_decoder_attention_heads=2, decoder_ffn_dim=16)
    trace = record(ProphetNetForCausalLM(ProphetNetConfig(**sizes)).eval(), generate)
    assert trace.findings() == []
    assert trace.column("fed") == [10, 1, 1, 1]


@pytest.mark.parametrize("size", [2, 3, 8])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_as_many_rows_as_positions(load, record, family, size):
    """Such a batch could be read with its positions first, and rows that begin alike then seem to confirm it."""
    ids = PROMPT[:, :size].repeat(size, 1)
    ids[:, -1] += torch.arange(size)
    trace = record(load(family), lambda model: model.generate(ids, attention_mask=torch.ones_like(ids), **NEW), True)
    assert trace.findings() == []
    assert [each["past"] for each in trace.steps[0]["sequences"]] == [0] * size


def test_the_rows_of_a_table_that_normalises_them_are_not_out_of_scale(load, record):
    class Normed(torch.nn.Embedding):
        def forward(self, ids):
            return self.norm(super().forward(ids))

    model = load("llama")
    table = model.get_input_embeddings()
    table.__class__, table.norm = Normed, torch.nn.RMSNorm(table.embedding_dim)
    table.weight.mul_(0.01)
    assert record(model, lambda _: model(inputs_embeds=table(PROMPT))).findings() == []
