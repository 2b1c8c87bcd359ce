"""The newest vLLM on the CPU: a server on loopback, with and without the recorder, and programs that use its features.

It installs vLLM, unless VLLM_PYTHONPATH lists the folders of one.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import transformers
from vllm_host import install

from genscope.recording.checker import run_checker, verdict_of

PROGRAMS = Path(__file__).with_name("vllm_programs.py")

# Each begins with the same two blocks, and is longer than a step may be.
CLIENT = """
import asyncio, json, sys, openai
async def main():
    client = openai.AsyncOpenAI(base_url=f"http://127.0.0.1:{sys.argv[1]}/v1", api_key="none", timeout=200)
    prompts = [[*range(3, 36), *range(40 + n, 42 + 2 * n)] for n in range(5)]
    calls = [client.completions.create(model="tiny", prompt=each, max_tokens=4, temperature=0) for each in prompts]
    print(json.dumps([answer.choices[0].text for answer in await asyncio.gather(*calls)]))
asyncio.run(main())
"""
OPTIONS = (
    "--served-model-name tiny --host 127.0.0.1 --dtype float32 --enforce-eager --max-model-len 128 --max-num-seqs 4 "
    "--max-num-batched-tokens 32 --block-size 16 --kv-cache-memory-bytes 1048576 "
    "--kernel-config.enable_jit_warmup=false"
)


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    if "VLLM_PYTHONPATH" in os.environ:
        return os.environ["VLLM_PYTHONPATH"]
    install.install(folder := tmp_path_factory.mktemp("vllm"))
    return folder


@pytest.fixture
def environment(packages, tmp_path):
    return install.environment(packages, tmp_path)


def save_model(folder):
    from tokenizers import Tokenizer, models

    torch.manual_seed(0)
    sizes = dict(vocab_size=96, hidden_size=32, intermediate_size=64, num_attention_heads=4, num_key_value_heads=2)
    config = transformers.Qwen3Config(**sizes, head_dim=8, num_hidden_layers=2, initializer_range=0.2)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{token}": token for token in range(96)}, "w0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


def shown(trace, *options):
    return json.loads(run_checker("show", trace, "--json", *map(str, options)).stdout)


class Server:
    def __init__(self, folder, environment, *python):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.environment = environment
        serve = [
            "-m",
            "vllm.entrypoints.cli.main",
            "serve",
            folder / "model",
            "--port",
            str(self.port),
            *OPTIONS.split(),
        ]
        self.log = folder / f"{self.port}.log"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, *python, *serve], env=self.environment, stdout=log, stderr=log, start_new_session=True
            )

    def answers(self):
        last = time.monotonic() + 400
        while "Application startup complete" not in self.log.read_text():
            assert self.process.poll() is None, self.log.read_text()[-3000:]
            assert time.monotonic() < last
            time.sleep(0.5)
        client = [sys.executable, "-c", CLIENT, str(self.port)]
        return json.loads(subprocess.run(client, env=self.environment, stdout=subprocess.PIPE, check=True).stdout)

    def stop(self):
        self.process.terminate()
        try:
            return self.process.wait(60)
        except subprocess.TimeoutExpired:
            os.killpg(self.process.pid, signal.SIGKILL)
            raise


def test_a_server_records_clean_and_answers_as_it_does_unrecorded(tmp_path, environment):
    save_model(tmp_path / "model")
    trace = tmp_path / "served.gstrace"
    plain = Server(tmp_path, environment)
    recorded = Server(tmp_path, environment, "-m", "genscope", "record", "--verify", "-o", trace)
    try:
        expected, answers = plain.answers(), recorded.answers()
    finally:
        statuses = plain.stop(), recorded.stop()
    assert answers == expected
    assert len(set(answers)) > 1
    assert statuses[0] == statuses[1]
    assert "the verdict on" in recorded.log.read_text()
    verdict = verdict_of(trace)
    assert (verdict["findings"], verdict["unchecked"], verdict["remarks"], verdict["complete"]) == ([], [], [], True)
    steps = [shown(trace, "--step", each["step"])["details"]["sequences"] for each in shown(trace)["steps"]]
    firsts = {each["id"]: each["past"] for step in reversed(steps) for each in step}
    assert len(firsts) == 5
    assert max(firsts.values()) == 32, "no prefix was shared"
    assert max(map(len, steps)) > 1, "no step served two requests"


@pytest.fixture
def verdict_on(tmp_path, environment):
    def verdict_on(program):
        record = [sys.executable, "-m", "genscope", "record", "--verify", "-o", "run.gstrace", PROGRAMS, program]
        subprocess.run(record, cwd=tmp_path, env=environment, check=True, timeout=900)
        return verdict_of(min(tmp_path.glob("run*.gstrace")))

    return verdict_on


@pytest.mark.parametrize(
    "program",
    ["connector_embeddings_and_streaming", "two_ranks", "gated_delta", "layers_that_hand_on_the_whole_stream"],
)
def test_a_right_program_is_judged_whole_and_clean(verdict_on, program):
    verdict = verdict_on(program)
    assert (verdict["findings"], verdict["unchecked"], verdict["remarks"], verdict["complete"]) == ([], [], [], True)


@pytest.mark.parametrize(
    ("program", "says"),
    [
        ("broken_hash_beside_a_connector", "Chain each block's hash"),
        ("two_ranks_and_a_wrong_kernel", "cache-free forward pass over the same sequence at layer 1"),
    ],
)
def test_a_planted_bug_is_named(verdict_on, program, says):
    assert says in verdict_on(program)["findings"][0]["message"]


@pytest.mark.parametrize(
    ("program", "says"),
    [
        ("chunked_attention", "ChunkedLocalAttention, so its cache reads"),
        ("failed_load", "has failed to load"),
        ("two_stages", "does not support pipeline parallelism"),
        ("trained_between_requests", "weights were changed"),
    ],
)
def test_what_is_not_followed_is_told_and_not_blamed(verdict_on, program, says):
    verdict = verdict_on(program)
    assert verdict["findings"] == []
    assert says in json.dumps(verdict)
