"""The sizes that all the tiny models have, and prompts for them."""

import torch
import transformers as tf
from tokenizers import Tokenizer, models, pre_tokenizers, processors

VOCAB, WIDTH, HEADS, HEAD_DIM, LAYERS = 96, 32, 4, 8, 2
PAD, BOS, EOS = 0, 1, 2
VIRTUAL_TOKENS = 4


def prompt(length, seed=1):
    words = torch.randint(3, VOCAB, (1, length - 1), generator=torch.Generator().manual_seed(seed))
    return torch.cat([torch.tensor([[BOS]]), words], 1)


def left_padded(*lengths):
    ids = torch.full((len(lengths), max(lengths)), PAD)
    for row, length in enumerate(lengths):
        ids[row, -length:] = prompt(length, seed=row + 1)
    return ids, (ids != PAD).long()


def random_ids(length, rows=1, seed=1):
    """With no BOS, and no id that marks a picture."""
    return torch.randint(3, 90, (rows, length), generator=torch.Generator().manual_seed(seed))


def fixed_prompt(length, first=5):
    return (first + 13 * torch.arange(length)[None]) % 90 + 3


def best(logits):
    return logits[:, -1].argmax(-1, keepdim=True)


def word_tokenizer(words=VOCAB, adds_bos=False, **special):
    """The word "w7" is token 7."""
    names = ["<pad>", "<s>", "</s>", *(f"w{index}" for index in range(3, words))]
    inner = Tokenizer(models.WordLevel({name: index for index, name in enumerate(names)}, unk_token="<pad>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if adds_bos:
        inner.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return tf.PreTrainedTokenizerFast(tokenizer_object=inner, **{"bos_token": "<s>", "eos_token": "</s>"} | special)
