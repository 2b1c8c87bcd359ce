"""What the two ports share: their arguments, the checkpoint and the loop.

usage of either: FOLDER DTYPE IDS [MISTAKE]
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file

FOLDER, DTYPE = Path(sys.argv[1]), getattr(torch, sys.argv[2])
PROMPT = [int(each) for each in sys.argv[3].split(",")]
MISTAKE = sys.argv[4] if len(sys.argv) > 4 else ""
NEW_TOKENS = 8

torch.set_grad_enabled(False)
settings = json.loads((FOLDER / "config.json").read_text())
CONFIG = SimpleNamespace(
    width=settings["hidden_size"],
    inner=settings["intermediate_size"],
    heads=settings["num_attention_heads"],
    groups=settings["num_key_value_heads"],
    head=settings.get("head_dim") or settings["hidden_size"] // settings["num_attention_heads"],
    layers=settings["num_hidden_layers"],
    vocabulary=settings["vocab_size"],
    eps=settings["rms_norm_eps"],
    theta=settings.get("rope_parameters", settings)["rope_theta"],
)


def read_weights():
    weights = load_file(FOLDER / "model.safetensors")
    return {"lm_head.weight": weights["model.embed_tokens.weight"]} | weights


def encode():
    ids = torch.tensor([PROMPT])
    return torch.cat([ids[:, :1], ids], 1) if MISTAKE == "second_bos" else ids


def pick(logits, seen):
    penalised = logits.gather(1, seen) - (-20 if MISTAKE == "penalty_sign" else 1)
    return logits.scatter(1, seen, penalised).argmax(-1, keepdim=True)


def generate(step):
    """`step` takes the new ids and how many came before them."""
    seen = fed = encode()
    for _ in range(NEW_TOKENS):
        fed = pick(step(fed, seen.shape[1] - fed.shape[1])[:, -1].float(), seen)
        seen = torch.cat([seen, fed], 1)
    print(seen[0, -NEW_TOKENS:].tolist())
