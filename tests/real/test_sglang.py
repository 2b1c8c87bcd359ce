"""A real SGLang on the CPU: a server on loopback, with and without the recorder, and engines with a planted bug.

It needs an SGLang that runs on this machine: SGLANG_PYTHONPATH lists the folders that make this Python have one.
"""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from offline import LOCAL_CPU

from genscope.recording.checker import verdict_of

pytestmark = pytest.mark.skipif("SGLANG_PYTHONPATH" not in os.environ, reason="SGLANG_PYTHONPATH is not set")

OPTIONS = dict(
    device="cpu",
    dtype="float32",
    attention_backend="torch_native",
    grammar_backend="none",
    host="127.0.0.1",
    context_length=128,
    max_total_tokens=256,
    chunked_prefill_size=32,
    max_running_requests=4,
)
GREEDY = dict(temperature=0, max_new_tokens=8, ignore_eos=True)

# The scheduler's process imports the script too, and so gets the bug.
PROGRAM = """
import sglang
{bug}
if __name__ == "__main__":
    with sglang.Engine(model_path="model", skip_tokenizer_init=True, **{options}) as engine:
        for prompts in ([[3, 4, 5, 6, 7], [10, 11, 12, 13]], [[20, 21, 22]], [[3, 4, 5, 6, 8]]):
            engine.generate(input_ids=prompts, sampling_params={greedy})
        {last}
"""
SLOT_GIVEN_TWICE = """
from sglang.srt.mem_cache.allocator.token import TokenToKVPoolAllocator as Allocator
alloc = Allocator.alloc
Allocator.alloc = lambda self, count: alloc(self, count)[[0, 0]] if count == 2 else alloc(self, count)
"""
CACHED_SLOTS_GIVEN_OUT = """
import torch
from sglang.srt.mem_cache.allocator.token import TokenToKVPoolAllocator as Allocator
alloc = Allocator.alloc
def first_slots(self, count):
    free = alloc(self, count)
    return torch.arange(1, 4) if count == 3 else free
Allocator.alloc = first_slots
"""
SECOND_LAYER_UNSCALED = """
from sglang.srt.layers.radix_attention import RadixAttention
forward = RadixAttention.forward
def unscaled(self, *args, **kwargs):
    self.scaling = 1.0 if self.layer_id == 1 else self.scaling
    return forward(self, *args, **kwargs)
RadixAttention.forward = unscaled
"""


@pytest.fixture
def folder(tmp_path):
    torch.manual_seed(0)
    sizes = dict(vocab_size=96, hidden_size=32, intermediate_size=64, num_attention_heads=4, num_key_value_heads=2)
    config = transformers.LlamaConfig(**sizes, head_dim=8, num_hidden_layers=2, initializer_range=0.2)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "model")
    return tmp_path


def environment(folder):
    return os.environ | dict(
        LOCAL_CPU,
        PYTHONPATH=os.environ["SGLANG_PYTHONPATH"],
        SGLANG_HOST_IP="127.0.0.1",
        SGLANG_USE_CPU_ENGINE="1",
        SGLANG_CACHE_DIR=str(folder),
        SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND="python",  # the compiled one needs the torch that it was built with
    )


def ask(port, prompts):
    body = json.dumps(dict(input_ids=prompts, sampling_params=GREEDY)).encode()
    request = urllib.request.Request(f"http://127.0.0.1:{port}/generate", body, {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=200) as answer:
        return json.load(answer)


def serve(folder, *python):
    """Its answers, its exit status and its log."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = [f"--{name.replace('_', '-')}={value}" for name, value in (OPTIONS | dict(port=port)).items()]
    command = [sys.executable, *python, "-m", "sglang.launch_server", "--model-path=model", "--skip-tokenizer-init"]
    retracting, log = environment(folder) | dict(SGLANG_TEST_RETRACT="1"), folder / f"{port}.log"
    with log.open("w") as file:
        server = subprocess.Popen(
            [*command, *options], cwd=folder, env=retracting, stdout=file, stderr=file, start_new_session=True
        )
    try:
        last = time.monotonic() + 400
        while "ready to roll" not in log.read_text():
            assert server.poll() is None, log.read_text()[-3000:]
            assert time.monotonic() < last
            time.sleep(0.5)
        # The long ones begin alike, and are more than a step may hold. The twins are computed side by side, and the
        # radix cache then swaps the slots of one for those of the other.
        long = [[[*range(3, 36), *range(40 + n, 42 + 2 * n)]] for n in range(4)]
        answers = ask(port, [[50, 51, 52, 53]] * 2)
        with ThreadPoolExecutor() as clients:
            answers += [answer for (answer,) in clients.map(lambda prompts: ask(port, prompts), long)]
    finally:
        server.terminate()
        try:
            server.wait(120)
        except subprocess.TimeoutExpired:
            os.killpg(server.pid, signal.SIGKILL)
            raise
    return answers, server.returncode, log.read_text()


def test_a_server_records_clean_and_answers_as_it_does_unrecorded(folder):
    trace = folder / "served.gstrace"
    expected, plain_status, _ = serve(folder)
    answers, status, log = serve(folder, "-m", "genscope", "record", "--verify", "-o", trace)
    assert [each["output_ids"] for each in answers] == [each["output_ids"] for each in expected]
    assert len({tuple(each["output_ids"]) for each in answers}) > 1
    assert status == plain_status
    assert "the verdict on" in log
    verdict = verdict_of(trace)
    assert (verdict["findings"], verdict["unchecked"], verdict["remarks"], verdict["complete"]) == ([], [], [], True)
    assert max(each["meta_info"]["cached_tokens"] for each in answers) >= 32, "no prefix was shared"
    assert any(each["meta_info"]["num_retractions"] for each in answers), "no request was retracted"


def verdict_on_engine(folder, bug="", last=""):
    (folder / "program.py").write_text(PROGRAM.format(bug=bug, options=OPTIONS, greedy=GREEDY, last=last))
    record = [sys.executable, "-m", "genscope", "record", "--verify", "program.py"]
    subprocess.run(record, cwd=folder, env=environment(folder), check=True, timeout=600)
    return verdict_of(folder / "program.gstrace")


@pytest.mark.parametrize(
    ("bug", "rule", "says"),
    [
        (SLOT_GIVEN_TWICE, "slot-ownership", "request 0 .* wrote that block for request 1 .* given to both"),
        (CACHED_SLOTS_GIVEN_OUT, "input-continuity", "request 3 .* prefix hit.* for request 2 .* reallocated"),
        (SECOND_LAYER_UNSCALED, "reference-mismatch", "at layer 1.* the attention in self_attn is the first part"),
    ],
    ids=["slot", "prefix", "operator"],
)
def test_a_planted_bug_is_named(folder, bug, rule, says):
    verdict = verdict_on_engine(folder, bug=bug)
    assert verdict["complete"]
    assert verdict["findings"][0]["rule"] == rule
    assert re.search(says, verdict["findings"][0]["message"])


def test_the_verdict_says_what_was_not_followed(folder):
    beams = "engine.generate(input_ids=[5, 6], sampling_params=dict(max_new_tokens=4, beam_width=2))"
    verdict = verdict_on_engine(folder, last=beams)
    assert verdict["findings"] == []
    assert "does not support beam search" in str(verdict["remarks"])
