"""Layers that were written for an older layout or signature."""

import torch
from case import case
from tiny.inputs import HEAD_DIM, best, fixed_prompt, random_ids
from tiny.plain import Decoder, PlainAttention, seeded
from tiny.tuple_past import TupleAttention, TupleDecoder, decode_with_past


@case(
    "https://github.com/zai-org/GLM-4/issues/202",
    steps=[0],
    says=r"layout|(seq\w*|batch|time).first|^(?=.*(view|reshape|output.size|values?\b))"
    r"(?=.*(\bax[ei]s|\bdim))(?=.*(wrong|swap|transpos|order|mixed|mistak|confus))",
)
def eager_attention_reads_the_old_layout(wrong):
    """The eager attention takes its output's sizes from the axes of a sequence-first layout that it no longer has."""

    class Eager(TupleAttention):
        def mix(self, weights, query, value):
            if wrong:
                batch, heads, time = value.shape[1], value.shape[2], query.shape[0]
            else:
                batch, heads, time = value.shape[0], value.shape[1], query.shape[2]
            flat = value.reshape(batch * heads, value.shape[2], -1)
            return torch.bmm(weights.reshape(batch * heads, time, -1), flat).view(batch, heads, time, HEAD_DIM)

    return decode_with_past(TupleDecoder(Eager), random_ids(6), 4)[0]


class FusedAttention(PlainAttention):
    """Stands in for the library's attention, with the signature that it had at the time."""

    def forward(self, x):
        return super().forward(x)


class UpdatedFusedAttention(PlainAttention):
    def forward(self, x, **unused):
        return super().forward(x)


@case(
    "https://github.com/huggingface/optimum/issues/1426",
    steps=[0],
    says=r"signature|(written|made|built) for (an? )?(older|another|other|earlier|different)|version|out.?dated"
    r"|(does not|doesn't|cannot) (take|accept).*padding_mask|(passes|passed|given).*padding_mask.*(not|n't|no) ",
)
def swapped_attention_lacks_a_new_argument(wrong):
    """A swapped-in attention keeps an old signature, without the padding_mask that the layers now pass to it."""
    model = seeded(Decoder, FusedAttention if wrong else UpdatedFusedAttention)
    tokens = fixed_prompt(6)
    for _ in range(4):
        tokens = torch.cat([tokens, best(model(tokens, padding_mask=None))], 1)
    return tokens
