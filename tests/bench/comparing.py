"""The time and memory of `diff`. Two checkpoints stand beside a script that prints their KL divergence, and two
programs beside their own time.

usage: comparing.py
"""

import json
import math
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from huggingface_hub import snapshot_download

CLI = Path(__file__).parents[2] / "build" / "bin" / "genscope-cli"
PORTS, NAMES = Path(__file__).parents[1] / "app" / "compare", ("plain", "fused")
PEER = """
import sys, torch, transformers as tf
ids = torch.arange(100, 164)[None]
a, b = (tf.AutoModelForCausalLM.from_pretrained(each, dtype=torch.float32)(ids).logits for each in sys.argv[1:])
print(torch.nn.functional.kl_div(b.log_softmax(-1), a.softmax(-1), reduction="batchmean"))
"""


def measure(name, *command):
    start = time.monotonic()
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    seconds, code = time.monotonic() - start, os.waitstatus_to_exitcode(status)
    print(f"{name}: {seconds:.1f} s, {usage.ru_maxrss / 1e6:.2f} GB, exit status {code}")


def write_hollow_8b(folder):
    """Llama 3's shapes, in a sparse file of zeros."""
    width, inner, vocabulary = 4096, 14336, 128256
    layer = {f"self_attn.{name}_proj": [width if name in "qo" else 1024, width] for name in "qkvo"}
    layer |= {"mlp.gate_proj": [inner, width], "mlp.up_proj": [inner, width], "mlp.down_proj": [width, inner]}
    shapes = {f"model.layers.{index}.{name}": shape for index in range(32) for name, shape in layer.items()}
    header, end = {}, 0
    for name, shape in (shapes | {"model.embed_tokens": [vocabulary, width], "lm_head": [vocabulary, width]}).items():
        begin, end = end, end + 2 * math.prod(shape)
        header[name + ".weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [begin, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    folder.mkdir()
    (folder / "config.json").write_text('{"model_type": "llama"}')
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
    return folder


with tempfile.TemporaryDirectory() as scratch:
    patterns = dict(allow_patterns=["*.json", "model.safetensors"], ignore_patterns=["onnx/*"])
    good = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", **patterns)
    copy = shutil.copytree(good, Path(scratch, "copy"))
    measure("diff, SmolLM2-135M", CLI, "diff", good, copy)
    measure("transformers, SmolLM2-135M", sys.executable, "-c", PEER, good, copy)
    measure("diff --files-only, 8B", CLI, "diff", "--files-only", *(write_hollow_8b(Path(scratch, n)) for n in "ab"))
    ids = ",".join(map(str, range(500, 540)))
    plain, fused = (shlex.join([sys.executable, str(PORTS / f"{n}_llama.py"), good, "bfloat16", ids]) for n in NAMES)
    measure("the two programs alone", "sh", "-c", f"{plain}; {fused}")
    # The last of these hides in bfloat16's rounding, and so takes the most runs.
    for mistake in ("right", "tiled", "relu"):
        measure(f"diff --run, {mistake}", CLI, "diff", "--run", plain, "--run", f"{fused} {mistake}")
