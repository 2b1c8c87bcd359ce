"""Things that are not repeated, reordered or scored with their beams."""

import math

import torch
import transformers as tf
from case import case
from tiny.inputs import BOS, VOCAB, WIDTH, fixed_prompt, left_padded, prompt
from tiny.library import MILD, SIZES, SPECIAL, build, causal_lm, greedy
from tiny.media import IMAGE, VISION_END, VISION_START, captioner, qwen2_vl
from tiny.plain import Seq2Seq, seeded
from torch import nn
from torch.nn import functional as F


class MixedLora(torch.nn.Module):
    """A linear layer that gives each row of the batch its own adapter."""

    def __init__(self, base, adapters):
        super().__init__()
        self.base, self.adapter_names = base, []
        self.adapters = torch.nn.ModuleDict()
        for name in adapters:
            self.adapters[name] = torch.nn.Sequential(
                torch.nn.Linear(base.in_features, 4, bias=False),
                torch.nn.Linear(4, base.out_features, bias=False),
            )

    def forward(self, x):
        if len(self.adapter_names) != len(x):
            raise ValueError(f"got {len(self.adapter_names)} names for {len(x)} inputs")
        changes = [self.adapters[name](x[row]) for row, name in enumerate(self.adapter_names)]
        return self.base(x) + torch.stack(changes)


@case(
    "https://github.com/huggingface/peft/pull/2287",
    steps=[0],
    says=r"^(?=.*beam)(?=.*(expand|repeat|extend|multipl|widen|cop(y|ies)|per beam|each beam|rows))",
)
def adapter_names_not_repeated_for_beams(wrong):
    """Beam search repeats each row, but the list of one adapter a row is not repeated with it."""
    model = causal_lm()
    names, beams = ["french", "german"], 3
    for layer in model.model.layers:
        lora = layer.self_attn.v_proj = MixedLora(layer.self_attn.v_proj, names).eval()
        lora.adapter_names = names if wrong else [name for name in names for _ in range(beams)]
    ids, mask = left_padded(6, 6)
    return model.generate(ids, attention_mask=mask, num_beams=beams, max_new_tokens=5)


@case(
    "https://github.com/openai/whisper/pull/2197",
    steps=[0],
    says=r"^(?=.*(encoder|audio|cross|source))(?=.*((not|never|n't) (been )?(repeat|expand|tiled|copied|duplicat)|beam"
    r"|\b2 rows|batch (size )?(of |is )?2\b|(another|different|smaller) batch|fewer rows))",
)
def audio_not_repeated_for_beams(wrong):
    """The tokens are repeated for each beam but the encoder's output is not, which only broadcasts for one clip."""
    clips, beams = 2, 3

    class AudioEncoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.ln_post = nn.Conv1d(10, WIDTH, 3, stride=2, padding=1), nn.LayerNorm(WIDTH)

        def forward(self, mel):
            return self.ln_post(F.gelu(self.conv(mel)).transpose(1, 2))

    model = seeded(Seq2Seq, AudioEncoder)
    audio_features = model.encoder(torch.randn(clips, 10, 20))
    tokens = fixed_prompt(3).repeat(clips * beams, 1)
    if not wrong:
        audio_features = audio_features.repeat_interleave(beams, 0)
    totals = F.pad(torch.zeros(clips, 1), (0, beams - 1), value=-math.inf)  # the beams start alike, so one may grow
    for _ in range(5):
        logprobs = model.decoder(tokens, encoder_out=audio_features)[:, -1].log_softmax(-1)
        totals, picks = (totals[..., None] + logprobs.view(clips, beams, VOCAB)).flatten(1).topk(beams)
        parents = picks // VOCAB + beams * torch.arange(clips)[:, None]
        tokens = torch.cat([tokens[parents.flatten()], picks.view(-1, 1) % VOCAB], 1)
    return tokens


@case(
    "https://github.com/salesforce/BLIP/issues/165",
    steps=[0],
    says=r"^(?=.*(encoder|image|cross))(?=.*((repeat|expand|til|cop)\w*.*(twice|again|already|second time)"
    r"|(twice|already|double).*(repeat|expand)|\b9 (rows|sequences|items)|batch( size)? (of |is )?9\b"
    r"|(more|times as many) rows|batch (sizes? )?(differ|mismatch|does not match)))",
)
def image_repeated_twice_for_beams(wrong):
    """The caller repeats the image's features for each beam, and generate repeats them again."""
    model, beams = captioner(), 3
    image = torch.randn(1, 5, WIDTH)
    if wrong:
        image = image.repeat_interleave(beams, 0)
    seen = torch.ones(image.shape[:2], dtype=torch.long)
    ids = torch.tensor([[BOS, 17, 40]])
    cache = tf.EncoderDecoderCache(tf.DynamicCache(), tf.DynamicCache())
    inputs = {"encoder_hidden_states": image, "encoder_attention_mask": seen, "past_key_values": cache}
    return greedy(model, ids, new=4, num_beams=beams, **inputs)


@case(
    "https://github.com/QwenLM/Qwen3-VL/issues/560",
    steps=[0],
    says=r"^(?=.*(pixel|patch|image))(?=.*(interleav|scrambl|shuffl|out of order|wrong order"
    r"|(beam|cop(y|ies)|expan|repeat)[^.]*(different|another|not the same|each patch|patch by patch)"
    r"|(different|not the same) (image|pixel|patch)[^.]*(beam|cop(y|ies))))",
)
def beams_interleave_image_patches(wrong):
    """Beam search repeats Qwen2-VL's flat pixel_values patch by patch, so each beam sees a different, false image."""

    class Qwen(tf.Qwen2VLForConditionalGeneration):
        def _expand_inputs_for_generation(self, expand_size=1, **inputs):
            pixels = inputs["pixel_values"]
            ids, inputs = super()._expand_inputs_for_generation(expand_size=expand_size, **inputs)
            if wrong:
                inputs["pixel_values"] = pixels.repeat_interleave(expand_size, 0)
            return ids, inputs

    ids = torch.tensor([[1, VISION_START, *[IMAGE] * 4, VISION_END, 17, 40, 8]])
    model = qwen2_vl(Qwen, MILD, initializer_range=0.2)
    out = model.generate(
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        mm_token_type_ids=(ids == IMAGE).int(),
        pixel_values=torch.randn(16, 24),
        image_grid_thw=torch.tensor([[1, 4, 4]]),
        num_beams=2,
        max_new_tokens=4,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.stack(out.logits)


@case(
    "https://github.com/huggingface/transformers/issues/42257",
    steps=[0, 1],
    says=r"^(?=.*(reorder|beam))(?=.*(empty|placeholder|no keys|(no|0|zero) (rows|elements)|unused|never (filled|writ)"
    r"|conv\w* layer|not an attention))",
)
def beams_reorder_a_layer_without_keys(wrong):
    """Beam search picks rows from every layer's keys, but a convolution layer has only an empty stand-in for them."""
    config = tf.Lfm2Config(layer_types=["conv", "full_attention"], block_multiple_of=8, **SIZES, **SPECIAL)
    model = build(tf.Lfm2ForCausalLM, config)

    class HybridCache(tf.DynamicCache):
        def reorder_cache(self, beam_idx):
            for kind, layer in zip(config.layer_types, self.layers, strict=True):
                if kind == "conv" and wrong:
                    layer.keys = torch.tensor([]).index_select(0, beam_idx)
                layer.reorder_cache(beam_idx)

    return greedy(model, *left_padded(7, 4), new=4, num_beams=2, past_key_values=HybridCache(config=config))


@case(
    "https://github.com/huggingface/transformers/issues/32246",
    steps=[],
    says=r"beam_indices|^(?=.*(scores|logits))(?=.*(another|other|wrong|different|first) (beam|clip|hypothes))",
)
def whisper_scores_of_another_beam(wrong):
    """After beam search each clip's scores are picked by its batch index, so they belong to another beam."""
    torch.manual_seed(0)
    config = tf.WhisperConfig(
        vocab_size=96,
        d_model=WIDTH,
        encoder_layers=1,
        decoder_layers=2,
        encoder_attention_heads=4,
        decoder_attention_heads=4,
        encoder_ffn_dim=64,
        decoder_ffn_dim=64,
        num_mel_bins=8,
        max_source_positions=10,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=2,
        decoder_start_token_id=1,
        begin_suppress_tokens=None,
        init_std=0.3,
    )

    class Whisper(tf.WhisperForConditionalGeneration):
        def generate(self, input_features, **options):
            out = tf.GenerationMixin.generate(self, input_features, return_dict_in_generate=True, **options)
            clips = torch.arange(len(input_features))
            out.scores = tuple(
                scores[clips if wrong else out.beam_indices[:, step].long()] for step, scores in enumerate(out.scores)
            )
            return out

    out = Whisper(config).eval().generate(torch.randn(2, 8, 20), num_beams=3, max_new_tokens=5, output_scores=True)
    return torch.stack(out.scores)


@case(
    "https://github.com/huggingface/transformers/issues/11267",
    steps=[],
    says=r"temperature.*(running|cumulat|accumulat|summed|beam.scores?|compound|again|repeated|(each|every) step)"
    r"|(running|cumulat|accumulat|beam).{0,20}scores?.*(temperature|divided|scaled|overflow|grow|explod)",
)
def temperature_compounds_in_beam_scores(wrong):
    """Beam sampling divides the running beam scores by the temperature at every step, until they overflow."""
    model, beams, temperature = causal_lm(eos_token_id=None), 3, 0.1
    ids, totals, cache = prompt(5).repeat(beams, 1), torch.zeros(beams, 1), tf.DynamicCache()
    fed = ids
    for _ in range(48):
        scores = model(fed, past_key_values=cache).logits[:, -1].log_softmax(-1)
        scores = (scores + totals) / temperature if wrong else scores / temperature + totals
        picks = torch.multinomial(scores.flatten().softmax(0), beams)
        parents, fed = picks // VOCAB, picks[:, None] % VOCAB
        totals, ids = scores.flatten()[picks, None], torch.cat([ids[parents], fed], 1)
        cache.reorder_cache(parents)
    return ids
