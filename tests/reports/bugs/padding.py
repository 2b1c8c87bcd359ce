"""Padding that changes what a row's real tokens get."""

import math

import torch
import transformers as tf
from case import case
from tiny.inputs import HEAD_DIM, VOCAB, WIDTH, best, fixed_prompt, left_padded, random_ids, word_tokenizer
from tiny.library import SPECIAL, build, causal_lm, folder, greedy, llama4, mild_lm
from tiny.media import IMAGE, features, question, with_images
from tiny.plain import Attention, Decoder, Seq2Seq, causal, decode, empty_past, extend, rope, seeded
from tiny.tuple_past import TupleAttention, TupleDecoder
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers.masking_utils import create_causal_mask, create_chunked_causal_mask


class MambaWithoutMask(tf.MambaForCausalLM):
    def forward(self, input_ids=None, attention_mask=None, **kwargs):
        return super().forward(input_ids, **kwargs)


@case(
    "https://github.com/huggingface/transformers/issues/31540",
    steps=[0],
    says=r"^(?=.*\bpad)(?=.*(state|recurren|mamba|ssm|conv|mask))"
    r"(?=.*(ignor|drop|leak|enter|absorb|reach|\bsees?\b|depend|unmasked|without|\bnot?\b|never))",
)
def mamba_reads_left_padding(wrong):
    """Mamba takes an attention mask but does not use it, so left padding enters its state."""
    config = tf.MambaConfig(
        vocab_size=VOCAB,
        hidden_size=WIDTH,
        num_hidden_layers=2,
        state_size=8,
        initializer_range=0.3,
        **SPECIAL,
    )
    model = build(MambaWithoutMask if wrong else tf.MambaForCausalLM, config)
    return greedy(model, *left_padded(8, 3))


@case(
    "https://github.com/huggingface/transformers/issues/38690",
    steps=[0],
    says=r"(fully|wholly|entirely|completely|all)[- ]masked|masked (out )?(entirely|completely)"
    r"|(sees?|attends? to|has|have|with) (no (visible |unmasked )?(keys?|tokens?)|nothing)"
    r"|(masks?|hides?|blocks?) (out )?(every|all)|(every|all)\b[^.]*(masked|hidden)"
    r"|(row|quer)[^.]*(all|only|entirely) -inf|empty (mask )?row|\bno keys?\b",
)
def pad_rows_see_no_key(wrong):
    """The mask leaves pad queries no key at all, and their NaN softmax spreads to real tokens."""
    model = causal_lm(attn_implementation="eager")

    def additive_mask(module, args, kwargs):
        real = kwargs["attention_mask"].bool()
        keys, queries = real.shape[1], kwargs["input_ids"].shape[1]
        causal = torch.ones(keys, keys, dtype=torch.bool).tril()[-queries:]
        allowed = causal & real[:, None, None, :]
        if not wrong:
            allowed |= torch.eye(keys, dtype=torch.bool)[-queries:]
        kwargs["attention_mask"] = torch.zeros(allowed.shape).masked_fill(~allowed, -torch.inf)
        return args, kwargs

    # The installed SDPA no longer gives NaN for such rows; a plain softmax still does.
    model.model.register_forward_pre_hook(additive_mask, with_kwargs=True)
    return greedy(model, *left_padded(8, 5))


@case(
    "https://github.com/ml-explore/mlx/pull/2608",
    steps=[0],
    says=r"(fully|wholly|entirely|completely|all)[ -]masked|(sees?|attends? to) (no (keys?|slots?|tokens?)|nothing)"
    r"|(every|all( of)?( its| the)?) (keys?|scores?)[^.]*(masked|hidden|-inf)|(masks?|hides?) (out )?(every|all)"
    r"|(whole|entire) row[^.]*(masked|-inf)|no key to|row of (only |all )?-inf",
)
def padding_rows_see_no_key(wrong):
    """A left pad may see no key at all, so its softmax is NaN, which the next layer spreads to real tokens."""

    class SelfAttention(Attention):
        def forward(self, x, cache, left_padding):
            past = cache[self.layer_idx]
            q, k, v = self.project(x)
            slots = (past[0].shape[2] if past else 0) + torch.arange(x.shape[1])
            positions = (slots - left_padding[:, None]).clamp(min=0)[:, None]
            k, v = extend(past, rope(k, positions), v)
            real = torch.arange(k.shape[2]) >= left_padding[:, None]
            mask = causal(x.shape[1], k.shape[2]) & real[:, None, None]
            scores = rope(q, positions) @ k.transpose(2, 3) / math.sqrt(HEAD_DIM)
            scores = scores.masked_fill(~mask, -math.inf if wrong else torch.finfo(scores.dtype).min)
            return self.merge(scores.softmax(-1) @ v)

    tokens = torch.cat([fixed_prompt(7), F.pad(fixed_prompt(4, first=40), (3, 0))])
    cache = empty_past()
    return decode(seeded(Decoder, SelfAttention), tokens, 5, cache=cache, left_padding=torch.tensor([0, 3]))


@case(
    "https://github.com/allenai/OLMo/issues/322",
    steps=[0],
    says=r"(fully|wholly|entirely|completely|all).masked|(sees?|attends? to) (no (key|slot|token|position)|nothing)"
    r"|(every|all)( of)?( its| the| their)? (keys?|scores?|slots?)[^.]*(mask|hidden|-inf)"
    r"|(masks?|hides?) (out )?(every|all)|all.-inf|(whole|entire) row[^.]*(mask|-inf)"
    r"|^(?=.*\bnan)(?=.*\bpad)(?=.*(softmax|-inf|mask))",
)
def pad_queries_see_no_key(wrong):
    """A left pad's query has every key masked with -inf, so its softmax is NaN, which spreads to the real tokens."""

    class Padded(TupleAttention):
        def visible(self, queries, keys, attention_mask):
            visible = causal(queries, keys) & attention_mask.bool()[:, None, None]
            return visible if wrong else visible | causal(queries, keys).triu(keys - queries)

    model, fed = TupleDecoder(Padded), random_ids(7, rows=2)
    fed[1, :3] = 0
    mask, past, tokens = (fed != 0).long(), None, []
    for _ in range(4):
        logits, past = model(fed, past, mask)
        fed = torch.multinomial(logits[:, -1].softmax(-1), 1)
        mask = torch.cat([mask, torch.ones_like(fed)], 1)
        tokens.append(fed)
    return torch.cat(tokens, 1)


@case(
    "https://github.com/facebookresearch/fairseq/issues/427",
    steps=[0],
    says=r"^(?=.*([^-]\bpad))(?=.*(conv|encoder|source))"
    r"(?=.*(leak|\bnot\b|n't|never|without|unmasked|reach|mix|depend|chang|affect|\bsees?\b|reads?\b))",
)
def convolutions_read_source_padding(wrong):
    """The encoder does not zero padding before each convolution, so a short source's encoding depends on its batch."""
    pad, bos = 1, 2

    class ConvEncoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed_tokens = nn.Embedding(VOCAB, WIDTH, padding_idx=pad)
            self.fc1 = nn.Linear(WIDTH, WIDTH)
            self.convolutions = nn.ModuleList(nn.Conv1d(WIDTH, 2 * WIDTH, 5, padding=2) for _ in range(3))
            for conv in self.convolutions:
                conv.weight.data.mul_(4)

        def forward(self, src_tokens, src_mask):
            x = self.fc1(self.embed_tokens(src_tokens)).transpose(1, 2)
            for conv in self.convolutions:
                if not wrong:
                    x = x * src_mask[:, None]
                x = (x + F.glu(conv(x), 1)) * math.sqrt(0.5)
            return x.transpose(1, 2)

    model = seeded(Seq2Seq, ConvEncoder)
    source = torch.cat([fixed_prompt(9), F.pad(fixed_prompt(4, first=40), (0, 5), value=pad)])
    encoder_out, tokens, seen = model.encoder(source, source != pad), torch.full((2, 1), bos), []
    for _ in range(5):
        logits = model.decoder(tokens, encoder_out=encoder_out, encoder_mask=source != pad)
        seen.append(logits[:, -1])
        tokens = torch.cat([tokens, best(logits)], 1)
    return torch.stack(seen, 1)


@case(
    "https://github.com/huggingface/transformers/issues/28184",
    steps=[1],
    says=r"^(?=.*mask)(?=.*(unmask|expos|reveal|visible|misalign|no longer|chang|disagree|attend|\bsee[sn]?\b|\bnow\b))"
    r"(?=.*(\bpad|prefill|earlier|before|step 0|merged))",
)
def llava_decodes_with_the_text_mask(wrong):
    """Decoding extends the text's mask with ones, and not the mask of the merged images, so cached padding is seen."""
    model = mild_lm()
    rows = [question(7)[0], question(5)[0]]
    rows[0][3] = IMAGE
    merged = [with_images(model, row, features(2)) for row in rows]

    def left_padded(tensors):
        return pad_sequence(tensors, batch_first=True, padding_side="left")

    text_mask = left_padded([torch.ones_like(row) for row in rows])
    mask = left_padded([torch.ones(len(row), dtype=torch.long) for row in merged])
    out = model(inputs_embeds=left_padded(merged), attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0))
    seen = [out.logits[:, -1]]
    for _ in range(3):
        known = text_mask if wrong else mask
        missing = out.past_key_values.get_seq_length() + 1 - known.shape[1]
        mask = torch.cat([known, known.new_ones(2, missing)], 1)
        out = model(
            seen[-1].argmax(-1, keepdim=True),
            attention_mask=mask,
            position_ids=mask.sum(1, keepdim=True) - 1,
            past_key_values=out.past_key_values,
        )
        seen.append(out.logits[:, -1])
    return torch.stack(seen)


@case(
    "https://github.com/huggingface/transformers/pull/40324",
    steps=[0],
    says=r"^(?=.*pad)(?=.*(chunk|block boundar|window"
    r"|mask[^.]*(shift|offset|counts?|hides[^.]*real|depends on|(different|other|fewer) (keys|tokens))))",
)
def attention_chunks_count_left_padding(wrong):
    """Llama 4's chunks are counted from the padded start, so a short row's chunk boundaries fall on other tokens."""

    def make_masks(decoder, args, inputs):
        padding, cache = inputs["attention_mask"], inputs["past_key_values"]
        shape = torch.empty(*inputs["input_ids"].shape, WIDTH)
        shared = {"config": decoder.config, "inputs_embeds": shape, "past_key_values": cache}
        full = create_causal_mask(attention_mask=padding, **shared)
        chunked = create_chunked_causal_mask(attention_mask=None if wrong else padding, **shared)
        chunked = torch.minimum(chunked, full[..., -chunked.shape[-1] :])
        return args, inputs | {"attention_mask": {"full_attention": full, "chunked_attention": chunked}}

    model = llama4()
    model.model.register_forward_pre_hook(make_masks, with_kwargs=True)
    return greedy(model, *left_padded(9, 6))


@case(
    "https://github.com/unslothai/unsloth/issues/3283",
    steps=[3],
    says=r"padding_side|padding side|right[- ]padd|pad[^.]* (on|to|at) the (right|left|end)|left[- ]pad"
    r"|(trailing|ends (in|with)( a)?) pad",
)
def generate_flips_the_padding_side(wrong):
    """A wrapper restores training settings after generate, so the tokenizer pads the next batch on the right."""
    path = folder()
    word_tokenizer(pad_token="<pad>", eos_token=None).save_pretrained(path)
    causal_lm(eos_token_id=None).save_pretrained(path)
    model = tf.AutoModelForCausalLM.from_pretrained(path)
    tokenizer = tf.AutoTokenizer.from_pretrained(path, padding_side="left")

    def fast_generate(batch):
        side = tokenizer.padding_side
        logits = greedy(model, batch["input_ids"], batch["attention_mask"], new=3)
        tokenizer.padding_side = "right" if wrong else side
        return logits

    batches = [["<s> w20 w31 w47 w12", "<s> w55 w68"], ["<s> w74 w19", "<s> w42 w83 w26 w90 w37"]]
    return torch.cat([fast_generate(tokenizer(texts, padding=True, return_tensors="pt")) for texts in batches])
