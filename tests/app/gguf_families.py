"""A tiny random checkpoint for each architecture whose conversion genscope knows."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

TEXT = "the quiet harbour lay under a grey sky, and 12450 boats waited for the wind to turn"
TEMPLATE = "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|done|>{% endfor %}<|turn|>assistant\n"
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0, "original_max_position_embeddings": 128}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
WINDOW = {"sliding_window": 8}
DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
DELTA |= {"num_hidden_layers": 4, "head_dim": 32}
DELTA["rope_parameters"] = {
    "rope_type": "default",
    "rope_theta": 1e6,
    "partial_rotary_factor": 0.25,
    "mrope_section": [2, 1, 1],
}
FAMILIES = {
    "llama": {},
    "llama:tied": {"tie_word_embeddings": True, "attention_bias": True, "head_dim": 32},
    "llama:scaled": {
        "rope_parameters": LLAMA3 | {"original_max_position_embeddings": 8192},
        "max_position_embeddings": 65536,
    },
    "mistral": {"sliding_window": None},
    "ministral3": {"head_dim": 16},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "granite": {
        "attention_multiplier": 0.1,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.5,
        "logits_scaling": 2.0,
    },
    "granitemoe": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "smollm3": {"num_hidden_layers": 4},
    "arcee": {},
    "olmo": {},
    "olmo2": {},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": 4},
    "gemma": {"head_dim": 32},
    "gemma2": {"head_dim": 32, "query_pre_attn_scalar": 32, **WINDOW},
    "gemma3_text": {"head_dim": 32, "query_pre_attn_scalar": 32, "num_hidden_layers": 6, **WINDOW},
    "nemotron": {},
    "qwen2": {},
    "qwen2:yarn": {"rope_parameters": YARN},
    "qwen2_moe": {"num_experts": 4, "shared_expert_intermediate_size": 32, **EXPERTS},
    "qwen3": {"head_dim": 32},
    "qwen3_moe": {"num_experts": 4, "norm_topk_prob": True, **EXPERTS},
    "qwen3_5_text": DELTA,
    "qwen3_5_moe_text": DELTA | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 32},
    "phi": {"num_key_value_heads": 4},
    "phi3": {"original_max_position_embeddings": 512},
    "gpt2": {"n_ctx": 512},
    "starcoder2": {},
    "stablelm": {},
    "cohere": {"num_key_value_heads": 4},
    "cohere2": {"rotary_pct": 1.0, "num_hidden_layers": 4, **WINDOW},
    "exaone4": {"num_hidden_layers": 4, "layer_types": ["full_attention"] * 4, "sliding_window": None},
    "seed_oss": {"head_dim": 16},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "mamba": {},
    "mamba2": {"num_heads": 4, "head_dim": 32, "state_size": 16, "n_groups": 1, "chunk_size": 16},
}
SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
SIZES |= {"intermediate_size": 128, "max_position_embeddings": 512}


def make_tokenizer():
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet(), "show_progress": False}
    core.train_from_iterator(
        [TEXT], trainers.BpeTrainer(vocab_size=288, special_tokens=["<|turn|>", "<|done|>", "<|endoftext|>"], **options)
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|done|>", chat_template=TEMPLATE)


def make_checkpoint(name, folder):
    family = name.partition(":")[0]
    usual = transformers.CONFIG_MAPPING[family]()
    sizes = {usual.attribute_map.get(key, key): value for key, value in SIZES.items() if hasattr(usual, key)}
    ids = {"vocab_size": 288, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(type(usual)(**(sizes | ids | FAMILIES[name]))).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            noise = torch.randn_like(parameter)
            parameter.copy_(parameter + 0.2 * noise if parameter.ndim == 1 else noise / parameter.shape[-1] ** 0.5)
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return model
