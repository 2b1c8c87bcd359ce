"""A mismatch is followed down to its cause, and proved; an exception is explained; rounding is measured."""

import re
from pathlib import Path

import handwritten
import numpy as np
import pytest
import torch
import transformers as tf
import zoo
from composite import FEW, llama
from programs import PROMPT

from genscope.reference.checks import distances


def decode(model, shift=0, steps=3):
    cache = tf.DynamicCache()
    logits = model(PROMPT, past_key_values=cache).logits
    for _ in range(steps):
        position = torch.tensor([[cache.get_seq_length() + shift]])
        logits = model(logits[:, -1:].argmax(-1), past_key_values=cache, position_ids=position).logits


def spoiled(model, part, change):
    """`change` is applied to what that part of the last layer gives, in decode steps alone."""
    module = model.model.layers[-1].get_submodule(part)

    class Spoiled(type(module)):
        def forward(self, x):
            return change(super().forward(x)) if x.shape[1] == 1 else super().forward(x)

    module.__class__ = Spoiled
    return model


def first(trace):
    return trace.verdict()["findings"][0]


def test_a_proof_covers_only_what_its_experiment_changed(record):
    unproved, proved = (first(record(llama(), lambda model: decode(model, 2), verify)) for verify in (False, True))
    length = PROMPT.shape[1]
    assert (unproved["proof"], unproved["cause"]) == (None, None)
    assert (
        proved["proof"]
        == f"With position {length + 2} in place of {length}, the reference reproduces the step's logits."
    )
    assert proved["message"] == unproved["message"]  # why the loop gave that position is still unknown


@pytest.mark.parametrize("cache", ["tuple", "buffer"])
@pytest.mark.parametrize("kernel", ["sdpa", "matmul"])
def test_a_wrong_mask_is_proved_over_any_cache(record, cache, kernel):
    trace = record(zoo.Net(zoo.Form(cache, kernel, mistake="top left")), zoo.decode, verify=True)
    mask, mismatch = trace.verdict()["findings"]
    assert (mask["rule"], mask["proof"].startswith("With only the keys that the step saw")) == ("mask-causality", True)
    assert "The query sees 1 key, expected 7" in mismatch["message"]


def test_one_of_two_faults_is_not_proved_to_be_all(record):
    trace = record(spoiled(llama(), "mlp.up_proj", torch.neg), lambda model: decode(model, 2), verify=True)
    assert [each["proof"] for each in trace.verdict()["findings"]] == [None, None]


@pytest.mark.parametrize(
    "part", ["input_layernorm", "self_attn.q_proj", "self_attn.v_proj", "post_attention_layernorm", "mlp.up_proj"]
)
def test_the_first_wrong_part_is_named(record, part):
    finding = first(record(spoiled(llama(), part, lambda x: 1.5 * x), decode, verify=True))
    assert (finding["rule"], finding["step"], finding["layer"]) == ("reference-mismatch", 1, 1)
    assert f"{part} is the first part that does not" in finding["message"]


def test_a_layer_that_broadcasts(record):
    def program(model):
        model.model.layers[0].mlp.register_forward_hook(lambda *each: each[2][:, 0] if each[2].shape[1] == 1 else None)
        model.generate(torch.cat([PROMPT, PROMPT.flip(1)]), **FEW)

    finding = first(record(llama(), program, throws=RuntimeError))
    assert (finding["rule"], finding["step"], finding["layer"]) == ("layer-shape", 1, 0)


@pytest.mark.parametrize(("factor", "words"), [(0, "all zeros"), (0.5, "do not match the configuration")])
def test_a_wrong_rotary_table(record, factor, words):
    model = llama()
    model.model.rotary_emb.inv_freq *= factor
    finding = first(record(model, decode))
    assert (finding["rule"], finding["step"], words in finding["message"]) == ("position-encoding", 0, True)


def feed_a_cached_prompt(model):
    model(PROMPT[:, :0], past_key_values=model(PROMPT).past_key_values)


def add_rows_of_another_batch(model):
    kept = torch.zeros(3, 1, 32)
    return model(PROMPT.repeat(2, 1)).logits[..., :32] + kept


def view_for_one_position(model):
    class Narrow(torch.nn.Module):
        def forward(self, x):
            return x.view(1, 1, 32)

    model.model.layers[1].mlp = Narrow()
    model(PROMPT)


@pytest.mark.parametrize(
    ("program", "words"),
    [
        (lambda model: model(torch.tensor([[5, 96]])), "id 96, but the embedding table has only 96 rows"),
        (
            lambda model: model(PROMPT).past_key_values.seen_tokens,
            r"Cache has no seen_tokens in the installed release of transformers",
        ),
        (feed_a_cached_prompt, "given no token, because the cache already holds"),
        (add_rows_of_another_batch, r"kept \[3, 1, 32\].* 2 is the batch size of step 0"),
        (view_for_one_position, r"view.* x \[1, (\d+), 32\].* \1 is the number of positions fed"),
        (lambda model: {}[model(PROMPT).logits.dim()], r"KeyError: 3\. It was raised in <lambda>"),
    ],
)
def test_an_exception_is_explained(record, program, words):
    finding = first(record(llama(), program, throws=Exception))
    assert finding["rule"] == "step-failed"
    assert re.search(words, finding["message"])


@pytest.mark.parametrize("name", ["mask", "cos", "past_cache", "other"])
def test_a_name_or_an_exceptions_text_gives_no_cause(record, name):
    def program(model):
        model(PROMPT)
        exec(f"{name} = torch.zeros(2, 5); raise IndexError('index out of range: tensor a (5) must match (7)')")

    finding = first(record(llama(), program, throws=IndexError))
    assert (finding["rule"], finding["cause"], finding["fix"]) == ("step-failed", None, None)


def test_a_finding_has_its_places_and_its_part(record):
    finding = first(record(llama(), view_for_one_position, throws=RuntimeError))
    thrown, *_, called = finding["places"]
    lines = Path(__file__).read_text().splitlines()
    assert (lines[thrown["line"] - 1].strip(), lines[called["line"] - 1].strip()) == (
        "return x.view(1, 1, 32)",
        "model(PROMPT)",
    )
    assert (Path(thrown["file"]).name, thrown["function"].rpartition(".")[2]) == ("test_causes.py", "forward")
    assert (called["function"], finding["part"]) == ("view_for_one_position", "model.layers.1")
    wrong = first(record(llama(), lambda model: decode(model, 2)))
    assert [place["function"] for place in wrong["places"]] == ["decode"]
    assert wrong["message"] == " ".join(filter(None, (wrong[name] for name in ("facts", "cause", "fix"))))


def test_the_recorder_measures_a_distance_as_the_checker_does(record):
    trace = record(spoiled(llama(), "mlp.down_proj", lambda x: 1.5 * x), decode, verify=True)
    (theirs,) = [each for each in trace.references if each["step"] == 1 and "indices" in each]
    ours = [np.append(layer["projection"], layer["norm"]) for layer in trace.steps[1]["layers"]]
    found = distances(np.array(ours)[:, None], np.concatenate([theirs["projection"], theirs["norm"][..., None]], 2))
    told = float(re.search(r"([\d.]+)%", first(trace)["facts"])[1])
    assert 100 * found[1, 0] == pytest.approx(told, rel=0.05)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_held_to_its_own_rounding(record, dtype):
    """The fault lies within the tolerance of a trace that has no floor."""
    size = {torch.bfloat16: 1.12, torch.float16: 1.02}[dtype]
    assert record(llama().to(dtype), lambda model: decode(model, steps=20), verify=True).findings() == []
    model = spoiled(llama(), "mlp.down_proj", lambda x: size * x).to(dtype)
    finding = first(record(model, decode, verify=True))
    off, allowed = map(float, re.findall(r"([\d.]+)%", finding["message"]))
    assert (finding["rule"], finding["layer"]) == ("reference-mismatch", 1)
    assert allowed < off < {torch.bfloat16: 20, torch.float16: 3}[dtype]


def test_check_with_a_model_and_diff_use_a_floor(record, cli, path, tmp_path):
    llama().save_pretrained(tmp_path / "model")
    right = record(llama().bfloat16(), decode, verify=True)
    assert right.findings("--model", tmp_path / "model") == []
    kept = path.rename(tmp_path / "right.gstrace")
    wrong = record(spoiled(llama(), "mlp.down_proj", lambda x: 1.12 * x).bfloat16(), decode)
    assert [rule for rule, _ in wrong.findings("--model", tmp_path / "model")] == ["reference-mismatch"]
    assert cli("diff", kept, path, status=1)["layer"] == 1
    kept.unlink()
    spoilt = path.rename(tmp_path / "wrong.gstrace")
    record(llama().bfloat16(), decode)
    assert cli("diff", spoilt, path, status=1)["cause"]["part"] == "model.layers.1.mlp"


def test_a_hand_loop_that_keeps_rejected_drafts(record):
    def program(model, crops):
        cache = tf.DynamicCache()
        token = model(PROMPT, past_key_values=cache).logits[:, -1:].argmax(-1)
        for _ in range(5):
            token = model(torch.cat([token, PROMPT[:, :2]], 1), past_key_values=cache).logits[:, :1].argmax(-1)
            if crops:
                cache.crop(-2)

    assert record(llama(), lambda model: program(model, True)).findings() == []
    assert record(llama(), lambda model: program(model, False)).findings() == [("input-continuity", 2)]


def test_a_rotation_by_a_count_that_layer_0_has_advanced(record):
    class Rotary(torch.nn.Module):
        def forward(self, x, start):
            angles = torch.arange(start, start + x.shape[1])[:, None]
            return x * angles.cos() + x.flip(-1) * angles.sin()

    class Turning(handwritten.Attention):
        def forward(self, x, kv):
            start = kv[0].shape[2] + self.ahead if kv else 0
            return super().forward(self.rotary(x, start), kv)

    model = handwritten.Decoder()
    for index, block in enumerate(model.blocks):
        block.attention.__class__, block.attention.rotary, block.attention.ahead = Turning, Rotary(), index
    finding = first(record(model, handwritten.decode, verify=True))
    assert (finding["step"], finding["layer"], "already advanced" in finding["cause"]) == (1, 1, True)
