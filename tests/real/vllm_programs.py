"""python vllm_programs.py NAME: uses of a real vLLM on tiny random models, in the current folder."""

import os
import shutil
import sys

import torch
import transformers

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that a fault that is planted here is in the scheduler

import vllm
from vllm.config import KVTransferConfig

SIZES = dict(vocab_size=128, hidden_size=32, intermediate_size=48, num_attention_heads=4, num_key_value_heads=2)
SIZES |= dict(head_dim=8, num_hidden_layers=2, initializer_range=0.2)
OPTIONS = dict(dtype="float32", enforce_eager=True, skip_tokenizer_init=True, max_model_len=64, max_num_seqs=4)
OPTIONS |= dict(block_size=16, kv_cache_memory_bytes=1 << 20, kernel_config=dict(enable_jit_warmup=False))
FIRST, SECOND = [*range(10, 30)], [*range(60, 80)]


def start(family="qwen3", sizes=None, **options):
    """The checkpoint is gone by the time that the engine serves."""
    torch.manual_seed(1)
    config = transformers.AutoConfig.for_model(family, **SIZES | (sizes or {}))
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(
        "model", save_original_format=family != "olmo_hybrid"
    )
    engine = vllm.LLM("model", **OPTIONS | options)
    shutil.rmtree("model")
    return engine


def greedy(count=2):
    return vllm.SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, detokenize=False)


def ask(engine, *prompts):
    """One after another."""
    for each in prompts:
        engine.generate([each if isinstance(each, dict) else dict(prompt_token_ids=each)], greedy(), use_tqdm=False)


def with_connector(**options):
    settings = dict(shared_storage_path="store")
    store = KVTransferConfig(kv_connector="ExampleConnector", kv_role="kv_both", kv_connector_extra_config=settings)
    return start(kv_transfer_config=store, **options)


def hash_without_parents():
    from vllm.v1.core import kv_cache_utils

    hash_of = kv_cache_utils.hash_block_tokens
    kv_cache_utils.hash_block_tokens = lambda function, _, *args, **kwargs: hash_of(function, None, *args, **kwargs)


def unscale_second_layer():
    from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl

    forward = TritonAttentionImpl.forward

    def unscaled(self, layer, *args, **kwargs):
        self.scale = 1.0 if "layers.1." in layer.layer_name else self.scale
        return forward(self, layer, *args, **kwargs)

    TritonAttentionImpl.forward = unscaled


def connector_embeddings_and_streaming():
    engine = start(enable_prompt_embeds=True)
    ask(engine, *[dict(prompt_embeds=torch.randn(18, 32))] * 2)
    core = engine.llm_engine
    for turn in ([5, 6, 7], [8, 9]):
        prompt = dict(type="token", prompt_token_ids=turn)
        request = core.input_processor.process_inputs("talk", prompt, greedy(3), ("generate",), resumable=True)
        request.external_req_id = request.request_id
        core.engine_core.add_request(request)
        for _ in range(6):
            core.engine_core.get_output()
    # The pool is so small that the connector loads the first prompt over the second one's keys.
    ask(with_connector(num_gpu_blocks_override=3, max_model_len=32), FIRST, SECOND, FIRST)


def broken_hash_beside_a_connector():
    engine = with_connector()
    hash_without_parents()
    ask(engine, [*range(44, 80)], SECOND)


def failed_load():
    engine = with_connector(num_gpu_blocks_override=3, max_model_len=32)
    from vllm.distributed.kv_transfer.kv_connector.v1.example_connector import ExampleConnector

    failed = set()

    def fail(connector, context, **_):
        loads = [each for each in connector._get_connector_metadata().requests if not each.is_store]
        failed.update(slot // 16 for each in loads for slot in each.slot_mapping.tolist())

    ExampleConnector.start_load_kv = fail
    ExampleConnector.get_block_ids_with_load_errors = lambda _: {failed.pop() for _ in list(failed)}
    ask(engine, FIRST, SECOND, FIRST)


def two_ranks():
    ask(start(tensor_parallel_size=2, enable_prompt_embeds=True), FIRST, [*FIRST[:17], 3])


def two_ranks_and_a_wrong_kernel():
    ask(start(tensor_parallel_size=2), FIRST)


def two_stages():
    start(pipeline_parallel_size=2).generate([dict(prompt_token_ids=FIRST)], greedy(), use_tqdm=False)


def gated_delta():
    sizes = dict(linear_num_key_heads=2, linear_num_value_heads=2, linear_key_head_dim=16, linear_value_head_dim=16)
    sizes |= dict(layer_types=["linear_attention", "full_attention"], pad_token_id=0, eos_token_id=1)
    engine = start("olmo_hybrid", sizes, dtype="float16", max_num_batched_tokens=16, enable_prefix_caching=False)
    ask(engine, FIRST, [7])


def chunked_attention():
    sizes = dict(attention_chunk_size=16, no_rope_layers=[1, 0], moe_layers=[], intermediate_size_mlp=48)
    ask(start("llama4_text", sizes | dict(interleave_moe_layer_step=9)), [*range(3, 40)])


def layers_that_hand_on_the_whole_stream():
    ask(start("cohere", dict(pad_token_id=0, bos_token_id=1, eos_token_id=2, logit_scale=1.0)), FIRST)


def trained_between_requests():
    engine = start(enable_prefix_caching=False)
    ask(engine, FIRST)
    engine.apply_model(lambda model: model.model.layers[1].mlp.down_proj.weight.data[3].add_(1).numel())
    ask(engine, FIRST)


if sys.argv[1:] == ["two_ranks_and_a_wrong_kernel"]:
    unscale_second_layer()  # each worker imports this file too

if __name__ == "__main__":
    globals()[sys.argv[1]]()
