"""Caches and masks whose mistakes are named by what they hold: drafts, images, pages and values."""

import pytest
import torch
import torch.nn.functional as F
import transformers as tf
from composite import IMAGE, TEXT, built, gemma3
from torch import nn
from witnessed import HEAD, HEADS, IDS, MLP, VOCABULARY, WIDTH, assert_clean, first_of, new_llama


def test_rejected_drafts_stay_in_a_recurrent_state(watch):
    linear = dict(linear_num_key_heads=2, linear_num_value_heads=2, linear_key_head_dim=8, linear_value_head_dim=8)
    config = tf.Qwen3_5TextConfig(**TEXT, **linear, head_dim=32, layer_types=["linear_attention", "full_attention"])

    def program():
        model, cache = built(tf.Qwen3_5ForCausalLM, config), tf.DynamicCache(config=config)
        model(IDS, past_key_values=cache)
        cache.activate_past_recording()
        model(IDS[:, :4], past_key_values=cache)
        cache.crop(-3)
        model(IDS[:, 5:7], past_key_values=cache)

    assert first_of(watch(program, None), "state-continuity", "error", "3 positions cropped")["step"] == 2


@pytest.mark.parametrize("joins_images", [False, True])
def test_a_mask_over_two_images(watch, joins_images):
    def program():
        model = gemma3()
        count = model.config.mm_tokens_per_image
        ids = torch.tensor([[1, *[IMAGE] * count, 7, 8, *[IMAGE] * count, 9]])
        image = (ids[0] == IMAGE) * (1 if joins_images else 1 + (torch.arange(ids.shape[1]) > count))
        places = torch.arange(ids.shape[1])
        seen = (places[:, None] >= places) | ((image[:, None] == image) & (image > 0))
        near = places[:, None] - places < model.config.text_config.sliding_window
        masks = dict(full_attention=seen[None, None], sliding_attention=(seen & near)[None, None])
        size = model.config.vision_config.image_size
        model(ids, torch.randn(2, 3, size, size), masks, token_type_ids=(ids == IMAGE).long())

    if joins_images:
        first_of(watch(program, False), "mask-causality", "error", "later image")
    else:
        assert_clean(watch(program, False))


def test_values_that_are_replaced_by_their_keys(watch, monkeypatch):
    def reorder(layer, beams):
        layer.keys, layer.values = layer.keys[beams], layer.keys[beams]

    monkeypatch.setattr(tf.cache_utils.DynamicLayer, "reorder_cache", reorder)
    verdict = watch(lambda: new_llama().generate(IDS, num_beams=2, max_new_tokens=3))
    first_of(verdict, "reference-mismatch", "error", "replaced by their keys")


class Paged(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.pool = torch.zeros(2, 32, HEADS, HEAD)

    def forward(self, x, written, read):
        q, *new = self.qkv(x[0]).view(-1, 3, HEADS, HEAD).unbind(1)
        self.pool[:, written] = torch.stack(new)
        seen = torch.ones(len(q), len(read), dtype=torch.bool).tril(len(read) - len(q))
        mixed = F.scaled_dot_product_attention(q.transpose(0, 1), *self.pool[:, read].transpose(1, 2), seen)
        return self.out(mixed.transpose(0, 1).flatten(1))[None]


class PagedLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.mlp = Paged(), MLP()

    def forward(self, x, written, read):
        x = x + self.attention(x, written, read)
        return x + self.mlp(x)


class PagedModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(32, WIDTH)
        self.layers, self.head = nn.ModuleList(PagedLayer() for _ in range(2)), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, input_ids, positions, written, read):
        x = self.wte(input_ids) + self.wpe(positions)
        for layer in self.layers:
            x = layer(x, written, read)
        return self.head(x)


@pytest.mark.parametrize("uses_table", [False, True])
def test_a_prefix_hit_must_read_through_its_block_table(watch, uses_table):
    def program():
        model, first, second = PagedModel().eval(), torch.arange(11), torch.tensor([*range(8), 16, 17, 18])
        model(IDS[:, :11], first[None], first, first)
        model(IDS[:, :3], first[None, 8:], second[8:], second if uses_table else first)

    if uses_table:
        assert_clean(watch(program, False))
    else:
        first_of(watch(program, False), "position-continuity", "error", "block table")
