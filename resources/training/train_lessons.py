"""Train the three tiny models for the faults that the demo model cannot have, and write them to resources/lessons.

usage: train_lessons.py [NAME...]
"""

import random
import shutil
import sys
from pathlib import Path

import torch
import transformers as tf
from tokenizers import Tokenizer
from train_demo import END_ID, train

RESOURCES = Path(__file__).parent.parent
STEPS = 500


def new_models(vocabulary: int) -> dict[str, tf.PreTrainedModel]:
    tokens = {"vocab_size": vocabulary, "bos_token_id": END_ID, "eos_token_id": END_ID, "pad_token_id": END_ID}
    sizes = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 12}
    decoder = {**tokens, **sizes, "num_attention_heads": 4, "num_key_value_heads": 2}
    gpt2 = tf.GPT2Config(**tokens, n_embd=48, n_layer=2, n_head=4, n_inner=96, n_positions=256)
    gpt2.resid_pdrop = gpt2.embd_pdrop = gpt2.attn_pdrop = 0.0
    gemma = tf.Gemma3TextConfig(
        **decoder, sliding_window=4, query_pre_attn_scalar=12, layer_types=["sliding_attention", "full_attention"]
    )
    mrope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 2, 2], "mrope_interleaved": True}
    # The vision tower is never used, so it is as small as one can be.
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "patch_size": 1}
    qwen = tf.Qwen3VLConfig(
        text_config={**decoder, "rope_parameters": mrope},
        vision_config={**vision, "out_hidden_size": 48, "num_position_embeddings": 4, "deepstack_visual_indexes": []},
        tie_word_embeddings=True,
    )
    return {
        "tiny-gpt2": tf.GPT2LMHeadModel(gpt2),
        "tiny-gemma3": tf.Gemma3ForCausalLM(gemma),
        "tiny-qwen3-vl": tf.Qwen3VLForConditionalGeneration(qwen),
    }


def main() -> None:
    torch.manual_seed(0)
    tokenizer_file = RESOURCES / "demo" / "tokenizer.json"
    tokenizer = Tokenizer.from_file(str(tokenizer_file))
    for name, model in new_models(tokenizer.get_vocab_size()).items():
        if sys.argv[1:] and name not in sys.argv[1:]:
            continue
        train(model, tokenizer, random.Random(0), STEPS)
        model.eval().bfloat16().save_pretrained(RESOURCES / "lessons" / name)
        shutil.copy(tokenizer_file, RESOURCES / "lessons" / name)


if __name__ == "__main__":
    main()
