"""Answers that end too early or too late."""

import torch
import transformers as tf
from case import case
from tiny.inputs import best, fixed_prompt, left_padded
from tiny.library import causal_lm, mild_lm
from tiny.media import features, question, with_images
from tiny.plain import Decoder, PlainAttention, seeded
from torch import nn


class StopAt(tf.StoppingCriteria):
    def __init__(self, token, first_row_only):
        self.token, self.first_row_only = token, first_row_only

    def __call__(self, input_ids, scores, **kwargs):
        if self.first_row_only:
            return input_ids[0, -1].item() == self.token
        return input_ids[:, -1] == self.token


@case(
    "https://github.com/bigscience-workshop/lm-evaluation-harness/pull/124",
    steps=[2, 3],
    says=r"^(?=.*(stop|criteri))(?=.*(first (row|seq|example)|row 0|(whole|entire) batch"
    r"|(all|every|other|another) (the )?(row|seq)|one (bool|flag|answer|value)|single bool"
    r"|cut (off|short)|unfinished|too early|premature))",
)
def first_row_stops_the_batch(wrong):
    """A stopping criterion looks at the first row alone, and its answer ends every row."""
    model = causal_lm()
    ids, mask = left_padded(6, 6)
    stop = StopAt(51, first_row_only=wrong)  # the first row's third token
    return model.generate(ids, attention_mask=mask, max_new_tokens=8, do_sample=False, stopping_criteria=[stop])


@case(
    "https://github.com/lucidrains/h-transformer-1d/issues/9",
    steps=[],
    says=r"^(?=.*(\beos|end.of.(sequence|text)|stop token|end token))"
    r"(?=.*(\bpast\b|after|beyond|(went|goes|go|going|ran|runs) on|continu|not stop|never stop"
    r"|ignor|same step|at once))",
)
def batch_stops_only_on_joint_eos(wrong):
    """The loop stops only if every row gives EOS in the same step, so rows that have ended go on."""

    class AutoregressiveWrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.pad_value = Decoder(PlainAttention), 0

        def generate(self, tokens, seq_len, eos_token):
            ended = torch.zeros(len(tokens), 1, dtype=torch.bool)
            for _ in range(seq_len):
                chosen = best(self.net(tokens))
                if wrong:
                    ended = chosen == eos_token
                else:
                    chosen = chosen.masked_fill(ended, self.pad_value)
                    ended = ended | (chosen == eos_token)
                tokens = torch.cat([tokens, chosen], 1)
                if ended.all():
                    break
            return tokens

    return seeded(AutoregressiveWrapper).generate(
        torch.cat([fixed_prompt(5), fixed_prompt(5, first=40)]), 14, eos_token=68
    )


@case(
    "https://github.com/open-compass/VLMEvalKit/issues/466",
    steps=[],
    says=r"^(?=.*(max_new_tokens|max_length|(length|token) limit|maximum length))"
    r"(?=.*(default|not (set|given|passed)|unset|\bno max|cut (off|short)|truncat|before[^.]*(eos|end)))",
)
def default_length_cuts_the_answer(wrong):
    """One path of a wrapper sets no max_new_tokens, so the default limit of 20 ends the answer before its EOS."""
    model = mild_lm(eos_token_id=42)  # the 30th token of this answer
    rows = with_images(model, question()[0], features())[None]
    options = {} if wrong else {"max_new_tokens": 128}
    return model.generate(inputs_embeds=rows, attention_mask=torch.ones(1, 9, dtype=torch.long), **options)


@case(
    "https://github.com/ys-zong/VL-ICL/issues/1",
    steps=[],
    says=r"(returns?|gives?|holds?)[^.]*only[^.]*(new|generated)"
    r"|(not|n't) (include|contain|return|hold|echo|start with)[^.]*prompt"
    r"|(slic|cut|trim|strip)\w*[^.]*(prompt|input).{0,8}len",
)
def answer_cut_by_the_prompts_length(wrong):
    """generate returns only new tokens for a prompt of embeddings, and the caller still cuts the prompt off them."""
    model, ids = mild_lm(), question(8)
    rows = with_images(model, ids[0], features())[None]
    out = model.generate(inputs_embeds=rows, attention_mask=torch.ones(1, 11, dtype=torch.long), max_new_tokens=5)
    return out[:, ids.shape[1] :] if wrong else out
