"""Images, audio and an encoder's output: whether they arrive, and whether the reference can follow them."""

import pytest
import torch
import transformers as tf
from composite import FEW, IMAGE, SEEING, gemma3, llama, llava, qwen3_vl, sources, t5, whisper, with_image
from programs import PROMPT


def without(given, *names):
    return {name: value for name, value in given.items() if name not in names}


def first_finding(trace):
    first = trace.verdict()["findings"][0]
    return f"{first['rule']}@{first['step']}: {first['message']}"


@pytest.mark.parametrize("make", [llava, gemma3, qwen3_vl])
@pytest.mark.parametrize(("rows", "options"), [(1, {}), (2, {}), (1, {"use_cache": False})])
def test_a_prompt_with_an_image_is_verified(record, make, rows, options):
    trace = record(make(), lambda model: model.generate(**with_image(model, rows), **SEEING, **options), verify=True)
    assert trace.findings() == []
    assert trace.is_verified()
    assert "image" in [each.get("kind") for each in trace.requests[0]["attachments"]]


@pytest.mark.parametrize("make", [llava, gemma3, qwen3_vl])
@pytest.mark.parametrize("is_damaged", [False, True])
def test_the_reference_follows_a_hand_written_loop_with_an_image(record, make, is_damaged):
    def program(model):
        out = model(**without(with_image(model), "attention_mask"), use_cache=True)
        out.past_key_values.layers[1].values[:, 1].mul_(1 + is_damaged)
        model(input_ids=torch.tensor([[20]]), past_key_values=out.past_key_values)

    trace = record(make(), program, verify=True)
    assert trace.is_verified()
    assert trace.findings() == [("reference-mismatch", 1)] * is_damaged


def scattered(model, places, rows):
    given = torch.tensor([[1, 11, *[IMAGE] * 4, 12]])
    embedded, is_place = model.get_input_embeddings()(given), (given == IMAGE) & (torch.arange(7) < 2 + places)
    return dict(inputs_embeds=embedded.masked_scatter(is_place[..., None], 0.2 * torch.randn(rows, 32)))


def as_text(model):
    return with_image(model) | {"position_ids": torch.arange(11).expand(3, 1, 11)}


@pytest.mark.parametrize(
    ("make", "inputs", "words"),
    [
        (llava, lambda model: without(with_image(model), "pixel_values"), "was given no image"),
        (llava, lambda model: scattered(model, 0, 0), "features were never written"),
        (llava, lambda model: scattered(model, 2, 2), "fewer features than placeholders"),
        (llava, lambda model: scattered(model, 4, 6), "the last 2 never reach"),
        (gemma3, lambda model: without(with_image(model), "token_type_ids"), "token_type_ids, which this step was not"),
        (qwen3_vl, as_text, "text position ids"),
    ],
)
def test_an_image_that_does_not_arrive_whole(record, make, inputs, words):
    told = first_finding(record(make(), lambda model: model(**inputs(model))))
    assert told.startswith("attachment-delivery@0")
    assert words in told


def test_an_image_that_the_prompt_has_no_place_for(record):
    model = llava()
    model.model.get_placeholder_mask = lambda ids, inputs_embeds, **_: torch.zeros_like(inputs_embeds, dtype=torch.bool)
    trace = record(model, lambda _: model.generate(PROMPT, pixel_values=torch.randn(1, 3, 4, 4), **SEEING))
    assert "The prompt has no placeholder" in first_finding(trace)


@pytest.mark.parametrize("is_other", [False, True])
def test_a_kept_cache_holds_its_own_image(record, is_other):
    def program(model):
        given, cache = with_image(model), tf.DynamicCache()
        ids = torch.cat([model.generate(**given, past_key_values=cache, **SEEING), torch.tensor([[20, 21]])], 1)
        prepare = model.prepare_inputs_for_generation
        model.prepare_inputs_for_generation = lambda *args, **kwargs: without(
            prepare(*args, **kwargs), "pixel_values", "mm_encoder_outputs"
        )
        model.generate(ids, pixel_values=given["pixel_values"] + is_other, past_key_values=cache, **SEEING)

    trace = record(llava(), program, verify=True)
    assert trace.is_verified()
    assert trace.findings() == [("input-continuity", 3), ("reference-mismatch", 3)] * is_other


@pytest.mark.parametrize(
    ("mistake", "words"), [("", None), ("again", "prefix of 3 embedding rows again"), ("hidden", "hides all 3")]
)
def test_a_prefix_of_rows(record, mistake, words):
    def program(model):
        prefix, table = 0.2 * torch.randn(1, 3, 32), model.get_input_embeddings()
        mask = torch.tensor([[mistake != "hidden"] * 3 + [1] * 10])
        cache = model(inputs_embeds=torch.cat([prefix, table(PROMPT)], 1), attention_mask=mask.long()).past_key_values
        if mistake != "hidden":
            model(
                inputs_embeds=torch.cat([prefix[:, : 3 * bool(mistake)], table(PROMPT[:, :1])], 1),
                past_key_values=cache,
            )

    trace = record(llama(), program)
    assert words in first_finding(trace) if mistake else trace.findings() == []


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"cache_implementation": "static"}])
@pytest.mark.parametrize(
    ("make", "inputs"), [(t5, sources), (whisper, lambda: {"input_features": torch.randn(2, 8, 12)})]
)
def test_an_encoder_decoder_is_verified(record, make, inputs, options, implementation):
    model = make()
    model.set_attn_implementation(implementation)
    trace = record(model, lambda _: model.generate(**inputs(), **FEW, **options), verify=True)
    assert trace.findings() == []
    assert trace.is_verified()
    (read,) = trace.steps[-1]["cross"]
    assert (read["layers"], read["mask"]["keys"]) == ([0, 1], 6)
    assert read["mask"]["runs"][-1] == [[0, 3 if make is t5 else 6]]


def decode(model, encoded, **given):
    return model(encoder_outputs=encoded, decoder_input_ids=torch.zeros(2, 1).long(), **given).past_key_values


def mask_dropped(model):
    decode(model, model.encoder(**sources()))


def other_mask(model):
    decode(model, model.encoder(**sources()), attention_mask=sources()["attention_mask"][[1, 1]])


def source_unmasked(model):
    model(sources()["input_ids"], decoder_input_ids=torch.zeros(2, 1).long())


def keys_of_another_source(model):
    cache = decode(model, model.encoder(PROMPT.repeat(2, 1)), use_cache=True)
    cache.self_attention_cache = tf.DynamicCache()
    decode(model, model.encoder(PROMPT.flip(1).repeat(2, 1)), past_key_values=cache, use_cache=True)


def keys_cut(model):
    encoded = model.encoder(PROMPT.repeat(2, 1))
    cache = decode(model, encoded, use_cache=True)
    cache.cross_attention_cache.crop(-3)
    decode(model, encoded, past_key_values=cache, use_cache=True)


@pytest.mark.parametrize(
    ("program", "step", "words"),
    [
        (mask_dropped, 0, "row 1 in layer 0 sees positions 3–5 of the source"),
        (other_mask, 0, "row 0 in layer 0 does not see positions 3–5"),
        (source_unmasked, 0, "so the encoder attended to it"),
        (keys_of_another_source, 1, "step 0 computed from another encoder output"),
        (keys_cut, 1, "has 7 keys, but the encoder produced 10"),
    ],
)
def test_cross_attention_is_judged(record, program, step, words):
    told = first_finding(record(t5(), program))
    assert told.startswith(f"cross-attention@{step}")
    assert words in told
