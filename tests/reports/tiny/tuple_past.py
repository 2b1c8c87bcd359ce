"""A decoder in plain torch that takes its past and returns it, as transformers once did."""

import torch
from torch import nn

from tiny.inputs import HEAD_DIM, VOCAB, WIDTH
from tiny.plain import causal, split_heads


class TupleAttention(nn.Module):
    """Self-attention whose past is a (keys, values) pair, each [batch, heads, time, head]."""

    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, hidden, past, attention_mask):
        query, key, value = map(split_heads, self.qkv(hidden).chunk(3, -1))
        if past is not None:
            key, value = torch.cat([past[0], key], 2), torch.cat([past[1], value], 2)
        scores = self.scores(query, key)
        visible = self.visible(query.shape[2], key.shape[2], attention_mask)
        context = self.mix(scores.masked_fill(~visible, -torch.inf).softmax(-1), query, value)
        return self.out(context.transpose(1, 2).flatten(2)), (key, value)

    def scores(self, query, key):
        return query @ key.mT / HEAD_DIM**0.5

    def visible(self, queries, keys, attention_mask):
        return causal(queries, keys)

    def mix(self, weights, query, value):
        return weights @ value


class TupleBlock(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.attention = attention()
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH))

    def forward(self, hidden, past, attention_mask):
        attended, present = self.attention(self.attention_norm(hidden), past, attention_mask)
        hidden = hidden + attended
        return hidden + self.mlp(self.mlp_norm(hidden)), present


class TupleDecoder(nn.Module):
    """A decoder in plain torch. It gives its logits and a past for each layer."""

    def __init__(self, attention=TupleAttention, learned_positions=True):
        super().__init__()
        torch.manual_seed(0)
        self.tokens = nn.Embedding(VOCAB, WIDTH)
        self.positions = nn.Embedding(64, WIDTH) if learned_positions else None
        self.layers = nn.ModuleList(TupleBlock(attention) for _ in range(2))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCAB, bias=False)
        for weight in self.parameters():
            if weight.ndim == 2:
                nn.init.normal_(weight, std=0.2)
        self.eval()

    def forward(self, input_ids, past_key_values=None, attention_mask=None):
        new = input_ids.shape[1]
        if attention_mask is None:
            positions = torch.arange(new) + (past_key_values[0][0].shape[-2] if past_key_values else 0)
        else:
            positions = (attention_mask.cumsum(1) - 1).clamp(min=0)[:, -new:]
        hidden, presents = self.tokens(input_ids), []
        if self.positions is not None:
            hidden = hidden + self.positions(positions)
        for layer, past in zip(self.layers, past_key_values or [None, None], strict=True):
            hidden, present = layer(hidden, past, attention_mask)
            presents.append(present)
        return self.head(self.norm(hidden)), tuple(presents)


def decode_with_past(decoder, fed, steps, past=None):
    """Each step's last logits, and the past at the end."""
    seen = []
    for _ in range(steps):
        logits, past = decoder(fed, past)
        seen.append(logits[:, -1])
        fed = seen[-1].argmax(-1, keepdim=True)
    return torch.stack(seen, 1), past
