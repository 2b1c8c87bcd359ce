"""Models that no adapter knows are followed by what they compute."""

import random

import pytest
import torch
import zoo
from torch import nn
from zoo import PROMPT, Form, Net, decode

import genscope

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")

CACHES = ["buffer", "sliced", "tuple", "latent", "int8", "ring", "window"]
KERNELS = ["sdpa", "imported", "each_row", "matmul", "einsum", "bmm", "flex"]
LAYERS = ["ModuleList", "ModuleDict", "list", "attributes"]
POSITIONS = ["halves", "pairs", "table"]


def forms():
    """Each kind of cache with each kernel, and the rest drawn."""
    draw = random.Random(0)
    pairs = [(cache, kernel) for cache in CACHES for kernel in KERNELS]
    pairs += [("tuple", "flash"), ("sliced", "flash"), ("tuple", "flash_varlen"), ("sliced", "flash_paged")]
    return [Form(cache, kernel, draw.choice(LAYERS), draw.choice(POSITIONS)) for cache, kernel in pairs]


@pytest.mark.parametrize("form", forms(), ids=str)
def test_a_right_model_is_followed_verified_and_unchanged(record, form):
    def twice(model):
        """The second request meets the first one's keys, some of them bit for bit."""
        return torch.cat([decode(model, prompts), decode(model, prompts[:, :5])])

    prompts = torch.cat([PROMPT, PROMPT.flip(1)])
    trace = record(Net(form, rows=2), twice, verify=True)
    assert torch.equal(trace.result, twice(Net(form, rows=2)))
    assert trace.findings() == []
    assert trace.is_verified(), trace.references
    pasts = [0, *range(6, 12), 0, *range(5, 11)]
    assert [[each["past"] for each in step["sequences"]] for step in trace.steps] == [[past] * 2 for past in pasts]
    assert len(trace.verdict()["unchecked"]) == (form.cache in ("ring", "window")), trace.doubts()
    assert trace.verdict()["remarks"] == []


@pytest.mark.parametrize("kernel", ["sdpa", "einsum"])
@pytest.mark.parametrize(
    ("cache", "positions", "mistake", "rule", "says"),
    [
        ("buffer", "halves", "rotation from 0", "position-continuity", "position 0, expected 6"),
        ("tuple", "pairs", "rotation from 0", "position-continuity", "given the right position id"),
        ("buffer", "pairs", "keys from 0", "position-continuity", "key of slot 6 as position 0, expected 6"),
        ("tuple", "table", "rotation from 0", "position-continuity", "position 0, expected 6"),
        ("sliced", "pairs", "one too far", "position-continuity", "skipped slot 6"),
        ("buffer", "halves", "one too low", "cache-growth", "overwrote slot 5 of the KV cache, expected slot 6"),
        ("buffer", "halves", "no mask", "mask-causality", "slots 7–23 of the KV cache, where nothing was written"),
        ("tuple", "halves", "top left", "mask-causality", "top left"),
        ("buffer", "halves", "read before write", "mask-causality", "own key"),
        ("window", "halves", "no window", "reference-mismatch", "sees 7 keys, expected 4"),
        ("tuple", "halves", "keys turned again", "reference-mismatch", "rotated again"),
    ],
)
def test_a_mistake_is_named_at_its_step(record, kernel, cache, positions, mistake, rule, says):
    right = decode(Net(Form(cache, kernel, positions=positions)))
    trace = record(Net(Form(cache, kernel, positions=positions, mistake=mistake)), decode, verify=True)
    assert (trace.result - right)[1].abs().max() > 1e-3
    first = trace.verdict()["findings"][0]
    assert (first["rule"], first["step"], first["severity"]) == (rule, 1, "error")
    assert says in first["message"]


def test_stale_keys_are_put_down_to_the_step_that_wrote_them(record):
    def program(model):
        decode(model, PROMPT.repeat(1, 2), steps=1)
        model.form.mistake = "no mask"
        decode(model, PROMPT.flip(1), steps=2)

    model = Net(Form("buffer"))
    for part in model.parts():
        part.store.normal_()  # as torch.empty may leave it
    first = record(model, program).verdict()["findings"][0]
    assert first["step"] == 2
    assert "slots 7–11 of the KV cache, which step 0 wrote for another sequence" in first["message"]


def test_going_back_to_a_draft_that_was_accepted_is_no_mistake(record):
    def speculate(model):
        for drafts in range(1, 4):
            logits = model(torch.cat([PROMPT, PROMPT[:, :drafts]], 1), 0)[0]
            model(logits[:, 5:6].argmax(-1), 6)

    assert record(Net(Form()), speculate, verify=True).findings() == []


@pytest.mark.parametrize("is_inside", [False, True])
@pytest.mark.parametrize("is_wrong", [False, True])
def test_a_state_is_found_by_what_changes(record, is_inside, is_wrong):
    def program(model):
        logits, states = model(PROMPT)
        for step in range(1, 5):
            if is_wrong and step == 3:
                states[1] = torch.zeros(1, 16)
                model.cells[1].memory = states[1] if is_inside else None
            logits, states = model(logits[:, -1:].argmax(-1), states)

    trace = record(zoo.Recurrent(is_inside), program, verify=True)
    assert trace.column("past") == [0, 6, 7, 8, 9]
    assert trace.findings() == [("state-continuity", 3), ("reference-mismatch", 3)] * is_wrong
    assert trace.doubts() == []


@pytest.mark.parametrize("is_wrong", [False, True])
def test_one_part_of_a_state_may_start_as_none(record, monkeypatch, is_wrong):
    def forward(cell, x, state, is_inside):
        h, window = state
        window = torch.cat([window[:, 1:], x], 1)
        h = (cell.gate(window.mean(1)) + (0 if h is None else h)).tanh()
        return x + h[:, None], (h, window)

    def program(model):
        token, states = PROMPT[:, :1], [(None, torch.zeros(1, 3, 16))] * 2
        for step in range(5):
            if is_wrong and step == 3:
                states[1] = None, torch.zeros(1, 3, 16)
            logits, states = model(token, states)
            token = logits.argmax(-1)

    monkeypatch.setattr(zoo.Recurrent.Cell, "forward", forward)
    trace = record(zoo.Recurrent(), program)
    assert trace.column("past") == [0, 1, 2, 3, 4]
    assert trace.findings() == [("state-continuity", 3)] * is_wrong


def test_what_cannot_be_seen_is_said_and_not_guessed(record):
    trace = record(Net(Form("tuple", "by_hand")), decode, verify=True)
    assert trace.findings() == []
    assert "no attention and no state" in trace.verdict()["remarks"][0]
    assert "mask" not in trace.steps[1]["layers"][0]


class Opaque(nn.Module):
    """Its ids come through no table, so nothing marks it as a decoder."""

    def __init__(self, mistake):
        super().__init__()
        self.form, self.vectors = Form("tuple", mistake=mistake), torch.randn(50, 16)
        self.pieces = nn.ModuleList([zoo.Part(self.form, 1) for _ in range(3)])

    def forward(self, text, start_pos=0, kept=(None,) * 3):
        x, left = self.vectors[text], []
        for piece, held in zip(self.pieces, kept, strict=True):
            x, held = piece(x, torch.arange(start_pos, start_pos + text.shape[1]), held)
            left.append(held)
        return x @ self.vectors.T, left


@pytest.mark.parametrize("mistake", ["", "keys turned again"])
def test_hints_name_the_layers_and_the_reference(record, mistake):
    model = Opaque(mistake)
    with pytest.raises(genscope.InputError, match="layers="):
        record(model, decode)
    trace = record(model, decode, layers=model.pieces, reference=lambda ids: model(ids)[0])
    assert trace.column("past") == [0, *range(6, 12)]
    assert trace.findings() == [("reference-mismatch", 1)] * bool(mistake)
    assert trace.is_verified()


@pytest.mark.parametrize(("hints", "cause"), [({"layers": 3}, "list of modules"), ({"reference": "x"}, "function")])
def test_a_bad_hint_is_refused(record, hints, cause):
    with pytest.raises(genscope.InputError, match=cause):
        record(Net(Form()), decode, **hints)


def test_torchs_own_layers_keep_their_bits(record):
    class Stock(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.out = nn.Embedding(50, 16), nn.Linear(16, 50)
            self.body = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 16, batch_first=True), 2)

        def forward(self, text):
            return self.out(self.body(self.words(text), nn.Transformer.generate_square_subsequent_mask(text.shape[1])))

    model = Stock().eval()
    trace = record(model, lambda _: model(PROMPT), verify=True)
    assert torch.equal(trace.result, model(PROMPT))
    assert trace.findings() == []
    assert trace.is_verified()
