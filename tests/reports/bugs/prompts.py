"""Prompts with the wrong tokens, and loops that feed the wrong part of them."""

import torch
import transformers as tf
from case import case
from tiny.inputs import BOS, PAD, best, prompt, word_tokenizer
from tiny.library import bart, causal_lm, folder, gpt2, greedy


@case(
    "https://github.com/huggingface/trl/issues/3520",
    steps=[0],
    says=r"(\bno\b|\bnot\b|n't|without|missing|lack|omit)[^.]*(\bbos|beginning.of|start token)"
    r"|\bbos[^.]*(missing|absent|left out|omitted|not added)|add_special_tokens=False",
)
def plain_prompt_without_bos(wrong):
    """A plain prompt is tokenized without special tokens, so it lacks the BOS the model needs."""
    path = folder()
    causal_lm().save_pretrained(path)
    word_tokenizer(adds_bos=True, pad_token="<pad>").save_pretrained(path)
    model = tf.AutoModelForCausalLM.from_pretrained(path)
    tokenizer = tf.AutoTokenizer.from_pretrained(path)
    batch = tokenizer(["w17 w40 w8 w63 w25"], add_special_tokens=not wrong, return_tensors="pt")
    return greedy(model, batch.input_ids, batch.attention_mask)


@case(
    "https://github.com/huggingface/transformers/issues/14439",
    steps=[0],
    says=r"start the decoder|decoder.start|start(ing)?.token"
    r"|decoder.{0,40}(start|begin|first token).{0,40}(pad|bos|config|instead)",
)
def decoder_starts_from_the_pad_token(wrong):
    """generate is told to start the decoder from the pad token, though the model was set up to start from BOS."""
    model = bart(BOS)
    return greedy(model, prompt(8), decoder_start_token_id=PAD if wrong else BOS)


@case(
    "https://github.com/huggingface/transformers/issues/1749",
    steps=[1],
    says=r"^(?=.*(cache|past))(?=.*(already (hold|h[ae]s|contain|in|cached|seen)|twice|duplicat"
    r"|re-?fe[de]|(fed|feeds?|given|passed|sent)\b[^.]*again"
    r"|(whole|full|entire) (seq|text|hist|prompt)))",
)
def whole_text_fed_with_its_past(wrong):
    """The loop passes the cache and the whole text too, until it runs out of positions."""
    model = gpt2(positions=32)
    ids, cache = prompt(6), None
    for _ in range(8):
        fed = ids if wrong or cache is None else ids[:, -1:]
        out = model(fed, past_key_values=cache, use_cache=True)
        cache = out.past_key_values
        ids = torch.cat([ids, out.logits[:, -1:].argmax(-1)], 1)
    return ids


@case(
    "https://github.com/huggingface/transformers/issues/36151",
    steps=[1],
    says=r"cache[^.]*(already|whole|entire|\ball\b|every|as (long|many))|already (cached|in the cache)"
    r"|(no|zero|\b0) (new |uncached |input )?tokens|nothing (new|left|to feed)|empty (input|prompt|sequence)"
    r"|input(_ids)? (is|are) empty",
)
def cached_prompt_leaves_nothing_to_feed(wrong):
    """The cache given to generate holds the whole prompt, so no token is left for the first step."""

    class Llama(tf.LlamaForCausalLM):
        def prepare_inputs_for_generation(self, input_ids, past_key_values=None, attention_mask=None, **inputs):
            positions = torch.arange(past_key_values.get_seq_length(), input_ids.shape[1])
            return {
                "input_ids": input_ids[:, positions[0] :],
                "position_ids": positions[None],
                "attention_mask": attention_mask,
                "past_key_values": past_key_values,
                "use_cache": True,
            }

    model, ids = causal_lm(Llama, eos_token_id=None), prompt(7)
    cache = model(ids if wrong else ids[:, :-1], use_cache=True).past_key_values
    return greedy(model, ids, past_key_values=cache)


@case(
    "https://github.com/tinygrad/tinygrad/pull/15182",
    steps=[1],
    says=r"^(?=.*(prompt|chunk|prefill))(?=.*((never|not) (fed|read|given|seen|processed|passed)|skip|dropp?|truncat"
    r"|only (the )?(first|\d+ of)|rest of|left out|cut (off|short)|(instead|in place) of|unread"
    r"|not the (prompt's )?next|before.*(finish|end|done|complete)))",
)
def own_guess_fed_for_the_next_chunk(wrong):
    """After one chunk of a long prompt the loop feeds the model's own pick, and not the prompt's next chunk."""
    model, text, chunk = causal_lm(), prompt(10), 4
    cache, start, pick, answers = tf.DynamicCache(), 0, None, []
    while len(answers) < 4:
        from_text = pick is None if wrong else start < text.shape[1]
        fed = text[:, start : start + chunk] if from_text else pick
        positions = start + torch.arange(fed.shape[1])[None]
        logits = model(fed, past_key_values=cache, position_ids=positions).logits
        start += min(chunk, text.shape[1] - start)
        pick = best(logits)
        if start == text.shape[1]:
            answers.append(logits[:, -1])
            text = torch.cat([text, pick], 1)
    return torch.stack(answers)
