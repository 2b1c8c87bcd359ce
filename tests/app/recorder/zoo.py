"""A hand-written decoder in many forms, whose parts have no telling names, and mistakes to make with it."""

import math
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention as imported_early

HEADS, WIDTH, ROOM, WINDOW = 2, 8, 24, 4
PROMPT = torch.tensor([[5, 9, 17, 33, 2, 41]])


@dataclass
class Form:
    cache: str = "buffer"
    kernel: str = "sdpa"
    layers: str = "ModuleList"
    positions: str = "halves"
    mistake: str = ""

    def __str__(self):
        return "-".join(filter(None, vars(self).values()))


def turned(x, positions, style):
    """[rows, heads, length, WIDTH]"""
    if style not in ("halves", "pairs"):
        return x
    angles = positions[:, None] * 100 ** -(torch.arange(WIDTH // 2) / (WIDTH // 2))
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    first, second = x.chunk(2, -1) if style == "halves" else (x[..., ::2], x[..., 1::2])
    both = first * cos - second * sin, second * cos + first * sin
    return torch.cat(both, -1) if style == "halves" else torch.stack(both, -1).flatten(-2)


def flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1)):
    """What the kernel of this name computes, by operations that say nothing of attention."""
    behind = torch.arange(k.shape[1] - q.shape[1], k.shape[1])[:, None] - torch.arange(k.shape[1])
    seen = ((behind >= 0) | (not causal)) & ((behind <= window_size[0]) | (window_size[0] < 0))
    weights = ((q[:, :, None] * k[:, None]).sum(-1) / math.sqrt(WIDTH)).exp() * seen[..., None]
    return (weights[..., None] * v[:, None]).sum(2) / weights.sum(2)[..., None]


def flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, causal=False):
    pieces = [x.tensor_split(ends[1:-1]) for x, ends in ((q, cu_seqlens_q), (k, cu_seqlens_k), (v, cu_seqlens_k))]
    return torch.cat(
        [flash_attn_func(*(x[None] for x in each), causal=causal)[0] for each in zip(*pieces, strict=True)]
    )


def flash_attn_with_kvcache(q, k_cache, v_cache, cache_seqlens=None, block_table=None, causal=False):
    k, v = (x[block_table].flatten(1, 2)[:, :cache_seqlens] for x in (k_cache, v_cache))
    return flash_attn_func(q, k, v, causal=causal)


def attend(kernel, q, k, v, seen):
    if kernel == "sdpa":
        return nn.functional.scaled_dot_product_attention(q, k, v, seen)
    if kernel == "imported":
        return imported_early(q, k, v, attn_mask=seen)
    if kernel == "each_row":
        return torch.cat([imported_early(*(x[row, None] for x in (q, k, v)), seen) for row in range(len(q))])
    if kernel == "flex":
        return flex_attention(q, k, v, lambda score, row, head, i, j: torch.where(seen[i, j], score, -torch.inf))
    if kernel == "flash":
        return flash_attn_func(*(x.transpose(1, 2) for x in (q, k, v)), causal=True).transpose(1, 2)
    if kernel == "flash_varlen":
        ends = [torch.arange(len(x) + 1) * x.shape[2] for x in (q, k)]
        mixed = flash_attn_varlen_func(*(x.transpose(1, 2).flatten(0, 1) for x in (q, k, v)), *ends, causal=True)
        return mixed.unflatten(0, (len(q), -1)).transpose(1, 2)
    if kernel == "flash_paged":
        pool = [nn.functional.pad(x, (0, 0, 0, ROOM - x.shape[2])).transpose(1, 2) for x in (k, v)]
        pool = [x.reshape(-1, 4, HEADS, WIDTH).flip(0) for x in pool]
        table = torch.arange(len(pool[0])).flip(0).view(len(q), -1)
        return flash_attn_with_kvcache(q.transpose(1, 2), *pool, k.shape[2], table, True).transpose(1, 2)
    if kernel == "einsum":
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        scores = torch.einsum("b i h d, b j h d -> b i h j", q, k) / math.sqrt(WIDTH)
        return torch.einsum("bihj,bjhd->bhid", scores.masked_fill(~seen[:, None], -1e9).softmax(dim=-1), v)
    if kernel == "bmm":
        scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).transpose(1, 2)) / math.sqrt(WIDTH)
        return torch.bmm(torch.softmax(scores.masked_fill(~seen, -torch.inf), 2), v.flatten(0, 1)).view(q.shape)
    weights = (q @ k.mT / math.sqrt(WIDTH)).masked_fill(~seen, -torch.inf)
    return (
        nn.functional.softmax(weights, -1) if kernel == "matmul" else weights.exp() / weights.exp().sum(-1, True)
    ) @ v


class Part(nn.Module):
    def __init__(self, form, rows):
        super().__init__()
        self.form = form
        self.a, self.b, self.c = nn.Linear(16, 16), nn.Linear(16, 32), nn.Linear(16, 16)
        self.register_buffer("store", torch.zeros(2, rows, HEADS, WINDOW if form.cache == "ring" else ROOM, WIDTH))

    def heads(self, x):
        return x.unflatten(2, (-1, HEADS, WIDTH)).permute(2, 0, 3, 1, 4)

    def forward(self, x, places, held):
        form, start, end = self.form, int(places[0]), int(places[-1]) + 1
        applied = places - start if form.mistake == "rotation from 0" else places
        q, (k, v) = turned(self.heads(self.a(x))[0], applied, form.positions), self.heads(self.b(x))
        applied = places - start if form.mistake == "keys from 0" else applied
        both, keys = torch.stack([turned(k, applied, form.positions), v]), torch.arange(end)
        if form.cache in ("buffer", "sliced", "int8"):
            if form.cache == "int8":
                both = (both * 40).round() / 40
            before = self.store.clone()
            self.store[:, :, :, places] = both
            both, keys = self.store, torch.arange(ROOM)
            if form.mistake == "read before write" and start:
                both = before
            if form.cache == "sliced":
                both, keys = both[:, :, :, :end], keys[:end]
        elif form.cache == "ring":
            self.store[:, :, :, places[-WINDOW:] % WINDOW] = both[:, :, :, -WINDOW:]
            if start:
                both, keys = self.store, end - 1 - (end - 1 - torch.arange(WINDOW)) % WINDOW
        elif form.cache == "latent":
            held = x if held is None else torch.cat([held, x], 1)
            k, v = self.heads(self.b(held.double().float()))
            both = torch.stack([turned(k, keys, form.positions), v])
        else:
            if form.mistake == "keys turned again" and held is not None:
                held = torch.stack([turned(held[0], keys[:start], form.positions), held[1]])
            both = held = both if held is None else torch.cat([held, both], 3)
        seen = (keys <= places[:, None]) & (keys >= 0)
        if form.cache == "ring" or (form.cache == "window" and not (form.mistake == "no window" and start)):
            seen &= places[:, None] - keys < WINDOW
        if form.mistake == "no mask" and start:
            seen = torch.ones_like(seen)
        if form.mistake == "top left":
            seen = keys <= torch.arange(len(places))[:, None]
        return x + self.c(attend(form.kernel, q, *both, seen).transpose(1, 2).flatten(2)).tanh(), held


class Net(nn.Module):
    def __init__(self, form, rows=1):
        super().__init__()
        torch.manual_seed(0)
        self.form, self.words = form, nn.Embedding(50, 16)
        if form.positions == "table":
            self.offsets = nn.Parameter(torch.randn(1, ROOM, 16))
        parts = [Part(form, rows) for _ in range(3)]
        if form.layers == "attributes":
            self.first, self.second, self.third = parts
        elif form.layers == "ModuleDict":
            self.body = nn.ModuleDict(dict(zip("xyz", parts, strict=True)))
        else:
            self.body = parts if form.layers == "list" else nn.ModuleList(parts)
        self.out = nn.Linear(16, 50)

    def parts(self):
        if self.form.layers == "attributes":
            return [self.first, self.second, self.third]
        return list(self.body.values() if self.form.layers == "ModuleDict" else self.body)

    def forward(self, text, start_pos=0, kept=(None,) * 3):
        places, x, left = torch.arange(start_pos, start_pos + text.shape[1]), self.words(text), []
        if self.form.positions == "table":
            x = x + self.offsets[:, places - start_pos if self.form.mistake == "rotation from 0" else places]
        for part, held in zip(self.parts(), kept, strict=True):
            x, held = part(x, places, held)
            left.append(held)
        return self.out(x), left


def decode(model, prompt=PROMPT, steps=7):
    mistake, fed, start, kept, seen = model.form.mistake, prompt, 0, (None,) * 3, []
    for step in range(steps):
        logits, kept = model(fed, start, kept)
        seen.append(logits[:, -1])
        start += fed.shape[1] + {"one too far": step == 0, "one too low": -(step == 0)}.get(mistake, 0)
        fed = logits[:, -1:].argmax(-1)
    return torch.stack(seen)


class Recurrent(nn.Module):
    """It hands its states back, or with `is_inside` keeps them."""

    class Cell(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.memory = nn.Linear(16, 16), None

        def forward(self, x, h, is_inside):
            h, outputs = self.memory if is_inside else h, []
            for line in self.gate(x).unbind(1):
                h = line.tanh() if h is None else (line + 0.9 * h).tanh()
                outputs.append(h)
            self.memory = h if is_inside else None
            return x + torch.stack(outputs, 1), h

    def __init__(self, is_inside=False):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.cells = nn.Embedding(50, 16), nn.ModuleList([self.Cell(), self.Cell()])
        self.out, self.is_inside = nn.Linear(16, 50), is_inside

    def forward(self, text, h=(None, None)):
        x, left = self.words(text), []
        for cell, state in zip(self.cells, h, strict=True):
            x, state = cell(x, state, self.is_inside)
            left.append(state)
        return self.out(x), left
