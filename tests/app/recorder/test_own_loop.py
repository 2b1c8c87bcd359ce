"""genscope's own loop, on models that transformers runs, beside passes without a cache."""

import random

import numpy as np
import pytest
import torch
import transformers
from targets import checkpoint, findings_on

from genscope.audit.tiny import tiny_model
from genscope.base.errors import InputError
from genscope.control import journal
from genscope.control.channel import End

IDS = [5, 9, 17, 33, 4, 41, 7, 8]
ROWS = np.random.default_rng(0).normal(0, 0.1, (3, 32)).astype("f4")


def tiny(family, **settings):
    return tiny_model(transformers.AutoConfig.for_model(family, **settings))


def plain_logits(model, *parts, scale=1):
    """Of the last position. A part is a list of ids, or rows."""
    table = model.get_input_embeddings()
    rows = [table(torch.tensor(each)) * scale if isinstance(each, list) else torch.tensor(each) for each in parts]
    return model(inputs_embeds=torch.cat(rows)[None], use_cache=False).logits[0, -1].numpy()


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=2e-5)


@pytest.mark.parametrize("family", ["qwen3_next", "falcon_h1", "lfm2", "deepseek_v3", "gemma2", "mamba", "roberta"])
def test_steps_and_an_injected_branch_give_the_logits_of_a_plain_pass(family, path, cli):
    model = tiny(family)
    with checkpoint(model, path) as target:
        target.prepare(inputs=[IDS], ignore_eos=True)
        stepped = [target.step()[0] for _ in range(3)]
        target.prepare((0, 1), [ROWS, [11]], ignore_eos=True)
        injected = [target.step()[0] for _ in range(2)]
        assert target.place == (1, 3)
    chosen, later = target.chosen(0), target.chosen(1)
    for count, logits in enumerate(stepped):
        assert_close(logits, plain_logits(model, IDS + chosen[:count]))
        assert_close(injected[count % 2], plain_logits(model, IDS + chosen[:2], ROWS, [11, *later[: count % 2]]))
    assert findings_on(cli, path, 0) == findings_on(cli, path, 1) == []


def test_tokens_beside_rows_are_scaled_as_the_model_scales_them(path):
    model = tiny("falcon_h1", embedding_multiplier=3.5)
    with checkpoint(model, path) as target:
        target.prepare(inputs=[IDS[:4], ROWS, IDS[4:]])
        logits = target.step()[0]
    assert_close(logits, plain_logits(model, IDS[:4], ROWS, IDS[4:], scale=3.5))


@pytest.mark.parametrize("seed", range(4))
def test_any_walk_through_branches_gives_the_logits_of_a_plain_pass(seed, path, cli):
    draws, model = random.Random(seed), tiny(["olmo2", "lfm2"][seed % 2])
    options = dict(ignore_eos=True, max_new_tokens=3, cache=["dynamic", "dynamic", "static", "none"][seed])
    histories, seen = {}, []
    with checkpoint(model, path) as target:
        target.prepare(inputs=[IDS, (1, IDS[:3])], **options)
        rows, place = [[IDS], [IDS[:3]]], None
        for _ in range(14):
            logits = target.step()
            assert target.end != End.FAILED
            chosen = target.column("chosen", target.place[0])[-1]
            seen += [(logits[row], rows[row]) for row in range(2) if chosen[row] >= 0]
            histories[target.place] = [
                [*parts, [token]] if token >= 0 else parts for parts, token in zip(rows, chosen, strict=True)
            ]
            place = draws.choice(list(histories)) if draws.random() < 0.4 else target.place
            # A step that has a successor is given input, since without any the successor would be repeated.
            row, extra = draws.randrange(2), draws.choice([ROWS[:2], [12, 13]])
            has_input = place != target.place or draws.random() < 0.3 or target.end != End.NONE
            rows = [
                [*parts, extra] if has_input and index == row else parts for index, parts in enumerate(histories[place])
            ]
            target.prepare(place, [(row, extra)] if has_input else [], **options)
    for logits, parts in seen:
        assert_close(logits, plain_logits(model, *parts))
    assert {finding for branch, _ in histories for finding in findings_on(cli, path, branch)} == set()


def test_chunks_feed_the_prompt_in_turn(path, cli):
    model = tiny("olmo2")
    with checkpoint(model, path) as target:
        target.prepare(inputs=[IDS], prefill_chunk=3, max_new_tokens=1)
        logits = [target.step()[0] for _ in range(3)][-1]
        assert target.end == End.LIMIT
        target.prepare((0, 0))
        again = [target.step()[0] for _ in range(2)][-1]
    assert (target.column("fed", 0), target.column("fed", 1)) == ([3, 3, 2], [3, 2])
    assert_close(logits, plain_logits(model, IDS))
    assert_close(again, logits)
    assert findings_on(cli, path, 0) == findings_on(cli, path, 1) == []


@pytest.mark.parametrize(
    ("family", "attention", "edit", "rule"),
    [
        ("olmo2", "sdpa", "shift-position by=5", "position-continuity"),
        ("olmo2", "sdpa", "repeat-position", "position-continuity"),
        ("olmo2", "sdpa", "hide-key slot=6", "mask-causality"),
        ("gemma2", "eager", "hide-key slot=6", "mask-causality"),
        ("olmo2", "sdpa", "zero-slot layer=1 slot=2", "mask-causality"),
        ("qwen3_next", "sdpa", "zero-state layer=1 head=1", "state-continuity"),
    ],
)
def test_an_edit_is_named_and_stays_in_the_cache_of_its_branch(family, attention, edit, rule, path, cli):
    model = tiny(family)
    model.set_attn_implementation(attention)
    with checkpoint(model, path) as target:
        target.prepare(inputs=[IDS], ignore_eos=True)
        plain = [target.step() for _ in range(3)]
        target.prepare((0, 0), ignore_eos=True)
        edited = [target.step(edit), target.step(), target.step()]
        target.prepare((1, 2), ignore_eos=True)
        rebuilt = target.step()
    assert abs(edited[0] - plain[1]).max() > 1e-4
    assert_close(rebuilt, edited[2])
    assert findings_on(cli, path, 0) == []
    assert findings_on(cli, path, 1)[0] == (rule, 1)


def test_a_hidden_key_gives_the_logits_of_that_mask(path):
    model, mask = tiny("olmo2"), torch.ones(1, 1, 8, 8, dtype=torch.bool).tril()
    mask[0, 0, 5, 2], mask[0, 0, 3, 6] = False, True
    with checkpoint(model, path) as target:
        target.prepare(inputs=[IDS])
        logits = target.step("hide-key slot=2 index=5", "reveal-key slot=6 index=3")
    assert_close(logits[0], model(torch.tensor([IDS]), attention_mask=mask).logits[0, -1])


@pytest.mark.parametrize(
    ("inputs", "edit", "cause"),
    [
        ([[500]], None, "out of range"),
        ([ROWS[:, :7].copy()], None, "takes rows of 32 values"),
        ([(3, IDS)], None, "the row before it has no input"),
        ([], "hide-key slot=99", "no attention mask"),
        ([], "zero-state layer=0", "no recurrent state"),
        ([], "choose token=999", "out of range"),
        ([], "leave-input input=input_ids device=cpu:1", "no such other device"),
    ],
)
def test_a_refusal_leaves_the_run_as_it_was(inputs, edit, cause, path):
    model = tiny("olmo2")
    with checkpoint(model, path) as target:
        target.prepare(inputs=[IDS])
        target.step()
        target.prepare(inputs=inputs)
        with pytest.raises(InputError, match=cause):
            target.step(*filter(None, [edit]))
        target.prepare()
        logits = target.step()[0]
        assert target.place == (0, 1)
    assert_close(logits, plain_logits(model, IDS + target.chosen(0)[:1]))


def test_a_failed_step_can_be_taken_again(path, cli):
    model = tiny("opt")
    with checkpoint(model, path) as target:
        target.prepare(inputs=[IDS], ignore_eos=True)
        target.step()
        target.step("shift-position by=9999")
        assert target.end == End.FAILED
        logits = target.step()[0]
    assert_close(logits, plain_logits(model, IDS + target.chosen(0)[:1]))
    assert {step for _, step in findings_on(cli, path, 0)} == {1}


def test_sampling_keeps_what_transformers_would_and_draws_by_the_seed(path, cli):
    model, settings = tiny("olmo2"), dict(temperature=0.7, top_k=9, top_p=0.8, repetition_penalty=1.5)
    with checkpoint(model, path) as target:
        for place in ((0, -1), (0, -1)):
            target.prepare(place, [IDS], ignore_eos=True, sampling=settings | dict(seed=3))
            logits = [target.step() for _ in range(6)]
    assert target.chosen(0) == target.chosen(1) != [int(each.argmax()) for each in logits]
    scores = model.generate(
        torch.tensor([IDS]),
        do_sample=True,
        max_new_tokens=1,
        output_scores=True,
        return_dict_in_generate=True,
        **settings,
    ).scores[0][0]
    kept = target.details(0, 0)["rows"][0]["processed"]
    assert kept["ids"] == scores.topk(int(scores.isfinite().sum())).indices.tolist()
    assert_close(kept["probabilities"], scores.softmax(0)[kept["ids"]])
    assert findings_on(cli, path, 0) == []


@pytest.mark.parametrize(("family", "attention"), [("granite", "sdpa"), ("gemma2", "eager"), ("bloom", "eager")])
def test_the_numbers_are_those_of_transformers(family, attention, path, monkeypatch):
    monkeypatch.setattr(journal, "MOST_KEPT_BYTES", 0)  # so the first step is run again for them
    model = tiny(family, **({"attention_multiplier": 0.9, "logits_scaling": 3.0} if family == "granite" else {}))
    model.config._attn_implementation = attention
    with checkpoint(model, path) as target:
        target.prepare(inputs=[IDS], ignore_eos=True)
        target.step(), target.step()
        decode, prefill = (target.inspect((0, step), layer=1, head=3) for step in (1, 0))
    model.config._attn_implementation = "eager"
    plain = model(torch.tensor([IDS + target.chosen(0)[:1]]), output_attentions=True, output_hidden_states=True)
    weights = plain.attentions[1][0, 3]
    assert_close(np.nan_to_num(prefill["attention"]["values"]), weights[:8, :8])
    assert np.isnan(prefill["attention"]["values"][0, 1:]).all()
    assert_close(decode["attention"]["values"], weights[8:])
    assert decode["attention"]["origin"] == [8, 0]
    assert_close(decode["lens"]["values"][-1], plain.logits[0, -1].softmax(0).topk(5).values)
    norm = model.transformer.ln_f if family == "bloom" else model.model.norm
    assert decode["lens"]["tokens"][5:10] == model.lm_head(norm(plain.hidden_states[2][0, -1])).topk(5).indices.tolist()


def test_a_state_and_its_window_are_the_caches(path):
    model = tiny("falcon_h1")
    with checkpoint(model, path) as target:
        target.prepare(inputs=[IDS])
        target.step()
        found = target.inspect((0, 0), layer=2, head=1)
    held = model(torch.tensor([IDS]), use_cache=True).past_key_values.layers[2]
    assert_close(found["state"]["values"], held.recurrent_states[0][0, 1])
    assert_close(found["convolution"]["values"], held.conv_states[0][0].T)
