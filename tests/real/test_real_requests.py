"""Published models that take audio, an image or a chat: each verifies clean, and is caught with one mistake."""

import numpy as np
import pytest
import torch
import transformers as tf
from published import fetch, genscope

from genscope import record


@pytest.fixture
def verdict_on(tmp_path):
    def verdict_on(model, program):
        with torch.no_grad(), record(model, tmp_path / "run.gstrace", verify=True):
            program()
        return genscope("check", tmp_path / "run.gstrace")

    return verdict_on


def assert_clean(verdict):
    assert (verdict["findings"], verdict["unchecked_because"], verdict["remarks"]) == ([], {}, [])


def test_whisper(verdict_on):
    folder = fetch("openai/whisper-tiny")
    model, time = tf.WhisperForConditionalGeneration.from_pretrained(folder), np.arange(32000) / 16000
    tones = [np.sin(pitch * time * (1 + time)) for pitch in (900, 2500)]
    clips = tf.WhisperFeatureExtractor.from_pretrained(folder)(
        tones, sampling_rate=16000, return_tensors="pt"
    ).input_features
    assert_clean(verdict_on(model, lambda: model.generate(clips, max_new_tokens=8)))

    def hear_both_through_one_cache():
        start = torch.tensor([[model.config.decoder_start_token_id]])
        cache = model(clips[:1], decoder_input_ids=start).past_key_values
        cache.self_attention_cache = tf.DynamicCache()
        model(clips[1:], decoder_input_ids=start, past_key_values=cache)

    first, second = verdict_on(model, hear_both_through_one_cache)["findings"]
    assert (first["rule"], first["step"], second["rule"]) == ("cross-attention", 1, "reference-mismatch")


def test_smolvlm(verdict_on):
    folder = fetch("HuggingFaceTB/SmolVLM-256M-Instruct")
    model = tf.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    image = "<fake_token_around_image><global-img>" + "<image>" * 64 + "<fake_token_around_image>"
    text = f"<|im_start|>User:{image}What colour is this?<end_of_utterance>\nAssistant:"
    prompt = tf.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt")
    red = torch.tensor([1.0, -1, -1]).view(1, 1, 3, 1, 1).repeat(1, 1, 1, 512, 512)
    assert_clean(verdict_on(model, lambda: model.generate(**prompt, pixel_values=red, max_new_tokens=6)))
    (finding,) = verdict_on(model, lambda: model.generate(**prompt, max_new_tokens=2))["findings"]
    assert "fed 64 image placeholders" in finding["message"]


def test_a_chat_with_a_kept_cache(verdict_on):
    folder = fetch("HuggingFaceTB/SmolLM2-135M-Instruct")
    model, tokenizer = tf.AutoModelForCausalLM.from_pretrained(folder), tf.AutoTokenizer.from_pretrained(folder)

    def chat(edit):
        turns, cache = [], tf.DynamicCache()
        for question in ("What is the capital of France?", "And of Italy?"):
            turns.append({"role": "user", "content": question})
            prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
            reply = model.generate(**prompt, past_key_values=cache, max_new_tokens=8)[0, prompt.input_ids.shape[1] :]
            turns.append({"role": "assistant", "content": edit(tokenizer.decode(reply, skip_special_tokens=True))})

    assert_clean(verdict_on(model, lambda: chat(str)))
    first = verdict_on(model, lambda: chat(lambda reply: reply.replace("capital", "heart")))["findings"][0]
    assert '(" heart") and the cache has token' in first["message"]
