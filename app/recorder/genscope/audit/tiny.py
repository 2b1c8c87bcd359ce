"""A tiny random model of any of transformers' causal architectures."""

import functools
import re
from typing import Any

import torch
import transformers

VOCABULARY = 128
MOST_PARAMETERS = 5_000_000

# Each is applied where the architecture's config has it.
SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    256: "max_position_embeddings n_positions max_seq_len context_length",
    64: "intermediate_size ffn_dim n_inner decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dff intermediate_size_mlp",
    32: "hidden_size n_embd d_model word_embed_proj_dim moe_intermediate_size shared_expert_intermediate_size "
    "shared_intermediate_size embedding_size moe_shared_expert_intermediate_size lru_width attention_hidden_size",
    16: "kv_lora_rank q_lora_rank",
    8: "head_dim v_head_dim qk_rope_head_dim qk_nope_head_dim state_size mamba_d_state ssm_state_size "
    "linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input kv_channels",
    6: "sliding_window window_size attention_window_size attention_chunk_size",
    4: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_attention_heads n_head n_heads "
    "decoder_attention_heads encoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts "
    "rotary_dim chunk_size mamba_chunk_size linear_num_value_heads",
    2: "num_key_value_heads num_experts_per_tok linear_num_key_heads moe_k",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
}
COMMON = dict(pad_token_id=0, bos_token_id=1, eos_token_id=2, initializer_range=0.1)

MLA = dict(num_key_value_heads=4, head_dim=None)
MAMBA2 = dict(mamba_n_heads=8, mamba_d_head=8)
SPECIAL: dict[str, dict[str, Any]] = {
    "bamba": MAMBA2 | dict(attn_layer_indices=[1, 3]),
    "falcon_h1": MAMBA2 | dict(mamba_d_ssm=64),
    "gemma3n_text": dict(num_kv_shared_layers=2, layer_types=["sliding_attention", "full_attention"] * 2)
    | dict(activation_sparsity_pattern=[0.0] * 4, laurel_rank=4),
    "gpt_neo": dict(attention_types=[[["global", "local"], 2]], num_heads=4),
    "granitemoehybrid": MAMBA2 | dict(layer_types=["mamba", "attention"] * 2),
    "jamba": dict(attn_layer_period=2, attn_layer_offset=1, use_mamba_kernels=False),
    "lfm2": dict(full_attn_idxs=[1, 3]),
    "lfm2_moe": dict(layer_types=["conv", "full_attention"] * 2),
    "mamba2": dict(num_heads=8),
    "nemotron_h": dict(hybrid_override_pattern="M*-M", mamba_num_heads=8, mamba_head_dim=8, num_hidden_layers=None),
    "zamba": dict(attn_layer_period=2, attn_layer_offset=1, num_hidden_layers=6, use_mamba_kernels=False)
    | dict(attention_hidden_size=None, head_dim=None),
    "zamba2": dict(layers_block_type=["mamba", "hybrid"] * 2, n_mamba_heads=2, use_mamba_kernels=False)
    | dict(attention_hidden_size=None, head_dim=None, kv_channels=None),
}


# Those that follow from the sizes, and are made again from the new ones.
DERIVED = re.compile(
    r"_types$|_layers$|_block_type$|_idxs$|_indices$|_pattern$|rank$|^_|^(auto_map|architectures|dtype)$"
)


def tiny_config(config: Any) -> Any:
    """The same architecture, with its choices kept where they do not depend on a size."""
    kind, known = type(config), config.to_dict()
    settings: dict[str, Any] = {name: size for size, names in SIZES.items() for name in names.split() if name in known}
    if known.get("sliding_window") is None:
        settings.pop("sliding_window", None)
    settings |= COMMON | ({"is_decoder": True} if "is_decoder" in known and "use_cache" in known else {})
    settings |= MLA if "kv_lora_rank" in known else {}
    settings |= SPECIAL.get(config.model_type, {})
    default = kind().to_dict()
    chosen = {
        name: value
        for name, value in known.items()
        if value != default.get(name, value) and type(value) in (bool, str, float, dict) and not DERIVED.search(name)
    }
    return kind(**{name: value for name, value in (chosen | settings).items() if value is not None})


def tiny_model(config: Any) -> Any:
    """With random weights. `config` may be of any size."""
    build = functools.partial(transformers.AutoModelForCausalLM.from_config, trust_remote_code=False)
    with torch.device("meta"):
        size = build(tiny_config(config)).num_parameters()
    if size > MOST_PARAMETERS:
        raise ValueError(f"its configuration could not be shrunk enough: {size} parameters are left")
    torch.manual_seed(0)
    return build(tiny_config(config)).float().eval()
