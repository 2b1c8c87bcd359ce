"""Attention is read from the real arguments of its kernel, in each of the forms that those take."""

import importlib

import flash_kernels as flash
import pytest
import torch
import transformers
from programs import NEW, PROMPT, padded_batch
from torch import nn
from torch.nn.functional import pad, scaled_dot_product_attention
from zoo import WIDTH, turned

from genscope.audit.tiny import tiny_model

ROOM, PAGE, HEADS, KEY_HEADS = 16, 4, 6, 2
IDS = torch.tensor([[5, 9, 17, 33, 2, 41], [7, 21, 3, 12, 30, 8]])
REAL = torch.ones_like(IDS)
PADDED = torch.tensor([[1] * 6, [0, 0, 1, 1, 1, 1]])


class Layer(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend = attend
        self.q, self.o = nn.Linear(16, HEADS * WIDTH), nn.Linear(HEADS * WIDTH, 16)
        self.k, self.v = nn.Linear(16, KEY_HEADS * WIDTH), nn.Linear(16, KEY_HEADS * WIDTH)

    def forward(self, x, positions, real, held):
        q, k, v = (part(x).unflatten(2, (-1, WIDTH)) for part in (self.q, self.k, self.v))
        q, k = (
            torch.stack(
                [
                    turned(row.transpose(0, 1), at, "halves").transpose(0, 1)
                    for row, at in zip(each, positions, strict=True)
                ]
            )
            for each in (q, k)
        )
        if held is not None:
            k, v = torch.cat([held[0], k], 1), torch.cat([held[1], v], 1)
        return x + self.o(self.attend(q, k, v, real).flatten(2)).tanh(), (k, v)


class Net(nn.Module):
    """`attend` gets queries, keys and values as [rows, length, heads, width], and which keys are real."""

    def __init__(self, attend):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.out = nn.Embedding(50, 16), nn.Linear(16, 50)
        self.layers = nn.ModuleList([Layer(attend), Layer(attend)])

    def forward(self, input_ids, attention_mask=None, cache=(None, None)):
        real = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        x, left, positions = self.words(input_ids), [], (real.cumsum(1) - 1).clamp(min=0)[:, -input_ids.shape[1] :]
        for layer, held in zip(self.layers, cache, strict=True):
            x, held = layer(x, positions, real.bool(), held)
            left.append(held)
        return self.out(x), left


def decode(model, mask=REAL):
    fed, cache, seen = IDS * mask, (None, None), []
    for _ in range(4):
        logits, cache = model(fed, mask, cache)
        seen.append(logits[:, -1])
        fed, mask = logits[:, -1:].argmax(-1), pad(mask, (0, 1), value=1)
    return torch.stack(seen)


def causal(q, real):
    """[rows, 1, queries, keys]. Padding sees itself."""
    behind = torch.arange(real.shape[1] - q.shape[1], real.shape[1])[:, None] - torch.arange(real.shape[1])
    return (((behind > 0) & real[:, None]) | (behind == 0))[:, None]


def folded_by_head(q, k, v, real, kernel=scaled_dot_product_attention):
    mask = causal(q, real)
    mask = mask if q.shape[1] == 1 else mask.repeat(1, 1, HEADS // KEY_HEADS, 1)
    folded = q.transpose(1, 2).reshape(len(q), KEY_HEADS, -1, WIDTH)
    return kernel(folded, k.transpose(1, 2), v.transpose(1, 2), mask).reshape(len(q), HEADS, -1, WIDTH).transpose(1, 2)


def folded_by_position(q, k, v, real):
    folded = q.unflatten(2, (KEY_HEADS, -1)).transpose(1, 2)
    mask = causal(q, real).repeat_interleave(HEADS // KEY_HEADS, 2)
    mixed = scaled_dot_product_attention(folded.flatten(2, 3), k.transpose(1, 2), v.transpose(1, 2), mask)
    return mixed.reshape(folded.shape).transpose(1, 2)


def folded_in_products(q, k, v, real):
    return folded_by_head(q, k, v, real, lambda q, k, v, mask: (q @ k.mT).masked_fill(~mask, -1e9).softmax(-1) @ v)


def folded_in_three_axes(q, k, v, real):
    def kernel(q, k, v, mask):
        if q.shape[2] > HEADS // KEY_HEADS:
            return scaled_dot_product_attention(q, k, v, mask)
        return scaled_dot_product_attention(*(x.flatten(0, 1) for x in (q, k, v, mask.expand(-1, KEY_HEADS, -1, -1))))

    return folded_by_head(q, k, v, real, kernel)


def edges(real):
    return pad(real.sum(1).cumsum(0), (1, 0))


def unpadded(q, k, v, real, kernel=None):
    asking, out = real[:, -q.shape[1] :], torch.zeros_like(q)
    given = q[asking], k[real], v[real], edges(asking), edges(real), q.shape[1], k.shape[1]
    out[asking] = kernel(*given) if kernel else flash.flash_attn_varlen_func(*given, causal=True)[0]
    return out


def by_torch(q, k, v, real):
    return unpadded(q, k, v, real, lambda *given: flash.varlen_attn(*given, window_size=(-1, 0), enable_gqa=True))


def buffer(x):
    return pad(x, (0, 0, 0, 0, 0, ROOM - x.shape[1]))


def pool(x):
    return buffer(x).reshape(-1, PAGE, KEY_HEADS, WIDTH).flip(0)


def table(x):
    return torch.arange(len(x) * ROOM // PAGE).flip(0).view(len(x), -1)


def lengths(x, more=0):
    return torch.full((len(x),), x.shape[1] + more)


def in_pages(q, k, v, real, more=0):
    given = dict(cache_seqlens=lengths(k, more), page_table=table(k))
    return flash.flash_attn_with_kvcache(q, pool(k), pool(v), **given, causal=True)


def appended(q, k, v, real):
    past = k.shape[1] - q.shape[1]
    held, new = [buffer(x[:, :past]) for x in (k, v)], [x[:, past:] for x in (k, v)]
    return flash.flash_attn_with_kvcache(q, *held, *new, lengths(k, -q.shape[1]), (~real).sum(1), causal=True)


def used_of_flat_buffers(q, k, v, real, more=0):
    flat = [x.flatten(0, 1) for x in (q, buffer(k), buffer(v))]
    starts = [torch.arange(len(q) + 1) * size for size in (q.shape[1], ROOM)]
    given = dict(seqused_q=lengths(q), seqused_k=lengths(k, more), causal=True)
    return flash.flash_attn_varlen_func(*flat, *starts, **given)[0].view(q.shape)


def used_of_buffers(q, k, v, real):
    return flash.flash_attn_varlen_func(q, buffer(k), buffer(v), seqused_k=lengths(k), causal=True)[0]


def unpadded_in_pages(q, k, v, real):
    held = [pool(torch.stack([buffer(row[None, kept])[0] for row, kept in zip(x, real, strict=True)])) for x in (k, v)]
    given = dict(seqused_k=real.sum(1), page_table=table(k), causal=True)
    return unpadded(q, k, v, real, lambda *flat: flash.flash_attn_varlen_func(flat[0], *held, flat[3], **given)[0])


def without_window(q, k, v, real):
    return flash.flash_attn_func(q, k, v, causal=True, window_size=(None, None))


def packed(q, k, v, real):
    return flash.flash_attn_kvpacked_func(q, torch.stack([k, v], 2))


def folded_in_flash(q, k, v, real):
    if q.shape[1] > 1:
        return without_window(q, k, v, real)
    return (
        flash.flash_attn_func(q.view(len(q), KEY_HEADS, -1, WIDTH).transpose(1, 2), k, v)
        .transpose(1, 2)
        .reshape(q.shape)
    )


FOLDED = [folded_by_head, folded_by_position, folded_in_products, folded_in_three_axes]
WITH_PADDING = [*FOLDED, unpadded, by_torch, appended, unpadded_in_pages]
WITHOUT_PADDING = [in_pages, used_of_flat_buffers, used_of_buffers, without_window, packed, folded_in_flash]


@pytest.mark.parametrize(
    ("attend", "mask"),
    [pytest.param(each, REAL, id=each.__name__) for each in WITH_PADDING + WITHOUT_PADDING]
    + [pytest.param(each, PADDED, id=f"{each.__name__}-padded") for each in WITH_PADDING]
    + [pytest.param(unpadded, PADDED.flip(0), id="first-row-padded")],
)
def test_a_right_use_is_judged_and_clean(record, attend, mask):
    trace = record(Net(attend), lambda model: decode(model, mask), verify=True)
    assert torch.equal(trace.result, decode(Net(attend), mask))
    assert trace.findings() == []
    assert trace.doubts() == []
    assert trace.is_verified(), trace.references


def past_the_end(attend):
    return lambda q, k, v, real: attend(q, k, v, real, more=int(q.shape[1] == 1))


def forgets_padding(attend):
    return lambda q, k, v, real: attend(q, k, v, real | (q.shape[1] == 1))


@pytest.mark.parametrize(
    ("attend", "mask", "step", "says"),
    [
        (past_the_end(in_pages), REAL, 1, "nothing was written"),
        (past_the_end(used_of_flat_buffers), REAL, 1, "nothing was written"),
        (lambda *given: unpadded(*given, flash.varlen_attn), REAL, 0, "sees slots 0–5"),
        (forgets_padding(folded_by_head), PADDED, 1, "padding"),
        (forgets_padding(folded_by_position), PADDED, 1, "padding"),
        (forgets_padding(unpadded), PADDED, 1, "padding"),
        (forgets_padding(appended), PADDED, 1, "padding"),
    ],
)
def test_a_wrong_use_is_named(record, attend, mask, step, says):
    finding = record(Net(attend), lambda model: decode(model, mask)).verdict()["findings"][0]
    assert (finding["rule"], finding["step"]) == ("mask-causality" if mask is REAL else "mask-padding", step)
    assert says in finding["message"]


def test_an_argument_that_may_hide_keys_is_not_judged(record):
    trace = record(Net(lambda q, k, v, real: flash.flash_attn_func(q, k, v, mask_mod=causal)), decode)
    assert trace.findings() == []
    assert "mask-causality" in trace.verdict()["unchecked"]
    assert any("flash_attn_func was given `mask_mod`" in each for each in trace.doubts())


def test_a_length_past_the_end_of_the_keys_is_not_judged(record):
    def attend(q, k, v, real):
        return flash.flash_attn_varlen_func(q, k, v, seqused_k=lengths(k, 1), causal=True)[0]

    trace = record(Net(attend), decode)
    assert trace.findings() == []
    assert any("run past its tensors" in each for each in trace.doubts())


def test_padding_that_no_mask_shows_is_not_judged(record):
    class Unnamed(Net):
        def forward(self, input_ids, counted, cache):
            return Net.forward(self, input_ids, counted, cache)

    trace = record(Unnamed(unpadded), lambda model: decode(model, PADDED))
    assert trace.findings() == []
    assert any("no mask to show where" in each for each in trace.doubts())


@pytest.fixture
def bind(monkeypatch):
    """Gives a model of transformers the stand-ins, as its loading would the real kernels."""
    utilities = importlib.import_module("transformers.modeling_flash_attention_utils")
    for name in [name for name in vars(utilities) if name.startswith("_") and name.endswith(("_fn", "implementation"))]:
        monkeypatch.setattr(utilities, name, None)

    def imports(*_, **__):
        return flash.flash_attn_func, flash.flash_attn_varlen_func, None, utilities._pad_input, utilities._unpad_input

    def bind(family, is_bound=True):
        model = tiny_model(transformers.AutoConfig.for_model(family))
        model.config._attn_implementation = "flash_attention_2"
        monkeypatch.setattr(utilities, "_lazy_imports", imports)
        if is_bound:
            utilities.lazy_import_flash_attention("flash_attention_2")
        return model

    yield bind
    assert utilities._flash_fn is flash.flash_attn_func


def right_padded(model):
    given = padded_batch()
    return model(**{name: each.flip(1) for name, each in given.items()}).logits


def in_chunks(model):
    ids, mask = padded_batch().values()
    out = model(ids[:, :3], attention_mask=mask[:, :3], position_ids=(mask.cumsum(1) - 1).clamp(min=0)[:, :3])
    return model.generate(ids, attention_mask=mask, past_key_values=out.past_key_values, **NEW)


PROGRAMS = {
    "plain": lambda model: model.generate(PROMPT, **NEW),
    "padded": lambda model: model.generate(**padded_batch(), **NEW),
    "static": lambda model: model.generate(PROMPT, **NEW, cache_implementation="static"),
    "static-padded": lambda model: model.generate(**padded_batch(), **NEW, cache_implementation="static"),
    "no-cache": lambda model: model.generate(**padded_batch(), **NEW, use_cache=False),
    "packed": lambda model: model(PROMPT, position_ids=torch.arange(10)[None] % 6, use_cache=False).logits,
    "right-padded": right_padded,
    "chunks": in_chunks,
}


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma3_text"])
def test_flash_attention_in_transformers_is_judged_and_clean(record, bind, family, program):
    model = bind(family)
    trace = record(model, PROGRAMS[program], verify=True)
    assert torch.equal(trace.result, PROGRAMS[program](model))
    assert trace.findings() == []
    assert trace.doubts() == []


def test_a_kernel_that_is_bound_in_the_first_step_is_left_as_it_would_be(record, bind):
    trace = record(bind("llama", is_bound=False), PROGRAMS["static-padded"], verify=True)
    assert trace.findings() == []
    assert trace.doubts() == []


@pytest.mark.parametrize(
    ("family", "program", "lost", "says"),
    [
        ("mistral", "plain", {"sliding_window": None}, "beyond the sliding window"),
        ("mistral", "padded", {"sliding_window": None}, "beyond the sliding window"),
        ("llama", "padded", {"is_causal": False}, "later"),
    ],
)
def test_what_is_lost_on_the_way_to_the_kernel_is_named(record, bind, monkeypatch, family, program, lost, says):
    integration = importlib.import_module("transformers.integrations.flash_attention")
    forward = integration._flash_attention_forward
    monkeypatch.setattr(
        integration, "_flash_attention_forward", lambda *given, **named: forward(*given, **named | lost)
    )
    finding = record(bind(family), PROGRAMS[program]).verdict()["findings"][0]
    assert (finding["rule"], finding["step"]) == ("mask-causality", 0)
    assert says in finding["message"]


@pytest.mark.parametrize("sees_padding", [False, True])
def test_padded_decode_steps_are_judged_where_transformers_folds_heads(record, load, sees_padding):
    def attend(module, query, key, value, mask, scaling, **_):
        if query.shape[2] > 1:
            mixed = nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=scaling, enable_gqa=True)
        else:
            folded = query.reshape(*key.shape[:2], -1, query.shape[3])
            is_wrong = (
                sees_padding and module.layer_idx and key.shape[2] > 12
            )  # in a step that is read once it has ended
            mixed = nn.functional.scaled_dot_product_attention(folded, key, value, attn_mask=None if is_wrong else mask)
        return mixed.reshape(query.shape).transpose(1, 2), None

    functions = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
    try:
        functions["sdpa"] = attend
        trace = record(load("llama"), PROGRAMS["padded"])
    finally:
        del functions["sdpa"]
    assert trace.findings() == [("mask-padding", 3)] * sees_padding
    assert trace.verdict()["unchecked"] == ["reference-mismatch"]
