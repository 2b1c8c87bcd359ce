"""A pass leaves no mark on the program, by whatever way it could reach it."""

import collections
import contextvars
import functools
import gc
import io
import itertools
import logging
import queue
import random
import sys
import threading
import types
import warnings
import weakref
from unittest import mock

import handwritten
import numpy as np
import pytest
import torch
from handwritten import Block, Decoder, decode
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import genscope

LIVE = types.SimpleNamespace()
TALLY = torch.zeros(3)


class Helper:
    def __init__(self, module):
        self.module, self.calls = module, []

    def __call__(self, x):
        self.calls.append(x.shape[1])
        return self.module(x)


class SlottedHelper:
    __slots__ = ("calls", "module")
    __init__, __call__ = Helper.__init__, Helper.__call__


def by_closure(module):
    return lambda x: module(x)


def by_weak_reference(module):
    return functools.partial(lambda reference, x: reference()(x), weakref.ref(module))


def by_global(module):
    LIVE.module = module
    return lambda x: LIVE.module(x)


def by_cached_function(module):
    lookup = functools.cache(lambda: module)
    return lambda x: lookup()(x)


def by_proxy(module):
    return functools.partial(lambda proxy, x: proxy(x), weakref.proxy(module))


class Counting(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


class Detour(Block):
    def forward(self, x, kv):
        x = x + self.attention(x, kv)
        return x + self.way(x).tanh()


def with_detour(way):
    model = Decoder()
    block = model.blocks[1]
    block.__class__, block.mlp.__class__ = Detour, Counting
    vars(block)["way"] = way(block.mlp)
    return model, block


@pytest.mark.parametrize(
    "way",
    [
        Helper,
        SlottedHelper,
        by_closure,
        by_weak_reference,
        by_global,
        by_cached_function,
        by_proxy,
        lambda m: m.__call__,
    ],
)
def test_no_way_leads_to_a_live_module_or_hook(record, way):
    (model, block), seen = with_detour(way), []
    block.mlp.register_forward_hook(lambda module, given, output: seen.append(output.shape[1]))
    trace = record(model, decode, verify=True)
    assert (seen, block.mlp.calls, getattr(block.way, "calls", seen)) == ([5, 1, 1], 3, [5, 1, 1])
    assert (trace.is_verified(), trace.findings()) == (True, [])
    assert "__getattribute__" not in vars(nn.Module)


def test_a_mock_counts_only_the_program_s_calls(record):
    model = Decoder()
    with mock.patch.object(model.blocks[0].mlp, "forward", wraps=model.blocks[0].mlp.forward) as spy:
        assert record(model, decode, verify=True).findings() == []
    assert spy.call_count == 3


def test_a_mock_in_a_library_counts_only_the_program_s_calls(record):
    functional = nn.functional
    with mock.patch.object(functional, "linear", wraps=functional.linear) as spy:
        decode(Decoder())
        calls = spy.call_count
        assert record(Decoder(), decode, verify=True).is_verified()
    assert spy.call_count == 2 * calls


def counted():
    counted.calls += 1


def listed_in_context():
    variable = contextvars.ContextVar("steps")
    variable.set([])
    return variable


# What a model's code may keep: how it is made, how a step uses it, what shows its use, and whether a pass can end.
KEPT = {
    "lists": (lambda: collections.defaultdict(list), lambda it: it["a"].append(1), dict, True),
    "append": (lambda: [].append, lambda it: it(1), lambda it: it.__self__, True),
    "nested": (lambda: {"a": {"b": [0]}}, lambda it: it["a"]["b"].__setitem__(0, it["a"]["b"][0] + 1), dict, True),
    "array": (lambda: np.zeros(2), lambda it: np.add(it, 1, out=it), list, True),
    "local": (threading.local, lambda it: setattr(it, "n", getattr(it, "n", 0) + 1), vars, True),
    "context": (listed_in_context, lambda it: it.get().append(1), lambda it: it.get(), True),
    "function": (lambda: setattr(counted, "calls", 0), lambda _: counted(), lambda _: counted.calls, True),
    "generator": (lambda: np.random.default_rng(0), lambda it: it.random(), lambda it: it.random(), False),
    "random": (lambda: random.Random(0), lambda it: it.random(), lambda it: it.random(), False),
    "iterator": (itertools.count, next, next, False),
    "queue": (queue.SimpleQueue, lambda it: it.put(1), lambda it: it.qsize(), False),
    "file": (io.StringIO, lambda it: it.write("a"), lambda it: it.getvalue(), False),
}


@pytest.mark.parametrize("is_global", [False, True])
@pytest.mark.parametrize("name", KEPT)
def test_what_a_model_s_code_keeps_is_as_without_a_pass(record, name, is_global):
    make, use, show, is_judged = KEPT[name]

    def run(program):
        kept = make()
        LIVE.kept = kept if is_global else None
        mark = (lambda: use(LIVE.kept)) if is_global else (lambda: use(kept))
        return program(with_detour(lambda mlp: lambda x: (mark(), mlp(x))[1])[0]), show(kept)

    trace, shown = run(lambda model: record(model, decode, verify=True))
    assert (shown, trace.is_verified(), trace.findings()) == (run(decode)[1], is_judged, [])


def test_a_hook_on_all_modules_and_a_count_of_operations_see_no_pass(record):
    def program(model):
        seen = []
        with (
            nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(type(module))),
            FlopCounterMode(display=False) as counter,
        ):
            model(torch.tensor([[3, 4, 5]]))
        return seen, counter.get_flop_counts()["Decoder.head"]

    trace = record(Decoder(), program, verify=True)
    assert (trace.result, trace.is_verified()) == (program(Decoder()), True)


@pytest.mark.parametrize(
    "write",
    [
        lambda: TALLY.add_(1),
        lambda: TALLY[1:].data.__iadd__(1),
        lambda: torch.add(TALLY, 1, out=TALLY),
        lambda: torch.ops.aten.add_.Scalar(TALLY, 1),
        lambda: torch._foreach_add_([TALLY], 1),
        lambda: setattr(TALLY, "data", TALLY + 1),
    ],
)
def test_a_pass_ends_before_it_writes_to_the_program_s_tensor(record, write):
    class Tallying(Decoder):
        def forward(self, idx, cache=None):
            try:
                write()
            finally:
                return super().forward(idx, cache)  # noqa: B012 (a model that swallows what the guard raises)

    TALLY.zero_()
    trace = record(Tallying(), decode, verify=True)
    assert TALLY[-1] == 3
    assert "would write to one of the program's own tensors" in trace.verdict()["incomplete_because"][0]


def test_a_pass_says_nothing_and_draws_nothing(record, capsys, caplog):
    class Talking(Decoder):
        def forward(self, idx, cache=None):
            print("a step", file=sys.stderr)
            warnings.warn(f"{idx.shape[1]} fed", stacklevel=1)
            logging.getLogger("talking").warning("a step")
            draws.append((random.random(), np.random.rand()))
            return super().forward(idx, cache)

    def draws_of(run):
        random.seed(0), np.random.seed(0), draws.clear()
        run()
        return [*draws, random.random(), np.random.rand()]

    draws = []
    with pytest.warns(UserWarning, match="fed") as told:
        assert draws_of(lambda: record(Talking(), decode, verify=True)) == draws_of(lambda: decode(Talking()))
    assert len(told) == len(caplog.records) == capsys.readouterr().err.count("a step") == 6


def test_weights_that_a_pass_has_cast_still_get_their_gradients(record):
    def program(model):
        with torch.autocast("cpu", torch.bfloat16), torch.enable_grad():
            model(torch.tensor([[3, 4]]))
            torch.clear_autocast_cache()
            cache = model(torch.tensor([[3, 4, 5]]))[1]
            gc.collect()
            model(torch.tensor([[6]]), cache)[0].sum().backward()
        return model.head.weight.grad

    assert torch.equal(record(Decoder(), program, verify=True).result, program(Decoder()))


def test_steps_that_wait_do_not_keep_a_dropped_model_s_weights(path, read):
    model = Decoder()
    weight = weakref.ref(model.head.weight)
    with genscope.record(model, path, verify=True):
        handwritten.decode(model)
        del model
        gc.collect()
        assert weight() is None
    assert read(path).is_verified()


def test_a_pass_is_skipped_before_it_takes_memory_that_is_not_free(record, monkeypatch):
    monkeypatch.setattr("genscope.reference.memory.NEGLIGIBLE", 0)
    monkeypatch.setattr("genscope.reference.memory.free_bytes", lambda device: 1000)
    assert "are free" in record(Decoder(), decode, verify=True).doubts()[0]
