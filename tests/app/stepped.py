"""Scripts for the tests of ssh and of agents, and what transformers makes of the same inputs."""

import torch
import transformers

PROMPT = [5, 9, 17, 33, 4]
LOOP = """import sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained({checkpoint!r}, dtype=torch.float32)
print("arguments", ascii(sys.argv[1:]))
cache, fed, past, answer = None, torch.tensor([{prompt}]), 0, []
for step in range({steps}):
    positions = torch.arange(fed.shape[1])[None] + {past}
    out = model(fed, position_ids=positions, past_key_values=cache)
    cache, past, fed = out.past_key_values, past + fed.shape[1], out.logits[:, -1:].argmax(-1)
    answer.append(fed.item())
    {each_step}
print("answer", answer)
{ending}
"""
LINE_OF_CALL = 7
WRONG_MLP = """import sys, torch, transformers
from transformers.models.llama import modeling_llama
def forward(self, x):
    gate = torch.nn.functional.gelu(self.gate_proj(x))
    return self.down_proj(gate * self.up_proj(x))
if sys.argv[1:] != ["right"]:
    modeling_llama.LlamaMLP.forward = forward
model = transformers.AutoModelForCausalLM.from_pretrained({checkpoint!r}, dtype=torch.float32)
model.generate(torch.tensor([{prompt}]), max_new_tokens=3, do_sample=False)
"""
LINE_OF_GELU = 4


def loop(file, checkpoint, is_right=True, steps=4, each_step="", ending=""):
    """Unless it is right, its positions start from 0 at every step."""
    given = {"past": "past" if is_right else 0, "steps": steps, "each_step": each_step, "ending": ending}
    file.write_text(LOOP.format(checkpoint=str(checkpoint), prompt=PROMPT, **given))
    return file


def wrong_mlp(file, checkpoint):
    file.write_text(WRONG_MLP.format(checkpoint=str(checkpoint), prompt=PROMPT))
    return file


class Answers:
    def __init__(self, checkpoint):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)

    def rows(self, *parts):
        """Each part is a list of ids, or an array of embeddings."""
        table = self.model.get_input_embeddings()
        return torch.cat([(table if isinstance(each, list) else torch.clone)(torch.tensor(each)) for each in parts])

    @torch.no_grad()
    def logits(self, *parts):
        return self.model(inputs_embeds=self.rows(*parts)[None], use_cache=False).logits[0, -1].numpy()

    def generate(self, count, *parts):
        ids = []
        for _ in range(count):
            ids.append(int(self.logits(*parts, *([ids] if ids else [])).argmax()))
        return ids

    def output_of(self, module, *parts):
        outputs = []
        with self.model.get_submodule(module).register_forward_hook(lambda *given: outputs.append(given[2])):
            self.logits(*parts)
        return outputs[0].numpy()
