"""A decoder that owes nothing to transformers. As a script: handwritten.py [throw|kill|exit|ranks]"""

import os
import signal
import sys

import torch
from torch import nn


class Attention(nn.Module):
    def __init__(self, always_causal):
        super().__init__()
        self.qkv, self.always_causal = nn.Linear(16, 48), always_causal

    def forward(self, x, kv):
        query, *new = self.qkv(x).unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        kv[:] = [torch.cat(pair, 2) for pair in zip(kv, new, strict=True)] if kv else new
        is_causal = self.always_causal or x.shape[1] > 1
        return nn.functional.scaled_dot_product_attention(query, *kv, is_causal=is_causal).transpose(1, 2).flatten(2)


class Block(nn.Module):
    def __init__(self, always_causal):
        super().__init__()
        self.attention, self.mlp = Attention(always_causal), nn.Linear(16, 16)

    def forward(self, x, kv):
        x = x + self.attention(x, kv)
        return x + self.mlp(x).tanh()


class Decoder(nn.Module):
    """Its ids are [rows, fed] or [rows, fed, codebooks]. With `expands`, token 0 stands for three positions."""

    def __init__(self, always_causal=False, expands=False):
        super().__init__()
        torch.manual_seed(0)
        self.wte, self.wpe, self.expands = nn.Embedding(50, 16), nn.Embedding(64, 16), expands
        self.blocks = nn.ModuleList(Block(always_causal) for _ in range(2))
        self.head = nn.Linear(16, 50)

    def forward(self, idx, cache=None):
        cache = cache or [[] for _ in self.blocks]
        x = self.wte(idx) if idx.dim() == 2 else self.wte(idx).sum(2)
        if self.expands:
            x = x.repeat_interleave(torch.where(idx[0] == 0, 3, 1), dim=1)
        past = cache[0][0].shape[2] if cache[0] else 0
        x = x + self.wpe(torch.arange(past, past + x.shape[1]))
        for block, kv in zip(self.blocks, cache, strict=True):
            x = block(x, kv)
        return self.head(x), cache


def decode(model, steps=3, codebooks=None):
    fed, cache = torch.tensor([[3, 0, 4, 1, 5]]), None
    for _ in range(steps):
        logits, cache = model(fed if codebooks is None else (fed[..., None] + torch.arange(codebooks)) % 50, cache)
        fed = logits[:, -1:].argmax(-1)
    return logits


if __name__ == "__main__":
    ending = sys.argv[1]
    if ending == "ranks":
        torch.distributed.init_process_group("gloo")
    with torch.no_grad():
        logits = decode(Decoder())
    print(sys.argv[1:], logits.argmax().item(), flush=True)
    if ending == "ranks":
        torch.distributed.all_reduce(logits)
        torch.distributed.destroy_process_group()
    elif ending == "throw":
        raise KeyError("after the loop")
    elif ending == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif ending == "exit":
        sys.exit(7)
