"""Pieces of the programs that the tests record."""

import torch

PROMPT = torch.tensor([[5, 17, 42, 8, 23, 61, 9, 17, 42, 8]])
NEW = dict(max_new_tokens=4, min_new_tokens=4, do_sample=False)


def generate(model, **options):
    return model.generate(PROMPT, **NEW | options)


def padded_batch():
    ids = torch.cat([PROMPT, PROMPT.flip(1)])
    ids[1, :4] = 0
    return dict(input_ids=ids, attention_mask=(ids != 0).long())


def cache_name(model):
    return "cache_params" if model.config.model_type.startswith("mamba") else "past_key_values"


def prefill(model, ids=PROMPT):
    return getattr(model(ids, use_cache=True), cache_name(model))


def feed(model, cache, *ids):
    return model(torch.tensor(ids).reshape(len(ids), -1), use_cache=True, **{cache_name(model): cache}).logits


def loop(model, decode_inputs=lambda ids: dict(input_ids=ids[:, -1:])):
    ids, out = PROMPT, model(PROMPT, use_cache=True)
    for _ in range(3):
        ids = torch.cat([ids, out.logits[:, -1:].argmax(-1)], 1)
        out = model(**{cache_name(model): getattr(out, cache_name(model))} | decode_inputs(ids), use_cache=True)
    return out.logits
