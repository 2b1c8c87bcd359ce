"""Right positions, and a wrong rotation or bias made from them."""

import json
import tempfile
from pathlib import Path

import torch
import transformers as tf
from case import case
from tiny.inputs import HEAD_DIM, HEADS, fixed_prompt, prompt, random_ids
from tiny.library import MILD, causal_lm, folder, greedy, mild_lm
from tiny.plain import Attention, Decoder, causal, decode, empty_past, extend, rope, seeded
from tiny.tuple_past import TupleAttention, TupleDecoder, decode_with_past
from torch import nn
from torch.nn import functional as F


@case(
    "https://github.com/unslothai/unsloth/issues/1199",
    steps=[5],
    says=r"long.?rope|long.factor|original_max_position|^(?=.*(rope|rotary|rotat|inv_freq))"
    r"(?=.*(frequenc|inv_freq|factor|scal|\bbase\b|table))(?=.*(chang|switch|stale|\bold\b|earlier|no longer))",
)
def longrope_switches_under_the_cache(wrong):
    """Past its original length Phi-3 switches to the long RoPE factors, but cached keys keep the short ones."""
    rope = dict(rope_type="longrope", rope_theta=1e4, short_factor=[1.0] * 4, long_factor=[2.0, 4.0, 8.0, 16.0])
    model = mild_lm(
        tf.Phi3ForCausalLM, max_position_embeddings=64, original_max_position_embeddings=16, rope_parameters=rope
    )
    whole = fed = random_ids(12)
    cache, seen = tf.DynamicCache(), []
    for _ in range(8):
        if not wrong and whole.shape[1] == 17:
            cache, fed = tf.DynamicCache(), whole
        seen.append(model(fed, past_key_values=cache).logits[:, -1])
        fed = seen[-1].argmax(-1, keepdim=True)
        whole = torch.cat([whole, fed], 1)
    return torch.stack(seen)


@case(
    "https://github.com/unslothai/unsloth/pull/6907",
    steps=[0],
    says=r"^(?=.*(rope|rotary|inv_freq))(?=.*(unscaled|scaling|llama3|factor|overwrit"
    r"|(not|n't) (match|what|those|follow)"
    r".*config|(differ|disagree)\w*.*config|config.*(gives|asks|implies|says|would)))",
)
def repair_drops_the_rope_scaling(wrong):
    """After loading, a repair rebuilds the RoPE frequencies from the base alone, without the config's scaling."""
    scaling = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
    path = folder()
    causal_lm(rope_parameters={"rope_type": "llama3", "rope_theta": 100.0, **scaling}).save_pretrained(path)
    model = tf.LlamaForCausalLM.from_pretrained(path)
    rotary = model.model.rotary_emb
    if wrong:
        rotary.inv_freq = model.config.rope_parameters["rope_theta"] ** -(torch.arange(0, 8, 2) / 8)
    else:
        rotary.inv_freq = type(rotary)(model.config).inv_freq
    return greedy(model, prompt(24), new=4)


@case(
    "https://github.com/meta-pytorch/gpt-fast/issues/179",
    steps=[0],
    says=r"^(?=.*(rope|rotary))(?=.*(theta|base|frequenc))(?=.*(checkpoint|config|default|trained|500,?000))",
)
def loader_keeps_the_default_rope_base(wrong):
    """A loader looks for the RoPE base under its own name, so it keeps its default and not the checkpoint's."""
    with tempfile.TemporaryDirectory() as folder:
        mild_lm(rope_parameters=dict(rope_type="default", rope_theta=5e5)).save_pretrained(folder)
        stored = json.loads(Path(folder, "config.json").read_text())["rope_parameters"]
        base = stored.get("rope_base" if wrong else "rope_theta", 1e4)
        config = tf.LlamaConfig(**MILD, rope_parameters=dict(rope_type="default", rope_theta=base))
        model = tf.LlamaForCausalLM.from_pretrained(folder, config=config)
        fed, cache, seen = random_ids(48), tf.DynamicCache(), []
        for _ in range(4):
            seen.append(model(fed, past_key_values=cache).logits[:, -1])
            fed = seen[-1].argmax(-1, keepdim=True)
    return torch.stack(seen)


@case(
    "https://github.com/RobertCsordas/moeut/pull/6",
    steps=[1],
    says=r"^(?=.*(rope|rota|position))(?=.*(quer(y|ies)[^.]*"
    r"((as|at|by|for) (0|zero)\b|offset|unrotated|not rotated|(wrong|different|another) (position|angle))"
    r"|position (0|zero)\b"
    r"|offset (of |is )?(0|zero)\b|(not|n't|never) advanc))",
)
def query_offset_taken_before_the_past(wrong):
    """The query's RoPE offset is taken before the cached keys are joined on, so new queries turn as position 0."""

    class LateRotaryAttention(Attention):
        def forward(self, x, past):
            q, new_keys, v = self.project(x)
            k, v = extend(past[self.layer_idx], new_keys, v)
            offset = (new_keys if wrong else k).shape[2] - q.shape[2]
            q, k = rope(q, offset + torch.arange(q.shape[2])), rope(k, torch.arange(k.shape[2]))
            return self.merge(F.scaled_dot_product_attention(q, k, v, attn_mask=causal(q.shape[2], k.shape[2])))

    return decode(seeded(Decoder, LateRotaryAttention), fixed_prompt(6), 4, past=empty_past())


@case(
    "https://github.com/TransformerLensOrg/TransformerLens/issues/776",
    steps=[1],
    says=r"^(?=.*(alibi|bias))(?=.*(first row|row 0\b|top|position 0\b|offset|wrong (row|position)|cached? length"
    r"|missing|\bno (alibi|position|bias)|all zero|is zero|not (added|applied)))",
)
def alibi_cut_from_its_first_row(wrong):
    """The ALiBi table is cut from its first row, so a cached step gets the bias of position 0."""

    class Alibi(TupleAttention):
        def scores(self, query, key):
            queries, keys = query.shape[2], key.shape[2]
            distance = (torch.arange(keys) - torch.arange(keys)[:, None]).clamp(max=0)
            table = 4.0 ** -torch.arange(1, HEADS + 1)[:, None, None] * distance
            return super().scores(query, key) + (table[:, :queries] if wrong else table[:, -queries:])

    return decode_with_past(TupleDecoder(Alibi, learned_positions=False), random_ids(16), 4)[0]


class RelativeKeyAttention(Attention):
    """Adds to each score the query's product with a learned vector for its distance to the key."""

    reach = 32

    def __init__(self, layer_idx, counts_past):
        super().__init__(layer_idx)
        self.counts_past = counts_past
        self.distance_embedding = nn.Embedding(2 * self.reach - 1, HEAD_DIM)

    def forward(self, x, past):
        q, k, v = self.project(x)
        k, v = extend(past[self.layer_idx], k, v)
        queries, keys = q.shape[2], k.shape[2]
        here = torch.arange(queries)[:, None]
        distance = here + keys - queries - torch.arange(keys) if self.counts_past else here - here.T
        vectors = self.distance_embedding(distance + self.reach - 1)
        scores = q @ k.transpose(2, 3) + torch.einsum("bhqd,qkd->bhqk", q, vectors)
        scores = (scores / HEAD_DIM**0.5).masked_fill(~causal(queries, keys), -torch.inf)
        return self.merge(scores.softmax(-1) @ v)


@case(
    "https://github.com/huggingface/transformers/pull/20203",
    steps=[1],
    says=r"relative.(position|key|bias|embed)|distance|position(al)?.(bias|term|embedding)"
    r"|position.*(ignor|restart|from (0|zero)|leaves? out|without the (cache|past))",
)
def relative_distances_leave_out_the_past(wrong):
    """Relative distances are taken among the tokens being fed, so a cached step is at distance 0 from every key."""
    model = seeded(Decoder, lambda index: RelativeKeyAttention(index, counts_past=not wrong))
    return decode(model, fixed_prompt(7), 5, past=empty_past())
