"""`run --tensor`, and the edits that change a tensor, against hooks on transformers' own model."""

import re
import sys

import numpy as np
import pytest
import torch
import transformers

PROMPT = [5, 6, 7, 30, 9, 11]
IDS = ("--ids", ",".join(map(str, PROMPT)), "--ignore-eos", "--no-verify")
FAMILIES = "gemma3 gpt2 llama mamba mamba2 mistral nemotron-h nemotron-h-moe qwen2 qwen3 qwen3-vl".split()
# The engine has no such step, or transformers does not call the module but reads its weights.
NOT_OF_ENGINE = re.compile(r"rotary|drop|conv1d|mixer\.act$|\.experts|\.gate$|latent_proj|dt_proj")
PYTHON = ("--python", sys.executable)
SCRIPT = """
import sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
model.generate(torch.tensor([[5, 6, 7, 30, 9, 11]]), max_new_tokens=3, min_new_tokens=3, do_sample=False)
"""


def load(folder):
    kind = transformers.AutoModelForImageTextToText if "vl" in folder.name else transformers.AutoModelForCausalLM
    return kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def outputs_of(model, ids):
    """By module, of its first call in one pass without a cache."""
    found = {}

    def keep(name, output):
        found.setdefault(name, (output if isinstance(output, torch.Tensor) else output[0]).clone().numpy())

    hooks = [
        part.register_forward_hook(lambda _, given, output, name=name: keep(name, output))
        for name, part in model.named_modules()
        if name
    ]
    with torch.no_grad():
        model(input_ids=torch.tensor([ids]), use_cache=False)
    for hook in hooks:
        hook.remove()
    return found


def export(cli, folder, run, wanted):
    """`wanted` are steps and paths. Gives the run's object, and their arrays."""
    files = [folder / f"{number}.npy" for number in range(len(wanted))]
    flags = [f"--tensor={step}:{path}={file}" for (step, path), file in zip(wanted, files, strict=True)]
    return cli("run", *flags, *run), dict(zip(wanted, map(np.load, files), strict=True))


def assert_as_transformers(cli, tmp_path, model, run, names):
    result, found = export(cli, tmp_path, run, [(step, name) for step in (0, 1) for name in names])
    first, second = outputs_of(model, PROMPT), outputs_of(model, PROMPT + result["rows"][0]["ids"][:1])
    for (step, name), ours in found.items():
        whole = (second if step else first)[name]
        axis = next(axis for axis, size in enumerate(second[name].shape) if size != first[name].shape[axis])
        due = whole.take([-1], axis) if step or name == "lm_head" else whole
        assert ours.shape == due.shape, (step, name)
        np.testing.assert_allclose(ours, due, atol=2e-5 * max(np.abs(due).max(), 1), err_msg=f"{step}:{name}")


@pytest.mark.parametrize(
    ("family", "flags"), [*((each, ()) for each in FAMILIES), ("qwen3", ("--devices", "cpu:0,cpu:1", "--tp", "2"))]
)
def test_each_module_of_the_engine_gives_what_transformers_does(cli, checkpoints, tmp_path, family, flags):
    model = load(checkpoints / family)
    names = [name for name in outputs_of(model, PROMPT) if not NOT_OF_ENGINE.search(name)]
    names = [name for name in names if name != "model" or family != "qwen3-vl"]
    assert len(names) > 10
    assert_as_transformers(cli, tmp_path, model, [checkpoints / family, *IDS, "--max-new-tokens=2", *flags], names)


def test_a_checkpoint_in_python_and_a_script_give_every_module(cli, checkpoints, tmp_path):
    folder, script = checkpoints / "gemma3", tmp_path / "script.py"
    script.write_text(SCRIPT)
    model = load(folder)
    # transformers calls this one for each of a set of layer types, in an order that differs between processes.
    names = [name for name in outputs_of(model, PROMPT) if name != "model.rotary_emb"]
    assert_as_transformers(cli, tmp_path, model, [folder, *IDS, "--max-new-tokens=2", *PYTHON], names[::4])
    assert_as_transformers(cli, tmp_path, model, [script, *PYTHON, "--no-verify", "--", folder], names)


@pytest.mark.parametrize("flags", [(), ("--devices", "cpu:0,cpu:1", "--tp", "2"), PYTHON])
def test_attention_the_cache_and_the_weights_are_those_of_transformers(cli, checkpoints, tmp_path, flags):
    model, part = load(checkpoints / "llama"), "model.layers.1.self_attn"
    names = [f"{part}/attention", f"{part}/keys", f"{part}/values", f"{part}.q_proj.weight", "logits"]
    run = [checkpoints / "llama", *IDS, "--max-new-tokens=1", *flags]
    found = export(cli, tmp_path, run, [(0, name) for name in names])[1]
    with torch.no_grad():
        out = model(torch.tensor([PROMPT]), output_attentions=True, use_cache=True)
    cached, weight = out.past_key_values.layers[1], model.get_parameter(names[3]).detach()
    for name, due in zip(
        names, [out.attentions[1], cached.keys, cached.values, weight, out.logits[:, -1:]], strict=True
    ):
        assert found[0, name].shape == due.shape, name
        np.testing.assert_allclose(found[0, name], due, atol=5e-5, err_msg=name)


def test_a_state_and_the_experts_routing_are_those_of_transformers(cli, checkpoints, tmp_path):
    model = load(checkpoints / "nemotron-h-moe")
    kinds = {type(layer.mixer).__name__: index for index, layer in enumerate(model.model.layers)}
    mamba, moe = (next(index for name, index in kinds.items() if word in name) for word in ("Mamba", "MoE"))
    wanted = [(0, f"model.layers.{mamba}.mixer/state"), (0, f"model.layers.{moe}.mixer/routing")]
    run = [checkpoints / "nemotron-h-moe", *IDS, "--max-new-tokens=1"]
    state, routing = export(cli, tmp_path, run, wanted)[1].values()
    routed = []
    model.model.layers[moe].mixer.experts.register_forward_pre_hook(lambda _, given: routed.extend(given[1:]))
    with torch.no_grad():
        model(torch.tensor([PROMPT]), use_cache=False)
    np.testing.assert_allclose(routing[0], torch.zeros(routing.shape[1:]).scatter(1, *routed), atol=1e-5)
    theirs = export(cli, tmp_path, [*run, *PYTHON], wanted[:1])[1][wanted[0]]
    assert np.abs(theirs).max() > 0
    np.testing.assert_allclose(state, theirs, atol=1e-5)


def zero_head(_, given):
    mixed = given[0].clone()
    mixed.unflatten(-1, (4, -1))[:, len(PROMPT) :, 2] = 0
    return mixed


def from_step_one(change):
    def hook(_, given, output):
        changed = output.clone()
        changed[:, len(PROMPT) :] = change(changed[:, len(PROMPT) :])
        return changed

    return hook


@pytest.mark.parametrize("flags", [(), ("--devices", "cpu:0,cpu:1", "--tp", "2"), PYTHON])
def test_edits_of_tensors_do_what_hooks_do(cli, checkpoints, tmp_path, flags):
    """All from step 1, of which only the patch ends there."""
    model, folder = load(checkpoints / "llama"), tmp_path / "my vectors, é"
    width, layers = model.config.hidden_size, model.model.layers
    vector, patch = torch.randn(width, generator=torch.manual_seed(0)), torch.randn(1, 1, width)
    folder.mkdir()
    np.save(folder / "v.npy", vector)
    np.save(folder / "p.npy", patch)
    edits = [
        "silence-head layer=1 head=2",
        "silence-part part=model.layers.1.mlp",
        f"steer part=model.layers.0 from={folder / 'v.npy'} scale=-0.5",
        f"patch from={folder / 'p.npy'} part=model.layers.0.mlp.down_proj",
    ]
    run = [checkpoints / "llama", *IDS, "--max-new-tokens=4", "--logits", tmp_path / "logits.npy", *flags]
    result = cli("run", *run, *(f"--edit=1:{each}" for each in edits), "--trace", tmp_path / "a.gstrace")
    layers[1].self_attn.o_proj.register_forward_pre_hook(zero_head)
    layers[1].mlp.register_forward_hook(from_step_one(torch.zeros_like))
    layers[0].register_forward_hook(from_step_one(lambda later: later - 0.5 * vector))
    layers[0].mlp.down_proj.register_forward_hook(from_step_one(lambda later: torch.cat([patch, later[:, 1:]], 1)))
    with torch.no_grad():
        due = model(torch.tensor([PROMPT + result["rows"][0]["ids"][:3]])).logits[:, -4:]
    np.testing.assert_allclose(np.load(tmp_path / "logits.npy"), due, atol=5e-5)
    if not flags:
        (folder / "v.npy").unlink()
        assert cli("replay", tmp_path / "a.gstrace")["diverged"] is False


@pytest.mark.parametrize("flags", [(), PYTHON])
def test_a_silenced_row_is_a_row_of_zeros(cli, checkpoints, tmp_path, flags):
    model = load(checkpoints / "gpt2")
    rows = 0.1 * torch.randn(3, model.config.hidden_size, generator=torch.manual_seed(0))
    np.save(tmp_path / "rows.npy", rows)
    run = [checkpoints / "gpt2", "--embeds", tmp_path / "rows.npy", *IDS, "--max-new-tokens=1", *flags]
    cli("run", *run, "--edit=0:silence-row index=1", "--logits", tmp_path / "logits.npy")
    rows[1] = 0
    with torch.no_grad():
        fed = torch.cat([rows, model.get_input_embeddings()(torch.tensor(PROMPT))])
        np.testing.assert_allclose(
            np.load(tmp_path / "logits.npy"), model(inputs_embeds=fed[None]).logits[:, -1:], atol=5e-5
        )


def test_what_cannot_be_had_is_refused_and_no_file_is_lost(cli, checkpoints, tmp_path):
    run, out = ["run", checkpoints / "llama", *IDS, "--max-new-tokens=2"], tmp_path / "out.npy"
    assert "A layer is called model.layers." in cli(*run, f"--tensor=0:layers.0={out}", status=2)
    assert "took no step 7" in cli(*run, f"--tensor=7:lm_head={out}", status=2)
    assert "expected STEP:PATH=OUT.npy" in cli(*run, "--tensor=lm_head", status=2)
    assert "no module of that name" in cli(*run, "--edit=0:silence-part part=mlp", status=2)
    np.save(out, np.ones((1, 6, 5), np.float32))
    assert "30 values" in cli(*run, f"--edit=0:steer part=model.layers.0 from={out}", status=2)
    assert "left alone" in cli(*run, f"--tensor=0:lm_head={out}", status=2)
    assert np.load(out).shape == (1, 6, 5)
    for force in (["--force"], []):
        cli(*run, f"--tensor=0:model.norm={out}", *force)
