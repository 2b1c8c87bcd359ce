"""The script in the README's picture. Its positions start again from 0 at each step."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)

log = " ".join(f"On day {day} the ship sailed {day * 7 % 90} miles." for day in range(1, 301))
chat = [{"role": "user", "content": f"{log}\nWhat is this log about?"}]
fed = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
print(f"The prompt has {fed.shape[1]} tokens.")

cache, answer = None, []
for _ in range(24):
    positions = torch.arange(fed.shape[1])[None]
    out = model(fed, position_ids=positions, past_key_values=cache, logits_to_keep=1)
    cache, fed = out.past_key_values, out.logits.argmax(-1)
    answer.append(fed.item())
print(tokenizer.decode(answer))
