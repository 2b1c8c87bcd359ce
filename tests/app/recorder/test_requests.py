"""A run is held to what was asked. Each program is run with its mistake, and without."""

import copy
import random
import re
import shutil

import pytest
import torch
import transformers as tf
from composite import END_OF_TURN, FEW, chatter, counter, llama
from programs import PROMPT, padded_batch

from genscope.adapters.transformers.penalties import reads_padding

CASES = []


def case(rule, step, words, make=llama):
    def add(program):
        CASES.append(pytest.param(program, make, (rule, step), words, id=program.__name__))

    return add


def ask(model, ids, cache=None, **options):
    return model.generate(ids, attention_mask=torch.ones_like(ids), past_key_values=cache, **FEW | options)


def joined(ids, *more):
    return torch.cat([ids, torch.tensor([more])], 1)


@case("input-continuity", 3, "extended the cache in place")
def shared_prefix_not_copied(model, wrong):
    cache = tf.DynamicCache()
    ask(model, joined(PROMPT, 30, 31), cache if wrong else None)
    cache = cache if wrong else copy.deepcopy(model(PROMPT, past_key_values=cache).past_key_values)
    ask(model, joined(PROMPT, *range(60, 68)), cache)


@case("input-continuity", 1, "already holds the first 10 positions")
def whole_prompt_cached(model, wrong):
    ask(model, PROMPT, model(PROMPT if wrong else PROMPT[:, :-1]).past_key_values)


@case("input-continuity", 1, "already holds the whole prompt")
def last_token_fed_to_a_full_cache(model, wrong):
    cache = model(PROMPT if wrong else PROMPT[:, :-1]).past_key_values
    model.generate(PROMPT[:, -1:], attention_mask=torch.ones_like(PROMPT), past_key_values=cache, **FEW)


@case("input-continuity", 0, "exists but is empty")
def empty_cache_taken_for_a_filled_one(model, wrong):
    def prepare(ids, **given):
        name = "cache" if "cache" in given else "past_key_values"
        held = ids.shape[1] - 1 if wrong else given[name].get_seq_length()
        return {"input_ids": ids[:, held:], name: given[name]}

    model.prepare_inputs_for_generation = prepare
    model.generate(PROMPT, **FEW)


@case("input-continuity", 2, "beams were reordered")
def beams_not_reordered(model, wrong):
    class Stuck(tf.DynamicCache):
        def reorder_cache(self, order):
            pass

    ask(model, PROMPT, (Stuck if wrong else tf.DynamicCache)(), num_beams=4, max_new_tokens=6)


@case("input-continuity", 1, "not cut back")
def rejected_draft_stays(model, wrong):
    class Stuck(tf.DynamicCache):
        def crop(self, length):
            pass

    ask(model, PROMPT, (Stuck if wrong else tf.DynamicCache)(), prompt_lookup_num_tokens=3, max_new_tokens=8)


@case("prompt-form", 0, "attend to 4 pad tokens")
def batch_without_its_mask(model, wrong):
    model(**{"input_ids": padded_batch()["input_ids"]} if wrong else padded_batch())


@case("prompt-form", 0, "ends with 3 pad tokens", lambda: llama(pad_token_id=2))
def padded_with_eos_on_the_right(model, wrong):
    ids = torch.tensor([[1, 9, 8, 7, 6], [1, 5, 2, 2, 2]])
    model.generate(ids if wrong else ids[:, :2], **FEW)


@case("prompt-form", 0, "hides the EOS", lambda: llama(pad_token_id=2))
def mask_made_from_the_pad_id(model, wrong):
    ids = torch.tensor([[1, 9, 8, 2, 7, 6]])
    model.generate(ids, attention_mask=(ids != (2 if wrong else -1)).long(), **FEW)


@case("prompt-form", 1, "still holds the previous one")
def second_prompt_on_a_used_cache(model, wrong):
    cache = model(torch.tensor([[1, 9, 8, 7]])).past_key_values
    model(torch.tensor([[1, 30, 31]]), past_key_values=cache if wrong else None)


@case("prompt-form", 0, "2 BOS tokens", chatter)
def doubled_bos(model, wrong):
    ask(model, model.chat(before="<s>" * wrong), eos_token_id=[2, END_OF_TURN])


@case("prompt-form", 0, "add_generation_prompt", chatter)
def no_generation_prompt(model, wrong):
    ask(model, model.chat(add_generation_prompt=not wrong), eos_token_id=[2, END_OF_TURN])


@case("prompt-form", 0, "into ordinary pieces", chatter)
def special_tokens_split(model, wrong):
    ask(model, model.chat(split_special_tokens=wrong), eos_token_id=[2, END_OF_TURN])


@case("prompt-form", 0, "has no BOS", chatter)
def bos_cut_off(model, wrong):
    ask(model, model.chat()[:, int(wrong) :], eos_token_id=[2, END_OF_TURN])


@case("stop-condition", 1, "ends a turn", chatter)
def end_of_turn_is_no_eos(model, wrong):
    ask(model, model.chat(), min_new_tokens=0, eos_token_id=[2] if wrong else [2, END_OF_TURN])


@case("stop-condition", 5, "continued past it", counter)
def eos_not_tested(model, wrong):
    def only_the_length(*args, **kwargs):
        criteria = type(model)._get_stopping_criteria(model, *args, **kwargs)
        del criteria[1 if wrong else 2 :]
        return criteria

    model._get_stopping_criteria = only_the_length
    ask(model, torch.tensor([[10, 11]]), min_new_tokens=0, max_new_tokens=6, eos_token_id=13)


@case("stop-condition", 4, "past its max_new_tokens of 3")
def limit_counted_wrongly(model, wrong):
    lengths = model._prepare_generated_length
    model._prepare_generated_length = lambda input_ids_length, **rest: lengths(
        input_ids_length=input_ids_length + 2 * wrong, **rest
    )
    ask(model, PROMPT)


@case("generation-settings", 0, "do_sample is off")
def temperature_without_sampling(model, wrong):
    model.generate(PROMPT, max_new_tokens=2, temperature=0.7, **{} if wrong else {"do_sample": True})


@case("generation-settings", 0, "overrides it")
def max_length_overridden(model, wrong):
    model.generation_config.max_new_tokens = 2 if wrong else None
    model.generate(PROMPT, max_length=16)


@case("generation-settings", 0, "counts the padding of row 0", lambda: counter(eos_token_id=12, pad_token_id=None))
def penalty_holds_back_the_eos(model, wrong):
    pad = 12 if wrong else 80
    ids = torch.tensor([[pad, pad, 10, 11], [30, 31, 32, 33]])
    penalty = tf.LogitsProcessorList([tf.RepetitionPenaltyLogitsProcessor(9.0)])
    model.generate(
        ids, attention_mask=(ids != pad).long(), pad_token_id=pad, logits_processor=penalty, max_new_tokens=2
    )


@case("randomness", 0, "model.eval()", lambda: llama(attention_dropout=0.3))
def loop_in_training_mode(model, wrong):
    ids = PROMPT
    for _ in range(3):
        ids = torch.cat([ids, model.train(wrong)(ids, use_cache=False).logits[:, -1:].argmax(-1)], 1)


@case("randomness", 0, "training=self.training")
def functional_dropout(model, wrong):
    mlp = model.model.layers[1].mlp
    mlp.forward = lambda hidden: torch.nn.functional.dropout(type(mlp).forward(mlp, hidden), 0.1, training=wrong)
    model(PROMPT)


def mamba():
    sizes = dict(vocab_size=96, hidden_size=32, num_hidden_layers=2, state_size=8, initializer_range=0.2)
    return tf.MambaForCausalLM(tf.MambaConfig(**sizes)).eval()


@case("mask-padding", 1, "still decays the recurrent state", mamba)
def padding_after_the_prompt(model, wrong):
    batch = {name: tensor.flip(1) if wrong else tensor for name, tensor in padded_batch().items()}
    cache = model(**batch, use_cache=True).cache_params
    model(torch.tensor([[70], [71]]), cache_params=cache, use_cache=True)


@pytest.mark.parametrize(("program", "make", "due", "words"), CASES)
def test_a_mistake_is_named_and_its_twin_is_clean(record, tmp_path, program, make, due, words):
    def run(wrong):
        model = make(tmp_path / "model") if make is chatter else make()
        return record(model, lambda _: program(model, wrong), verify=True, throws=(RuntimeError,) if wrong else ())

    assert run(False).findings() == []
    first = run(True).verdict()["findings"][0]
    assert (first["rule"], first["step"]) == due
    assert words in first["message"]


def test_an_edited_history_parts_from_its_cache_where_it_was_edited(record):
    model, dice = llama(), random.Random(0)
    for _ in range(8):
        place = dice.randrange(PROMPT.shape[1] + 2)

        def program(model, place=place):
            cache = tf.DynamicCache()
            history = joined(ask(model, PROMPT, cache), 70, 71)
            held, history[0, place] = int(history[0, place]), 94
            ask(model, history, cache)
            return held

        trace = record(model, program, verify=True)
        first, second = trace.verdict()["findings"]
        assert (
            f"position {place}, where the prompt has token 94 and the cache has token {trace.result} from"
            in first["message"]
        )
        assert (first["request"], second["rule"], second["follows"]) == (1, "reference-mismatch", "input-continuity")


@pytest.mark.parametrize("is_stale", [False, True])
def test_a_cache_from_before_the_recording_is_held_to_the_prompt(record, is_stale):
    model = llama()
    cache = model(PROMPT.flip(1) if is_stale else PROMPT).past_key_values
    trace = record(model, lambda _: ask(model, joined(PROMPT, 70, 71), cache), verify=True)
    assert trace.is_verified()
    assert [(each["rule"], each["severity"]) for each in trace.verdict()["findings"]] == [
        ("reference-mismatch", "warning")
    ] * is_stale


def test_random_prompts_are_well_formed(record):
    torch.manual_seed(1)
    batches = [torch.randint(0, 96, (rows, 12)) for rows in (1, 2, 4) * 20] + [
        torch.ones(1, 8).long(),
        torch.zeros(2, 8).long(),
    ]
    assert record(llama(), lambda model: [model(ids) for ids in batches]).findings() == []


def test_diff_follows_a_copied_cache_and_says_what_it_left_out(record, cli, path):
    def run(name, *question, **options):
        def program(model):
            ask(model, joined(PROMPT, *question), copy.deepcopy(model(PROMPT).past_key_values), **options)

        return record(llama(), program).path.rename(path.with_name(name))

    first, other, longer = (
        run("a.gstrace", 70, 71),
        run("b.gstrace", 70, 72),
        run("c.gstrace", 70, 71, max_new_tokens=5),
    )
    assert cli("diff", first, other, status=1)["position"] == 11
    same = cli("diff", first, longer)
    assert (same["compared"], same["only_in_b"], same["complete"]) == (14, 2, False)
    assert "some positions were not compared" in same["message"]


def test_redaction_keeps_no_token_of_a_request(record, cli, tmp_path, read):
    def program(model):
        cache = tf.DynamicCache()
        history = joined(ask(model, model.chat(), cache, temperature=0.4321), 70, 71)
        history[0, 4] = 87
        ask(model, history, cache, min_new_tokens=0)

    trace = record(chatter(tmp_path / "model"), program, verify=True)
    assert "token 87" in str(trace.verdict())
    cli("report", trace.path, "-o", tmp_path / "report.zip", "--redact")
    shutil.unpack_archive(tmp_path / "report.zip", tmp_path / "report")
    kept = read(tmp_path / "report" / "trace.gstrace")
    assert kept.findings() == trace.findings()
    assert {token for request in kept.requests for prompt in request["prompts"] for token in prompt["ids"]} == {-1}
    for file in (tmp_path / "report").iterdir():
        assert not re.search(rb"token \d|<\|end\|>|0\.4321|test_requests", file.read_bytes())


def test_a_penalty_that_is_told_each_row_s_padding_is_not_tried_without_it():
    penalty = tf.RepetitionPenaltyLogitsProcessor(2.0)
    assert reads_padding(penalty)
    penalty.prompt_ignore_length = torch.tensor([0, 2])
    assert not reads_padding(penalty)
