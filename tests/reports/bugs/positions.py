"""Positions that are counted wrongly."""

import torch
import transformers as tf
from case import case
from tiny.inputs import BOS, PAD, WIDTH, best, fixed_prompt, left_padded, prompt
from tiny.library import TEXT, causal_lm, gpt2, greedy
from tiny.media import IMAGE, VIDEO, VISION_END, VISION_START, qwen2_5_vl, qwen2_vl, qwen3_vl, video_inputs
from tiny.plain import Attention, Decoder, causal, decode, empty_past, extend, rope, seeded
from torch import nn
from torch.nn import functional as F


@case(
    "https://github.com/ndif-team/nnsight/pull/673",
    steps=[0],
    says=r"^(?=.*position)(?=.*\bpad)"
    r"(?=.*(count|shift|offset|start|begin|includ|ignor|without|missing"
    r"|no position|not (giv|pass)))",
)
def learned_positions_count_padding(wrong):
    """GPT-2 gets a left-padded batch without position_ids, so its positions count the pads."""
    model = gpt2()
    ids, mask = left_padded(8, 4)
    logits = []
    for _ in range(4):
        positions = None if wrong else (mask.cumsum(1) - 1).clamp(min=0)
        out = model(ids, attention_mask=mask, position_ids=positions, use_cache=False)
        logits.append(out.logits[:, -1])
        ids = torch.cat([ids, logits[-1].argmax(-1, keepdim=True)], 1)
        mask = torch.cat([mask, mask.new_ones(2, 1)], 1)
    return torch.stack(logits, 1)


@case(
    "https://github.com/huggingface/transformers/issues/30042",
    steps=[1],
    says=r"^(?=.*position)(?=.*(behind|lag|too (low|small)|repeat|reus|again|already|stale|overlap"
    r"|by one|advanc|accepted|instead of|should|expected|cache (holds|has)))",
)
def verifier_advances_one_position(wrong):
    """Speculative decoding moves the position on by one a round, whatever number it accepted."""
    model = causal_lm()
    ids = prompt(6)
    # Canned drafts keep the target the only decoder; they are this model's greedy tokens.
    drafts = [[10, 73, 51], [23, 1, 47], [89, 24, 9]]
    cache, position, fed = None, 0, ids
    logits = []
    for draft in drafts:
        block = torch.cat([fed, torch.tensor([draft])], 1)
        positions = position + torch.arange(block.shape[1])[None]
        out = model(block, position_ids=positions, past_key_values=cache, use_cache=True)
        cache, scores = out.past_key_values, out.logits[:, -len(draft) - 1 :]
        chosen = scores.argmax(-1)
        accepted = int((chosen[0, :-1] == torch.tensor(draft)).cumprod(0).sum())
        if accepted < len(draft):
            cache.crop(accepted - len(draft))
        position += fed.shape[1] + (0 if wrong else accepted)
        fed = chosen[:, accepted : accepted + 1]
        logits.append(scores[:, : accepted + 1])
    return torch.cat(logits, 1)


@case(
    "https://github.com/huggingface/transformers/issues/43082",
    steps=[1, 2],
    says=r"^(?=.*position)(?=.*((not|never) (advance|move|grow|increase|update|increment)|stale|stuck|stays?\b|frozen"
    r"|again|repeat|reus|same position|already|too (low|small)|behind|\b7\b.*\b8\b|\b8\b.*\b7\b|last chunk))",
)
def last_chunks_positions_outlive_prefill(wrong):
    """Chunked prefill leaves its last chunk's position_ids behind, so each new token gets the prompt's last one."""
    model = causal_lm()
    update = model._update_model_kwargs_for_generation

    def update_all_but_positions(outputs, inputs, *args, **options):
        left_behind = inputs["position_ids"][:, -4:]
        return update(outputs, inputs, *args, **options) | {"position_ids": left_behind}

    if wrong:
        model._update_model_kwargs_for_generation = update_all_but_positions
    with torch._dynamo.config.patch(cache_size_limit=64):  # chunked prefill sets this and does not put it back
        return greedy(model, prompt(8), new=4, prefill_chunk_size=4)


@case(
    "https://github.com/fla-org/flash-linear-attention/issues/747",
    steps=[1],
    says=r"^(?=.*(position[^-]|offset|rotat|rotary|\brope\b|get_seq_length|seen.tokens|counter))"
    r"(?=.*(layer.?\.?1\b|later layers?|second layer|between layers|layers (disagree|differ)|per.layer|shared))"
    r"(?=.*(ahead|advanced|increment|shift|too (high|far|late|large)|instead of|rather than|\bdue\b|expected"
    r"|disagree|(other|different|wrong) (position|offset)))",
)
def one_length_for_all_layers(wrong):
    """The cache has one token counter that layer 0 advances, so later layers rotate from too high an offset."""

    class Cache:
        def __init__(self):
            self.states, self.seen_tokens = empty_past(), 0

        def get_seq_length(self, layer_idx=0):
            if wrong:
                return self.seen_tokens if self.states[layer_idx] else 0
            return self.states[layer_idx][0].shape[2] if self.states[layer_idx] else 0

        def update(self, k, v, layer_idx):
            if layer_idx == 0:
                self.seen_tokens += k.shape[2]
            return extend(self.states[layer_idx], k, v)

    class SelfAttention(Attention):
        def forward(self, x, past_key_values):
            q, k, v = self.project(x)
            positions = past_key_values.get_seq_length(self.layer_idx) + torch.arange(x.shape[1])
            k, v = past_key_values.update(rope(k, positions), v, self.layer_idx)
            return self.merge(F.scaled_dot_product_attention(rope(q, positions), k, v, causal(x.shape[1], k.shape[2])))

    return decode(seeded(Decoder, SelfAttention), fixed_prompt(5), 6, past_key_values=Cache())


@case(
    "https://github.com/lucidrains/x-transformers/issues/219",
    steps=[4],
    says=r"^(?=.*position[^-])(?=.*(absolute|learned|stale|\bold\b|shift|slid|crop|trimm|truncat"
    r"|evict|stuck|not advance"
    r"|position 7 (again|twice)|same position|\b8 (was|is) (due|next|expected)))",
)
def window_slides_over_learned_positions(wrong):
    """Past the context length the window slides, but cached keys keep the absolute positions they were made at."""
    max_seq_len = 8

    class SelfAttention(Attention):
        def forward(self, x, cache):
            q, k, v = self.project(x)
            k, v = extend(cache[self.layer_idx], k, v)
            return self.merge(F.scaled_dot_product_attention(q, k, v, causal(x.shape[1], k.shape[2])))

    class Wrapper(Decoder):
        def __init__(self):
            super().__init__(SelfAttention)
            self.pos_emb = nn.Embedding(max_seq_len, WIDTH)

        def forward(self, tokens, cache):
            x = self.embed_tokens(tokens) + self.pos_emb(torch.arange(tokens.shape[1]))
            if cache[0]:
                x = x[:, -1:]
            for layer in self.layers:
                x = layer(x, cache=cache)
            return self.lm_head(self.norm(x))

    model, tokens, cache, seen = seeded(Wrapper), fixed_prompt(5), empty_past(), []
    for _ in range(8):
        if tokens.shape[1] > max_seq_len:
            cache = [[part[:, :, 1 - max_seq_len :] for part in past] if wrong else [] for past in cache]
        logits = model(tokens[:, -max_seq_len:], cache=cache)
        seen.append(logits[:, -1])
        tokens = torch.cat([tokens, best(logits)], 1)
    return torch.stack(seen, 1)


@case(
    "https://github.com/huggingface/transformers/pull/40490",
    steps=[1],
    says=r"^(?=.*(position|rope|rotat))(?=.*(pad|delta|jump|goes back|backward|too (low|small)|repeat|reus"
    r"|already (used|had|taken)"
    r"|(not|n't) (follow|continu)|instead of|should be|expected|rather than))",
)
def mrope_delta_takes_off_padding_twice(wrong):
    """The M-RoPE delta is measured from the padded length but added to positions that already leave the padding out."""

    class Qwen(tf.Qwen2VLForConditionalGeneration):
        def prepare_inputs_for_generation(self, input_ids, **kwargs):
            inputs = super().prepare_inputs_for_generation(input_ids, **kwargs)
            positions, mask = inputs["position_ids"], kwargs["attention_mask"]
            if positions.shape[-1] > 1:
                self.delta = positions[1:, :, -1:].amax(0) + 1 - mask.shape[1]
                return inputs
            text = mask.sum(1, keepdim=True) - 1
            start = text if wrong else mask.shape[1] - 1
            return inputs | {"position_ids": torch.stack([text, *[start + self.delta] * 3])}

    model = qwen2_vl(Qwen, TEXT)
    picture = [1, VISION_START, *[IMAGE] * 4, VISION_END]
    ids = torch.tensor([[*picture, 17, 40, 8, 61, 25], [PAD, PAD, PAD, *picture, 33, 70]])
    images = {"pixel_values": torch.randn(32, 24), "image_grid_thw": torch.tensor([[1, 4, 4]] * 2)}
    return greedy(model, ids, (ids != PAD).long(), new=4, mm_token_type_ids=(ids == IMAGE).int(), **images)


@case(
    "https://github.com/huggingface/transformers/issues/45381",
    steps=[0],
    says=r"^(?=.*(position|rope|interval))(?=.*(temporal|\btime\b|frames?\b|video|vision))"
    r"(?=.*(same|\bone (temporal|time|pos)"
    r"|constant|identical|shar(e|ing)|repeat|duplicate|(not|never) (advance|increase|grow|change)|collaps|multipl"
    r"|scaled|jump|skip|start|offset))",
)
def video_frames_share_one_time(wrong):
    """The frame interval multiplies the video's start and not each frame's index, so all frames get one time."""
    model = qwen2_5_vl()
    place = model.model.get_vision_position_ids

    def place_at_scaled_start(start, grid, frames_merged, patches_merged, interval, **options):
        positions = place(start, grid, frames_merged, patches_merged, interval, **options)
        positions[0] = start * interval
        return positions

    if wrong:
        model.model.get_vision_position_ids = place_at_scaled_start
    ids = torch.tensor([[BOS, 17, 31, 8, VISION_START, *[VIDEO] * 18, VISION_END, 40, 23]])
    return greedy(model, ids, new=4, second_per_grid_ts=torch.tensor([1.0]), **video_inputs(ids, 2, 6))


@case(
    "https://github.com/huggingface/transformers/pull/44474",
    steps=[0],
    says=r"^(?=.*grid)(?=.*((per|each|every) frame|timestamp|split|separate|fewer|too few|(only|just) (one|1)\b"
    r"|(\d+|two|more|several) (\w+ ){0,2}(runs|spans|groups|blocks|segments|frames)|(runs?|ran) out|exhaust))",
)
def one_grid_for_timestamped_frames(wrong):
    """Timestamps split a video into one run of placeholders a frame, but the positions expect one grid a run."""
    model = qwen3_vl()
    index = model.model.get_rope_index

    def index_by_whole_videos(input_ids, mm_token_type_ids, video_grid_thw=None, attention_mask=None, **unused):
        # Grids of images are taken one a run, as Qwen2-VL takes those of videos.
        return index(input_ids, mm_token_type_ids // 2, image_grid_thw=video_grid_thw, attention_mask=attention_mask)

    if wrong:
        model.model.get_rope_index = index_by_whole_videos
    frame = [VISION_START, *[VIDEO] * 4, VISION_END]
    ids = torch.tensor([[BOS, 17, 50, *frame, 51, *frame, 40, 23]])
    return greedy(model, ids, new=4, **video_inputs(ids, 2, 4))
