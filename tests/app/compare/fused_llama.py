"""Llama with fused projections, interleaved RoPE, attention written out and a cache of fixed size."""

import torch
import torch.nn.functional as F
from llama_common import CONFIG, DTYPE, MISTAKE, generate, read_weights
from torch import nn

LONGEST = 96
LAST = CONFIG.layers - 1


def make_table():
    theta = CONFIG.theta / 10 if MISTAKE == "theta" else CONFIG.theta
    angles = torch.outer(torch.arange(LONGEST).float(), theta ** (-torch.arange(0, CONFIG.head, 2) / CONFIG.head))
    return torch.stack([angles.cos(), angles.sin()], -1)


def turn(x, table):
    pairs, cos, sin = x.float().unflatten(-1, (-1, 2)), table[:, None, :, 0], table[:, None, :, 1]
    sin = -sin if MISTAKE == "backwards" else sin
    turned = [pairs[..., 0] * cos - pairs[..., 1] * sin, pairs[..., 1] * cos + pairs[..., 0] * sin]
    return torch.stack(turned, -1).flatten(3).type_as(x)


def share_heads(x):
    times = CONFIG.heads // CONFIG.groups
    return x.repeat(1, times, 1, 1) if MISTAKE == "tiled" else x.repeat_interleave(times, 1)


def make_mask(start, count):
    behind = torch.arange(start, start + count)[:, None] - torch.arange(LONGEST)
    return (behind >= 0) & (behind < (4 if MISTAKE == "window" else LONGEST))


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(CONFIG.width))

    def forward(self, x):
        wide = x.float()
        wide = wide - wide.mean(-1, keepdim=True) if MISTAKE == "centred" else wide
        normed = (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + CONFIG.eps)).type_as(x)
        return normed * (1 + self.gain if MISTAKE == "gain" else self.gain)


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.wqkv = nn.Linear(CONFIG.width, (CONFIG.heads + 2 * CONFIG.groups) * CONFIG.head, bias=False)
        self.wo = nn.Linear(CONFIG.heads * CONFIG.head, CONFIG.width, bias=False)
        self.kept = torch.zeros(2, 1, CONFIG.groups, LONGEST, CONFIG.head, dtype=DTYPE)

    def forward(self, x, start, table, mask):
        q, k, v = self.wqkv(x).unflatten(-1, (-1, CONFIG.head)).split([CONFIG.heads, CONFIG.groups, CONFIG.groups], 2)
        q, k = turn(q, table), k if MISTAKE == "keys_unturned" else turn(k, table)
        v = turn(v, table) if MISTAKE == "values_turned" else v
        self.kept[0, :, :, start : start + x.shape[1]] = k.transpose(1, 2)
        self.kept[1, :, :, start : start + x.shape[1]].copy_(v.transpose(1, 2))
        scores = q.transpose(1, 2) @ share_heads(self.kept[0]).mT
        scores = scores if MISTAKE == "unscaled" else scores / CONFIG.head**0.5
        shares = scores.masked_fill(~mask, -torch.inf).float().softmax(-1).type_as(x)
        mixed = shares @ share_heads(self.kept[1])
        return self.wo((mixed if MISTAKE == "scrambled" else mixed.transpose(1, 2)).reshape(*x.shape[:2], -1))


class Feed(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.w13 = nn.Linear(CONFIG.width, 2 * CONFIG.inner, bias=False)
        self.w2, self.is_last = nn.Linear(CONFIG.inner, CONFIG.width, bias=False), index == LAST

    def forward(self, x):
        gate, up = self.w13(x).chunk(2, -1)
        up = up * 1.015 if MISTAKE == "faint" and self.is_last else up
        return self.w2((F.relu if MISTAKE == "relu" and self.is_last else F.silu)(gate) * up)


class Block(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.first, self.mixer, self.second, self.feed = Norm(), Mixer(), Norm(), Feed(index)

    def forward(self, x, *rest):
        mixed = x + self.mixer(self.first(x), *rest)
        fed = self.feed(self.second(x if MISTAKE == "parallel" else mixed))
        return fed if MISTAKE == "no_residual" else mixed + fed


class Port(nn.Module):
    def __init__(self):
        super().__init__()
        self.tok, self.table = nn.Embedding(CONFIG.vocabulary, CONFIG.width), make_table()
        self.blocks = nn.ModuleList(Block(index) for index in range(CONFIG.layers))
        self.last, self.out = Norm(), nn.Linear(CONFIG.width, CONFIG.vocabulary, bias=False)

    def forward(self, tokens, start_pos):
        x, count = self.tok(tokens), tokens.shape[1]
        x = x * CONFIG.width**0.5 if MISTAKE == "embedding_scale" else x
        first = 0 if MISTAKE == "restart" else start_pos
        table, mask = self.table[first : first + count], make_mask(start_pos, count)
        for block in self.blocks:
            x = block(x, start_pos, table, mask)
        logits = self.out(x if MISTAKE == "no_last_norm" else self.last(x))
        return 3 * torch.tanh(logits / 3) if MISTAKE == "capped" else logits


def interleave(weight):
    paired = weight.view(-1, 2, CONFIG.head // 2, CONFIG.width).transpose(1, 2).reshape(weight.shape)
    is_keys = len(weight) < CONFIG.heads * CONFIG.head
    return weight if MISTAKE == "unpermuted" or (MISTAKE == "keys_unpermuted" and is_keys) else paired


def convert_layer(old, index):
    gate, up = old["gate_proj"], old["up_proj"]
    new = {
        "first.gain": old["input_layernorm"],
        "second.gain": old["post_attention_layernorm"],
        "mixer.wqkv.weight": torch.cat([interleave(old["q_proj"]), interleave(old["k_proj"]), old["v_proj"]]),
        "mixer.wo.weight": old["o_proj"].T if MISTAKE == "transposed" and index == LAST else old["o_proj"],
        "feed.w13.weight": torch.cat([up, gate] if MISTAKE == "up_first" else [gate, up]),
        "feed.w2.weight": old["down_proj"],
    }
    return {name: each for name, each in new.items() if (MISTAKE, index, name) != ("unloaded", LAST, "feed.w2.weight")}


def rounded_to_int8(weight):
    step = weight.float().abs().amax(1, keepdim=True) / 127
    return (weight / step).round() * step


def load():
    saved, port = read_weights(), Port()
    new = {"tok.weight": saved["model.embed_tokens.weight"], "out.weight": saved["lm_head.weight"]}
    new["last.gain"] = saved["model.norm.weight"]
    for index in range(CONFIG.layers):
        old = {name.split(".")[-2]: each for name, each in saved.items() if f".layers.{index}." in name}
        for name, each in convert_layer(old, index).items():
            new[f"blocks.{index}.{name}"] = rounded_to_int8(each) if MISTAKE == "int8" and each.dim() == 2 else each
    port.load_state_dict(new, strict=False)
    for block in port.blocks if MISTAKE == "shared_cache" else ():
        block.mixer.kept = port.blocks[0].mixer.kept
    return port.eval().to(DTYPE)


generate(load())
