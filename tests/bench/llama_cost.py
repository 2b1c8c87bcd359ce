"""What recording adds to llama.cpp's decode step, and what comparing a large GGUF file costs.

    python tests/bench/llama_cost.py record LLAMA_BENCH MODEL.gguf [ROUNDS]
    python tests/bench/llama_cost.py compare FOLDER [LAYERS]

`record` runs llama-bench plainly and recorded in turn, and compares their median steps. `compare` writes a
checkpoint with Llama 3 8B's sizes and a Q8_0 file of it into FOLDER, which takes 25 GB, and times `diff` on them.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

CLI = Path(__file__).parents[2] / "build" / "bin" / "genscope-cli"


def seconds_of_steps(*command):
    done = subprocess.run([*command, "-p", "0", "-n", "32", "-r", "3", "-o", "json"], capture_output=True, check=True)
    return [each / 32e9 for each in json.loads(done.stdout)[0]["samples_ns"]]


def record(bench, model, rounds=40):
    times = {"plain": [], "recorded": []}
    with tempfile.TemporaryDirectory() as folder:
        before = {"plain": [], "recorded": [CLI, "record", "-o", f"{folder}/run.gstrace", "--"]}
        for turn in range(int(rounds)):
            for name in sorted(times, reverse=turn % 2):
                times[name] += seconds_of_steps(*before[name], bench, "-m", model)
    plain, recorded = map(statistics.median, times.values())
    print(f"{1e3 * plain:.2f} ms, and {1e3 * recorded:.2f} ms recorded: {recorded / plain - 1:+.1%}")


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
