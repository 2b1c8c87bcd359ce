"""What recording adds to a program's peak memory, and how many positions --verify runs. usage: recorder_memory.py [N]

The model is a small Llama with a vocabulary of 152,000, and N the length of its prompt. Each run is a process of its
own, beside the same program unrecorded.
"""

import resource
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

import torch
import transformers

import genscope
from genscope.reference import passes


def generate(model, prompt):
    model.generate(prompt, max_new_tokens=8)


def flash(model, prompt):
    """A stand-in for the kernel: like it, it takes no mask and calls nothing that the recorder watches."""
    kernel = torch.nn.functional.scaled_dot_product_attention

    def attend(module, query, key, value, mask, **options):
        return kernel(query, key, value, is_causal=query.shape[2] > 1).transpose(1, 2), None

    transformers.AttentionInterface.register("flash_stand_in", attend)
    model.config._attn_implementation = "flash_stand_in"
    generate(model, prompt)


def beams(model, prompt):
    model.generate(prompt, num_beams=4, max_new_tokens=300)


def in_chunks(model, prompt):
    """Its logits count from the first position on."""
    cache = model(prompt[:, :1]).past_key_values
    for piece in prompt[:, 1:].split(500, 1):
        model(piece, past_key_values=cache, logits_to_keep=1)


PROGRAMS = {each.__name__: each for each in (generate, in_chunks, flash, beams)}


def run(name, length, trace):
    sizes = dict(vocab_size=152_000, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=2)
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**sizes, max_position_embeddings=length + 400, eos_token_id=None)
    model, fed = transformers.LlamaForCausalLM(config).eval(), []
    # A pass calls no hook, so it is counted where it asks for its memory.
    model.model.embed_tokens.register_forward_pre_hook(lambda _, given: fed.append(given[0].numel()))
    require_room = passes.require_room
    passes.require_room = lambda *given: fed.append(given[2] * given[3]) or require_room(*given)
    with torch.no_grad(), genscope.record(model, trace, verify=True) if trace else nullcontext():
        PROGRAMS[name](model, torch.randint(152_000, (1, length)))
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024, sum(fed))


def main(length):
    for name in PROGRAMS:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, __file__, str(length), name]
            plain, recorded = (
                list(map(int, subprocess.check_output([*command, trace]).split()))
                for trace in ("", str(Path(folder) / "run.gstrace"))
            )
        print(f"{name}: {plain[0]} MB, and {recorded[0] - plain[0]} MB more recorded;", end=" ")
        print(f"verifying runs {recorded[1] / plain[1] - 1:.2f} times its {plain[1]} positions", flush=True)


if __name__ == "__main__":
    size = int(sys.argv[1]) if len(sys.argv) > 1 else 32_000
    run(sys.argv[2], size, sys.argv[3]) if len(sys.argv) > 2 else main(size)
