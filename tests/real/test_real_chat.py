"""A published chat model's template, over two turns, against transformers."""

import torch
from published import fetch, genscope
from transformers import AutoModelForCausalLM, AutoTokenizer


def test_two_turns_equal_those_of_transformers(tmp_path):
    folder = fetch("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    messages, start = [{"role": "system", "content": "Be brief."}], (folder, "--system", "Be brief.")
    for turn, question in enumerate(("Answer in one line.\nWhat is the capital of France?", "And of Spain?")):
        messages.append({"role": "user", "content": question})
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        reply = model.generate(**prompt, max_new_tokens=30, repetition_penalty=1.1)[0, prompt.input_ids.shape[1] :]
        trace, options = tmp_path / f"{turn}.gstrace", ("--max-new-tokens", 30, "--repetition-penalty", 1.1)
        out = genscope("run", *start, "--chat", question, "--dtype", "float32", *options, "--trace", trace)
        assert genscope("show", trace)["requests"][-1]["prompts"][0]["ids"] == prompt.input_ids[0].tolist()
        assert (out["rows"][0]["ids"], out["findings"]) == (reply.tolist(), [])
        messages.append({"role": "assistant", "content": tokenizer.decode(reply, skip_special_tokens=True)})
        start = ("--from", trace)
