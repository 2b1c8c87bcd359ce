"""A real `vllm serve` on loopback, with and without the recorder.

It needs a vLLM that runs on this machine: VLLM_PYTHONPATH lists the folders that make this Python have one.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import time

import pytest
import torch
import transformers

from genscope.checker import run_checker, verdict_of

pytestmark = pytest.mark.skipif("VLLM_PYTHONPATH" not in os.environ, reason="VLLM_PYTHONPATH is not set")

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
    def __init__(self, folder, *python):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.environment = os.environ | dict(
            PYTHONPATH=os.environ["VLLM_PYTHONPATH"],
            TRITON_INTERPRET="1",
            CUDA_VISIBLE_DEVICES="",
            OMP_NUM_THREADS="1",
            HF_HUB_OFFLINE="1",
            GLOO_SOCKET_IFNAME="lo",
            VLLM_HOST_IP="127.0.0.1",
            VLLM_NO_USAGE_STATS="1",
            VLLM_CPU_OMP_THREADS_BIND="nobind",
            VLLM_CACHE_ROOT=str(folder),
            VLLM_CONFIG_ROOT=str(folder),
            no_proxy="127.0.0.1",
        )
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


def test_a_server_records_clean_and_answers_as_it_does_unrecorded(tmp_path):
    save_model(tmp_path / "model")
    trace = tmp_path / "served.gstrace"
    plain, recorded = Server(tmp_path), Server(tmp_path, "-m", "genscope", "record", "--verify", "-o", trace)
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
