"""Runs whole programs on a device: under `diff`, or compiled with CUDA graphs under the recorder."""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from stand_in import BUILD

CLI = BUILD / "bin" / "genscope-cli"
PROGRAM = """
import sys, torch, transformers
from transformers.models.llama import modeling_llama

device, mode = sys.argv[1:]
if mode == "wrong":
    def rotate_half(x):
        return torch.cat(x.chunk(2, -1)[::-1], -1)
    modeling_llama.rotate_half = rotate_half
torch.manual_seed(0)
sizes = dict(hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4, vocab_size=96)
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(initializer_range=0.2, **sizes)).eval().to(device)
options = dict(max_new_tokens=12, min_new_tokens=12, do_sample=False)
if mode == "compiled":
    compiling = transformers.CompileConfig(**(dict(backend="eager", mode=None) if device == "cpu" else {}))
    compiling._compile_all_devices = True
    options |= dict(cache_implementation="static", compile_config=compiling)
print(model.generate(torch.tensor([[5, 17, 42, 8, 23, 61, 9]], device=device), **options).tolist())
assert (mode == "compiled") == hasattr(model, "_compiled_call")
"""


def output_of(*command):
    environment = os.environ | {"PYTHONPATH": str(BUILD / "share" / "genscope" / "python")}
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=False).stdout


def diff(script, device):
    right, wrong = (shlex.join([sys.executable, str(script), device, mode]) for mode in ("right", "wrong"))
    told = json.loads(output_of(CLI, "diff", "--run", right, "--run", wrong, "--json"))
    assert told["diverged"], told["message"]
    assert told["cause"]["places"][0]["function"] == "rotate_half", told["cause"]
    print("ok   diff names the function at fault")


def compiled(script, device):
    """On a GPU, transformers compiles its decode step with CUDA graphs."""
    trace, program = script.with_suffix(".gstrace"), [script, device, "compiled"]
    plain = output_of(sys.executable, *program)
    recorded = output_of(sys.executable, "-m", "genscope", "record", "--verify", "-o", trace, *program)
    assert plain.startswith("[[5, 17"), plain
    assert recorded == plain, f"recorded, it prints {recorded} and not {plain}"
    verdict = json.loads(output_of(CLI, "check", trace, "--json"))
    assert (verdict["verdict"], verdict["reference"]["judged"]) == ("clean", 12), verdict
    print("ok   a compiled model gives the same tokens, and all of its steps are held to the reference")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["diff", "compiled"])
    parser.add_argument("--device", default="cuda:0", choices=["cuda:0", "cpu"])
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "program.py")
        script.write_text(PROGRAM)
        {"diff": diff, "compiled": compiled}[given.check](script, given.device)


if __name__ == "__main__":
    main()
