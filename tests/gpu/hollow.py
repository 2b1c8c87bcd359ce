"""Checkpoints with the shapes of full-size models, whose weights are a hole in the file and so take no room."""

import json
import math
import runpy
from pathlib import Path

BENCHMARK = runpy.run_path(str(Path(__file__).parents[1] / "bench" / "memory.py"))
LLAMA = dict(
    model_type="llama",
    torch_dtype="bfloat16",
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
    vocab_size=128256,
    rope_theta=500000.0,
    tie_word_embeddings=False,
)


def llama_tensors():
    width, inner = LLAMA["hidden_size"], LLAMA["intermediate_size"]
    key = width // LLAMA["num_attention_heads"] * LLAMA["num_key_value_heads"]
    shapes = {"model.embed_tokens": [LLAMA["vocab_size"], width], "lm_head": [LLAMA["vocab_size"], width]}
    shapes["model.norm"] = [width]
    layer = {"input_layernorm": [width], "post_attention_layernorm": [width], "mlp.down_proj": [width, inner]}
    layer |= {f"mlp.{name}_proj": [inner, width] for name in ("gate", "up")}
    layer |= {f"self_attn.{name}_proj": [key if name in "kv" else width, width] for name in "qkvo"}
    for index in range(LLAMA["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return [(f"{name}.weight", "BF16", shape) for name, shape in shapes.items()]


# Llama 3 8B, and Nemotron 3 Nano 4B in FP8.
MODELS = {"llama": (LLAMA, llama_tensors), "nemotron": (BENCHMARK["NEMOTRON"], BENCHMARK["nemotron_tensors"])}


def write(model, folder):
    """Gives the size of the weights."""
    config, tensors = MODELS[model]
    header, end = {}, 0
    for name, dtype, shape in tensors():
        begin, end = end, end + math.prod(shape) * {"F8_E4M3": 1, "BF16": 2, "F32": 4}[dtype]
        header[name] = dict(dtype=dtype, shape=shape, data_offsets=[begin, end])
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    (folder / "config.json").write_text(json.dumps({**config, "max_position_embeddings": 131072}))
    with open(folder / "model.safetensors", "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
    return end
