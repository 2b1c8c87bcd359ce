"""Recurrent states that are forgotten, or not rolled back."""

import torch
import transformers as tf
from case import case
from tiny.inputs import LAYERS, WIDTH, best, fixed_prompt, prompt
from tiny.library import TEXT, build, greedy
from tiny.plain import Block, Decoder, decode, seeded
from torch import nn
from torch.nn import functional as F


@case(
    "https://github.com/state-spaces/mamba/issues/641",
    steps=[1],
    says=r"^(?=.*(state[^-]|recurren|\bssm))(?=.*(ignor|not (read|used|carried|passed)|never (read"
    r"|used)|discard|forg[eo]t"
    r"|from (zero|scratch|nothing|an empty)|start\w* (over|again|afresh)|reset|zeroed"
    r"|as if[^.]*(no past|first|empty)))",
)
def later_chunks_start_from_zero_state(wrong):
    """A state-space layer reads its saved state only for one-token calls, so each prompt chunk starts from zero."""

    class InferenceParams:
        def __init__(self):
            self.seqlen_offset, self.states = 0, {}

    class Mixer(nn.Module):
        def __init__(self, layer_idx):
            super().__init__()
            self.layer_idx = layer_idx
            self.in_proj, self.out_proj = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
            self.conv1d = nn.Conv1d(WIDTH, WIDTH, 4, groups=WIDTH)

        def forward(self, x, inference_params):
            resumes = inference_params.seqlen_offset > 0 and (x.shape[1] == 1 or not wrong)
            if resumes:
                conv_state, ssm_state = inference_params.states[self.layer_idx]
            else:
                conv_state, ssm_state = x.new_zeros(len(x), WIDTH, 3), x.new_zeros(len(x), WIDTH)
            u, gate, dt = self.in_proj(x).chunk(3, -1)
            window = torch.cat([conv_state, u.transpose(1, 2)], 2)
            u, decay = F.silu(self.conv1d(window)).transpose(1, 2), (-0.1 * F.softplus(dt)).exp()
            scanned = []
            for t in range(x.shape[1]):
                ssm_state = decay[:, t] * ssm_state + u[:, t]
                scanned.append(ssm_state)
            inference_params.states[self.layer_idx] = window[..., -3:], ssm_state
            return self.out_proj(torch.stack(scanned, 1) * F.silu(gate))

    model, params, seen = seeded(Decoder, Mixer), InferenceParams(), []
    for chunk in fixed_prompt(12).split(4, 1):
        logits = model(chunk, inference_params=params)
        params.seqlen_offset += chunk.shape[1]
    for _ in range(4):
        seen.append(logits[:, -1])
        logits = model(best(logits), inference_params=params)
        params.seqlen_offset += 1
    return torch.stack([*seen, logits[:, -1]], 1)


@case(
    "https://github.com/fla-org/flash-linear-attention/issues/494",
    steps=[1],
    says=r"^(?=.*conv)(?=.*(state|cache|history|context|past|previous|earlier))"
    r"(?=.*(ignor|zero|forg[eo]t|los(es|t)\b|drop|discard"
    r"|(not|never|n't) (be |been )?(read|us|carr|load|restor|see)|from (scratch|nothing)|only (for|when|in)|no effect"
    r"|reset))",
)
def short_convolution_restarts_each_segment(wrong):
    """The short convolution reads its cached inputs only for one-token calls, so later segments start from zeros."""

    class GatedRecurrence(nn.Module):
        def __init__(self, layer_idx):
            super().__init__()
            self.layer_idx = layer_idx
            self.conv1d = nn.Conv1d(WIDTH, WIDTH, 4, groups=WIDTH, bias=False)
            self.in_proj, self.gate_proj, self.out_proj = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

        def forward(self, x, cache):
            entry, inputs = cache[self.layer_idx], self.in_proj(x).mT
            resumes = bool(entry) and (x.shape[1] == 1 or not wrong)
            inputs = torch.cat([entry["conv_state"], inputs], 2) if resumes else F.pad(inputs, (3, 0))
            values, gates = F.silu(self.conv1d(inputs)).mT, self.gate_proj(x).sigmoid()
            state, states = entry.get("recurrent_state", 0), []
            for value, gate in zip(values.unbind(1), gates.unbind(1), strict=True):
                state = gate * state + value
                states.append(state)
            entry.update(conv_state=inputs[..., -3:], recurrent_state=state)
            return self.out_proj(torch.stack(states, 1))

    model, cache = seeded(Decoder, GatedRecurrence), [{} for _ in range(LAYERS)]
    return torch.cat([model(segment, cache=cache) for segment in fixed_prompt(12).split(4, 1)], 1)


@case(
    "https://github.com/huggingface/transformers/pull/39033",
    steps=[0, 1],
    says=r"has_previous_state|^(?=.*(state|recurren|ssm|mamba))"
    r"(?=.*((not|never|n't) (be |been )?(read|us|carr|load|restor|mark|set)"
    r"|ignor|forg[eo]t|from (zero|scratch|nothing|an? (empty|zero|fresh|blank))|reset|discard|no effect|los(es|t)\b"
    r"|(taken|treated) (for|as) (a |the )?(prefill|first)|(not|n't) depend))",
)
def hybrid_cache_never_marks_its_state(wrong):
    """The cache's has_previous_state flag is never set, so the Mamba layer starts from zero at every decode step."""

    class Cache(tf.DynamicCache):
        def update_recurrent_state(self, states, layer_idx, *args, **kwargs):
            stored = super().update_recurrent_state(states, layer_idx, *args, **kwargs)
            self.layers[layer_idx].has_previous_state[0] = not wrong
            return stored

    config = tf.GraniteMoeHybridConfig(
        **TEXT,
        layer_types=["mamba", "attention"],
        mamba_n_heads=8,
        mamba_d_state=8,
        mamba_chunk_size=8,
        num_local_experts=0,
        shared_intermediate_size=64,
    )
    model = build(tf.GraniteMoeHybridForCausalLM, config)
    return greedy(model, prompt(6), past_key_values=Cache(config=config))


@case(
    "https://github.com/fla-org/flash-linear-attention/issues/157",
    steps=[0],
    says=r"^(?=.*(state|cache))(?=.*((never|not|n't) (yet )?(been )?(set|written|stored|filled|initiali[sz]ed|saved)"
    r"|unset|uninitiali"
    r"|still none|before (it|anything|any)|(first|prefill) (step|call|pass)[^.]*(none|empty|read)"
    r"|(empty|half|partly)[^.]*(taken|treated|filled)))",
)
def token_shift_reads_an_unwritten_state(wrong):
    """The mixer has just made the layer's cache entry, so at prefill the feed-forward reads a state not yet written."""

    class Recurrence(nn.Module):
        def __init__(self, layer_idx):
            super().__init__()
            self.layer_idx = layer_idx
            self.value, self.output = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

        def forward(self, x, cache):
            if len(cache) == self.layer_idx:
                cache.append({"recurrent_state": torch.zeros_like(x[:, 0]), "ffn_state": None})
            entry, states = cache[self.layer_idx], []
            for value in self.value(x).unbind(1):
                entry["recurrent_state"] = 0.7 * entry["recurrent_state"] + value
                states.append(entry["recurrent_state"])
            return self.output(torch.stack(states, 1))

    class ShiftBlock(Block):
        def forward(self, x, cache):
            x = x + self.mixer(self.mixer_norm(x), cache)
            index, normed = self.mixer.layer_idx, self.mlp_norm(x)
            resumes = len(cache) > index if wrong else cache[index]["ffn_state"] is not None
            before = cache[index]["ffn_state"].unsqueeze(1) if resumes else torch.zeros_like(normed[:, :1])
            cache[index]["ffn_state"] = normed[:, -1]
            return x + self.mlp(normed.lerp(torch.cat([before, normed[:, :-1]], 1), 0.5))

    return decode(seeded(Decoder, Recurrence, ShiftBlock), fixed_prompt(6), 4, cache=[])


class DecayingSum(nn.Module):
    def __init__(self, layer_idx):
        super().__init__()
        self.layer_idx = layer_idx
        self.in_proj, self.out_proj = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, cache):
        state, states = cache.get(self.layer_idx, torch.zeros(len(x), WIDTH)), []
        for row in self.in_proj(x).unbind(1):
            state = 0.8 * state + row
            states.append(state)
        cache[self.layer_idx] = state
        return self.out_proj(torch.stack(states, 1))


@case(
    "https://github.com/ml-explore/mlx-lm/pull/1109",
    steps=[1, 2],
    says=r"^(?=.*(state|cache))(?=.*((reject|discard|unaccepted|dropped)"
    r".*(remain|stay|still|keep|kept|hold|left|in the)"
    r"|(hold|keep|kept|contain|still|includ|absorb|carr).*(reject|discard|unaccepted|draft)"
    r"|(not|never|cannot)( be)? (rolled back|rewound|trimmed|cropped|restored|undone)|no (rollback|rewind)))",
)
def rejected_drafts_stay_in_the_state(wrong):
    """A recurrent state cannot be trimmed, so speculative decoding goes on from one that has read rejected drafts."""
    model, cache, text = seeded(Decoder, DecayingSum), {}, prompt(7)
    text = torch.cat([text, best(model(text, cache=cache))], 1)
    read = 7
    while text.shape[1] < 13:
        draft, before = text[:, 1:3], dict(cache)  # a guess that the text repeats its opening
        picks = model(torch.cat([text[:, read:], draft], 1), cache=cache)[:, -3:].argmax(-1)
        accepted = int((picks[:, :2] == draft).cumprod(1).sum())
        text = torch.cat([text, picks[:, : accepted + 1]], 1)
        if wrong or accepted == 2:
            read = text.shape[1] - 1
        else:
            cache.update(before)
    return text[:, :13]
