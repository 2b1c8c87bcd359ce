"""Runs transformers' continuous batching in the same way on each release."""

import torch
import transformers

# The first five begin alike, so their blocks are shared. All are cut into chunks that share a row.
PROMPTS = [[*range(3, 25), *[30 + index] * (index + 1)] for index in range(5)] + [[7], [7, 8]]


def generate_batch(model, prompts=PROMPTS, new=4, copies=1, **sizes):
    torch.manual_seed(0)
    settings = transformers.GenerationConfig(
        max_new_tokens=new, do_sample=copies > 1, num_return_sequences=copies, eos_token_id=-1, pad_token_id=0
    )
    sizes = dict(num_blocks=40, block_size=8, max_batch_tokens=16) | sizes
    if hasattr(transformers.ContinuousBatchingConfig, "page_size"):
        sizes["page_size"] = sizes.pop("block_size")
    pages = transformers.ContinuousBatchingConfig(**sizes)
    manager = model.init_continuous_batching(settings, pages)
    # All are there before its thread starts, so that its steps are the same in each run.
    manager.add_requests(prompts, max_new_tokens=new)
    manager.start()
    results = [manager.get_result(timeout=60) for _ in range(len(prompts) * copies)]
    manager.stop()
    return {each.request_id: each.error or each.generated_tokens for each in results}
