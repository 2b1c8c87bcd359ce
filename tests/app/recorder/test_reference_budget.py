"""The reference runs by default, within its time. The clock here is one that only the model's layers move."""

import types

import pytest
import torch
from handwritten import Block, Decoder, decode
from test_reference_say import with_decode_bug

import genscope
from genscope.reference import budget, pace, plan


@pytest.fixture
def clock(monkeypatch):
    """A layer takes `per_position` seconds for each position."""
    clock = types.SimpleNamespace(now=0.0, per_position=0.0)
    for module in (budget, pace, plan):
        monkeypatch.setattr(module, "time", types.SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(budget, "PROCESS", budget.Account())
    monkeypatch.setattr(torch.Tensor, "tanh", lambda x: (tick_for(clock, x), torch.tanh(x))[1])
    return clock


def tick_for(clock, x):
    clock.now += clock.per_position * x.shape[1]


def deep():
    model = Decoder()
    model.blocks.extend(Block(False) for _ in range(8))
    return model


def test_a_bug_that_only_the_reference_sees_fails_by_default(clock, path):
    model = Decoder()
    with_decode_bug(model.blocks[1].mlp)
    with genscope.record(model, path) as run:
        decode(model)
    with pytest.raises(AssertionError, match="reference-mismatch"):
        run.assert_clean()


def test_the_verdict_says_how_much_it_covered(clock, record):
    trace = record(Decoder(), decode, verify=None)
    assert trace.verdict()["reference"] == {"judged": 3, "steps": 3, "tolerance": 0.001}
    assert record(Decoder(), decode, verify=False).verdict()["reference"] is None


def test_it_takes_a_quarter_of_a_long_program_s_time(clock, record):
    clock.per_position = 0.01
    trace = record(deep(), lambda model: [decode(model, steps=6) for _ in range(40)], verify=None)
    own, verdict = 40 * 10 * 10 * clock.per_position, trace.verdict()
    assert 0.2 * own < clock.now - own <= 0.25 * own
    assert (verdict["verdict"], 0 < verdict["reference"]["judged"] < verdict["reference"]["steps"]) == ("clean", True)
    assert "25% longer" in verdict["unchecked_because"]["reference-mismatch"]


def test_a_request_too_long_for_it_still_has_its_first_steps_judged(clock, record):
    clock.per_position, model = 0.01, deep()
    with_decode_bug(model.blocks[1].mlp)
    assert record(model, lambda model: decode(model, steps=55), verify=None).findings() == [("reference-mismatch", 1)]


def test_the_free_seconds_are_given_once_in_a_process_and_verify_needs_none(clock, record):
    clock.per_position = 0.01
    judged = [record(deep(), decode, verify=None).verdict()["reference"]["judged"] for _ in range(6)]
    assert (judged[0], min(judged)) == (3, 0)
    assert record(deep(), decode, verify=True).is_verified()
