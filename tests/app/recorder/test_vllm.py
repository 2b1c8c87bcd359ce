"""The taps on vLLM, on a stand-in that has the shape of its model runner. tests/real has vLLM itself."""

from types import SimpleNamespace as Fields

import numpy as np
import pytest
import torch
import transformers
from torch import nn

from genscope.adapters.servers.batch import Batch
from genscope.adapters.vllm import metadata
from genscope.adapters.vllm.runner import RunnerTaps
from genscope.recording.destination import output_at

BLOCK, WIDTH = 4, 8
PROMPT, OTHER = [*range(10, 16)], [*range(20, 26)]
POOL_RULES = {"slot-ownership", "input-continuity"}


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.impl, self.attn_type, self.kv_cache = Fields(), "decoder", torch.zeros(8, 1, BLOCK, WIDTH)


class ChunkedLocalAttention(Attention):
    pass


class State:
    def prepare_attn(self, input_batch, cudagraph_mode, block_tables, slot_mappings):
        """As FlashInfer's and MLA's, its metadata has no tables, slots or lengths."""
        return {}


class Scheduler:
    def __init__(self):
        self.requests = {}


class Runner:
    """It serves one request in each step."""

    def __init__(self, kinds=(Attention, Attention), connector=None):
        self.model, self.model_state, self.device = nn.Module(), State(), torch.device("cpu")
        self.model.layers = nn.ModuleList(nn.ModuleDict({"attn": kind()}) for kind in kinds)
        self.parts = {name: part for name, part in self.model.named_modules() if name.endswith("attn")}
        text = transformers.LlamaConfig(num_hidden_layers=len(kinds))
        self.model_config = Fields(model="tiny", dtype=torch.float32, enforce_eager=True, max_model_len=32)
        vars(self.model_config).update(hf_config=text, hf_text_config=text)
        vars(self.model_config).update(get_hidden_size=lambda: WIDTH, get_vocab_size=lambda: 64)
        self.compilation_config = Fields(static_forward_context=self.parts)
        self.kv_cache_config = Fields(kv_cache_groups=[Fields(layer_names=list(self.parts))])
        self.parallel_config, self.speculative_config = Fields(pipeline_parallel_size=1), None
        self.vllm_config, self.kv_connector = Fields(kv_transfer_config=connector), Fields(kv_connector=connector)
        self.block_tables = Fields(block_sizes=[BLOCK])

    def store(self, ids, blocks, positions):
        for position in positions:
            for part in self.parts.values():
                part.kv_cache[blocks[position // BLOCK], 0, position % BLOCK] = sum(ids[: position + 1])

    def execute_model(self, scheduler_output):
        (request,) = scheduler_output.scheduled_new_reqs
        ids, blocks = request.prompt_token_ids, torch.tensor(request.block_ids)
        positions = torch.arange(request.num_computed_tokens, len(ids))
        batch = Fields(num_reqs=1, req_ids=[request.req_id], positions=positions, cu_num_logits_np=np.arange(2))
        batch.query_start_loc, batch.seq_lens = torch.tensor([0, len(positions)]), torch.tensor([len(ids)])
        batch.input_ids = torch.tensor(ids)[positions]
        slots = blocks[positions // BLOCK] * BLOCK + positions % BLOCK
        self.model_state.prepare_attn(batch, None, (blocks[None],), slots[None])
        self.store(ids, blocks, positions)

    def sample_tokens(self):
        if (connector := self.kv_connector.kv_connector) is not None:
            connector.get_block_ids_with_load_errors()

    def serve(self, name, ids, blocks, hit=0, ended=(), **more):
        request = Fields(req_id=name, prompt_token_ids=ids, block_ids=blocks, num_computed_tokens=hit)
        vars(request).update(dict(prompt_embeds=None, mm_features=[], lora_request=None, sampling_params=None) | more)
        scheduled = Fields(scheduled_new_reqs=[request], num_scheduled_tokens={name: len(ids) - hit})
        scheduled.finished_req_ids, scheduled.preempted_req_ids = set(ended), None
        self.execute_model(scheduled)
        self.sample_tokens()


class Connector:
    failed = frozenset()

    def get_block_ids_with_load_errors(self):
        return self.failed


@pytest.fixture
def taps(path):
    output = output_at(path, ["server"])
    output.order.verify = False
    taps = RunnerTaps(output)
    taps.add(Runner)
    yield taps
    taps.close()
    output.close()


@pytest.fixture
def verdict(taps, path, cli):
    def verdict():
        taps.close()
        taps._output.close()
        return cli("check", path, status=None)

    return verdict


def rules_in(verdict):
    return [each["rule"] for each in verdict["findings"]]


def is_clean(verdict):
    return not verdict["findings"] and verdict["complete"] and POOL_RULES.isdisjoint(verdict["unchecked"])


@pytest.mark.parametrize("connector", [None, Connector()], ids=["alone", "beside a connector"])
def test_a_wrong_prefix_hit_is_named_whatever_the_backend(verdict, connector):
    runner = Runner(connector=connector)
    runner.serve("a", PROMPT, [1, 2])
    runner.serve("b", PROMPT, [1, 3], hit=4, ended="a")
    runner.serve("c", OTHER, [1, 2], hit=4, ended="b")
    assert [(each["rule"], each["step"]) for each in verdict()["findings"]] == [("input-continuity", 2)]


def test_a_connector_may_fill_a_used_block_and_others_may_then_hit_it(verdict):
    runner = Runner(connector=Connector())
    runner.serve("a", PROMPT, [1, 2])
    runner.store(OTHER, [1, 2], range(5))
    runner.serve("b", OTHER, [1, 2], hit=5, ended="a")
    runner.serve("c", OTHER, [1, 3], hit=4)
    assert is_clean(verdict())


def test_a_step_on_blocks_that_failed_to_load_is_not_blamed(verdict):
    runner = Runner(connector=(connector := Connector()))
    runner.serve("a", PROMPT, [1, 2])
    connector.failed = {1}
    runner.serve("b", OTHER, [1, 2], hit=4, ended="a")
    found = verdict()
    assert (found["findings"], "failed to load" in found["incomplete_because"][0]) == ([], True)


@pytest.mark.parametrize("keeps_its_start", [True, False])
def test_streamed_input_goes_on_from_what_the_cache_holds(verdict, keeps_its_start):
    runner = Runner()
    runner.serve("a", PROMPT, [1, 2])
    runner.serve("a", [*(PROMPT if keeps_its_start else OTHER), 30, 31], [1, 2], hit=6)
    found = verdict()
    assert is_clean(found) if keeps_its_start else rules_in(found) == ["input-continuity"]


@pytest.mark.parametrize("scheduler", ["right", "wrong", "elsewhere"])
def test_rows_that_a_worker_is_not_sent(taps, verdict, scheduler):
    runner, rows, flags = Runner(), torch.randn(6, WIDTH), [False] * 2 + [True] * 4
    runner.model_state.prepare_inputs_embeds = lambda: rows
    store = runner.store
    runner.store = lambda *args: (runner.model_state.prepare_inputs_embeds(), store(*args))
    runner.serve("a", PROMPT, [1, 2], prompt_embeds=rows, prompt_is_token_ids=flags)
    if scheduler != "elsewhere":
        whole = Fields(prompt_embeds=rows if scheduler == "right" else -rows, prompt_is_token_ids=flags)
        (own := Scheduler()).requests["b"] = whole
        taps._around_schedule(own, {}, lambda: None)
    rest = dict(prompt_embeds=rows[4:], prompt_is_token_ids=flags[4:], prompt_embeds_offset=4)
    runner.serve("b", PROMPT, [1, 3], hit=4, ended="a", **rest)
    found = verdict()
    assert (is_clean(found), found["complete"]) == (scheduler == "right", True)
    assert rules_in(found) == (["input-continuity"] if scheduler == "wrong" else [])


def test_chunked_attention_is_left_out_and_the_other_layers_are_judged(verdict):
    runner = Runner([ChunkedLocalAttention, Attention])
    runner.serve("a", PROMPT, [1, 2])
    runner.serve("b", OTHER, [1, 3], hit=4, ended="a")
    found = verdict()
    assert [(each["rule"], each["layer"]) for each in found["findings"]] == [("input-continuity", 1)]
    assert "slot-ownership" in found["unchecked"]
    assert "ChunkedLocalAttention, so its cache reads" in found["remarks"][0]


@pytest.mark.parametrize(
    ("change", "says"),
    [
        (lambda runner: setattr(runner.parallel_config, "pipeline_parallel_size", 2), "pipeline parallelism"),
        (lambda runner: setattr(runner.parts["layers.1.attn"], "attn_type", "encoder_decoder"), "cross-attention"),
        (lambda runner: delattr(runner.block_tables, "block_sizes"), "pool was not checked"),
        (lambda runner: setattr(runner, "model_state", Fields(prepare_attn=print)), "version is not supported"),
    ],
)
@pytest.mark.recorder_fails
def test_what_is_not_followed_is_neither_an_error_nor_clean(verdict, change, says):
    change(runner := Runner())
    runner.serve("a", PROMPT, [1, 2])
    runner.serve("b", OTHER, [1, 3], hit=4, ended="a")
    found = verdict()
    assert (found["findings"], says in found["incomplete_because"][0]) == ([], True)


def test_a_layer_of_experts_is_told_apart_since_rounding_can_change_its_routing(verdict, read, path):
    runner = Runner()
    runner.model.layers[1]["mlp"] = type("FusedMoE", (nn.Module,), {})()
    runner.serve("a", PROMPT, [1, 2])
    assert is_clean(verdict())
    kinds = [[block["kind"] for block in layer["blocks"]] for layer in read(path).models[0]["layers"]]
    assert kinds == [["attention"], ["attention", "moe"]]


SLOTS, FLAGS = torch.tensor([5, 2, 3]), torch.tensor([True, True, False])


@pytest.mark.parametrize(
    "fields",
    [
        dict(non_spec_state_indices_tensor=SLOTS, has_initial_state=FLAGS),
        dict(state_indices_tensor_d=SLOTS[:1, None], state_indices_tensor_p=SLOTS[1:], has_initial_states_p=FLAGS[1:]),
        dict(state_indices_tensor=SLOTS),
    ],
    ids=["gated delta", "mamba", "linear"],
)
def test_the_states_of_each_kind_of_recurrent_layer(fields):
    group = metadata.Group([0], "mixer", Fields(kv_cache=[torch.rand(6, 2, 4)]), 0, None)
    batch = Batch(["decode", "later chunk", "first chunk"], [0, 1, 3, 5], [9, 4, 0], [], [])
    states = metadata.states_of(group, Fields(num_decodes=1, **fields), batch)
    assert states.slots == [5, 2, 3]
    assert states.before == [*metadata.state_digests(group, [5, 2]), metadata.ZERO_DIGEST]
