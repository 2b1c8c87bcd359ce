"""Caches whose size, layout or type does not suit the step."""

import torch
import transformers as tf
from case import case
from tiny.inputs import HEAD_DIM, HEADS, VIRTUAL_TOKENS, WIDTH, best, fixed_prompt, prompt, random_ids
from tiny.library import causal_lm, gemma3, gpt2, greedy
from tiny.plain import Attention, Decoder, causal, rope, seeded, split_heads
from tiny.tuple_past import TupleDecoder, decode_with_past
from torch import nn
from torch.nn import functional as F


@case(
    "https://github.com/huggingface/transformers/issues/11033",
    # Step 5 is the first past the table, but the request is too long from the start.
    steps=[0, 5],
    says=r"n_positions|max_position|context (window|length|limit)"
    r"|position[^.]*(beyond|past|exceed|outside|limit|table|only \d+)"
    r"|(beyond|past|exceed\w*|longer than|more than)\b[^.]*position",
)
def generation_outruns_the_positions(wrong):
    """The prompt and the new tokens together are longer than GPT-2's table of positions."""
    model = gpt2(positions=16)
    return greedy(model, prompt(12), new=10 if wrong else 4)


@case(
    "https://github.com/dropbox/hqq/issues/103",
    steps=[4],
    says=r"max_cache_len|cache[^.]*(too (small|short)|\bfull\b|capacity|overflow|room"
    r"|not fit|only \d+|\d+ slots)"
    r"|(beyond|past|exceed\w*|longer than|more than|outgrow\w*|overflow\w*|not fit)\b"
    r"[^.]*(cache|slots)",
)
def static_cache_sized_for_a_short_prompt(wrong):
    """The static cache is sized once from the new tokens alone, and a long prompt does not fit."""
    model = causal_lm()
    new, prompts = 4, [prompt(4), prompt(20, seed=2)]
    room = 2 * new if wrong else new + max(ids.shape[1] for ids in prompts)
    cache = tf.StaticCache(config=model.config, max_cache_len=room)
    logits = []
    for ids in prompts:
        cache.reset()
        logits.append(greedy(model, ids, new=new, past_key_values=cache))
    return torch.cat(logits)


@case(
    "https://github.com/huggingface/transformers/issues/37269",
    steps=[0, 1],
    says=r"^(?=.*cache)(?=.*(too (small|short)|\bfull\b|no (room|space|free|spare|slot)|capacity|max_cache_len"
    r"|overflow|(not|n't) fit"
    r"|(past|beyond|exceeds?|outgr\w+) (the|its)|sized? (for|to|from|by)|only (has |holds )?\d+"
    r"|(has|holds|of|for) \d+ (slot|position|token)))",
)
def default_cache_fits_only_the_prompt(wrong):
    """Given no cache, the model makes a fixed one of the prompt's length, so a hand loop has no slot to go on in."""

    class Gemma(tf.Gemma3ForCausalLM):
        def forward(self, input_ids, past_key_values=None, **inputs):
            if past_key_values is None:
                past_key_values = tf.StaticCache(config=self.config, max_cache_len=input_ids.shape[1])
            return super().forward(input_ids, past_key_values=past_key_values, **inputs)

    model, ids, seen = gemma3(Gemma, window=16), prompt(6), []
    cache = None if wrong else tf.StaticCache(config=model.config, max_cache_len=12)
    for _ in range(4):
        out = model(ids, past_key_values=cache, use_cache=True)
        seen.append(out.logits[:, -1])
        ids, cache = out.logits[:, -1:].argmax(-1), out.past_key_values
    return torch.stack(seen, 1)


class StaticAttention(Attention):
    def set_kv_cache(self, length, dtype):
        self.register_buffer("k_cache", torch.zeros(1, HEADS, length, HEAD_DIM, dtype=dtype), persistent=False)
        self.register_buffer("v_cache", torch.zeros(1, HEADS, length, HEAD_DIM, dtype=dtype), persistent=False)

    def forward(self, x, input_pos):
        q, k, v = self.project(x)
        self.k_cache[:, :, input_pos], self.v_cache[:, :, input_pos] = rope(k, input_pos), v
        mask = torch.arange(self.k_cache.shape[2]) <= input_pos[:, None]
        return self.merge(F.scaled_dot_product_attention(rope(q, input_pos), self.k_cache, self.v_cache, mask))


def static_generate(model, tokens, count):
    input_pos, seen = torch.arange(tokens.shape[1]), []
    for _ in range(count):
        logits = model(tokens, input_pos=input_pos)
        seen.append(logits[:, -1])
        tokens, input_pos = best(logits), input_pos[-1:] + 1
    return torch.stack(seen, 1)


@case(
    "https://github.com/Lightning-AI/litgpt/pull/1678",
    steps=[7],
    says=r"^(?=.*cache)(?=.*(too (small|short)|\bfull\b|capacity|no room|overflow|outgr[eo]w|(past"
    r"|beyond) (the|its) (end|last)"
    r"|(only|has|holds|of) 8 (slots|positions|tokens)|(not|never) (been )?(resized|grown|expanded"
    r"|enlarged)|(sized|allocated) for))",
)
def cache_sized_for_first_request(wrong):
    """The static cache is sized for the first request and not enlarged for a longer one, which runs past its end."""
    model, capacity, replies = seeded(Decoder, StaticAttention), 0, []
    for tokens, count in [(fixed_prompt(4), 4), (fixed_prompt(6, first=40), 6)]:
        needed = tokens.shape[1] + count
        if not capacity or (needed > capacity and not wrong):
            capacity = needed
        for layer in model.layers:
            layer.mixer.set_kv_cache(capacity, torch.float32)
        replies.append(static_generate(model, tokens, count))
    return torch.cat(replies, 1)


@case(
    "https://github.com/meta-pytorch/torchtune/pull/1371",
    steps=[0],
    says=r"^(?=.*(\bcache\b[^-]|quantiz|[kv]_proj|Int8Linear))(?=.*(float32|fp32))(?=.*(bfloat16|bf16))"
    r"|cache[^.]*(another|different|other|wrong) (dtype|precision)",
)
def quantized_keys_in_bfloat16_cache(wrong):
    """Quantized projections give float32 keys and values, but the cache was allocated in the model's bfloat16."""

    class Int8Linear(nn.Module):
        def __init__(self, linear):
            super().__init__()
            scales = linear.weight.float().abs().amax(1, keepdim=True) / 127
            self.register_buffer("scales", scales)
            self.register_buffer("weight", (linear.weight / scales).round().to(torch.int8))

        def forward(self, x):
            out = F.linear(x.float(), self.weight * self.scales)
            return out if wrong else out.to(x.dtype)

    model = seeded(Decoder, StaticAttention).bfloat16()
    for layer in model.layers:
        for name in ("q_proj", "k_proj", "v_proj", "o_proj"):
            setattr(layer.mixer, name, Int8Linear(getattr(layer.mixer, name)))
        layer.mixer.set_kv_cache(16, torch.bfloat16)
    return static_generate(model, fixed_prompt(5), 5).float()


@case(
    "https://github.com/huggingface/peft/pull/1901",
    steps=[0],
    says=r"grouped.query|\bgqa\b|num_key_value_heads|(cache|prefix|past).*\bheads\b|\bheads\b.*(cache|prefix|past)",
)
def prefix_has_a_key_for_each_query_head(wrong):
    """Prefix tuning makes keys and values for every query head, but the model has fewer key heads."""
    model, cache = causal_lm(), tf.DynamicCache()
    config = model.config
    heads = config.num_attention_heads if wrong else config.num_key_value_heads
    for index in range(config.num_hidden_layers):
        cache.update(*torch.randn(2, 1, heads, VIRTUAL_TOKENS, config.head_dim), index)
    fed, seen = prompt(6), []
    for _ in range(4):
        mask = torch.ones(1, cache.get_seq_length() + fed.shape[1], dtype=torch.long)
        seen.append(model(fed, attention_mask=mask, past_key_values=cache).logits[:, -1])
        fed = seen[-1].argmax(-1, keepdim=True)
    return torch.stack(seen, 1)


class MultiQuery(nn.Module):
    """Attention with one key head, whose past is a single tensor, [batch, time, key and value]."""

    def __init__(self):
        super().__init__()
        self.query, self.key_value = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 2 * HEAD_DIM)
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, hidden, past, attention_mask):
        present = self.key_value(hidden)
        if past is not None:
            present = torch.cat([past, present], 1)
        key, value = present[:, None].chunk(2, -1)
        scores = split_heads(self.query(hidden)) @ key.mT / HEAD_DIM**0.5
        weights = scores.masked_fill(~causal(*scores.shape[2:]), -torch.inf).softmax(-1)
        return self.out((weights @ value).transpose(1, 2).flatten(2)), present


@case(
    "https://github.com/guidance-ai/guidance/issues/103",
    steps=[3, 4],
    says=r"^(?=.*(cache|past))(?=.*(layout|format|fused|multi.query|(one|single) tensor|not a (pair|tuple)"
    r"|(3|three).(d\b|dim|ax)))",
)
def session_misreads_a_fused_cache(wrong):
    """A session measures its kept cache as (key, value) pairs, but a multi-query model keeps one fused tensor."""
    model, whole, past, cached = TupleDecoder(MultiQuery), random_ids(0), None, 0
    for turn in (random_ids(6), random_ids(3, seed=2)):
        whole = torch.cat([whole, turn], 1)
        logits, past = decode_with_past(model, whole[:, cached:], 4, past)
        whole = torch.cat([whole, logits.argmax(-1)], 1)
        cached = past[0][0].shape[2] if wrong else past[0].shape[1]
    return whole
