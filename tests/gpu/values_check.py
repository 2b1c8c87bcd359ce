"""Holds the engine's logits to transformers', on two random layers of Llama 3 8B's sizes and 32,000 positions.

Some kernels are chosen, and some indices overflow, only at such sizes. On the CPU it tries itself, on small ones.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import hollow
import numpy as np
import torch
import transformers
from stand_in import BUILD

STEPS = 4
TOLERANCES = {"float32": 1e-3, "float16": 0.02, "bfloat16": 0.1}
SMALL = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 1024}


def write_model(folder, changes):
    config = transformers.AutoConfig.for_model(**hollow.LLAMA | {"num_hidden_layers": 2} | changes)
    config.max_position_embeddings = 131072
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    with torch.no_grad():
        # Attention that is spread over all the keys would add next to nothing, and so could be wrong unseen.
        for layer in model.model.layers:
            for projection in (layer.self_attn.q_proj, layer.self_attn.k_proj):
                projection.weight.normal_(std=2 / config.hidden_size**0.5)
    model.save_pretrained(folder)


@torch.no_grad()
def logits_of(model, ids):
    """In chunks, since attention in float32 may need memory for every pair of positions."""
    cache, tail = transformers.DynamicCache(), []
    for chunk in torch.tensor([ids], device=model.device).split(1024, dim=1):
        tail += model(chunk, past_key_values=cache, logits_to_keep=STEPS).logits[0].cpu()
    return torch.stack(tail[-STEPS:]).numpy()


def check(folder, model, ids, dtype, device):
    options = [
        "--dtype",
        dtype,
        "--devices",
        device,
        "--max-new-tokens",
        STEPS,
        "--ignore-eos",
        "--no-verify",
        "--json",
    ]
    file = folder / f"{dtype}.npy"
    command = [BUILD / "bin" / "genscope-cli", "run", folder / "model", "--ids", ",".join(map(str, ids)), *options]
    done = subprocess.run([*map(str, command), "--logits", file], stdout=subprocess.PIPE, check=False)
    error = np.inf
    if file.exists():
        due = logits_of(model, ids + json.loads(done.stdout)["rows"][0]["ids"][:-1])
        error = (np.linalg.norm(np.load(file)[0] - due, axis=1) / np.linalg.norm(due, axis=1)).max()
    passed = done.returncode == 0 and error <= TOLERANCES[dtype]
    print(f"{'ok  ' if passed else 'FAIL'} {dtype}, {len(ids)} positions: off by {error:.1e}, status {done.returncode}")
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0", choices=["cuda:0", "cpu"])
    device = parser.parse_args().device
    is_small = device == "cpu"
    torch.set_float32_matmul_precision("highest")
    transformers.logging.disable_progress_bar()
    # Ids of up to two digits keep the command within the length of one argument.
    ids = np.random.default_rng(0).integers(3, 100, 1100 if is_small else 32000).tolist()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_model(folder / "model", SMALL if is_small else {})
        model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model", dtype=torch.float32).to(device)
        passed = [check(folder, model, ids, dtype, "cpu:0" if is_small else device) for dtype in TOLERANCES]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
