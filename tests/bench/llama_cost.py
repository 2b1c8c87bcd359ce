"""What recording adds to llama.cpp's decode step, and what comparing a large GGUF file costs.

    python tests/bench/llama_cost.py record LLAMA_BENCH MODEL.gguf [ROUNDS]
    python tests/bench/llama_cost.py compare FOLDER [LAYERS]

`record` runs llama-bench plainly and recorded at once, and lets each go on for 50 ms in turn, so that a machine
whose speed drifts slows both alike. `compare` writes a checkpoint with Llama 3 8B's sizes and a Q8_0 file of it into
FOLDER, which takes 25 GB, and times `diff` on them.
"""

import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CLI = Path(__file__).parents[2] / "build" / "bin" / "genscope-cli"


def seconds_in_turns(commands):
    """Of a step of each command, which has half of the time."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "start_new_session": True}
    runs = [subprocess.Popen([*each, "-p", "0", "-n", "16", "-r", "20", "-o", "json"], **options) for each in commands]
    try:
        while all(run.poll() is None for run in runs):
            for going, waiting in (runs, runs[::-1]):
                os.killpg(waiting.pid, signal.SIGSTOP)
                os.killpg(going.pid, signal.SIGCONT)
                time.sleep(0.05)
    finally:
        for run in runs:
            if run.returncode is None:
                os.killpg(run.pid, signal.SIGCONT)
    # At either end, one of the two has the machine to itself.
    return [statistics.mean(json.loads(run.communicate()[0])[0]["samples_ns"][2:-4]) / 32e9 for run in runs]


def record(bench, model, rounds=7):
    with tempfile.TemporaryDirectory() as folder:
        plain = [bench, "-m", model]
        both = [plain, [CLI, "record", "-o", f"{folder}/run.gstrace", "--", *plain]]
        times = [seconds_in_turns(both) for _ in range(int(rounds))]
    added = [recorded / plain - 1 for plain, recorded in times]
    step = 1e3 * statistics.median(plain for plain, _ in times)
    print(f"{step:.1f} ms, and {statistics.median(added):.1%} more ({min(added):.1%} to {max(added):.1%})")


def write_large(folder, layers):
    import gguf
    import torch
    import transformers
    from safetensors.torch import save_file

    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(num_hidden_layers=layers, vocab_size=128256, **sizes)
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = {name: each.shape for name, each in transformers.LlamaForCausalLM(config).named_parameters()}
    writer, names = (
        gguf.GGUFWriter(folder / "model.gguf", "llama"),
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers),
    )
    for key, value in {
        "block_count": layers,
        "embedding_length": 4096,
        "attention.head_count": 32,
        "attention.head_count_kv": 8,
    }.items():
        writer.add_uint32(f"llama.{key}", value)
    made = {}  # tensors of one shape have the same values, which saves most of the time
    for name, shape in shapes.items():
        if shape not in made:
            values = (torch.randn(shape) / 64).bfloat16()
            made[shape] = values, {}
        values, stored = made[shape]
        save_file({name: values}, folder / f"{name}.safetensors")
        is_rotated = "q_proj" in name or "k_proj" in name
        if is_rotated not in stored:
            rows = values.view(-1, 2, 64, 4096).transpose(1, 2).reshape(shape) if is_rotated else values
            kind = gguf.GGMLQuantizationType["Q8_0" if len(shape) > 1 else "F32"]
            stored[is_rotated] = gguf.quantize(rows.float().numpy(), kind), kind
        writer.add_tensor(names.get_name(name, (".weight",)), stored[is_rotated][0], raw_dtype=stored[is_rotated][1])
    index = {"weight_map": {name: f"{name}.safetensors" for name in shapes}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def compare(folder, layers=32):
    if not Path(folder, "model.gguf").exists():
        write_large(Path(folder), int(layers))
    subprocess.run(["/usr/bin/time", "-f", "%e s, %M kB", CLI, "diff", folder, Path(folder, "model.gguf")], check=True)


if __name__ == "__main__":
    {"record": record, "compare": compare}[sys.argv[1]](*sys.argv[2:])
