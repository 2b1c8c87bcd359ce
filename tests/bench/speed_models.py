"""The benchmark's models: published shapes with random weights, as a checkpoint and as llama.cpp's file."""

import json

import numpy as np
import torch
import transformers as tf
from safetensors.torch import load_file

HYBRID_PATTERN = "M-M-M*-M-M*-M-M-M-"


def hybrid_config():
    kinds = {"M": "linear_attention", "*": "full_attention", "-": "mlp"}
    return tf.NemotronHConfig(
        vocab_size=32768,
        hidden_size=768,
        intermediate_size=4096,
        num_attention_heads=12,
        num_key_value_heads=4,
        head_dim=64,
        mamba_num_heads=24,
        mamba_head_dim=64,
        ssm_state_size=128,
        n_groups=8,
        time_step_min=1e-9,
        max_position_embeddings=8192,
        layers_block_type=[kinds[letter] for letter in HYBRID_PATTERN],
    )


def smollm2_config():
    return tf.LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        max_position_embeddings=8192,
        rms_norm_eps=1e-5,
        rope_parameters=dict(rope_type="default", rope_theta=1e5),
        tie_word_embeddings=True,
    )


# Each in the type that its kind is published in.
MODELS = {
    "gpt2": (tf.GPT2Config, torch.float32),
    "smollm2": (smollm2_config, torch.bfloat16),
    "hybrid": (hybrid_config, torch.bfloat16),
}


def make_checkpoint(name, folder):
    if (folder / "model.safetensors").exists():
        return
    config, dtype = MODELS[name]
    torch.manual_seed(0)
    tf.AutoModelForCausalLM.from_config(config(), dtype=torch.float32).to(dtype).save_pretrained(folder)


def describe_gpt2(writer, config, tensors):
    writer.add_context_length(config["n_positions"])
    writer.add_embedding_length(config["n_embd"])
    writer.add_feed_forward_length(4 * config["n_embd"])
    writer.add_head_count(config["n_head"])
    writer.add_layer_norm_eps(config["layer_norm_epsilon"])
    for name, tensor in tensors.items():
        if name.endswith(("c_attn.weight", "c_proj.weight", "c_fc.weight")):
            tensors[name] = tensor.T
    return config["n_layer"]


def describe_decoder(writer, config):
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])


def describe_llama(writer, config, tensors):
    describe_decoder(writer, config)
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_parameters"]["rope_theta"])
    for name, tensor in tensors.items():
        # llama.cpp turns neighbouring channels, and transformers a head's two halves.
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            tensors[name] = tensor.unflatten(0, (-1, 2, config["head_dim"] // 2)).transpose(1, 2).flatten(0, 2)
    return config["num_hidden_layers"]


def describe_hybrid(writer, config, tensors):
    describe_decoder(writer, config)
    writer.add_feed_forward_length([config["intermediate_size"] * (kind == "-") for kind in HYBRID_PATTERN])
    writer.add_head_count_kv([config["num_key_value_heads"] * (kind == "*") for kind in HYBRID_PATTERN])
    writer.add_layer_norm_rms_eps(config["layer_norm_epsilon"])
    writer.add_layer_norm_eps(config["layer_norm_epsilon"])
    writer.add_ssm_conv_kernel(config["conv_kernel"])
    writer.add_ssm_inner_size(config["mamba_num_heads"] * config["mamba_head_dim"])
    writer.add_ssm_state_size(config["ssm_state_size"])
    writer.add_ssm_time_step_rank(config["mamba_num_heads"])
    writer.add_ssm_group_count(config["n_groups"])
    for name in list(tensors):
        tensor = tensors.pop(name)
        if name.endswith("A_log"):
            tensor = -tensor.exp()[:, None]
        elif name.endswith(".D"):
            tensor = tensor[:, None]
        elif name.endswith("conv1d.weight"):
            tensor = tensor[:, 0]
        elif name.endswith("mixer.norm.weight"):
            tensor = tensor.view(config["n_groups"], -1)
        name = name.replace("dt_bias", "dt_proj.bias").replace("embedding.", "embeddings.")
        tensors["backbone." + name.split(".", 1)[1] if name.startswith("model.") else name] = tensor
    return len(HYBRID_PATTERN)


def make_gguf(folder, dtype):
    """The same weights, with no tokenizer. The matrices that llama.cpp's converter would narrow are in `dtype`."""
    import gguf

    path = folder / f"model-{dtype}.gguf"
    if path.exists():
        return path
    config = json.loads((folder / "config.json").read_text())
    architecture, describe = {
        "gpt2": (gguf.MODEL_ARCH.GPT2, describe_gpt2),
        "llama": (gguf.MODEL_ARCH.LLAMA, describe_llama),
        "nemotron_h": (gguf.MODEL_ARCH.NEMOTRON_H, describe_hybrid),
    }[config["model_type"]]
    writer = gguf.GGUFWriter(path.with_suffix(".part"), gguf.MODEL_ARCH_NAMES[architecture])
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        tensors[name] = tensor.to(getattr(torch, dtype)) if tensor.dim() == 2 and "wpe" not in name else tensor.float()
    layers = describe(writer, config, tensors)
    writer.add_block_count(layers)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    names = gguf.get_tensor_name_map(architecture, layers)
    for name, tensor in tensors.items():
        theirs = names.get_name(name, try_suffixes=(".weight", ".bias"))
        if tensor.dtype == torch.bfloat16:
            raw = tensor.contiguous().view(torch.uint8).numpy()
            writer.add_tensor(theirs, raw, raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(theirs, np.ascontiguousarray(tensor.numpy()))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path.with_suffix(".part").rename(path)
