"""Run by tests/real, which installs the two libraries."""

import accelerate
import peft
import pytest
import torch
import transformers as tf
from programs import NEW, PROMPT, generate, padded_batch

TASK = dict(task_type="CAUSAL_LM")
ADAPTERS = {
    "lora": peft.LoraConfig(**TASK, init_lora_weights=False),
    "prompt": peft.PromptTuningConfig(**TASK, num_virtual_tokens=3),
    "prefix": peft.PrefixTuningConfig(**TASK, num_virtual_tokens=3),
}


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_an_adapter_gives_no_finding(load, record, adapter):
    def program(model):
        inputs = dict(input_ids=PROMPT, attention_mask=torch.ones_like(PROMPT))
        return model(**inputs).logits, model.generate(**inputs, **NEW)

    model = peft.get_peft_model(load("llama"), ADAPTERS[adapter]).eval()
    expected = program(model)
    trace = record(model, program, verify=True)
    assert all(map(torch.equal, trace.result, expected))
    assert trace.findings() == []
    assert len(trace.steps) == 5
    assert trace.is_verified()
    assert trace.doubts() == []
    if adapter == "prompt":
        assert trace.steps[1]["origins"] == ["eee" + "p" * 10]
        assert trace.steps[1]["embeddings"][0]["computed"]


def test_a_soft_prompt_is_fed_once(load, record):
    def program(model):
        out = model(input_ids=PROMPT, use_cache=True)
        model(input_ids=out.logits[:, -1:].argmax(-1), past_key_values=out.past_key_values)

    trace = record(peft.get_peft_model(load("llama"), ADAPTERS["prompt"]).eval(), program)
    assert trace.findings()[0] == ("attachment-delivery", 1)


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_a_padded_batch_with_and_without_its_adapter(load, record, adapter):
    def program(model):
        model.generate(**padded_batch(), **NEW)
        with model.disable_adapter():
            model.generate(**padded_batch(), **NEW)
            model(input_ids=PROMPT)

    trace = record(peft.get_peft_model(load("llama"), ADAPTERS[adapter]).eval(), program)
    assert "attachment-delivery" not in dict(trace.findings())


def test_an_adapter_switched_off_between_calls(load, record):
    def program(model):
        generate(model)
        with model.disable_adapter():
            generate(model)

    trace = record(peft.get_peft_model(load("llama"), ADAPTERS["lora"]).eval(), program, verify=True)
    assert trace.findings() == []
    assert trace.is_verified()


def test_offloaded_layers_run_where_accelerate_puts_them(load, record, tmp_path):
    places = {"model.layers.1": "disk"}
    places |= {f"model.{name}": "cpu" for name in ("embed_tokens", "layers.0", "norm", "rotary_emb")}
    # Before version 5, transformers does not find the rotary base where this checkpoint has it.
    base = {"rope_theta": 1000.0} if tf.__version__ < "5" else {}
    model = load("llama", device_map=places | {"lm_head": "cpu"}, offload_folder=tmp_path / "offload", **base)
    trace = record(model, lambda _: model.generate(**padded_batch(), **NEW), verify=True)
    assert trace.findings() == []
    assert trace.is_verified()
    assert [layer["shards"][0]["device"] for layer in trace.steps[0]["layers"]] == ["cpu:0", "cpu:0"]


def test_a_layer_is_seen_after_its_hook_has_moved_its_inputs(load, record):
    model = load("llama")
    accelerate.hooks.add_hook_to_module(model.model.layers[1].to("meta"), accelerate.hooks.AlignDevicesHook("meta"))
    step = record(model, lambda _: model(PROMPT), throws=RuntimeError).steps[0]
    assert {step["inputs"][index]["device"] for index in step["layers"][1]["shards"][0]["inputs"]} == {"meta:0"}
    assert [(each["from"], each["to"], each["layer"]) for each in step["transfers"]] == [("cpu:0", "meta:0", 1)]
