"""What a recording holds."""

import json
import shutil

import numpy as np
import pytest
import torch
from programs import NEW, PROMPT, cache_name, feed, generate, loop, padded_batch
from tokenizers import Tokenizer

from genscope.adapters.transformers import tokens
from genscope.adapters.transformers.masks import flash_mask
from genscope.capture import tensors
from genscope.capture.attention import masks
from genscope.capture.step import logits as ranking


def test_summaries_follow_the_formats_formulas(build, monkeypatch):
    monkeypatch.setattr(tensors, "PIECE", 100)
    for case in json.loads((build / "fixtures" / "formulas" / "summaries.json").read_text()):
        values = torch.tensor(case["values"])
        assert tensors.digest(values) == case["digest"]
        summary = tensors.summarize(values.expand(3, -1))
        np.testing.assert_allclose(summary[2], [*case["projection"], values.norm(), 0], rtol=1e-6)
        words = values.view(torch.int32)  # an integer counts by its low 32 bits
        assert tensors.digest(words) == tensors.digest(words.long()[None]) == case["digest"]
    assert tensors.digest(torch.tensor([0.0, -0.0])) == tensors.ZERO_DIGEST
    assert tensors.summarize(torch.tensor([[1, torch.inf, torch.nan]]))[0, 5] == 2


@pytest.mark.parametrize("seed", range(5))
def test_runs_give_the_mask_back(seed, monkeypatch):
    monkeypatch.setattr(masks, "MOST_CELLS", 40)
    visible = torch.rand(2, 5, 9, generator=torch.Generator().manual_seed(seed)) < 0.6
    again = torch.zeros(10, 9, dtype=torch.bool)
    for query, runs in enumerate(masks.read_mask(visible[:, None], 5).runs):
        for begin, end in runs:
            again[query, begin:end] = True
    assert torch.equal(again.view(2, 5, 9), visible)


def test_flash_attention_is_taken_to_align_to_the_bottom_right():
    padded = flash_mask({"attention_mask": torch.tensor([[0, 1, 1, 1, 1]])}, 2, 5, 4, True)
    assert padded.runs == [[[1, 4]], [[1, 5]]]
    static = flash_mask({"attention_mask": torch.ones(1, 3)}, 1, 8, None, True)
    assert (static.keys, static.runs) == (8, [[[0, 3]]])
    packed = flash_mask({"position_ids": torch.tensor([[0, 1, 0, 1]])}, 4, 4, None, True)
    assert packed.runs == [[[0, 1]], [[0, 2]], [[2, 3]], [[2, 4]]]


def test_generate_gives_its_settings_choices_and_line(load, record):
    options = dict(repetition_penalty=1.5, output_scores=True, output_logits=True, return_dict_in_generate=True)
    trace = record(load("llama"), lambda model: generate(model, **options))
    out = trace.result
    assert trace.column("chosen") == out.sequences[0, 10:, None].tolist()
    assert trace.column("origins") == [["p" * 10], ["g"], ["g"], ["g"]]
    assert [step["rows"][0].get("stop") for step in trace.steps] == [None, None, None, "length"]
    assert len({step["sequences"][0]["request"] for step in trace.steps}) == 1
    assert trace.requests[0]["settings"]["repetition_penalty"] == "1.5"
    assert not any("settings" in step or "request" in step["rows"][0] for step in trace.steps)
    for step, logits, scores in zip(trace.steps, out.logits, out.scores, strict=True):
        for top, values in ((step["rows"][0]["top"], logits[0]), (step["rows"][0]["processed"], scores[0])):
            assert top["ids"] == values.topk(len(top["ids"])).indices.tolist()
            np.testing.assert_allclose(top["probabilities"], values.softmax(0)[top["ids"]], rtol=1e-5)
        assert "programs.py" in step["source"]
        assert "model.generate(PROMPT" in step["source"]


def test_a_row_that_ends_early_is_filled(load, record):
    model = load("llama")
    first = model.generate(**padded_batch(), **NEW)[:, 10:]
    assert first[0, 0] not in first[1]
    options = dict(max_new_tokens=3, do_sample=False, eos_token_id=int(first[0, 0]), pad_token_id=0)
    trace = record(model, lambda _: model.generate(**padded_batch(), **options), verify=True)
    assert trace.findings() == []
    assert trace.steps[0]["origins"] == ["p" * 10, "____pppppp"]
    assert trace.steps[0]["rows"][0]["stop"] == "eos"
    assert [step["chosen"][0] for step in trace.steps[1:]] == [-1, -1]
    assert trace.steps[2]["origins"] == [".", "g"]


def test_a_hand_written_loop_feeds_generated_tokens_and_shows_no_choice(load, record):
    trace = record(load("llama"), loop)
    assert trace.column("chosen") == [[-1]] * 4
    assert trace.column("origins")[1:] == [["g"]] * 3
    assert not any("request" in step["rows"][0] for step in trace.steps)


def test_a_sliding_layer_counts_what_it_has_dropped(load, record):
    model = load("mistral")
    config, step = model.config, record(model, generate).steps[-1]
    kv, mask = step["layers"][0]["shards"][0]["kv"], step["masks"][0]
    assert (kv["kind"], kv["length_before"], kv["length_after"]) == ("ring", 12, 13)
    assert kv["k_proj"][:3] == [1, 1, config.num_key_value_heads]
    assert (mask["first_key"], mask["runs"]) == (13 - config.sliding_window, [[[0, config.sliding_window]]])


@pytest.mark.parametrize("name", ["gpt2", "gemma3", "mamba", "nemotron-h-moe"])
def test_the_core_agrees_with_a_recording_from_embeddings(load, record, read, cli, checkpoints, tmp_path, name):
    model = load(name)
    rows = model.get_input_embeddings()(PROMPT)
    rows[0, :2] = rows[0, :2].flip(1)

    def from_embeddings(model):
        out = model(inputs_embeds=rows, use_cache=True)
        feed(model, getattr(out, cache_name(model)), int(out.logits[0, -1].argmax()))

    trace = record(model, from_embeddings)
    assert trace.steps[0]["ids"] == [[-1, -1, *PROMPT[0, 2:].tolist()]]
    np.testing.assert_array_equal(trace.segments[0]["embeddings"], rows[0, :2])
    assert "reference-mismatch" not in cli("check", trace.path, "--model", checkpoints / name)["unchecked"]

    np.save(tmp_path / "rows.npy", rows[0, :2].numpy())
    inputs = ["--embeds", tmp_path / "rows.npy", "--ids", ",".join(map(str, PROMPT[0, 2:].tolist()))]
    cli("run", checkpoints / name, *inputs, "--max-new-tokens", 2, "--trace", tmp_path / "core.gstrace")
    assert not cli("diff", trace.path, tmp_path / "core.gstrace")["diverged"]
    core = read(tmp_path / "core.gstrace")
    assert core.steps[0]["embeddings"][0]["digest"] == trace.steps[0]["embeddings"][0]["digest"]
    for field in ("positions", "width", "vocabulary", "dtype"):
        assert trace.models[0][field] == core.models[0][field]
    for ours, theirs in zip(trace.models[0]["layers"], core.models[0]["layers"], strict=True):
        assert (ours.get("mask"), ours.get("window")) == (theirs.get("mask"), theirs.get("window"))
        assert [block["kind"] for block in ours["blocks"]] == [block["kind"] for block in theirs["blocks"]]


def test_a_converted_model_is_another_model(load, record):
    trace = record(load("llama"), lambda model: (model(PROMPT), model.bfloat16()(PROMPT)), verify=True)
    assert [trace.models[number]["dtype"] for number in trace.column("model")] == ["float32", "bfloat16"]
    assert trace.is_verified()


def test_weights_that_change_before_the_second_pass_give_no_finding(load, record):
    trace = record(load("llama"), lambda model: (loop(model), model.model.layers[0].mlp.up_proj.weight.mul_(2)), True)
    assert trace.findings() == []
    assert "changed" in trace.references[-1]["problem"]


@pytest.mark.parametrize("kind", ["gpt2", "llama2"])
def test_tokens_have_the_bytes_that_the_tokenizer_decodes(build, kind):
    folder = build / "fixtures" / "tokenizer_files" / kind
    text = "naïve café, 12 東京\n"
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text, add_special_tokens=False).ids
    pieces = tokens.TokenPieces(tokens.tokenizer_in(folder)).take(ids)
    assert b"".join(pieces[token] for token in ids).decode().removeprefix(" ") == text


def test_the_trace_names_its_tokens(build, checkpoints, load, record, tmp_path):
    folder = shutil.copytree(checkpoints / "gpt2", tmp_path / "with-tokenizer")
    shutil.copy(build / "fixtures" / "tokenizer_files" / "gpt2" / "tokenizer.json", folder)
    trace = record(load(folder), generate)
    assert {row["id"] for row in trace.query("SELECT id FROM tokens")} >= set(trace.result[0].tolist())


@pytest.mark.parametrize("first_edited", [0, 2])
def test_an_output_that_is_later_changed_in_place_is_never_misreported(load, record, first_edited):
    norms = []

    def double(_, arguments):
        norms.append(float(arguments[0][0, -1].norm()))
        if len(norms) > first_edited:
            arguments[0].mul_(2)

    model = load("llama")
    model.model.layers[1].register_forward_pre_hook(double)
    for number, step in enumerate(record(model, generate).steps):
        if number == first_edited == 2:
            assert "norm" not in step["layers"][0]
            assert "changed in place" in step["remarks"][0]
        else:
            assert step["layers"][0]["norm"][0, -1] == pytest.approx(norms[number])


@pytest.mark.parametrize("width", [7, 1280, 1281, 1536, 50257])
def test_the_top_tokens_are_those_of_topk(width):
    logits = torch.randn(6, 2, width, generator=torch.Generator().manual_seed(width))[:, 1]
    logits[1, -3:] += 10
    logits[2, :12] += 10
    logits[3, 3:] = -torch.inf
    logits[4, width // 2] = torch.nan
    for given in (logits, logits.T.contiguous().T):
        values, ids = ranking.largest(given)
        due = given.topk(min(ranking.TOP_K, width)).values
        for found in (values, given.gather(1, ids)):
            torch.testing.assert_close(found, due, rtol=0, atol=0, equal_nan=True)
        assert all(len(set(row)) == len(row) for row in ids.tolist())
