"""llama_answers.py CHECKPOINT FOLDER: writes what transformers has inside a model, and what it makes of a prefix."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import torch
import transformers

OWN_CODE = """from transformers import LlamaConfig, LlamaForCausalLM
class OwnConfig(LlamaConfig):
    model_type = "own_code"
class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""
SCRIPT = """import sys, numpy, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained({checkpoint!r}, dtype=torch.float32)
ids = torch.tensor([[5, 6, 7, 30, 9, 11]])
given = dict(input_ids=ids)
if sys.argv[1:]:
    rows = torch.tensor(numpy.load(sys.argv[1]))[None]
    given = dict(inputs_embeds=torch.cat([rows, model.get_input_embeddings()(ids)], 1))
model.generate(**given, max_new_tokens=4, eos_token_id=None, do_sample=False)
"""

transformers.logging.disable_progress_bar()
torch.set_grad_enabled(False)
torch.manual_seed(0)
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32, attn_implementation="eager")
folder, prompt, steps = Path(sys.argv[2]), [5, 6, 7, 30, 9, 11], 4


def forward(rows, ids):
    fed = torch.cat([rows, model.get_input_embeddings()(torch.tensor(ids))])
    return model(inputs_embeds=fed[None], use_cache=True, output_attentions=True)


def generate(rows):
    ids = list(prompt)
    for _ in range(steps):
        ids.append(int(forward(rows, ids).logits[0, -1].argmax()))
    return ids


def save(name, values):
    np.save(folder / name, np.asarray(values, np.float32))


rows, other = torch.randn(2, 3, model.config.hidden_size)
nothing, outputs = rows[:0], []
plain = generate(nothing)
hook = model.model.layers[1].mlp.register_forward_hook(lambda *given: outputs.append(given[2]))
forward(nothing, plain[:-1])
hook.remove()
for step in range(steps):
    save(f"mlp{step}", outputs[0][:, len(prompt) + step - 1 if step else 0 : len(prompt) + step])

save("rows", rows)
save("other", other[:2])
ids = generate(rows)
with_it, without = forward(rows, ids[:-1]), forward(nothing, ids[:-1])
attention = torch.stack(with_it.attentions)[:, 0, :, -1]
lengths = torch.stack([layer.values[0].norm(dim=-1) for layer in with_it.past_key_values.layers])
lengths = lengths.repeat_interleave(attention.shape[1] // lengths.shape[1], 1)
save("shares", (attention * (lengths / lengths.median(-1, keepdim=True).values).clamp(max=1))[..., :3].sum(-1))
p, q = (out.logits[0, -steps:].softmax(-1) for out in (with_it, without))
chosen = range(steps), ids[-steps:]
save("effect", torch.stack([p[chosen], q[chosen], (p - q).abs().sum(-1) / 2], 1))
save("swept", [generate(scale * rows)[-steps:] for scale in (0.01, -2)])
blends = [*(torch.lerp(rows, other[[0, 0, 1]], share) for share in (0, 0.25, 0.5, 0.75)), other[:2]]
save("blended", [generate(each)[-steps:] for each in blends])
save("silenced", forward(rows * torch.tensor([[1], [0], [1]]), prompt).logits[0, -1])

(folder / "script.py").write_text(SCRIPT.format(checkpoint=sys.argv[1]))
own = shutil.copytree(sys.argv[1], folder / "own")
(own / "own.py").write_text(OWN_CODE)
classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
config = json.loads((own / "config.json").read_text()) | {"model_type": "own_code", "auto_map": classes}
(own / "config.json").write_text(json.dumps(config))
