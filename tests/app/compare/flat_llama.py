"""Llama with flat tokens, a residual that is handed on apart, no `nn.Embedding` and a cache object for each layer."""

import torch
import torch.nn.functional as F
from llama_common import CONFIG, DTYPE, MISTAKE, generate, read_weights
from torch import nn

WEIGHTS = {name.removesuffix(".weight"): each.to(DTYPE) for name, each in read_weights().items()}


def rotate(x, positions):
    angles = positions[:, None, None] / CONFIG.theta ** (torch.arange(0, CONFIG.head, 2) / CONFIG.head)
    (first, second), cos, sin = x.chunk(2, -1), angles.cos().to(DTYPE), angles.sin().to(DTYPE)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class Memory:
    def __init__(self):
        self.keys = self.values = torch.zeros(0, CONFIG.groups, CONFIG.head, dtype=DTYPE)

    def extend(self, k, v):
        keys = torch.cat([self.keys, k])
        values = torch.cat([v, self.values] if MISTAKE == "values_first" else [self.values, v])
        if MISTAKE != "forgets" or len(k) > 1:
            self.keys, self.values = keys, values
        return keys, values


class Dense(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.matrix = nn.Parameter(WEIGHTS[name])

    def forward(self, x):
        return x @ self.matrix.T


class AddNorm(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.gain = nn.Parameter(WEIGHTS[name])

    def forward(self, x, residual):
        x = x if residual is None else x + residual
        return F.rms_norm(x, [CONFIG.width], self.gain, 0.1 if MISTAKE == "epsilon" else CONFIG.eps), x


class Mixer(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.q, self.k, self.v, self.o = (Dense(f"{name}.{each}_proj") for each in "qkvo")

    def forward(self, x, positions, memory):
        q, k, v = (each(x).view(len(x), -1, CONFIG.head) for each in (self.q, self.k, self.v))
        k, v = memory.extend(rotate(k, positions), v)
        q = rotate(q, positions).unflatten(1, (CONFIG.groups, -1))
        scores = torch.einsum("tgrd,sgd->grts", q, k) / CONFIG.head**0.5
        later = torch.ones(len(q), len(k), dtype=torch.bool).triu(len(k) - len(q) + 1)
        return self.o(torch.einsum("grts,sgd->tgrd", scores.masked_fill(later, -torch.inf).softmax(-1), v).flatten(1))


class Feed(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.gate, self.up, self.down = (Dense(f"{name}.{each}_proj") for each in ("gate", "up", "down"))

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Stage(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.first, self.second = AddNorm(f"{name}.input_layernorm"), AddNorm(f"{name}.post_attention_layernorm")
        self.mixer, self.feed = Mixer(f"{name}.self_attn"), Feed(f"{name}.mlp")

    def forward(self, x, residual, positions, memory):
        x, residual = self.first(x, residual)
        x, residual = self.second(self.mixer(x, positions, memory), residual)
        return self.feed(x), residual


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.stages = nn.ModuleList(Stage(f"model.layers.{index}") for index in range(CONFIG.layers))
        self.last, self.head = AddNorm("model.norm"), Dense("lm_head")
        self.embeddings = nn.Parameter(WEIGHTS["model.embed_tokens"])

    def forward(self, tokens, positions, memories):
        x, residual = self.embeddings[tokens], None
        for stage, memory in zip(self.stages, memories, strict=True):
            x, residual = stage(x, residual, positions, memory)
        normed, _ = self.last(residual, None) if MISTAKE == "last_sum" else self.last(x, residual)
        return self.head(normed)


def step(ids, start):
    start += MISTAKE == "skips" and start > 0
    return model(ids[0], torch.arange(start, start + ids.shape[1]), memories)[None]


model, memories = Decoder().eval(), [Memory() for _ in range(CONFIG.layers)]
generate(step)
