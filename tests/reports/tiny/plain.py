"""The parts of decoders in plain torch, whose layers keep their own caches."""

import torch
from torch import nn
from torch.nn import functional as F

from tiny.inputs import HEAD_DIM, HEADS, LAYERS, VOCAB, WIDTH, best


def seeded(model_class, *args):
    torch.manual_seed(0)
    model = model_class(*args)
    for module in model.modules():
        if isinstance(module, nn.Linear):
            module.weight.data.mul_(2.5)  # so that context matters as much as in a trained model
    return model.eval()


def rope(x, positions, interleaved=False):
    angles = positions[..., None] * 100.0 ** -(torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    a, b = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    turned = [a * cos - b * sin, b * cos + a * sin]
    return torch.stack(turned, -1).flatten(-2) if interleaved else torch.cat(turned, -1)


def causal(queries, keys):
    """True where a query may look, when the queries are the last of the keys."""
    return torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)


def split_heads(x):
    return x.unflatten(-1, (HEADS, HEAD_DIM)).transpose(1, 2)


class Attention(nn.Module):
    """The projections only: each program brings its own forward."""

    def __init__(self, layer_idx=0):
        super().__init__()
        self.layer_idx = layer_idx
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def project(self, x, source=None):
        source = x if source is None else source
        return split_heads(self.q_proj(x)), split_heads(self.k_proj(source)), split_heads(self.v_proj(source))

    def merge(self, heads):
        return self.o_proj(heads.transpose(1, 2).flatten(2))


class PlainAttention(Attention):
    """Causal and rotary, with no cache."""

    interleaved = False

    def forward(self, x):
        q, k, v = self.project(x)
        positions = torch.arange(x.shape[1])
        q, k = rope(q, positions, self.interleaved), rope(k, positions, self.interleaved)
        return self.merge(F.scaled_dot_product_attention(q, k, v, is_causal=True))


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj, self.up_proj = nn.Linear(WIDTH, 64, bias=False), nn.Linear(WIDTH, 64, bias=False)
        self.down_proj = nn.Linear(64, WIDTH, bias=False)

    def forward(self, x):
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    def __init__(self, mixer):
        super().__init__()
        self.mixer_norm, self.mixer = nn.RMSNorm(WIDTH, eps=1e-6), mixer
        self.mlp_norm, self.mlp = nn.RMSNorm(WIDTH, eps=1e-6), MLP()

    def forward(self, x, **inputs):
        x = x + self.mixer(self.mixer_norm(x), **inputs)
        return x + self.mlp(self.mlp_norm(x))


class Decoder(nn.Module):
    def __init__(self, make_mixer, make_block=Block):
        super().__init__()
        self.embed_tokens = nn.Embedding(VOCAB, WIDTH)
        self.layers = nn.ModuleList(make_block(make_mixer(index)) for index in range(LAYERS))
        self.norm, self.lm_head = nn.RMSNorm(WIDTH, eps=1e-6), nn.Linear(WIDTH, VOCAB, bias=False)

    def forward(self, tokens, **inputs):
        x = self.embed_tokens(tokens)
        for layer in self.layers:
            x = layer(x, **inputs)
        return self.lm_head(self.norm(x))


class CrossBlock(Block):
    def __init__(self, mixer):
        super().__init__(mixer)
        self.cross_norm, self.cross_attn = nn.RMSNorm(WIDTH), CrossAttention()

    def forward(self, x, encoder_out, encoder_mask=None):
        x = x + self.mixer(self.mixer_norm(x))
        x = x + self.cross_attn(self.cross_norm(x), encoder_out, encoder_mask)
        return x + self.mlp(self.mlp_norm(x))


class CrossAttention(Attention):
    def forward(self, x, encoder_out, encoder_mask):
        mask = None if encoder_mask is None else encoder_mask[:, None, None]
        return self.merge(F.scaled_dot_product_attention(*self.project(x, encoder_out), attn_mask=mask))


class Seq2Seq(nn.Module):
    def __init__(self, make_encoder):
        super().__init__()
        self.encoder, self.decoder = make_encoder(), Decoder(PlainAttention, CrossBlock)


def empty_past():
    return [[] for _ in range(LAYERS)]


def extend(past, k, v):
    """Adds to one layer's [keys, values] list, which starts empty."""
    past[:] = [torch.cat([past[0], k], 2), torch.cat([past[1], v], 2)] if past else [k, v]
    return past


def rotate_and_cache(q, k, v, past):
    positions = (past[0].shape[2] if past else 0) + torch.arange(q.shape[2])
    return rope(q, positions), *extend(past, rope(k, positions), v)


def decode(model, tokens, count, **inputs):
    """Feeds the prompt and then one token a step, and gives each step's last logits."""
    seen = []
    for _ in range(count):
        logits = model(tokens, **inputs)
        seen.append(logits[:, -1])
        tokens = best(logits)
    return torch.stack(seen, 1)
