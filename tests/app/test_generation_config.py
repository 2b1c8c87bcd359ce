"""generation_config.json and the repetition penalty, against transformers' `generate`."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

PROMPT = [5, 6, 7, 5, 30, 41]
IDS = ("--ids", ",".join(map(str, PROMPT)))


@pytest.fixture
def model_with(checkpoints, tmp_path):
    def make(**settings):
        folder = shutil.copytree(checkpoints / "llama", tmp_path / "model", dirs_exist_ok=True)
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [], **settings}))
        return folder

    return make


@pytest.fixture
def warnings_of(build):
    def run(*arguments):
        command = [build / "bin" / "genscope-cli", "run", *arguments, *IDS, "--max-new-tokens", "1"]
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=600).stderr

    return run


def generate(folder, prompt=PROMPT, **options):
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.generation_config.eos_token_id = None
    given = {"input_ids": torch.tensor([prompt])} if isinstance(prompt, list) else {"inputs_embeds": prompt}
    done = model.generate(**given, return_dict_in_generate=True, output_scores=True, **options)
    return done.sequences[0, -len(done.scores) :].tolist(), done.scores[0][0].softmax(0)


@pytest.mark.parametrize("penalty", [0.6, 1.8])
def test_the_penalty_counts_tokens_and_neither_padding_nor_embeddings(cli, model_with, tmp_path, penalty):
    folder, rows = model_with(), torch.randn(1, 2, 32, generator=torch.Generator().manual_seed(0))
    np.save(tmp_path / "rows.npy", rows.numpy())
    inputs = (*IDS, "--next-row", "--ids", "9", "--next-row", "--embeds", tmp_path / "rows.npy")
    trace = ("--trace", tmp_path / "a.gstrace")
    out = cli("run", folder, *inputs, "--repetition-penalty", penalty, "--max-new-tokens", 30, *trace)
    due = [generate(folder, each, repetition_penalty=penalty, max_new_tokens=30) for each in (PROMPT, [9], rows)]
    assert [row["ids"] for row in out["rows"]] == [ids for ids, _ in due]
    assert due[0][0] != generate(folder, max_new_tokens=30)[0]
    for row, (_, chances) in zip(cli("show", trace[1], "--step", 0)["details"]["rows"], due, strict=True):
        np.testing.assert_allclose(row["processed"]["probabilities"], chances[row["processed"]["ids"]], atol=1e-4)

    assert out["findings"] == cli("check", trace[1], "--model", folder)["findings"] == []
    assert not cli("replay", trace[1])["diverged"]
    rest = cli("run", "--from", f"{trace[1]}@4", "--max-new-tokens", 25)
    assert [row["ids"] for row in rest["rows"]] == [ids[5:] for ids, _ in due]


@pytest.mark.parametrize(
    ("settings", "flags", "keywords"),
    [
        ({"do_sample": True, "temperature": 30.0}, (), {}),  # top_k is 50 by default, of these 80 tokens
        ({"do_sample": True, "temperature": 30.0, "top_k": 0}, (), {}),
        ({"do_sample": True, "top_k": 20, "top_p": 0.9, "temperature": 2.0, "repetition_penalty": 1.3}, (), {}),
        ({"do_sample": True, "top_k": 20, "temperature": 2.0}, ("--top-k", 3), {"top_k": 3}),
        ({"do_sample": True, "top_k": 0, "min_p": 0.6, "temperature": 2.0}, (), {}),
        ({"top_k": 4}, ("--temperature", 3), {"do_sample": True, "temperature": 3.0}),
    ],
)
def test_it_draws_from_what_generate_would(cli, model_with, tmp_path, settings, flags, keywords):
    folder = model_with(**settings, max_new_tokens=2)
    out = cli("run", folder, *IDS, *flags, "--trace", tmp_path / "a.gstrace")
    assert (len(out["rows"][0]["ids"]), out["findings"]) == (2, [])
    drawn = cli("show", tmp_path / "a.gstrace", "--step", 0)["details"]["rows"][0]["processed"]
    np.testing.assert_allclose(drawn["probabilities"], generate(folder, **keywords)[1][drawn["ids"]], atol=1e-4)


def test_without_do_sample_it_is_greedy(cli, model_with):
    folder = model_with(temperature=9.0, top_p=0.99, repetition_penalty=1.5, max_new_tokens=20, use_cache=False)
    assert cli("run", folder, *IDS)["rows"][0]["ids"] == generate(folder)[0]


@pytest.mark.parametrize("how", [(), ("--python", sys.executable)], ids=["engine", "python"])
def test_limits_on_tokens_are_those_of_generate(cli, model_with, how):
    free = generate(model_with(), max_new_tokens=12)[0]
    stop = dict(eos_token_id=free[1], max_new_tokens=12)
    kinds = [
        dict(no_repeat_ngram_size=1, max_new_tokens=12),
        dict(bad_words_ids=[[free[3]], [free[0], free[1]]], max_new_tokens=12),
        dict(suppress_tokens=free[2:5], max_new_tokens=12),
        dict(begin_suppress_tokens=[free[0]], max_new_tokens=12),
        dict(min_new_tokens=5, **stop),
        dict(min_length=len(PROMPT) + 4, **stop),
        dict(max_length=len(PROMPT) + 3),
    ]
    for settings in [kinds[0] | kinds[1] | kinds[2] | kinds[3] | kinds[4]] if how else kinds:
        folder = model_with(**settings)
        due = generate(folder, eos_token_id=settings.get("eos_token_id"))[0]
        assert due not in (free, free[:2])
        out = cli("run", folder, *IDS, *how)
        assert (out["rows"][0]["ids"], out["findings"]) == (due, []), settings


def test_settings_that_cannot_be_followed_are_refused(cli, model_with, warnings_of):
    assert warnings_of(model_with(temperature=0.7, typical_p=0.1, num_beams=1, length_penalty=1.0)) == ""
    greedy = generate(model_with(), max_new_tokens=3)[0]
    for settings, said in ((dict(typical_p=0.1), "typical_p=0.1"), (dict(temperature="hot"), 'temperature is "hot"')):
        folder = model_with(do_sample=True, **settings)
        message = cli("run", folder, *IDS, status=2)
        assert "generation_config.json: " in message
        assert said in message
        assert cli("run", folder, *IDS, "--no-generation-config", "--max-new-tokens", 3)["rows"][0]["ids"] == greedy
    (folder / "generation_config.json").unlink()
    assert "generation_config.json: no such file" in cli("run", folder, *IDS, "--generation-config", status=2)


@pytest.mark.parametrize("flag", ["--repetition-penalty", "--max-new-tokens", "--prefill-chunk", "--tp"])
def test_the_command_line_names_the_flag(cli, flag):
    assert flag in cli("run", *IDS, flag, 0, status=2)


def test_the_files_count_as_they_do_in_transformers(cli, model_with):
    folder = model_with()
    free, config = generate(folder, max_new_tokens=9)[0], json.loads((folder / "config.json").read_text())
    settings = dict(eos_token_id=free[0], repetition_penalty=2.0, max_length=len(PROMPT) + 9)

    def tokens():
        due = AutoModelForCausalLM.from_pretrained(folder).generate(torch.tensor([PROMPT]))[0, len(PROMPT) :].tolist()
        assert cli("run", folder, *IDS)["rows"][0]["ids"] == due
        return due

    (folder / "config.json").write_text(json.dumps(config | settings))
    (folder / "generation_config.json").write_text('{"max_new_tokens": 9}')
    assert tokens() == free
    (folder / "generation_config.json").unlink()
    (folder / "config.json").write_text(json.dumps(config | settings | dict(eos_token_id=None)))
    assert tokens() != free
