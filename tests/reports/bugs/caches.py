"""Caches that lose keys, or keep those that they should not."""

import io

import torch
import transformers as tf
from case import case
from tiny.inputs import HEAD_DIM, HEADS, LAYERS, best, fixed_prompt, prompt, random_ids
from tiny.library import WINDOW, causal_lm, gemma3, greedy, mild_lm
from tiny.plain import Attention, Decoder, causal, decode, extend, rope, seeded
from torch.nn import functional as F
from transformers.cache_utils import StaticSlidingWindowLayer


@case(
    "https://github.com/huggingface/trl/issues/3683",
    steps=[0, 1],
    says=r"checkpointing|train(ing)?(\(\))? mode|\.eval\(\)"
    r"|cache[^.]*(empty|never (writ|fill|updat)|not (writ|fill|updat|used)|dropped|discard|ignored"
    r"|(does not|doesn't|never) grow)|(no|without( a| any| its)?) (cache|past|history|context)",
)
def checkpointing_drops_the_cache(wrong):
    """In train mode, checkpointed layers drop the cache while generate feeds one token a step."""
    model = causal_lm()
    model.gradient_checkpointing_enable()
    model.train(wrong)
    return greedy(model, prompt(8), use_cache=True)


class CopiesItsCache(tf.LlamaForCausalLM):
    """Converts whatever past it is given to a cache of its own."""

    def forward(self, input_ids, past_key_values, **inputs):
        own = tf.DynamicCache()
        for index, layer in enumerate(past_key_values.layers):
            own.update(layer.keys, layer.values, index)
        return super().forward(input_ids, past_key_values=own, **inputs)


@case(
    "https://github.com/huggingface/transformers/pull/30108",
    steps=[0, 1],
    says=r"cache.*(empty|never (grows|updated|filled|written)|not (updated|kept|carried|passed|reused|grow)|cop(y|ied)"
    r"|discard|thrown away|dropped|lost|holds (no|0)\b)|(new|fresh|empty|different|another|without a|\bno) (kv.)?cache"
    r"|(no|without|loses?|lost) (its |the |any )?(past|context|history)",
)
def callers_cache_is_never_filled(wrong):
    """The model writes to a copy of the cache it is given, so the loop's own cache stays empty."""
    model = causal_lm(CopiesItsCache if wrong else tf.LlamaForCausalLM)
    fed, cache, seen = prompt(6), tf.DynamicCache(), []
    for _ in range(5):
        seen.append(model(fed, past_key_values=cache, use_cache=True).logits[:, -1])
        fed = seen[-1].argmax(-1, keepdim=True)
    return torch.stack(seen, 1)


@case(
    "https://github.com/NVIDIA/kvpress/pull/264",
    steps=[0, 1],
    says=r"^(?=.*(cache|keys))(?=.*(empt(y|ie)|\b(no|0|zero) (keys|tokens|slots|entries|positions)|holds (0|nothing)"
    r"|(evict|drop|remov|prun|discard|los[te])\w* (all|every)|(whole|entire) (context|prompt|past)))",
)
def compression_empties_the_cache(wrong):
    """The number of keys to keep rounds down to zero for a short context, so compression empties the cache."""
    model, cache, context = mild_lm(), tf.DynamicCache(), random_ids(1)

    def press(attention, args, kwargs, output):
        layer = kwargs["past_key_values"].layers[attention.layer_idx]
        kept = int(layer.keys.shape[2] * 0.5)
        best = (-layer.keys.norm(dim=-1)).topk(kept if wrong else max(1, kept)).indices
        best = best[..., None].expand(-1, -1, -1, HEAD_DIM)
        layer.keys, layer.values = layer.keys.gather(2, best), layer.values.gather(2, best)

    hooks = [layer.self_attn.register_forward_hook(press, with_kwargs=True) for layer in model.model.layers]
    model(context, past_key_values=cache)
    for hook in hooks:
        hook.remove()
    fed, position, seen = random_ids(3, seed=2), context.shape[1], []
    for _ in range(4):
        positions = position + torch.arange(fed.shape[1])[None]
        seen.append(model(fed, past_key_values=cache, position_ids=positions).logits[:, -1])
        position += fed.shape[1]
        fed = seen[-1].argmax(-1, keepdim=True)
    return torch.stack(seen)


@case(
    "https://github.com/huggingface/transformers/pull/38046",
    steps=[2, 3],
    says=r"overwr[io]t|same slot|last slot|(not|never|n't|without|stops?|fails? to) (being )?(roll|shift|slid|evict"
    r"|advanc)"
    r"|(keeps?|kept|holds?|sees?|attends? to)[^.]*(old(est|er)?|stale|first) (key|token|entr|position)"
    r"|(key|token|position)s?[^.]*(outside|beyond|older than)[^.]*window"
    r"|(lost|loses|drop|evict|replac|miss)[^.]*(newest|latest|recent|previous|wrong|(inside|within)[^.]*window)",
)
def full_window_never_rolls(wrong):
    """The write position is clamped before the test for a full window, so the last slot is overwritten for ever."""

    class Window(StaticSlidingWindowLayer):
        def update(self, key_states, value_states, *args, **kwargs):
            if self.cumulative_length_int == 0:
                return super().update(key_states, value_states, *args, **kwargs)
            slot = min(self.cumulative_length_int, WINDOW - 1)
            if (slot if wrong else self.cumulative_length_int) >= WINDOW:
                self.keys.copy_(self.keys.roll(-1, 2))
                self.values.copy_(self.values.roll(-1, 2))
            self.keys[:, :, slot], self.values[:, :, slot] = key_states[:, :, 0], value_states[:, :, 0]
            self.cumulative_length_int += 1
            self.cumulative_length.add_(1)
            return self.keys, self.values

    model = gemma3()
    cache = tf.StaticCache(config=model.config, max_cache_len=12)
    cache.layers[0] = Window(12, WINDOW)
    return greedy(model, prompt(3), past_key_values=cache)


@case(
    "https://github.com/ml-explore/mlx-examples/issues/977",
    steps=[1],
    says=r"(unwritten|empty|unfilled|unused|blank|zero\w*) (\w+ ){0,2}(slots?|keys|positions|entries|rows)"
    r"|(slots?|keys|entries)[^.]*((not|never) (been )?(written|filled)|(are|hold) (all )?zeros?)"
    r"|\b5 (was|is) (due|next|expected)|(expected|should be|instead of|rather than) (position )?5\b"
    r"|(offset|length|position)[^.]*(capacity|allocated|buffer size)",
)
def saved_cache_includes_spare_slots(wrong):
    """A prompt cache is saved with its unused slots, so after loading its zeros count as past tokens."""

    class KVCache:
        def __init__(self):
            self.keys = self.values = torch.zeros(1, HEADS, 0, HEAD_DIM)
            self.offset = 0

        def append(self, k, v):
            start, self.offset = self.offset, self.offset + k.shape[2]
            if self.offset > self.keys.shape[2]:
                self.keys, self.values = F.pad(self.keys, (0, 0, 0, 16)), F.pad(self.values, (0, 0, 0, 16))
            self.keys[:, :, start : self.offset], self.values[:, :, start : self.offset] = k, v
            return self.keys[:, :, : self.offset], self.values[:, :, : self.offset]

        def export(self):
            end = None if wrong else self.offset
            return self.keys[:, :, :end].clone(), self.values[:, :, :end].clone()

    class SelfAttention(Attention):
        def forward(self, x, cache):
            mine = cache[self.layer_idx]
            q, k, v = self.project(x)
            positions = mine.offset + torch.arange(x.shape[1])
            k, v = mine.append(rope(k, positions), v)
            return self.merge(F.scaled_dot_product_attention(rope(q, positions), k, v, causal(x.shape[1], k.shape[2])))

    model, cache, file = seeded(Decoder, SelfAttention), [KVCache() for _ in range(LAYERS)], io.BytesIO()
    model(fixed_prompt(8)[:, :5], cache=cache)
    torch.save([layer.export() for layer in cache], file)
    file.seek(0)
    loaded = [KVCache() for _ in range(LAYERS)]
    for layer, (keys, values) in zip(loaded, torch.load(file), strict=True):
        layer.append(keys, values)
    return decode(model, fixed_prompt(8)[:, 5:], 5, cache=loaded)


@case(
    "https://github.com/huggingface/transformers/pull/48809",
    steps=[4],
    says=r"^(?=.*(cache|keys))(?=.*(zeroe[ds]|zeros|all[- ]zero|(are|is|only|to) zero|zero (keys|slots|entries|rows)"
    r"|reset\W.*(length|still|keeps?|kept|le(ft|aves)|not (empt|shrink|drop))|still.*after.*reset))",
)
def reset_keeps_the_length(wrong):
    """reset zeroes a dynamic cache but keeps its length, so the next prompt is taken to be partly cached."""
    model = causal_lm()
    cache = tf.DynamicCache(config=model.config)
    greedy(model, prompt(3), new=4, past_key_values=cache)
    if wrong:
        for layer in cache.layers:  # what Cache.reset did to a dynamic layer
            layer.keys.zero_()
            layer.values.zero_()
    else:
        cache = tf.DynamicCache(config=model.config)
    return greedy(model, prompt(10, seed=2), new=4, past_key_values=cache)


@case(
    "https://github.com/huggingface/transformers/issues/47433",
    steps=[3],
    says=r"crop\W.*(nothing|no-op|no effect|keeps?|kept|le(ft|aves)|retain|not (empt|remov|clear))"
    r"|^(?=.*cache)(?=.*(stale|left ?over|(another|other|different|earlier|previous|old|unrelated|first) "
    r"(prompt|request|sequence|conversation|tokens|text|ids)|not a prefix|does not (start|begin|match|continue)"
    r"|(not|never) (reset|cleared|emptied|cropped)|(holds|held|filled).*\b(where|but|whereas|while)\b.*(prompt|ids)))",
)
def crop_to_zero_keeps_everything(wrong):
    """A kept cache is cropped to the prefix that two prompts share, but a crop to 0 tokens removes nothing."""
    model = causal_lm()
    cache = tf.DynamicCache(config=model.config)
    first, second = prompt(4)[:, 1:], prompt(10, seed=2)[:, 1:]  # this model's prompts have no BOS
    greedy(model, first, new=3, past_key_values=cache)
    shared = int((first == second[:, : first.shape[1]]).cumprod(1).sum())
    cache.crop(shared if wrong else shared - cache.get_seq_length())
    return greedy(model, second, new=4, past_key_values=cache)


class SharingAttention(Attention):
    """Layer 1 is meant to use layer 0's keys and values; its own projections for them are never trained."""

    def forward(self, x, cache, shared):
        q, k, v = self.project(x)
        if self.layer_idx == 1 and shared is not None:
            k, v = shared["keys_and_values"]
        else:
            past = cache[0].shape[2] if cache else 0
            k = rope(k, past + torch.arange(x.shape[1]))
            if cache is not None:
                k, v = extend(cache, k, v)
            if shared is not None:
                shared["keys_and_values"] = k, v
        queries, keys = q.shape[2], k.shape[2]
        q = rope(q, torch.arange(keys - queries, keys))
        return self.merge(F.scaled_dot_product_attention(q, k, v, attn_mask=causal(queries, keys)))


@case(
    "https://github.com/huggingface/transformers/pull/45253",
    steps=[3],
    says=r"^(?=.*(shar(e|ing)|reus|borrow|donor|(its|their) own (k|proj)|(earlier|another|other) layer's))"
    r"(?=.*(keys|\bkv\b|k/v|k_proj))"
    r"(?=.*(cache|layer))",
)
def layers_share_keys_only_through_the_cache(wrong):
    """A layer gets an earlier layer's keys through the cache, so without a cache it makes untrained ones itself."""

    class SharingDecoder(Decoder):
        def forward(self, tokens, cache=None):
            return super().forward(tokens, cache=cache, shared=None if wrong and cache is None else {})

    model, answers = seeded(SharingDecoder, SharingAttention), []
    for cache in [], None:  # the reporter tries the same prompt both ways
        text = fed = prompt(6)
        for _ in range(3):
            logits = model(fed, cache)
            answers.append(logits[:, -1])
            text = torch.cat([text, best(logits)], 1)
            fed = text if cache is None else text[:, -1:]
    return torch.stack(answers)
