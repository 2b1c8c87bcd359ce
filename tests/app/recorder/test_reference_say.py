"""The reference follows what the program meant, or has no say. A bug beside that is still found."""

import contextvars
import functools
from unittest import mock

import pytest
import torch
import transformers as tf
from handwritten import Attention, Decoder, decode
from programs import generate, padded_batch
from torch import nn

SCALE = contextvars.ContextVar("scale", default=1.0)


def with_decode_bug(module):
    kind = type(module)

    def forward(self, x, *args, **kwargs):
        return kind.forward(self, x, *args, **kwargs) * (1.5 if x.shape[1] == 1 else 1)

    module.__class__ = type("Off", (kind,), {"forward": forward})


def why_no_say(trace):
    verdict = trace.verdict()
    assert verdict["findings"] == []
    return verdict["unchecked_because"]["reference-mismatch"]


def steer_new_tokens(layer, vector):
    layer.register_forward_hook(lambda module, given, out: out + vector if out.shape[1] == 1 else None)


def steer_last_position_in_place(layer, vector):
    def hook(module, given, out):
        out[:, -1] += vector

    layer.mlp.register_forward_hook(hook)


def project_out_of_the_input(layer, vector):
    layer.register_forward_pre_hook(lambda module, given: (given[0] - (given[0] @ vector)[..., None] * vector,))


def silence_attention(layer, vector):
    layer.self_attn.register_forward_hook(lambda module, given, out: (out[0] * 0, *out[1:]))


def add_noise_to_a_named_input(layer, vector):
    def hook(module, args, kwargs):
        return args, kwargs | {"hidden_states": kwargs["hidden_states"] + torch.rand_like(kwargs["hidden_states"])}

    layer.self_attn.register_forward_pre_hook(hook, with_kwargs=True)


@pytest.mark.parametrize(
    "steer",
    [
        steer_new_tokens,
        steer_last_position_in_place,
        project_out_of_the_input,
        silence_attention,
        add_noise_to_a_named_input,
    ],
)
@pytest.mark.parametrize("has_bug", [False, True])
def test_what_a_hook_changes_is_replayed(load, record, steer, has_bug):
    model = load("llama")
    steer(model.model.layers[0], 0.2 * torch.randn(model.config.hidden_size, generator=torch.manual_seed(0)))
    if has_bug:
        with_decode_bug(model.model.layers[1].self_attn.o_proj)
    trace = record(model, lambda model: model.generate(**padded_batch(), max_new_tokens=3), verify=True)
    assert (trace.is_verified(), trace.findings()) == (True, [("reference-mismatch", 1)] * has_bug)


def test_a_hook_may_come_and_go_within_a_sequence(record):
    def program(model):
        cache = model(torch.tensor([[3, 4, 5]]))[1]
        with model.blocks[0].register_forward_hook(lambda module, given, out: out * 2):
            model(torch.tensor([[6]]), cache)
        model(torch.tensor([[7]]), cache)
        model(torch.tensor([[3, 4, 5, 6, 7]]))

    trace = record(Decoder(), program, verify=True)
    assert (trace.is_verified(), trace.findings()) == (True, [])


def test_a_hook_on_the_head_or_on_a_mask_leaves_no_say(load, record):
    model = load("llama")
    with model.lm_head.register_forward_hook(lambda module, given, out: out * 2):
        assert "hooks outside the decoder" in why_no_say(record(model, generate, verify=True))
    model.model.rotary_emb.register_forward_hook(lambda module, given, out: tuple(each[0, -1] for each in out))
    model.model.rotary_emb.register_forward_hook(lambda module, given, out: tuple(each[None, None] for each in out))
    trace = record(model, lambda model: model(torch.tensor([[5, 6, 7]])), verify=True)
    assert "a hook changes" in trace.verdict()["unchecked_because"]["reference-mismatch"]


class Tuned(Decoder):
    """It takes a strength for the whole call, and one for each row."""

    def forward(self, idx, cache=None, strength=1, of_rows=None):
        cache = cache or [[] for _ in self.blocks]
        past = cache[0][0].shape[2] if cache[0] else 0
        x = (self.wte(idx) + self.wpe(torch.arange(past, past + idx.shape[1]))) * strength * SCALE.get()
        x = x if of_rows is None else x * torch.tensor(of_rows)[:, None, None]
        for block, kv in zip(self.blocks, cache, strict=True):
            x = block(x, kv)
        return self.head(x), cache


@pytest.mark.parametrize("has_bug", [False, True])
def test_each_sequence_and_row_has_its_own_arguments(record, has_bug):
    def program(model):
        for length, options in [(3, {"strength": 2}), (1, {"strength": 3}), (3, {"of_rows": [0.5, 2.0]}), (3, {})]:
            cache = model(torch.full((2, length), 7), **options)[1]
            model(torch.tensor([[8], [9]]), cache, **options)

    model = Tuned()
    if has_bug:
        with_decode_bug(model.blocks[1].mlp)
    trace = record(model, program, verify=True)
    assert (trace.is_verified(), trace.findings()) == (True, [("reference-mismatch", 1)] * has_bug)


def test_an_argument_that_changes_within_a_sequence_leaves_no_say(record):
    def program(model):
        cache = model(torch.tensor([[3, 4, 5, 6, 7, 8, 9, 3]]), strength=2)[1]
        model(torch.tensor([[8]]), cache, strength=3)

    assert "a different strength" in why_no_say(record(Tuned(), program, verify=True))


def test_a_library_s_hook_gives_each_row_its_own_value(load, record):
    def hand_over(module, args, kwargs, strengths):
        return args, kwargs | {"strengths": strengths}

    class ByRow(nn.Linear):
        def forward(self, x, strengths):
            return super().forward(x) * torch.tensor(strengths)[:, None, None]

    hand_over.__module__ = "peft.tuners"
    model = load("llama")
    part = model.model.layers[0].mlp.down_proj
    part.__class__ = ByRow
    part.register_forward_pre_hook(functools.partial(hand_over, strengths=[0.0, 3.0]), with_kwargs=True)
    trace = record(model, lambda model: model.generate(**padded_batch(), max_new_tokens=3), verify=True)
    # ByRow is this program's own change to the model, so only the library's model disagrees.
    assert (trace.is_verified(), trace.findings()) == (True, [("witness-mismatch", 0)])
    assert "all zeros" in trace.verdict()["findings"][0]["message"]


def test_a_library_s_hook_that_is_added_anew_for_each_call_changes_nothing(record):
    def program(model):
        fed, cache = torch.tensor([[3, 4, 5]]), None
        for _ in range(3):
            with model.blocks[0].register_forward_pre_hook(functools.partial(hook, names=["a"])):
                logits, cache = model(fed, cache)
            fed = logits[:, -1:].argmax(-1)

    def hook(module, given, names):
        return None

    hook.__module__ = "peft"
    with_decode_bug((model := Decoder()).blocks[1].mlp)
    assert record(model, program, verify=True).findings() == [("reference-mismatch", 1)]


@pytest.mark.parametrize("setting", ["flag", "count", "set", "vector", "class"])
def test_a_setting_that_holds_for_a_few_steps_is_no_bug(record, monkeypatch, setting):
    settings = {"flag": False, "count": 0, "set": set()}

    class Steered(nn.Linear):
        def forward(self, x):
            return super().forward(x) + self.vector + settings["flag"] + settings["count"] + len(settings["set"])

    def switch(is_on):
        if setting == "vector":
            mlp.vector.fill_(is_on)
        elif setting == "class":
            monkeypatch.setattr(Steered, "forward", nn.Linear.forward if is_on else forward)
        else:
            settings[setting] = {"flag": is_on, "count": 2 * is_on, "set": {1} if is_on else set()}[setting]

    def program(model):
        fed, cache = torch.tensor([[3, 4, 5]]), None
        for step in range(6):
            if step in (2, 4):
                switch(step == 2)
            logits, cache = model(fed, cache)
            fed = logits[:, -1:].argmax(-1)

    model, forward = Decoder(), Steered.forward
    mlp = model.blocks[0].mlp
    mlp.__class__, mlp.vector = Steered, torch.linspace(0, setting == "class", mlp.out_features)
    assert why_no_say(record(model, program, verify=True))


def test_a_patch_that_has_ended_before_the_pass_leaves_no_say(record):
    def program(model):
        with mock.patch.object(torch.Tensor, "tanh", torch.Tensor.sigmoid):
            decode(model)

    assert "different result than the program" in why_no_say(record(Decoder(), program, verify=True))


def test_what_a_wrapper_sets_for_its_call_leaves_no_say(record):
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = Decoder()

        def forward(self, idx):
            with mock.patch.object(torch.Tensor, "tanh", torch.Tensor.sigmoid):
                return self.inner(idx)

    trace = record(Wrapper(), lambda model: model(torch.tensor([[3, 4, 5]])), verify=True)
    assert "different result than the program" in why_no_say(trace)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("has_bug", [False, True])
def test_quantised_activations_widen_the_tolerance_by_what_they_round(record, has_bug):
    torch.manual_seed(0)
    model = torch.ao.quantization.quantize_dynamic(Decoder(), {nn.Linear})
    if has_bug:
        with_decode_bug(model.blocks[0])
    trace = record(model, decode, verify=True)
    assert (trace.is_verified(), trace.findings()) == (True, [("reference-mismatch", 1)] * has_bug)
    assert 0.01 < trace.verdict()["reference"]["tolerance"] < 0.3


@pytest.mark.filterwarnings("ignore")
def test_activations_that_round_too_coarsely_leave_no_say(load, record):
    model = torch.ao.quantization.quantize_dynamic(load("llama"), {nn.Linear})
    assert "quantises its activations" in why_no_say(record(model, generate, verify=True))


def test_a_failed_pass_gives_no_exception_as_its_reason(record):
    class Short(Attention):
        def forward(self, x, kv):
            return super().forward(x, kv)[:, [0, 1, 2, 3, 4][: x.shape[1]]]

    model = Decoder()
    model.blocks[0].attention.__class__ = Short
    why = why_no_say(record(model, decode, verify=True))
    assert ("could not be run on a whole sequence" in why, "Block.forward" in why, "Error" in why) == (
        True,
        True,
        False,
    )


def test_a_wrapper_that_takes_only_any_arguments(record):
    class Tuner(nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model, self.config = model, model.config

        def forward(self, *args, **kwargs):
            return self.model.forward(*args, **kwargs)

    sizes = dict(d_model=16, d_kv=8, d_ff=16, num_layers=2, num_heads=2, vocab_size=40, decoder_start_token_id=0)
    model = Tuner(tf.T5ForConditionalGeneration(tf.T5Config(**sizes))).eval()
    given = dict(input_ids=torch.tensor([[7, 8, 9]]), decoder_input_ids=torch.tensor([[0, 4, 5]]))
    trace = record(model, lambda model: model(**given), verify=True)
    assert (trace.is_verified(), trace.findings()) == (True, [])
