"""Text models from transformers, with random weights that are large enough for damage to show."""

import atexit
import shutil
import tempfile

import torch
import transformers as tf

from tiny.inputs import BOS, EOS, HEADS, LAYERS, PAD, VOCAB, WIDTH

SPECIAL = {"pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS}
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": WIDTH,
    "intermediate_size": 64,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "initializer_range": 0.3,
}
TEXT = SIZES | SPECIAL | {"eos_token_id": None}
MILD = TEXT | {"initializer_range": 0.2}
WINDOW = 4


def build(kind, config):
    torch.manual_seed(0)
    return kind(config).eval()


def causal_lm(kind=tf.LlamaForCausalLM, **changes):
    return build(kind, kind.config_class(**SIZES | SPECIAL | changes))


def mild_lm(kind=tf.LlamaForCausalLM, **changes):
    """It has smaller weights, and no EOS."""
    return causal_lm(kind, **MILD | changes)


def gpt2(positions=64):
    sizes = {"vocab_size": VOCAB, "n_embd": WIDTH, "n_layer": 2, "n_head": 4}
    config = tf.GPT2Config(n_positions=positions, initializer_range=0.3, **sizes, **SPECIAL)
    return build(tf.GPT2LMHeadModel, config)


def gemma3(kind=tf.Gemma3ForCausalLM, window=WINDOW):
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": window}
    config = tf.Gemma3TextConfig(**TEXT, **layers, head_dim=8, query_pre_attn_scalar=8, attn_implementation="eager")
    return build(kind, config)


def llama4(kind=tf.Llama4ForCausalLM):
    """Layer 0 attends within chunks, and layer 1 to everything."""
    layers = {"no_rope_layers": [1, 0], "attention_chunk_size": WINDOW, "moe_layers": [], "intermediate_size_mlp": 64}
    return build(kind, tf.Llama4TextConfig(**TEXT, **layers, head_dim=8, attn_implementation="eager"))


def bart(start_token):
    sizes = {"layers": LAYERS, "attention_heads": HEADS, "ffn_dim": 64}
    config = tf.BartConfig(
        vocab_size=VOCAB,
        d_model=WIDTH,
        max_position_embeddings=64,
        init_std=0.3,
        decoder_start_token_id=start_token,
        forced_eos_token_id=None,
        **{f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()},
        **SPECIAL,
    )
    return build(tf.BartForConditionalGeneration, config)


def greedy(model, ids, mask=None, new=6, **options):
    """The logits of each generated token."""
    out = model.generate(
        ids,
        attention_mask=torch.ones_like(ids) if mask is None else mask,
        max_new_tokens=new,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return torch.stack(out.logits, 1)


def folder():
    """It outlives the program, as a downloaded model's folder does."""
    path = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, path, ignore_errors=True)
    return path
