"""A model is followed as it changes, and whatever a program does, the checker can read each step."""

import functools
import random

import handwritten
import pytest
import torch
import transformers as tf
from handwritten import Decoder, decode
from programs import PROMPT, generate
from torch import nn
from torch._subclasses import FakeTensorMode

WIDTH, HEADS, ROOM = 16, 2, 40


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.change = base, nn.Linear(base.in_features, base.out_features)

    def forward(self, x):
        return self.base(x) + self.change(x)


def test_an_adapter_that_is_added_and_taken_off_between_runs(load, record):
    def program(model):
        generate(model)
        parts = [(layer.self_attn, name) for layer in model.model.layers for name in ("q_proj", "v_proj")]
        for change in (Adapted, lambda part: part.base):
            for attention, name in parts:
                setattr(attention, name, change(getattr(attention, name)))
            generate(model), generate(model)

    trace = record(load("llama"), program, verify=True)
    assert (trace.findings(), trace.doubts()) == ([], [])


def test_a_cache_that_begins_with_zeros(load, record):
    def program(model):
        cache = model(PROMPT[:, :4], use_cache=True).past_key_values
        fresh = tf.DynamicCache()
        for index, layer in enumerate(cache.layers):
            fresh.update(torch.zeros_like(layer.keys), torch.zeros_like(layer.values), index)
        model(PROMPT[:, 4:], past_key_values=fresh), model(PROMPT[:, :1], past_key_values=fresh)

    trace = record(load("llama"), program)
    assert (trace.findings(), [each["sequences"][0]["past"] for each in trace.steps]) == ([], [0, 4, 10])


def test_keys_that_a_hook_drops_were_evicted_and_not_cut_back(load, record):
    def keep_first(attention, args, kwargs, output):
        layer = kwargs["past_key_values"].layers[attention.layer_idx]
        layer.keys, layer.values = layer.keys[:, :, :1], layer.values[:, :, :1]

    def program(model):
        hooks = [each.self_attn.register_forward_hook(keep_first, with_kwargs=True) for each in model.model.layers]
        cache = model(PROMPT[:, :2], use_cache=True).past_key_values
        for hook in hooks:
            hook.remove()
        model(PROMPT[:, 2:5], past_key_values=cache, position_ids=torch.arange(2, 5)[None])

    trace = record(load("llama"), program, verify=True)
    assert (trace.findings(), "evicted" in trace.doubts()[0]) == ([], True)


def test_a_forward_that_was_taken_from_the_class_is_seen(python, tmp_path, read):
    (tmp_path / "around.py").write_text(
        "import functools, torch, handwritten\n"
        "model = handwritten.Decoder()\n"
        "for part in model.modules():\n"
        "    part.forward = functools.partial(type(part).forward, part)\n"
        "handwritten.decode(model)\n"
    )
    assert python("genscope", "record", "--verify", "--check", "around.py").returncode == 0
    trace = read(tmp_path / "around.gstrace")
    assert (trace.column("past"), trace.doubts()) == ([0, 5, 6], [])


@pytest.mark.parametrize(("error", "rules"), [(ValueError(), []), (ValueError("too long"), ["step-failed"])])
def test_a_call_that_a_hook_cuts_short_on_purpose_has_not_failed(record, error, rules):
    def stop(module, given):
        raise error

    def program(model):
        with model.blocks[1].register_forward_pre_hook(stop), pytest.raises(ValueError, match=r"^|long"):
            model(torch.tensor([[3, 4]]))
        decode(model)

    assert [rule for rule, _ in record(Decoder(), program).findings()] == rules


class Attention(nn.Module):
    """It keeps its keys in a buffer, and may compute each row alone, without its padding."""

    def __init__(self, by_row):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))
        self.by_row = by_row

    def forward(self, x, kept, slots, seen):
        q, k, v = (part(x).unflatten(2, (HEADS, -1)) for part in (self.q, self.k, self.v))
        kept[0][:, slots], kept[1][:, slots] = k, v
        attend = nn.functional.scaled_dot_product_attention
        if not self.by_row:
            return attend(*(each.transpose(1, 2) for each in (q, *kept)), seen[:, None]).transpose(1, 2).flatten(2)
        out = torch.zeros_like(q)
        for row, lines in enumerate(seen):
            real, keys = lines.any(1), lines.any(0)
            held = (each.transpose(0, 1) for each in (q[row, real], kept[0][row, keys], kept[1][row, keys]))
            out[row, real] = attend(*held, lines[real][:, keys]).transpose(0, 1)
        return out.flatten(2)


class Layer(nn.Module):
    def __init__(self, by_row):
        super().__init__()
        self.attention = Attention(by_row)

    def forward(self, x, kept, slots, seen):
        return x + self.attention(x, kept, slots, seen).nan_to_num()


class Buffered(nn.Module):
    def __init__(self, layers=2, by_row=False):
        super().__init__()
        self.embed, self.head = nn.Embedding(50, WIDTH), nn.Linear(WIDTH, 50)
        self.layers = nn.ModuleList(Layer(by_row) for _ in range(layers))

    def new_cache(self, rows):
        return [[torch.zeros(rows, ROOM, HEADS, WIDTH // HEADS) for _ in "kv"] for _ in self.layers]

    def forward(self, ids, cache=None, slots=None, attention_mask=None, first=None, reach=None):
        slots, cache = torch.arange(ids.shape[1]) if slots is None else slots, cache or self.new_cache(len(ids))
        seen = (torch.arange(ROOM) <= (slots if reach is None else reach)[:, None]).expand(len(ids), -1, -1)
        if first is not None:
            seen = seen & (torch.arange(ROOM) >= first[:, None, None])
        if attention_mask is not None:
            seen = seen & nn.functional.pad(attention_mask, (0, ROOM - attention_mask.shape[1]))[:, None].bool()
        x = self.embed(ids)
        for layer, kept in zip(self.layers, cache, strict=True):
            x = layer(x, kept, slots, seen)
        return self.head(x)


def test_attention_that_is_called_row_by_row_without_padding(record):
    def program(model):
        ids, cache = torch.tensor([[3, 4, 5, 6, 7, 8], [0, 0, 9, 8, 7, 6]]), model.new_cache(2)
        for begin, end in [(0, 4), (4, 5), (5, 6)]:
            model(ids[:, begin:end], cache, torch.arange(begin, end), (ids[:, :end] != 0).long())

    trace = record(Buffered(by_row=True), program)
    assert (trace.findings(), trace.column("origins")[0]) == ([], ["pppp", "__pp"])
    assert trace.steps[2]["masks"][0]["runs"] == [[[0, 6]], [[2, 6]]]
    assert "mask-causality" not in trace.verdict()["unchecked"]


def test_padding_that_is_fed_token_by_token(record):
    def program(model):
        ids, first, cache = torch.tensor([[3, 4, 5, 6], [1, 2, 9, 8]]), torch.tensor([0, 2]), model.new_cache(2)
        for slot in range(4):
            model(ids[:, slot, None], cache, torch.tensor([slot]), first=first)

    trace = record(Buffered(), program)
    assert (trace.findings(), [each[1] == "_" for each in trace.column("origins")]) == ([], [True, True, False, False])


def test_a_prompt_with_repeated_tokens_that_is_written_after_the_last_one(record):
    def program(model):
        cache = model.new_cache(1)
        model(torch.tensor([[9, 8, 7, 6]]), cache)
        model(torch.tensor([[5, 6, 5, 7, 6]]), cache, torch.arange(4, 9), reach=torch.arange(5))

    trace = record(Buffered(layers=1), program)
    assert (trace.findings()[0][1], trace.steps[1]["slots"]) == (1, [4, 5, 6, 7, 8])


def random_program(model, chance, is_right):
    """Few distinct tokens, so that keys repeat. A wrong one writes and looks anywhere."""
    for _ in range(3):
        rows, end = chance.randint(1, 3), 0
        cache, first = model.new_cache(rows), torch.tensor([0, *(chance.randint(0, 2) for _ in range(rows - 1))])
        for _ in range(chance.randint(1, 5)):
            fed = chance.choice([1, 1, 2, 5]) if end else chance.randint(3, 6)
            slots, end = torch.arange(end, end + fed), end + fed
            reach, ids = slots, torch.tensor([[chance.choice([0, 1, 2, 7]) for _ in range(fed)] for _ in range(rows)])
            if not is_right and chance.random() < 0.5:
                anywhere = torch.tensor([chance.randrange(ROOM) for _ in range(fed)])
                ring, shifted = (slots + chance.randint(1, 9)) % 7, (slots + chance.randint(-4, 4)).clamp(min=0)
                slots, reach = (chance.choice([slots, anywhere, ring, shifted, slots.flip(0)]) for _ in "ab")
            if not is_right and chance.random() < 0.2:
                held = chance.choice(cache)[chance.randrange(2)]
                held.copy_(chance.choice([held * 0, held.flip(0), held.roll(1, 1), held * torch.nan]))
            model(ids, cache, slots, first=first, reach=reach)


@pytest.mark.parametrize("seed", range(40))
def test_the_checker_reads_every_step_and_accuses_no_right_one(record, seed):
    chance, is_right = random.Random(seed), seed % 2 == 0
    torch.manual_seed(seed)
    model = Buffered(chance.randint(1, 3), by_row=chance.random() < 0.2 and not is_right)
    if chance.random() < 0.3:
        model.embed.weight[0] = 0
    if chance.random() < 0.3:  # a pruned head
        for part in chance.choice(model.layers).attention.children():
            part.weight[: WIDTH // HEADS] = 0
    program = functools.partial(random_program, chance=chance, is_right=is_right)
    verdict = record(model, program, verify=True, throws=(RuntimeError,)).verdict()
    told = [*verdict["remarks"], *verdict["incomplete_because"], *verdict["unchecked_because"].values()]
    assert [each for each in told if "damaged" in each or "something could not be read" in each] == []
    assert not is_right or verdict["findings"] == []


class Remembering(handwritten.Attention):
    def forward(self, x, kv):
        query, *new = self.qkv(x).unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        kv[:] = [torch.cat(pair, 2) for pair in zip(kv, new, strict=True)] if kv else new
        key, value = (torch.cat([self.memory[None], each], 2) for each in kv)
        seen = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool).tril(key.shape[2] - query.shape[2])
        return nn.functional.scaled_dot_product_attention(query, key, value, seen).transpose(1, 2).flatten(2)


def test_a_learned_memory_that_is_still_zero_is_no_unwritten_slot(record):
    model = Decoder()
    for block in model.blocks:
        block.attention.__class__, block.attention.memory = Remembering, nn.Parameter(torch.zeros(2, 3, 8))
    trace = record(model, decode, verify=True)
    assert (trace.findings(), trace.is_verified()) == ([], True)


def test_a_call_on_fake_tensors_is_no_step(record):
    def program(model):
        with FakeTensorMode(allow_non_fake_inputs=True):
            shape = model(torch.zeros(1, 4, dtype=torch.int64))[0].shape
        return shape, decode(model)

    trace = record(Decoder(), program, verify=True)
    assert (trace.result[0], trace.column("past"), trace.doubts()) == ((1, 4, 50), [0, 5, 6], [])


@pytest.mark.parametrize(
    ("positions", "mask", "severity"),
    [([0, 2, 5], [1, 1, 1], "warning"), ([7, 8, 9], [1, 0, 1], "warning"), ([0, 1, 2], [1, 0, 1], "error")],
)
def test_positions_that_a_prompt_skips_on_purpose_are_a_warning(load, record, positions, mask, severity):
    given = dict(position_ids=torch.tensor([positions]), attention_mask=torch.tensor([mask]))
    findings = record(load("llama"), lambda model: model(PROMPT[:, :3], **given), True).verdict()["findings"]
    assert (findings[0]["rule"], {each["severity"] for each in findings}) == ("position-continuity", {severity})


def test_an_encoder_with_a_head_may_see_ahead(record):
    class TextEncoder(nn.ModuleList):
        pass

    class FullAttention(handwritten.Attention):
        def forward(self, x, kv):
            parts = self.qkv(x).unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4)
            return nn.functional.scaled_dot_product_attention(*parts).transpose(1, 2).flatten(2)

    model = Decoder()
    for block in model.blocks:
        block.attention.__class__ = FullAttention
    assert record(model, lambda model: model(PROMPT % 50)).findings() == [("mask-causality", 0)]
    model.blocks.__class__ = TextEncoder
    assert record(model, lambda model: model(PROMPT % 50)).findings() == []


def test_beams_of_a_model_whose_first_head_is_zeroed(load, record):
    model = load("llama")
    for layer in model.model.layers:
        for part in (layer.self_attn.k_proj, layer.self_attn.v_proj):
            part.weight.data[: layer.self_attn.head_dim] = 0
    trace = record(model, lambda model: model.generate(torch.tensor([[5, 17, 33]]), max_new_tokens=8, num_beams=3))
    assert trace.findings() == []


def test_a_cache_that_scales_what_it_stores_is_not_taken_for_a_quantised_one(load, record):
    class Scaling(tf.DynamicCache):
        def update(self, keys, values, index, *args, **kwargs):
            both = super().update(keys, values, index, *args, **kwargs)
            self.layers[index].values = both[1].clone()
            self.layers[index].values[:, :, -keys.shape[2] :] *= 0.5
            return both

    ids = torch.tensor([[5, 17, 33, 8]])
    trace = record(load("llama"), lambda it: it.generate(ids, max_new_tokens=4, past_key_values=Scaling()), verify=True)
    assert "returned different keys and values" in trace.verdict()["findings"][0]["message"]
