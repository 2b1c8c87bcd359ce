"""Token ids that the model or the tokenizer does not have."""

import torch
import transformers as tf
from case import case
from tiny.inputs import EOS, PAD, VOCAB, prompt, word_tokenizer
from tiny.library import causal_lm, folder, greedy


def saved_with_tokenizer(words):
    """A model and a tokenizer of that many words, which has no pad token."""
    path = folder()
    word_tokenizer(words).save_pretrained(path)
    causal_lm(pad_token_id=None).save_pretrained(path)
    return tf.LlamaForCausalLM.from_pretrained(path), tf.AutoTokenizer.from_pretrained(path, padding_side="left")


@case(
    "https://github.com/huggingface/transformers/issues/23401",
    steps=[0],
    says=r"resiz|^(?=.*(\b96\b|\bpad|\bids?\b|token))(?=.*(vocab|embedding (table|matrix|rows?|has|of)|\brows\b))"
    r"(?=.*(outside|beyond|past|exceed|larger|greater|too (large|big|high)|only|no row|not in|out of (the )?vocab))",
)
def added_pad_token_has_no_embedding(wrong):
    """A pad token is added to the tokenizer, but the embedding table is not resized to hold it."""
    model, tokenizer = saved_with_tokenizer(VOCAB)
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    if not wrong:
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    batch = tokenizer(["<s> w7 w20 w31", "<s> w9 w44 w12 w60 w5 w81"], padding=True, return_tensors="pt")
    padding = {"pad_token_id": tokenizer.pad_token_id, "suppress_tokens": [tokenizer.pad_token_id]}
    return greedy(model, batch.input_ids, batch.attention_mask, **padding)


@case(
    "https://github.com/huggingface/transformers/issues/25426",
    steps=[0, 3, 4],
    says=r"pad.*(-1\b|negative|invalid|not a valid|outside|vocab)|(-1\b|negative).*(\bpad|vocab|finished|ended)"
    r"|negative (token|id)|(token|\bid)s? (of |is )?-1\b",
)
def ended_row_is_fed_minus_one(wrong):
    """The pad id is -1, so once one row of a batch ends it is fed an id that has no embedding."""
    model = causal_lm()
    third = 51  # the first row's third token becomes EOS, so that it ends before the other
    model.lm_head.weight[[EOS, third]] = model.lm_head.weight[[third, EOS]]
    model.generation_config.pad_token_id = -1 if wrong else PAD
    return greedy(model, torch.cat([prompt(6), prompt(6, seed=2)]))


@case(
    "https://github.com/huggingface/transformers/issues/29269",
    steps=[],
    says=r"^(?=.*tokeni[sz]er)(?=.*(vocab|\bids?\b|rows|logits|head))"
    r"(?=.*(beyond|outside|past|exceed|larger|more|wider|fewer|smaller|only|unknown"
    r"|no (text|token|entry)|not (in|know)))"
    r"|(padded|spare|unused|extra) (vocab|rows|ids|logits)",
)
def spare_vocabulary_rows_are_chosen(wrong):
    """The head has more rows than the tokenizer has tokens, and a spare id is generated that has no text."""
    words = 72
    model, tokenizer = saved_with_tokenizer(words)
    ids = tokenizer("<s> w9 w44 w12 w60 w5", return_tensors="pt").input_ids
    spare = None if wrong else list(range(words, VOCAB))
    out = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=16, pad_token_id=EOS, suppress_tokens=spare
    )
    " ".join(tokenizer.convert_ids_to_tokens(out[0].tolist()))
    return out
