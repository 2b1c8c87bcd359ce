"""wide_checkpoint.py FOLDER: writes a model whose embedding table is 32,768 by 4,096, and a script that runs it."""

import sys
from pathlib import Path

import torch
import transformers

SCRIPT = """import pathlib, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(pathlib.Path(__file__).parent / "model")
model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=2, do_sample=False)
"""

folder = Path(sys.argv[1])
transformers.logging.disable_progress_bar()
config = transformers.LlamaConfig(
    vocab_size=32768, hidden_size=4096, intermediate_size=64, num_hidden_layers=1, tie_word_embeddings=True
)
transformers.LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(folder / "model")
(folder / "script.py").write_text(SCRIPT)
