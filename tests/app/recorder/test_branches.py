"""Branches off a paused program, which goes on as if there had been none."""

import handwritten
import numpy as np
import pytest
import torch
import zoo
from targets import Program, findings_on
from test_own_loop import IDS, ROWS, assert_close, plain_logits, tiny

from genscope.base.errors import InputError
from genscope.control import journal

PADDED = dict(
    input_ids=torch.tensor([IDS, [0] * 3 + IDS[:5]]), attention_mask=torch.tensor([[1] * 8, [0] * 3 + [1] * 5])
)


def generating(model, **settings):
    def work():
        torch.manual_seed(1)
        given = {"input_ids": torch.tensor([IDS]), "max_new_tokens": 6, "eos_token_id": None} | settings
        return model.generate(**given).tolist(), torch.rand(1).item()

    return work


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("olmo2", dict(do_sample=True)),
        ("olmo2", dict(cache_implementation="static")),
        ("olmo2", dict(use_cache=False)),
        ("olmo2", dict(prefill_chunk_size=3)),
        ("olmo2", dict(num_beams=2)),
        ("gemma2", PADDED),
        ("falcon_h1", dict(do_sample=True)),
        ("lfm2", dict(num_beams=2)),
    ],
)
def test_a_branch_repeats_the_program_and_leaves_it_as_it_was(family, settings, path, cli):
    model = tiny(family)
    work = generating(model, **settings)
    expected = work()
    with Program(path, model, work, verify=True) as program:
        program.run_to(3)
        own = program.logits_at((0, 2))
        program.prepare((0, 1), ignore_eos=True)
        assert_close(program.step(), own)
        program.step()
        program.prepare((0, 3), [ROWS], ignore_eos=True)
        program.step(), program.step()
        assert "lens" in program.inspect((0, 3), layer=1)
    assert program.result == expected
    for branch in range(3):
        verdict = cli("check", path, "--branch", branch)
        assert (verdict["findings"], verdict["remarks"]) == ([], [])


def test_injected_rows_follow_what_the_program_has_fed_and_chosen(path):
    model = tiny("olmo2")
    with Program(path, model, generating(model, do_sample=True)) as program:
        program.run_to(2)
        program.prepare((0, 2), [ROWS, [11]])
        injected = program.step()[0]
        program.prepare((0, 0))
        program.step("choose token=77")
        other = program.step()[0]
    chosen = program.result[0][0][len(IDS) :]
    assert_close(injected, plain_logits(model, IDS + chosen[:3], ROWS, [11]))
    assert_close(other, plain_logits(model, [*IDS, chosen[0], 77]))


def test_a_programs_own_embedding_rows_are_fed_again(path, cli):
    model = tiny("olmo2")
    rows = torch.cat([torch.tensor(ROWS), model.get_input_embeddings()(torch.tensor(IDS))])[None]
    with Program(path, model, generating(model, input_ids=None, inputs_embeds=rows)) as program:
        program.run_to(1)
        program.prepare((0, -1))
        first = program.step()[0]
        program.prepare((0, 1), [[11]])
        later = program.step()[0]
    assert_close(first, plain_logits(model, ROWS, IDS))
    assert_close(later, plain_logits(model, ROWS, [*IDS, *program.result[0][0][:2], 11]))
    assert findings_on(cli, path, 1) == findings_on(cli, path, 2) == []


def test_a_branch_says_that_the_program_computed_something_else(path, cli):
    model = tiny("olmo2")
    model.model.layers[1].register_forward_hook(lambda layer, given, output: output * 2)
    with Program(path, model, generating(model)) as program:
        program.run_to(1)
        program.prepare((0, 1), [[11]])
        program.step()
    assert "different logits for step 1" in cli("check", path, "--branch", 1)["remarks"][0]


@pytest.mark.parametrize("form", [zoo.Form(), zoo.Form(cache="latent", kernel="matmul"), None], ids=str)
def test_a_hand_written_model_is_run_without_its_cache(form, path, cli):
    def make():
        return handwritten.Decoder() if form is None else zoo.Net(form)

    model, decode, rows = make(), handwritten.decode if form is None else zoo.decode, ROWS[:, :16] * 10
    with Program(path, model, lambda: decode(model, steps=5)) as program:
        program.run_to(2)
        program.prepare((0, 1), [rows])
        injected = program.step()[0]
        assert program.inspect((0, 2)).keys() == {"attention", "lens"}
        program.prepare((0, 1))
        with pytest.raises(InputError, match="does not know this model's cache"):
            program.step("hide-key slot=0")
    assert torch.equal(program.result, decode(make(), steps=5))
    fresh, (ids,) = make(), program.column("ids", 1)[0]
    assert ids[:-3] == [token for step in program.column("ids", 0)[:3] for token in step[0]]
    table = fresh.wte if form is None else fresh.words
    table.register_forward_hook(lambda _, given, output: torch.cat([output[:, :-3], torch.tensor(rows)[None]], 1))
    assert_close(injected, fresh(torch.tensor([ids]).clamp(min=0))[0][0, -1])
    assert findings_on(cli, path, 0) == findings_on(cli, path, 1) == []


def test_a_model_with_an_encoder_says_why_it_has_no_branches(path):
    import transformers

    sizes = dict(vocab_size=64, d_model=16, d_kv=4, d_ff=16, num_layers=2, num_heads=2, decoder_start_token_id=0)
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes)).eval()
    with Program(path, model, generating(model)) as program:
        program.run_to(1)
        assert "attention" in program.inspect((0, 1))
        program.prepare((0, 0))
        with pytest.raises(InputError, match="attends to an encoder"):
            program.step()


def test_the_numbers_of_a_programs_step_are_its_own_or_none(path, monkeypatch):
    monkeypatch.setattr(journal, "MOST_KEPT_BYTES", 0)
    model = tiny("olmo2")
    with Program(path, model, generating(model)) as program:
        program.run_to(1)
        values = program.ask("values", branch=0, step=1)["values"]
        with pytest.raises(InputError, match="Set a breakpoint at this step"):
            program.inspect((0, 0))
        assert np.nansum(program.inspect((0, 1))["attention"]["values"]) == pytest.approx(1)
    named = dict(zip((each["path"] for each in program.details(0, 1)["inputs"]), values, strict=True))
    assert (named["input_ids"], named["position_ids"]) == (f"[[{program.chosen(0)[0]}]]", "[[8]]")
