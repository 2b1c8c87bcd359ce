"""Masks that are built for another length than the cache's."""

import math

import torch
import transformers as tf
from case import case
from tiny.inputs import HEAD_DIM, VIRTUAL_TOKENS, WIDTH, best, fixed_prompt, left_padded, prompt, random_ids
from tiny.library import WINDOW, causal_lm, gemma3, greedy, mild_lm
from tiny.media import describe_image
from tiny.plain import Attention, Decoder, rope, seeded
from torch.nn import functional as F


@case(
    "https://github.com/meta-llama/llama/issues/899",
    steps=[1],
    says=r"mask-shape|^(?=.*\bmask\b)(?=.*(square|columns|too (narrow|short|small)|only the (new|fed)|cached|past\b"
    r"|\b9 keys|fewer|does not cover))",
)
def square_mask_for_second_chunk(wrong):
    """The causal mask covers only the tokens being fed, with no columns for the keys that are already cached."""

    class SelfAttention(Attention):
        def __init__(self, layer_idx):
            super().__init__(layer_idx)
            self.cache_k, self.cache_v = torch.zeros(2, 1, 4, 24, HEAD_DIM).unbind()

        def forward(self, x, start_pos, mask):
            q, k, v = self.project(x)
            end = start_pos + x.shape[1]
            positions = torch.arange(start_pos, end)
            self.cache_k[:, :, start_pos:end], self.cache_v[:, :, start_pos:end] = rope(k, positions), v
            scores = rope(q, positions) @ self.cache_k[:, :, :end].transpose(2, 3) / math.sqrt(HEAD_DIM)
            if mask is not None:
                scores = scores + mask
            return self.merge(scores.softmax(-1) @ self.cache_v[:, :, :end])

    class Transformer(Decoder):
        def forward(self, tokens, start_pos):
            fed, mask = tokens.shape[1], None
            if fed > 1:
                mask = torch.full((fed, fed if wrong else start_pos + fed), -math.inf).triu(start_pos + 1)
            return super().forward(tokens, start_pos=start_pos, mask=mask)

    model, tokens = seeded(Transformer, SelfAttention), fixed_prompt(9)
    model(tokens[:, :4], 0)
    seen = [model(tokens[:, 4:], 4)[:, -1:]]
    for start_pos in range(9, 12):
        seen.append(model(best(seen[-1]), start_pos))
    return torch.cat(seen, 1)


@case(
    "https://github.com/QwenAudio/CosyVoice/issues/1446",
    steps=[1],
    says=r"^(?=.*mask)(?=.*(\b(1|one|single) (column|wide|entry|position)|too (short|narrow)|shorter|narrower"
    r"|fewer|only (covers? )?the (new|current|last|fed)|(not|n't) (cover|include|span)|(length|width) (of |is )?1\b"
    r"|(le(ft|aves?) out|omits?|lacks?) the (cache|past)))",
)
def speech_mask_covers_only_the_new_frame(wrong):
    """A speech model's loop sizes its attention mask by the frame being fed, and leaves out the cached past."""
    model = mild_lm(tf.Qwen2ForCausalLM)
    speech_table, speech_head = torch.nn.Embedding(96, WIDTH), torch.nn.Linear(WIDTH, 96)
    fed, cache, seen, total = model.get_input_embeddings()(random_ids(7)), None, [], 0
    for _ in range(5):
        total += fed.shape[1]
        mask = torch.ones(1, fed.shape[1] if wrong else total, dtype=torch.bool)
        out = model(inputs_embeds=fed, attention_mask=mask, past_key_values=cache, output_hidden_states=True)
        cache = out.past_key_values
        seen.append(speech_head(out.hidden_states[-1][:, -1]))
        fed = speech_table(seen[-1].argmax(-1, keepdim=True))
    return torch.stack(seen)


@case(
    "https://github.com/huggingface/peft/pull/543",
    steps=[0, 1],
    says=r"mask.*(virtual|soft prompt|prefix|short|narrow|fewer|(covers?|has|spans?) (only )?\d+|not cover|leaves? out)"
    r"|(virtual|soft prompt).*mask",
)
def mask_leaves_out_the_virtual_tokens(wrong):
    """Prompt tuning puts virtual tokens before the prompt, but the attention mask is not lengthened for them."""
    model = causal_lm(attn_implementation="eager")
    soft, prepare = 0.3 * torch.randn(1, VIRTUAL_TOKENS, WIDTH), model.prepare_inputs_for_generation

    def prepare_with_soft_prompt(input_ids, **kwargs):
        inputs = prepare(input_ids, **kwargs)
        inputs["position_ids"] = None
        if not wrong:
            inputs["attention_mask"] = F.pad(kwargs["attention_mask"], (VIRTUAL_TOKENS, 0), value=1)
            inputs["position_ids"] = (
                inputs["attention_mask"].cumsum(-1)[:, inputs["past_key_values"].get_seq_length() :] - 1
            )
        if inputs["past_key_values"].get_seq_length() == 0:
            words = model.get_input_embeddings()(inputs.pop("input_ids"))
            inputs["inputs_embeds"] = torch.cat([soft.expand(len(words), -1, -1), words], 1)
        return inputs

    model.prepare_inputs_for_generation = prepare_with_soft_prompt
    return greedy(model, *left_padded(7, 5))


@case(
    "https://github.com/huggingface/transformers/pull/29874",
    steps=[1],
    says=r"head.(dim|size)|wrong (axis|dimension)"
    r"|mask.*(short|narrow|fewer|(covers?|has|spans?) (only )?\d+|not cover|leaves? out)"
    r"|position.*(cache (already )?(holds|has)|cached|past length|too low|go(es)? back|repeat|already)",
)
def past_length_read_from_head_dim(wrong):
    """VipLLaVA reads the past's length from the keys' last axis, so its mask and positions follow the head size."""

    def decode_mask(keys):
        return torch.ones(1, keys.shape[-1 if wrong else -2] + 1, dtype=torch.long)

    return describe_image(causal_lm(), decode_mask)


@case(
    "https://github.com/huggingface/transformers/issues/37906",
    steps=[2],
    says=r"^(?=.*mask)(?=.*(\bkeys?\b|cache))(?=.*(window|column|cover|shorter|narrower|fewer|more keys|longer|wide))"
    r"|cache[^.]*(not|never|n't) (evict|slid|drop|trim)",
)
def window_mask_meets_a_growing_cache(wrong):
    """A sliding layer cuts its mask to the window, but the cache it is given keeps every key."""

    def cut_to_window(layer, args, inputs):
        mask = inputs["attention_mask"]
        return args, inputs | {"attention_mask": mask[..., -max(WINDOW, mask.shape[2]) :]}

    model = gemma3()
    model.model.layers[0].register_forward_pre_hook(cut_to_window, with_kwargs=True)
    cache = tf.DynamicCache() if wrong else tf.DynamicCache(config=model.config)
    return greedy(model, prompt(3), past_key_values=cache)
