"""An encoder's padding must reach neither its own real positions nor the decoder."""

import pytest
import torch
import transformers as tf
from torch import nn
from witnessed import assert_clean, first_of

WIDTH = 16
REAL = torch.arange(9) < torch.tensor([[9], [4]])


class SpeechEncoder(nn.Module):
    def __init__(self, mistake):
        super().__init__()
        self.project, self.smooth, self.mistake = (
            nn.Linear(WIDTH, WIDTH),
            nn.Conv1d(WIDTH, WIDTH, 3, padding=1),
            mistake,
        )

    def forward(self, frames, padding_mask):
        x = self.project(frames)
        x = x if self.mistake == "leaks" else x.masked_fill(padding_mask[..., None], 0)
        x = self.smooth(x.mT).mT
        return x - x[:, :1].mean(0) if self.mistake == "mixes" else x


class Recogniser(nn.Module):
    def __init__(self, mistake):
        super().__init__()
        self.encoder, self.embed, self.head = SpeechEncoder(mistake), nn.Embedding(50, WIDTH), nn.Linear(WIDTH, 50)
        self.decoder = nn.TransformerDecoder(nn.TransformerDecoderLayer(WIDTH, 2, 32, batch_first=True), 2)

    def forward(self, tokens, memory, padding):
        ahead = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1])
        return self.head(self.decoder(self.embed(tokens), memory, tgt_mask=ahead, memory_key_padding_mask=padding))


def transcribe(mistake, dtype=torch.float32):
    model, tokens = Recogniser(mistake).eval(), torch.ones(2, 1, dtype=torch.long)
    memory = model.encoder.to(dtype)(torch.randn(2, 9, WIDTH).to(dtype), ~REAL).float()
    for _ in range(3):
        logits = model(tokens, memory, None if mistake == "unmasked" else ~REAL)
        tokens = torch.cat([tokens, logits[:, -1:].argmax(-1)], 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_right_encoder_is_clean(watch, dtype):
    assert_clean(watch(lambda: transcribe("", dtype), None), "row alone")


@pytest.mark.parametrize(
    ("mistake", "rule", "severity", "words"),
    [
        ("unmasked", "cross-attention", "error", "which are padding"),
        (
            "leaks",
            "witness-mismatch",
            "warning",
            "5 positions of padding change the real positions in spite of the mask, first in smooth",
        ),
        ("mixes", "witness-mismatch", "warning", "other rows"),
    ],
)
def test_a_hand_written_encoder_decoder(watch, mistake, rule, severity, words):
    assert first_of(watch(lambda: transcribe(mistake), None), rule, severity, words)["row"] == 1


@pytest.mark.parametrize("is_left_padded", [False, True])
def test_absolute_positions_need_padding_on_the_right(watch, is_left_padded):
    sizes = dict(d_model=WIDTH, encoder_layers=1, decoder_layers=1, encoder_ffn_dim=32, decoder_ffn_dim=32)
    config = tf.BartConfig(vocab_size=50, encoder_attention_heads=2, decoder_attention_heads=2, **sizes)
    real = REAL.flip(1) if is_left_padded else REAL

    def program():
        ids = torch.where(real, torch.randint(3, 50, real.shape), config.pad_token_id)
        tf.BartForConditionalGeneration(config).eval().generate(ids, attention_mask=real.long(), max_new_tokens=2)

    if is_left_padded:
        first_of(watch(program, None), "witness-mismatch", "warning", "embed_positions", "on the right")
    else:
        assert_clean(watch(program, None), "row alone")


def test_two_clips_that_begin_with_one_token_have_a_pass_each(watch):
    def program():
        model = Recogniser("").eval()
        for length in (1, 3):
            model(torch.ones(1, length, dtype=torch.long), torch.randn(1, 9, WIDTH), None)

    verdict = watch(program)
    assert_clean(verdict)
    assert verdict["reference"]["judged"] == 2
