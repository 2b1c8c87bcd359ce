"""Llama with separate projections, half-split RoPE, fused attention and a cache that grows. It has no mistakes."""

import torch
import torch.nn.functional as F
from llama_common import CONFIG, DTYPE, generate, read_weights
from torch import nn


def rotate(x, start):
    rates = 1 / CONFIG.theta ** (torch.arange(0, CONFIG.head, 2) / CONFIG.head)
    angles = torch.arange(start, start + x.shape[2])[:, None] * rates
    angles = torch.cat([angles, angles], -1)
    first, second = x.chunk(2, -1)
    return x * angles.cos().to(x.dtype) + torch.cat([-second, first], -1) * angles.sin().to(x.dtype)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj = nn.Linear(CONFIG.width, CONFIG.heads * CONFIG.head, bias=False)
        self.k_proj, self.v_proj = (nn.Linear(CONFIG.width, CONFIG.groups * CONFIG.head, bias=False) for _ in range(2))
        self.o_proj = nn.Linear(CONFIG.heads * CONFIG.head, CONFIG.width, bias=False)

    def forward(self, x, start, cache):
        q, k, v = (
            f(x).unflatten(-1, (-1, CONFIG.head)).transpose(1, 2) for f in (self.q_proj, self.k_proj, self.v_proj)
        )
        q, k = rotate(q, start), rotate(k, start)
        if cache:
            k, v = torch.cat([cache["k"], k], 2), torch.cat([cache["v"], v], 2)
        cache.update(k=k, v=v)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=start == 0, enable_gqa=True)
        return self.o_proj(mixed.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj, self.up_proj = (nn.Linear(CONFIG.width, CONFIG.inner, bias=False) for _ in range(2))
        self.down_proj = nn.Linear(CONFIG.inner, CONFIG.width, bias=False)

    def forward(self, x):
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.self_attn, self.mlp = Attention(), MLP()
        self.input_layernorm, self.post_attention_layernorm = (nn.RMSNorm(CONFIG.width, CONFIG.eps) for _ in range(2))

    def forward(self, x, start, cache):
        x = x + self.self_attn(self.input_layernorm(x), start, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed_tokens = nn.Embedding(CONFIG.vocabulary, CONFIG.width)
        self.layers = nn.ModuleList(Layer() for _ in range(CONFIG.layers))
        self.norm = nn.RMSNorm(CONFIG.width, CONFIG.eps)
        self.lm_head = nn.Linear(CONFIG.width, CONFIG.vocabulary, bias=False)

    def forward(self, input_ids, start_pos, caches):
        x = self.embed_tokens(input_ids)
        for layer, cache in zip(self.layers, caches, strict=True):
            x = layer(x, start_pos, cache)
        return self.lm_head(self.norm(x))


model = Llama().eval()
model.load_state_dict({name.removeprefix("model."): weight for name, weight in read_weights().items()})
model.to(DTYPE)
caches = [{} for _ in model.layers]
generate(lambda ids, start: model(ids, start, caches))
