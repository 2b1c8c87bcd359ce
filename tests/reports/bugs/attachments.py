"""Images and audio that never reach the decoder."""

import torch
import transformers as tf
from case import case
from tiny.inputs import BOS
from tiny.library import greedy, mild_lm
from tiny.media import AUDIO, features, question, voxtral, with_images


@case(
    "https://github.com/OpenBMB/MiniCPM/issues/188",
    steps=[0],
    says=r"^(?=.*embed)(?=.*(drop|ignor|discard|lost|le(ft|aves?) out|never (reach|pass|fed)|not (reach|pass|fed|given)"
    r"|empty (input_)?ids|input_ids (is|are) empty|\b(no|0|zero) tokens))"
    r"|empty cache[^.]*(taken|mistak|treated|not none)",
)
def remote_code_drops_the_embeddings(wrong):
    """Remote code passes inputs_embeds only when the cache is None, so with an empty cache it feeds no tokens."""

    class Remote(tf.LlamaForCausalLM):
        def prepare_inputs_for_generation(
            self, input_ids, past_key_values=None, attention_mask=None, inputs_embeds=None, **kwargs
        ):
            first = past_key_values is None if wrong else past_key_values.get_seq_length() == 0
            fed = {"inputs_embeds": inputs_embeds} if first else {"input_ids": input_ids[:, -1:]}
            return fed | {"past_key_values": past_key_values, "attention_mask": attention_mask, "use_cache": True}

    model = mild_lm(Remote)
    rows = with_images(model, question()[0], features())[None]
    return model.generate(inputs_embeds=rows, attention_mask=torch.ones(1, 9, dtype=torch.long), max_new_tokens=4)


@case(
    "https://github.com/huggingface/transformers/pull/48289",
    steps=[1],
    says=r"^(?=.*(audio|input_features|placeholder|multimodal|media))(?=.*(dropp?|missing|without|\bbare\b|absent|lost"
    r"|left out|omit|no longer|(not|never) (given|passed|fed|filled|replaced|merged|sent)|unfilled|text embedding"
    r"|\bno (audio|input_features|features)|only (at|in|on|for) (the )?(first|prefill|step 0)))",
)
def audio_only_in_the_first_uncached_step(wrong):
    """The audio goes to the first step only, though without a cache every step reads its placeholders again."""

    class Transcriber(tf.VoxtralForConditionalGeneration):
        def prepare_inputs_for_generation(self, *args, input_features=None, is_first_iteration=False, **kwargs):
            inputs = super().prepare_inputs_for_generation(*args, is_first_iteration=is_first_iteration, **kwargs)
            if is_first_iteration or not (wrong or kwargs["use_cache"]):
                inputs["input_features"] = input_features
            return inputs

    model = voxtral(Transcriber)
    ids = torch.tensor([[BOS, 17, AUDIO, AUDIO, AUDIO, 44, 29]])
    return greedy(model, ids, new=4, input_features=torch.randn(1, 8, 24), use_cache=False)
