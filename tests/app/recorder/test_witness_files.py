"""A model is held to the files that its program read."""

import json
import shutil

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file
from witnessed import Port, assert_clean, first_of, loop, new_llama, ported, publish, stored

RULE, DOWN = "weight-loading", "layers.1.mlp.down_proj.weight"


@pytest.fixture
def weights(tmp_path):
    """Gives a function that reads them. With no config.json beside them, the library has no say."""

    def save(change=lambda tensors: None):
        tensors = {name.removeprefix("model."): each for name, each in new_llama().state_dict().items()}
        change(tensors)
        save_file(tensors, tmp_path / "model.safetensors")
        return lambda: stored(tmp_path)

    return save


def test_a_weight_under_a_wrong_name_is_never_loaded(watch, weights):
    read = weights(lambda tensors: tensors.update({"layers.1.mlp.down.weight": tensors.pop(DOWN)}))
    verdict = watch(lambda: loop(ported(read(), strict=False)))
    found = first_of(verdict, RULE, "error", DOWN, "never loaded", "layers.1.mlp.down.weight")
    assert (found["layer"], found["places"][0]["function"]) == (1, "ported")


def test_a_prefix_keeps_a_whole_file_out(watch, tmp_path):
    torch.save({"state": {f"module.{name}": each for name, each in Port().state_dict().items()}}, tmp_path / "last.pt")

    def program():
        torch.manual_seed(5)
        loop(ported(torch.load(tmp_path / "last.pt")["state"], strict=False))

    first_of(watch(program), RULE, "error", "never loaded", 'prefix "module."')


def test_loading_in_two_parts_is_no_fault(watch, weights):
    read = weights()

    def program():
        tensors = read()
        rest = {DOWN: tensors.pop(DOWN)}
        model = ported(tensors, strict=False)
        model.load_state_dict(rest, strict=False)
        loop(model)

    assert_clean(watch(program), "weight files")


@pytest.mark.parametrize("verify", [None, True])
def test_an_initialiser_runs_after_loading(watch, tmp_path, verify):
    folder = publish(tmp_path / "model")

    def program():
        model = tf.AutoModelForCausalLM.from_pretrained(folder)
        model.model.layers[0].mlp.up_proj.weight.normal_(0, 0.02)
        shutil.rmtree(folder)
        loop(model)

    first_of(watch(program, verify), RULE, "warning", "model.layers.0.mlp.up_proj.weight", "initialised again")


@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight.add_(0.05 * torch.randn_like(weight)),
        lambda weight: weight.copy_((weight * 8).round() / 8),
        lambda weight: weight.mul_(weight.abs() > 0.2),
        lambda weight: weight.zero_(),
    ],
    ids=["trained", "quantised", "pruned", "ablated"],
)
def test_weights_may_be_changed_on_purpose(watch, tmp_path, change):
    folder = publish(tmp_path / "model")

    def program():
        model = tf.AutoModelForCausalLM.from_pretrained(folder)
        change(model.model.layers[0].mlp.up_proj.weight)
        loop(model)

    assert_clean(watch(program), "weight files")


@pytest.mark.parametrize("applies_scale", [False, True])
def test_eight_bit_values_need_their_scale(watch, weights, applies_scale):
    def quantise(tensors):
        scale = tensors[f"{DOWN}_scale"] = tensors[DOWN].abs().max() / 448
        tensors[DOWN] = (tensors[DOWN] / scale).to(torch.float8_e4m3fn)

    def program():
        tensors = read()
        scale = tensors.pop(f"{DOWN}_scale")
        loop(ported(tensors | {DOWN: tensors[DOWN].float() * (scale if applies_scale else 1)}))

    read = weights(quantise)
    if applies_scale:
        assert_clean(watch(program), "weight files")
    else:
        first_of(watch(program), RULE, "error", "raw eight-bit", f"{DOWN}_scale")


def test_a_bias_that_nothing_takes(watch, weights):
    read = weights(lambda tensors: tensors.update({"layers.0.self_attn.q_proj.bias": torch.randn(32)}))
    first_of(watch(lambda: loop(ported(read(), strict=False))), RULE, "warning", "q_proj.bias", "never loads")


def test_a_layer_that_is_never_called(watch, weights):
    read = weights()
    first_of(watch(lambda: loop(ported(read(), depth=-1))), RULE, "warning", "layers.1", "never called")


def test_another_models_file_is_no_witness(watch, weights, tmp_path):
    weights()

    def program():
        load_file(tmp_path / "model.safetensors")
        loop(Port())

    assert_clean(watch(program))


def test_no_witness_is_heard_with_no_verify(watch, weights):
    read = weights()
    verdict = watch(lambda: loop(ported(read(), depth=-1)), verify=False)
    assert (verdict["findings"], RULE in verdict["without_witness"]) == ([], True)


@pytest.mark.parametrize("is_chosen", [False, True])
def test_a_setting_that_the_library_does_not_apply(watch, tmp_path, is_chosen):
    """transformers 5.17 gives an older Olmo 3's rope_theta only to its layers of full attention."""
    sizes = dict(vocab_size=96, hidden_size=32, intermediate_size=48, num_hidden_layers=4, num_attention_heads=4)
    tf.Olmo3ForCausalLM(tf.Olmo3Config(**sizes)).save_pretrained(tmp_path)
    settings = json.loads((tmp_path / "config.json").read_text()) | {"rope_theta": 20000}
    chosen = {kind: each | {"rope_theta": 7e4} for kind, each in settings.pop("rope_parameters").items()}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    options = dict(rope_parameters=chosen) if is_chosen else {}
    verdict = watch(lambda: loop(tf.AutoModelForCausalLM.from_pretrained(tmp_path, **options)), None)
    if is_chosen:
        assert_clean(verdict, "config file")
    else:
        first_of(verdict, RULE, "warning", "rope_theta to 20000", "sliding_attention.rope_theta of 500000")


@pytest.mark.parametrize(("initial", "given"), [(1, 0.5), (1.0, 0.5), (1, 128.0)])
def test_fractions_that_are_loaded_into_integers(watch, initial, given):
    def program():
        model = Port()
        model.norm.register_buffer("scale", torch.tensor([initial]))
        model.load_state_dict(model.state_dict() | {"norm.scale": torch.tensor([given])})
        loop(model)

    if type(initial) is int and given < 1:
        first_of(watch(program), RULE, "error", "truncated", "norm.scale")
    else:
        assert_clean(watch(program))


@pytest.mark.parametrize("written", ["never", "anew", "in place", "through data", "by a step"])
def test_a_buffer_that_to_empty_leaves_unwritten(watch, weights, written):
    def program():
        with torch.device("meta"):
            model = Port()
            model.register_buffer("table", torch.zeros(100, 8), persistent=False)
        model.to_empty(device="cpu").load_state_dict(read())
        if written == "anew":
            model.table = torch.zeros(100, 8)
        elif written == "in place":
            model.table.zero_()
        elif written == "through data":
            model.table.data[1:] = torch.rand(99, 8)
        elif written == "by a step":
            model.norm.register_forward_hook(lambda *_: model.table[:1].zero_().shape and None)
        loop(model)

    read = weights()
    verdict = watch(program)
    first_of(verdict, RULE, "warning", "table", "uninitialised") if written == "never" else assert_clean(verdict)


def test_a_buffer_of_remote_code_that_from_pretrained_leaves_unwritten(watch, tmp_path):
    class Remote(tf.LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.model.register_buffer("slopes", torch.ones(4), persistent=False)

    publish(tmp_path)
    first_of(watch(lambda: loop(Remote.from_pretrained(tmp_path)), None), RULE, "warning", "model.slopes")


@pytest.mark.parametrize("has_norm", [False, True])
def test_a_final_norm_that_a_port_leaves_out(watch, weights, has_norm):
    def program():
        model = Port()
        model.norm = model.norm if has_norm else torch.nn.Identity()
        model.load_state_dict({name: each for name, each in read().items() if name in model.state_dict()})
        loop(model)

    read = weights()
    verdict = watch(program)
    assert_clean(verdict) if has_norm else first_of(verdict, RULE, "warning", "norm outside its layers")
