"""A model is held to its library's own, and to itself in other circumstances."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F
import transformers as tf
from witnessed import MLP, Attention, Port, assert_clean, first_of, loop, new_llama, ported, publish, stored

RULE = "witness-mismatch"


class DefaultBase(Attention):
    theta = 10000.0


class Gelu(MLP):
    def forward(self, x):
        return self.down_proj(F.gelu(self.gate_proj(x)) * self.up_proj(x))


class FusedWhenServing(MLP):
    is_right = False

    def forward(self, x):
        if self.training or self.is_right:
            return self.down_proj(F.silu(self.gate_proj(x)) * F.dropout(self.up_proj(x), 0.5, self.training))
        return self.down_proj(F.silu(self.up_proj(x)) * self.gate_proj(x))


class Squares(MLP):
    def forward(self, x):
        large = 400 * self.up_proj(x)
        return self.down_proj(large / (large.pow(2).mean(-1, keepdim=True) + 1).sqrt())


@pytest.fixture
def folder(tmp_path):
    return publish(tmp_path / "model")


def test_a_port_is_held_to_the_checkpoint_that_it_opened_and_deleted(watch, folder):
    def program():
        model = ported(stored(folder), attention=DefaultBase)
        shutil.rmtree(folder)
        loop(model)

    found = first_of(watch(program), RULE, "error", "10000", "50000")
    assert (found["layer"], found["places"][0]["function"]) == (0, "rotate")


def test_a_right_port_is_clean_in_bfloat16(watch, folder):
    assert_clean(watch(lambda: loop(ported(stored(folder)).bfloat16())), "library model", "float32", "weight files")


def test_a_patch_may_be_deliberate(watch, folder, monkeypatch):
    monkeypatch.setattr(tf.models.llama.modeling_llama.LlamaMLP, "forward", Gelu.forward)
    verdict = watch(lambda: loop(tf.AutoModelForCausalLM.from_pretrained(folder)))
    assert first_of(verdict, RULE, "warning", "gelu", "on purpose")["places"][0]["function"] == "Gelu.forward"


def test_the_library_is_not_asked_about_its_own_model(watch, folder):
    verdict = watch(lambda: loop(tf.AutoModelForCausalLM.from_pretrained(folder)))
    assert_clean(verdict, "plain attention")
    assert "library model" not in verdict["witnesses"]


def test_the_verdict_says_that_there_was_no_time_for_the_library(watch, folder):
    verdict = watch(lambda: loop(ported(stored(folder), mlp=Gelu)), verify=None)
    assert "--verify" in verdict["unchecked_because"][RULE]


def test_a_checkpoint_that_was_named_must_be_heard(watch, tmp_path):
    other = publish(tmp_path / "other", hidden_size=64)
    verdict = watch(lambda: loop(Port()), verify=None, checkpoint=str(other))
    assert (verdict["verdict"], "width" in verdict["incomplete_because"][0]) == ("incomplete", True)


def test_audit_takes_a_port_without_generate(python, folder, tmp_path):
    (tmp_path / "port.py").write_text(
        "from pathlib import Path\nfrom test_witness_models import *\n"
        "def make(): return ported(stored(Path('model')), mlp=Gelu)"
    )
    done = python("genscope", "audit", "port.py:make", "--model", folder, "--json")
    assert done.returncode == 1, done.stderr
    first_of(json.loads(done.stdout)["cases"][0], RULE, "error", "gelu", "silu")


def test_a_checkpoint_that_does_not_exist_is_refused(python, tmp_path):
    (tmp_path / "app.py").write_text("print('ran')")
    done = python("genscope", "record", "--model", tmp_path / "nowhere", "app.py")
    assert (done.returncode, done.stdout, "nowhere" in done.stderr) == (2, "", True)


def test_the_serving_branch_is_held_to_the_training_branch(watch, monkeypatch):
    found = first_of(watch(lambda: loop(Port(mlp=FusedWhenServing)), None), RULE, "warning", "training branch")
    assert found["places"][0]["function"] == "FusedWhenServing.forward"
    monkeypatch.setattr(FusedWhenServing, "is_right", True)
    assert_clean(watch(lambda: loop(Port(mlp=FusedWhenServing))), "training branch")


def test_an_overflow_that_leaves_no_nan_shows_in_float32(watch):
    weights = {name.removeprefix("model."): each for name, each in new_llama().state_dict().items()}
    found = first_of(watch(lambda: loop(ported(weights, mlp=Squares).half())), RULE, "error", "float32", "pow")
    assert found["places"][0]["function"] == "Squares.forward"
    assert_clean(watch(lambda: loop(ported(weights, mlp=Squares).bfloat16())), "float32")


def test_a_kernel_is_held_to_eager_attention(watch):
    def unscaled(module, query, key, value, attention_mask, **options):
        return F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=1.0).transpose(1, 2), None

    tf.AttentionInterface.register("unscaled", unscaled)
    verdict = watch(lambda: loop(new_llama(attn_implementation="unscaled")), None)
    assert "unscaled" in first_of(verdict, RULE, "warning", "eager attention")["places"][0]["function"]


def test_the_witnesses_leave_the_model_as_it_was(watch):
    models = []
    watch(lambda: loop(models.append(Port(mlp=FusedWhenServing).half()) or models[0]))
    assert not any(part.training for part in models[0].modules())
    assert {weight.dtype for weight in models[0].parameters()} == {torch.float16}


class OwnLoop(torch.nn.Module):
    """Calls the library's layers without a mask, which only a fused kernel takes for a causal one."""

    def __init__(self, model, boost=1):
        super().__init__()
        self.embed, self.layers, self.rotary = model.model.embed_tokens, model.model.layers, model.model.rotary_emb
        self.norm, self.head, self.boost = model.model.norm, model.lm_head, boost
        self.eval()

    def forward(self, ids):
        x = self.embed(ids) * self.boost
        turns = self.rotary(x, torch.arange(ids.shape[1])[None])
        for layer in self.layers:
            x = layer(x, position_embeddings=turns)
        return self.head(self.norm(x))


@pytest.mark.parametrize("boost", [1, 3])
def test_a_loop_of_the_programs_own_over_the_librarys_layers(watch, folder, boost):
    verdict = watch(lambda: loop(OwnLoop(tf.AutoModelForCausalLM.from_pretrained(folder), boost)))
    assert_clean(verdict, "library model") if boost == 1 else first_of(verdict, RULE, "warning", "on purpose")


def test_eager_attention_that_gets_no_mask_is_no_witness(watch, monkeypatch):
    monkeypatch.setattr("transformers.models.llama.modeling_llama.create_causal_mask", lambda **_: None)
    verdict = watch(lambda: loop(new_llama()))
    assert_clean(verdict)
    assert "not causal" in " ".join(verdict["notes"])
