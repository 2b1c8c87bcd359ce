"""GGUF files, which the makers' writer makes here from a tiny checkpoint. tests/real holds them to llama.cpp itself."""

import json
import random
import re
import shutil
import subprocess

import gguf
import numpy as np
import pytest
import torch
from gguf_families import TEMPLATE, make_checkpoint
from tokenizers import Tokenizer

from genscope.base.errors import InputError
from genscope.conversion.comparison import compare
from genscope.conversion.gguf_file import GgufFile

Q, K, UP, GATE = (f"blk.1.{role}.weight" for role in ("attn_q", "attn_k", "ffn_up", "ffn_gate"))


def paired(rows, heads):
    return rows.reshape(heads, 2, -1, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)


def unpaired(rows, heads):
    return rows.reshape(heads, -1, 2, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)


class Conversion:
    def __init__(self, folder):
        self.folder, self.model = folder, make_checkpoint("llama", folder)
        stored = json.loads((folder / "tokenizer.json").read_text())["model"]
        tokens = sorted(stored["vocab"], key=stored["vocab"].get)
        own = {"block_count": 2, "embedding_length": 64, "context_length": 512, "feed_forward_length": 128}
        own |= {"attention.head_count": 4, "attention.head_count_kv": 2, "attention.layer_norm_rms_epsilon": 1e-6}
        text = {"model": "gpt2", "pre": "gpt-2", "tokens": tokens, "eos_token_id": 1, "bos_token_id": 0}
        text |= {"merges": [" ".join(pair) for pair in stored["merges"]], "token_type": [3] * 3 + [1] * 285}
        self.right = {f"llama.{key}": value for key, value in own.items()} | {"tokenizer.chat_template": TEMPLATE}
        self.right |= {f"tokenizer.ggml.{key}": value for key, value in text.items()}
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
        for name, values in self.model.state_dict().items():
            heads = {"q_proj": 4, "k_proj": 2}.get(name.split(".")[-2])
            self.right[names.get_name(name, (".weight",))] = paired(values.numpy(), heads) if heads else values.numpy()

    def write(self, path, changes=(), kind="F32", **options):
        writer, kind = gguf.GGUFWriter(path, "llama", **options), gguf.GGMLQuantizationType[kind]
        for key, value in (self.right | dict(changes)).items():
            if isinstance(value, np.ndarray) and value.ndim > 1:
                writer.add_tensor(key, gguf.quantize(np.ascontiguousarray(value), kind), raw_dtype=kind)
            elif isinstance(value, np.ndarray):
                writer.add_tensor(key, value)
            elif value is not None:
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path

    def judge(self, path):
        return compare(self.folder, path, lambda share: None)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return Conversion(tmp_path_factory.mktemp("checkpoint"))


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def with_row(values, row, value):
    return np.where(np.arange(len(values))[:, None] == row, np.float32(value), values)


def replaced(items, index, item):
    return [*items[:index], item, *items[index + 1 :]]


MISTAKES = {
    r"attn_q.* rotary permutation of the rows was made twice": lambda c: {Q: paired(c[Q], 4)},
    r"attn_k.* with its rows in another order": lambda c: {K: paired(c[K], 4)},
    r"attn_k.* permutation of the rows for 4 heads, but it has 2": lambda c: {K: paired(unpaired(c[K], 2), 4)},
    r"attn_v.* which does not belong there": lambda c: {"blk.0.attn_v.weight": paired(c["blk.0.attn_v.weight"], 2)},
    r"output_norm.* with the offset of \+1": lambda c: {"output_norm.weight": c["output_norm.weight"] + 1},
    r"ffn_gate.* is swapped with blk.1.ffn_up": lambda c: {UP: c[GATE], GATE: c[UP]},
    r"blk.1.ffn_up.* belong in blk.0.ffn_up": lambda c: {UP: c["blk.0.ffn_up.weight"]},
    r"ffn_up.* scaled by 1\.(1[4-6])": lambda c: {UP: c[UP] * 1.15},
    r"ffn_up.* is all zeros": lambda c: {UP: c[UP] * 0},
    r"ffn_up.* is missing from the file": lambda c: {UP: None},
    r"ffn_up.* has the shape \[96, 64\]": lambda c: {UP: c[UP][:96]},
    r"ffn_up.* in 1 of its 128 rows, the first of which is row 7": lambda c: {UP: with_row(c[UP], 7, 0)},
    r"output.weight is missing, so llama.cpp uses the token embedding": lambda c: {"output.weight": None},
    r"RoPE base is 10000 in the checkpoint, .* 500000": lambda c: {"llama.rope.freq_base": 5e5},
    r"RoPE scaling is none .* linear": lambda c: {"llama.rope.scaling.factor": 2.0},
    r"layer_norm_rms_epsilon is 1e-06 .* 1e-05": lambda c: {"llama.attention.layer_norm_rms_epsilon": 1e-5},
    r"pre-tokenizer is \"qwen2\", and \"gpt-2\" splits": lambda c: {"tokenizer.ggml.pre": "qwen2"},
    r"Token 9 is .* but \"other\"": lambda c: {
        "tokenizer.ggml.tokens": replaced(c["tokenizer.ggml.tokens"], 9, "other")
    },
    r"<\|turn\|>.* does not mark it": lambda c: {
        "tokenizer.ggml.token_type": replaced(c["tokenizer.ggml.token_type"], 0, 1)
    },
    r"put a BOS token before each prompt": lambda c: {"tokenizer.ggml.add_bos_token": True},
    r"EOS token is 0 .* ends at 1": lambda c: {"tokenizer.ggml.eos_token_id": 0},
    r"has no chat template": lambda c: {"tokenizer.chat_template": None},
    r"chat template writes .*model": lambda c: {"tokenizer.chat_template": TEMPLATE.replace("assistant", "model")},
}


@pytest.mark.parametrize("kind", ["F16", "Q4_0"])
@pytest.mark.parametrize("says", MISTAKES)
def test_a_mistake_is_named(made, tmp_path, says, kind):
    first = made.judge(made.write(tmp_path / "m.gguf", MISTAKES[says](made.right), kind)).faults[0]
    assert re.search(says, f"{first.facts} {first.cause}"), first


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", "Q8_0", "Q5_1", "Q4_0"])
def test_a_sound_file_has_no_fault(made, tmp_path, kind):
    respelled = {"tokenizer.chat_template": "{# the same prompts #}" + TEMPLATE, "llama.context_length": 128}
    report = made.judge(made.write(tmp_path / "m.gguf", respelled, kind))
    assert (report.faults, report.unjudged) == ([], [])
    stored = gguf.dequantize(
        gguf.quantize(made.right[UP], gguf.GGMLQuantizationType[kind]), gguf.GGMLQuantizationType[kind]
    )
    error = np.linalg.norm(stored - made.right[UP]) / np.linalg.norm(made.right[UP])
    assert next((each.rounding for each in report.differences if each.name == UP), 0) == pytest.approx(error, rel=1e-3)


def test_a_lost_blank_before_the_text_is_named(made, tmp_path):
    letters = ["<unk>", "<s>", "</s>", "▁", *map(chr, range(33, 317))]
    pieces = {"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": letters}
    right = made.write(tmp_path / "right.gguf", pieces)
    wrong = made.write(tmp_path / "wrong.gguf", pieces | {"tokenizer.ggml.add_space_prefix": False})
    [fault] = compare(right, wrong, lambda share: None).faults
    assert fault.fix == "Set tokenizer.ggml.add_space_prefix to true."


def test_a_tokenizer_that_cannot_be_loaded_does_not_pass(made, tmp_path):
    folder, path = shutil.copytree(made.folder, tmp_path / "checkpoint"), made.write(tmp_path / "m.gguf")
    (folder / "tokenizer.json").write_text("{")
    assert "cannot load the checkpoint's tokenizer" in compare(folder, path, lambda share: None).unjudged[0]


def test_a_split_file_is_read_whole_from_any_of_its_parts(made, tmp_path):
    made.write(tmp_path / "m.gguf", {UP: made.right[UP] * 2}, split_max_tensors=8)
    first, second, third = sorted(tmp_path.glob("m-*.gguf"))
    assert [each.name for each in made.judge(second).differences if each.is_fault] == [UP]
    third.unlink()
    with pytest.raises(InputError, match=f"{third.name}: No such file"):
        GgufFile(first)


def test_a_damaged_file_is_refused_or_read_and_nothing_else(made, tmp_path):
    path = made.write(tmp_path / "m.gguf", kind="Q8_0")
    whole, draw = path.read_bytes(), random.Random(0)
    header = gguf.GGUFReader(path).data_offset
    for size in [5, 23, *draw.sample(range(24, header), 20), header, len(whole) - 100]:
        path.write_bytes(whole[:size])
        with pytest.raises(InputError, match=r"m\.gguf: the file is cut short"):
            GgufFile(path)
    refused = 0
    for place in [*range(0, 200, 3), *draw.sample(range(header), 200)]:
        path.write_bytes(whole[:place] + bytes([draw.choice([0, 0x7F, 0xFF])]) + whole[place + 1 :])
        try:
            GgufFile(path)
        except InputError:
            refused += 1
    assert refused > 50


def test_diff_takes_either_order_and_two_files(cli, made, tmp_path):
    wrong = made.write(tmp_path / "sha256-0a1b", {"llama.rope.freq_base": 5e5}, "Q8_0")  # as ollama names its files
    told = cli("diff", wrong, made.folder, status=1)
    assert told["cause"]["rule"] == "config-mismatch"
    assert [told["differences"][0][key] for key in ("name", "a", "b")] == ["llama.rope.freq_base", "500000", "10000"]
    exact = made.write(tmp_path / "exact.gguf")
    assert cli("diff", exact, made.write(tmp_path / "small.gguf", kind="Q4_0"))["diverged"] is False
    assert "10000 in the first file" in cli("diff", exact, wrong, status=1)["message"]


def test_inspect(cli, made, tmp_path):
    told = cli("inspect", made.write(tmp_path / "m.gguf", kind="Q8_0"))
    assert [told["model"][key] for key in ("family", "dtype")] == ["llama", "Q8_0"]
    assert told["model"]["parameters"] == made.model.num_parameters()
    assert told["weight_bytes"] == {"disk": sum(each.n_bytes for each in gguf.GGUFReader(tmp_path / "m.gguf").tensors)}


def test_a_file_runs_with_a_prefix_as_its_checkpoint_does(cli, made, tmp_path):
    prefix = torch.randn(3, 64, generator=torch.Generator().manual_seed(0)) / 8
    np.save(tmp_path / "prefix.npy", prefix.numpy())
    path, trace = made.write(tmp_path / "m.gguf"), tmp_path / "run.gstrace"
    inputs = ["--embeds", tmp_path / "prefix.npy", "--prompt", "the quiet harbour", "--max-new-tokens", 1]
    cli("run", path, *inputs, "--logits", tmp_path / "logits.npy", "--trace", trace)
    ids = torch.tensor(Tokenizer.from_file(str(made.folder / "tokenizer.json")).encode("the quiet harbour").ids)
    due = made.model(inputs_embeds=torch.cat([prefix, made.model.get_input_embeddings()(ids)])[None]).logits[0, -1]
    np.testing.assert_allclose(np.load(tmp_path / "logits.npy").ravel(), due.detach().numpy(), atol=1e-4)
    assert cli("replay", trace)["diverged"] is False


def compiled(folder, name, source, *options):
    (folder / f"{name}.cpp").write_text(source)
    subprocess.run(["c++", f"{name}.cpp", "-o", name, *options], cwd=folder, check=True)
    return folder / name


def recorded(build, folder, *command):
    words = [build / "bin" / "genscope-cli", "record", "-o", folder / "run.gstrace", "--", *command]
    return subprocess.run(words, capture_output=True, text=True, check=False)


def test_a_static_build_is_named_and_left_to_run(build, tmp_path):
    program = compiled(tmp_path, "llama-cli", '#include <cstdio>\nint main() { puts("GGML_ASSERT"); return 7; }')
    done = recorded(build, tmp_path, program)
    assert (done.returncode, done.stdout) == (7, "GGML_ASSERT\n")
    assert f"{program} runs unrecorded, because it is a static build" in done.stderr


def test_a_ggml_that_is_not_understood_is_named_and_left_to_run(build, tmp_path):
    compute = 'extern "C" int ggml_backend_sched_graph_compute_async(void*, void*)'
    compiled(tmp_path, "libggml-base.so", compute + '{ return 5; } extern "C" void ggml_init() {}', "-shared", "-fPIC")
    main = compute + "; int main() { return ggml_backend_sched_graph_compute_async(nullptr, nullptr); }"
    done = recorded(build, tmp_path, compiled(tmp_path, "main", main, "-L.", "-lggml-base", f"-Wl,-rpath,{tmp_path}"))
    assert done.returncode == 5
    assert f"does not understand this build of {tmp_path}/libggml-base.so" in done.stderr
    assert not (tmp_path / "run.gstrace").exists()


def test_record_replaces_no_file_of_the_users(build, tmp_path):
    (tmp_path / "run.gstrace").write_text("notes")
    done = recorded(build, tmp_path, "touch", tmp_path / "ran")
    assert (done.returncode, (tmp_path / "run.gstrace").read_text(), (tmp_path / "ran").exists()) == (2, "notes", False)
