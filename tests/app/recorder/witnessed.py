"""A published checkpoint with a real tokenizer, a port of it, and what the tests of witnesses ask of a verdict."""

import torch
import torch.nn.functional as F
import transformers as tf
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch import nn

WIDTH, HEADS, HEAD, INNER, VOCABULARY, THETA = 32, 4, 8, 48, 320, 50000.0
TEXT = "the river runs past the garden and the old stone bridge"
TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }} {{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant {% endif %}"
)
IDS = torch.tensor([[5, 17, 42, 9, 33, 58, 21, 7, 50, 12, 29, 44]])


def new_tokenizer(text=TEXT):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    letters = pre_tokenizers.ByteLevel.alphabet()
    core.train_from_iterator(
        [text], trainers.BpeTrainer(special_tokens=["<|end|>", "<|turn|>"], initial_alphabet=letters)
    )
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token="<|end|>",
        chat_template=TEMPLATE,
        model_input_names=["input_ids", "attention_mask"],
    )


def new_llama(**changes):
    torch.manual_seed(1)
    sizes = dict(vocab_size=VOCABULARY, hidden_size=WIDTH, intermediate_size=INNER, num_attention_heads=HEADS)
    settings = dict(num_hidden_layers=2, rope_theta=THETA, initializer_range=0.02, bos_token_id=None, eos_token_id=0)
    model = tf.LlamaForCausalLM(tf.LlamaConfig(**sizes | settings | changes)).eval()
    for weight in model.parameters():
        weight.data.normal_(weight.dim() == 1, 0.25)
    return model


def publish(folder, **changes):
    new_llama(**changes).save_pretrained(folder)
    new_tokenizer().save_pretrained(folder)
    return folder


def stored(folder):
    return {name.removeprefix("model."): each for name, each in load_file(folder / "model.safetensors").items()}


def rotate(x, theta):
    angles = torch.arange(x.shape[2])[:, None] / theta ** (torch.arange(0, HEAD, 2) / HEAD)
    angles, (first, second) = torch.cat([angles, angles], -1), x.chunk(2, -1)
    return x * angles.cos().to(x.dtype) + torch.cat([-second, first], -1) * angles.sin().to(x.dtype)


class Attention(nn.Module):
    theta = THETA

    def __init__(self):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def forward(self, x):
        q, k, v = (f(x).unflatten(-1, (HEADS, HEAD)).transpose(1, 2) for f in (self.q_proj, self.k_proj, self.v_proj))
        mixed = F.scaled_dot_product_attention(rotate(q, self.theta), rotate(k, self.theta), v, is_causal=True)
        return self.o_proj(mixed.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj, self.up_proj = (nn.Linear(WIDTH, INNER, bias=False) for _ in range(2))
        self.down_proj = nn.Linear(INNER, WIDTH, bias=False)

    def forward(self, x):
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nn.Module):
    def __init__(self, attention, mlp):
        super().__init__()
        self.self_attn, self.mlp = attention(), mlp()
        self.input_layernorm, self.post_attention_layernorm = (nn.RMSNorm(WIDTH, 1e-6) for _ in range(2))

    def forward(self, x):
        x = x + self.self_attn(self.input_layernorm(x))
        return x + self.mlp(self.post_attention_layernorm(x))


class Port(nn.Module):
    """It has no cache, and is right with the default parts."""

    def __init__(self, attention=Attention, mlp=MLP, depth=None):
        super().__init__()
        self.embed_tokens, self.depth = nn.Embedding(VOCABULARY, WIDTH), depth
        self.layers = nn.ModuleList(Layer(attention, mlp) for _ in range(2))
        self.norm, self.lm_head = nn.RMSNorm(WIDTH, 1e-6), nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.eval()

    def forward(self, ids):
        x = self.embed_tokens(ids)
        for layer in list(self.layers)[: self.depth]:
            x = layer(x)
        return self.lm_head(self.norm(x))


def ported(weights, strict=True, **parts):
    model = Port(**parts)
    model.load_state_dict(weights, strict=strict)
    return model


def loop(model, choose=lambda logits: logits.argmax(-1, keepdim=True), steps=3, ids=IDS):
    for _ in range(steps):
        output = model(ids)
        ids = torch.cat([ids, choose(getattr(output, "logits", output)[:, -1])], 1)
    return ids


def first_of(verdict, rule, severity, *words):
    assert verdict["findings"], verdict
    first = verdict["findings"][0]
    assert (first["rule"], first["severity"]) == (rule, severity), first
    assert [word for word in words if word not in first["message"]] == [], first["message"]
    return first


def assert_clean(verdict, *heard):
    assert (verdict["findings"], verdict["verdict"]) == ([], "clean"), verdict
    assert set(heard) <= set(verdict["witnesses"]), verdict
