"""Masks that show a query its future, or hide its past."""

import math

import torch
import transformers as tf
from case import case
from tiny.inputs import HEAD_DIM, VOCAB, WIDTH, best, fixed_prompt, prompt
from tiny.library import TEXT, WINDOW, build, causal_lm, greedy, llama4
from tiny.media import IMAGE, PATCHES, describe_image
from tiny.plain import Attention, Decoder, causal, decode, empty_past, rotate_and_cache, seeded
from torch.nn import functional as F
from transformers.cache_utils import DynamicSlidingWindowLayer

SEES_AHEAD = (
    r"(not|n't|non)[- ]?causal|bidirectional|both ways"
    r"|(no|without|missing|lacks?|drop\w*|skip\w*|los\w+)\b[^.]*causal"
    r"|causal[^.]*(missing|absent|dropped|skipped|lost|not applied)"
    r"|(sees?|attends?|looks?|depends?|leaks?)\b[^.]*(future|later|ahead|after it)"
    r"|eager[^.]*(no mask|without (a|any) mask|mask[^.]*(None|left to|skipped))"
)


@case("https://github.com/huggingface/transformers/pull/30652", steps=[0], says=SEES_AHEAD)
def eager_fallback_has_no_mask(wrong):
    """Asking for attention weights falls back to eager, but the mask was left to SDPA's flag."""
    model = causal_lm(attn_implementation="eager")

    def leave_causality_to_sdpa(module, args, kwargs):
        return args, kwargs | {"attention_mask": None}

    if wrong:
        for layer in model.model.layers:
            layer.self_attn.register_forward_pre_hook(leave_causality_to_sdpa, with_kwargs=True)
    return greedy(model, prompt(8), output_attentions=True)


@case("https://github.com/huggingface/transformers/issues/48748", steps=[0], says=SEES_AHEAD)
def doge_sees_ahead_under_sdpa(wrong):
    """Doge's dynamic mask turns SDPA's causal flag off without holding a causal mask itself."""
    return greedy(causal_lm(tf.DogeForCausalLM, attn_implementation="sdpa" if wrong else "eager"), prompt(8))


@case(
    "https://github.com/Mikyx-1/TinyLLM/issues/17",
    steps=[0],
    says=r"(sees?|attends? to|depends? on|looks? at|leaks?)[^.]*(future|later (tokens|positions"
    r"|keys|slots|ones)|what follows)"
    r"|(\bno|\bnot|non|without( a| the)?|missing|skip\w*( the)?)[ -]causal|causal mask[^.]*(missing"
    r"|skipped|not applied)"
    r"|bidirectional",
)
def prefill_with_cache_is_not_causal(wrong):
    """The causal mask is applied only when there is no cache, so at prefill the prompt's tokens see later ones."""

    class SelfAttention(Attention):
        def forward(self, x, caches=None):
            past = [] if caches is None else caches[self.layer_idx]
            q, k, v = rotate_and_cache(*self.project(x), past)
            scores = q @ k.transpose(2, 3) / math.sqrt(HEAD_DIM)
            if (caches is None) if wrong else (x.shape[1] > 1):
                scores = scores.masked_fill(~causal(*scores.shape[2:]), -math.inf)
            return self.merge(scores.softmax(-1) @ v)

    return decode(seeded(Decoder, SelfAttention), fixed_prompt(6), 5, caches=empty_past())


@case(
    "https://github.com/QwenLM/Qwen/issues/979",
    steps=[1],
    says=r"(not|non|n't|no|without( a| any)?|missing|lacks( a)?)[- ]?causal|bidirection|both ways"
    r"|(no|without( a)?) mask|unmasked"
    r"|(sees?|attends?|looks?|reads?|depends? on)[^.]*(ahead|future|later)|causal[_ ]mask[^.]*"
    r"(none|missing|skipped|dropped)",
)
def several_tokens_after_a_cache_go_unmasked(wrong):
    """The causal mask is built only for as many queries as keys, so tokens fed after a cache see later ones."""

    class QwenAttention(Attention):
        def forward(self, x, past):
            q, k, v = rotate_and_cache(*self.project(x), past[self.layer_idx])
            masked = q.shape[2] == k.shape[2] if wrong else q.shape[2] > 1
            return self.merge(
                F.scaled_dot_product_attention(q, k, v, attn_mask=causal(q.shape[2], k.shape[2]) if masked else None)
            )

    model, past = seeded(Decoder, QwenAttention), empty_past()
    first = best(model(fixed_prompt(6), past=past))
    return model(torch.cat([first, fixed_prompt(4, first=31)], 1), past=past)


@case(
    "https://github.com/huggingface/transformers/pull/40917",
    steps=[0],
    says=r"token_type_ids|bidirection|both ways|(not|non|n't)[- ]?causal|(sees?|attends?|looks?|reads?)[^.]*"
    r"(ahead|future|later|draft|after it)"
    r"|(draft|candidate)[^.]*prefix",
)
def drafts_join_the_bidirectional_prefix(wrong):
    """PaliGemma takes all of its first call for the two-way prefix, so the prompt sees the draft tokens after it."""
    ids = torch.tensor([[*[IMAGE] * 4, 1, 17, 40, 8, 61, 17, 40]])

    def mark_the_prefix(model, args, inputs):
        types = torch.zeros_like(inputs["input_ids"])
        if not wrong:
            types[:, ids.shape[1] :] = 1
        first = inputs["past_key_values"].get_seq_length() == 0
        return args, inputs | {"token_type_ids": types if first else None}

    vision = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = tf.PaliGemmaConfig(
        text_config=TEXT | {"model_type": "gemma", "head_dim": 8},
        vision_config=vision | {"image_size": 4, "patch_size": 2, "vision_use_head": False},
        image_token_index=IMAGE,
        vocab_size=VOCAB,
        hidden_size=WIDTH,
        projection_dim=WIDTH,
    )
    model = build(tf.PaliGemmaForConditionalGeneration, config)
    model.register_forward_pre_hook(mark_the_prefix, with_kwargs=True)
    return greedy(model, ids, pixel_values=torch.randn(1, 3, 4, 4), prompt_lookup_num_tokens=3)


@case(
    "https://github.com/fla-org/flash-linear-attention/issues/417",
    steps=[1],
    says=r"(only|just) (the |its )?(first|oldest|earliest|key 0|one key|\d+ of)"
    r"|(first|oldest) (key|block)s? (only|alone)|top[- ]left|upper[- ]left"
    r"|quer(y|ies)[^.]*(position|index|row) (0|zero)|(same|equal) length|lengths? differ"
    r"|(mask|block)[^.]*(offset|misalign|hides|cached keys|ignores the (cache|past))"
    r"|(not|n't|cannot|never) (see|read|attend)[^.]*(key|cache|itself|past)",
)
def sparse_blocks_assume_equal_lengths(wrong):
    """Sparse attention numbers its queries from 0 as if there were as many as keys, so decoding sees only key 0."""

    class SparseAttention(Attention):
        def forward(self, x, past):
            q, k, v = rotate_and_cache(*self.project(x), past[self.layer_idx])
            keys = torch.arange(k.shape[2])
            queries = (torch.arange(q.shape[2]) if wrong else keys[-q.shape[2] :])[:, None]
            chosen = (keys // 2 == 0) | (keys // 2 >= queries // 2 - 1)  # the first block and the last two
            return self.merge(F.scaled_dot_product_attention(q, k, v, attn_mask=chosen & (keys <= queries)))

    return decode(seeded(Decoder, SparseAttention), fixed_prompt(9), 4, past=empty_past())


@case(
    "https://github.com/huggingface/transformers/pull/37414",
    steps=[1],
    says=r"^(?=.*(mask|chunk))(?=.*(offset|off[- ]by[- ]one|shifted|misalign"
    r"|one (position|column|slot|key) (too|early|late|short)"
    r"|(hid(es|den)|blocks?|masks out|masked out|cannot see|does not see|miss(es|ing)|leaves out|excludes?)[^.]*"
    r"(key|token|position)"
    r"|(key|token|position)[^.]*(hidden|masked out|not seen)|(too few|fewer) keys))",
)
def chunk_mask_offset_is_one_short(wrong):
    """The chunked mask's key offset is one too low once the cache is full, which hides each chunk's first key."""

    class Chunk(DynamicSlidingWindowLayer):
        def get_mask_sizes(self, query_length):
            length, offset = super().get_mask_sizes(query_length)
            return length, max(offset - 1, 0) if wrong else offset

    model = llama4()
    cache = tf.DynamicCache(config=model.config)
    cache.layers[0] = Chunk(WINDOW)
    return greedy(model, prompt(5), new=4, past_key_values=cache)


@case(
    "https://github.com/huggingface/transformers/pull/28032",
    steps=[1],
    says=r"mask.*(hides?|hidden|drops?|blocks?|exclud|masks? out|zero|\b0\b|hole)"
    r".*(real|cached|earlier|prompt|image|key|token)"
    r"|(real|cached|earlier|prompt|image).*(masked|hidden from|(taken|mistaken|treated) (for|as) pad)"
    r"|(cannot|can't|does not|no longer) (see|attend)",
)
def zero_in_a_key_taken_for_padding(wrong):
    """LLaVA finds padding by a zero in one channel of the cached keys, so a real token with such a zero is masked."""
    model = causal_lm()

    def underflow(module, args, keys):
        # A chance zero, as half precision gives in long prompts. RoPE mixes channels 0 and 4.
        if keys.shape[1] > 1:
            keys[:, PATCHES + 2, [0, 4]] = 0

    def decode_mask(keys):
        real = keys[:, 0, :, 0] != 0 if wrong else keys.ne(0).any(-1).any(1)
        return F.pad(real.long(), (0, 1), value=1)

    model.model.layers[0].self_attn.k_proj.register_forward_hook(underflow)
    return describe_image(model, decode_mask)
