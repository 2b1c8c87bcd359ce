"""Weights that are not those of the checkpoint."""

import torch
import transformers as tf
from case import case
from safetensors.torch import load_file, save_file
from tiny.inputs import HEAD_DIM, HEADS, LAYERS, VOCAB, WIDTH, best, fixed_prompt, prompt
from tiny.library import causal_lm, folder, greedy
from tiny.plain import Decoder, PlainAttention, seeded
from torch import nn


@case(
    "https://github.com/huggingface/transformers/issues/45127",
    steps=[0],
    says=r"tie_word_embeddings|\b(re-?|un)?(tied|ties|tying)\b"
    r"|(lm_head|output (layer|head))[^.]*(overwrit|replaced|checkpoint|not loaded|shares?)",
)
def trained_head_is_tied_again(wrong):
    """The config still ties a separately trained head, so loading puts the embeddings over it."""
    trained = causal_lm(tie_word_embeddings=True)
    trained.lm_head.weight = torch.nn.Parameter(trained.lm_head.weight + 0.3 * torch.randn(VOCAB, WIDTH))
    trained.config.tie_word_embeddings = wrong
    path = folder()
    trained.save_pretrained(path)
    model = tf.AutoModelForCausalLM.from_pretrained(path)
    # Transformers 4 tied on the config's word alone; it now compares the saved weights first.
    if model.config.tie_word_embeddings:
        model.lm_head.weight = model.model.embed_tokens.weight
    return greedy(model, prompt(8))


@case(
    "https://github.com/huggingface/accelerate/issues/1772",
    steps=[0],
    says=r"\b(un)?tied?\b|tie_|\btying|(head|output (layer|projection)).*"
    r"(random|(un|newly |freshly )initiali|(not|never) (been )?(loaded|shared)|missing)",
)
def loading_unties_the_head(wrong):
    """Loading replaces the embedding's parameter and does not tie the head to it again, so the head stays random."""
    path = folder()
    causal_lm(tie_word_embeddings=True).save_pretrained(path)
    torch.manual_seed(1)
    model = tf.LlamaForCausalLM(tf.AutoConfig.from_pretrained(path)).eval()
    for name, value in load_file(f"{path}/model.safetensors").items():
        owner, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(owner), leaf, nn.Parameter(value))
    if not wrong:
        model.tie_weights()
    return greedy(model, prompt(6))


@case(
    "https://github.com/karpathy/llama2.c/pull/286",
    steps=[0],
    says=r"^(?=.*(\brope\b|rotary|rotat|[qk]_proj|\bw[qk]\b))(?=.*(interleav|permut|halves|half.split|rotate_half|neox"
    r"|adjacent|layout|pairs))",
)
def imported_weights_keep_rotary_layout(wrong):
    """Query and key weights laid out for half-split RoPE are loaded unpermuted into a model that rotates neighbours."""

    class InterleavedAttention(PlainAttention):
        interleaved = True

    torch.manual_seed(0)
    config = tf.LlamaConfig(
        vocab_size=VOCAB,
        hidden_size=WIDTH,
        intermediate_size=64,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        initializer_range=0.3,
        rope_parameters={"rope_type": "default", "rope_theta": 100.0},
    )
    names = {
        "model.": "",
        "self_attn": "mixer",
        "input_layernorm": "mixer_norm",
        "post_attention_layernorm": "mlp_norm",
    }
    converted = {}
    for name, weight in tf.LlamaForCausalLM(config).state_dict().items():
        for theirs, ours in names.items():
            name = name.replace(theirs, ours)
        if not wrong and name.endswith(("q_proj.weight", "k_proj.weight")):
            weight = torch.stack(weight.view(HEADS, HEAD_DIM, WIDTH).chunk(2, 1), 2).view(WIDTH, WIDTH)
        converted[name] = weight
    model, tokens, seen = seeded(Decoder, InterleavedAttention), fixed_prompt(5), []
    model.load_state_dict(converted)
    for _ in range(6):
        logits = model(tokens)
        seen.append(logits[:, -1])
        tokens = torch.cat([tokens, best(logits)], 1)
    return torch.stack(seen, 1)


class LowRank(nn.Module):
    def __init__(self, base_layer):
        super().__init__()
        self.base_layer = base_layer
        self.lora_A = nn.Linear(base_layer.in_features, 4, bias=False)
        self.lora_B = nn.Linear(4, base_layer.out_features, bias=False)

    def forward(self, x):
        return self.base_layer(x) + 4 * self.lora_B(self.lora_A(x))


def with_adapter(seed):
    model = causal_lm()
    torch.manual_seed(seed)
    for layer in model.model.layers:
        layer.self_attn.v_proj = LowRank(layer.self_attn.v_proj)
    return model.eval()


@case(
    "https://github.com/huggingface/peft/issues/1226",
    steps=[0],
    says=r"(adapter|lora).*(random|(un|newly |freshly )initiali|untrained|(not|never) (been )?loaded|initial values)"
    r"|(random|untrained|(not|never) load).*(adapter|lora)",
)
def adapter_added_but_not_loaded(wrong):
    """An adapter is added from its config alone, so it runs with random weights and not the saved ones."""
    saved = f"{folder()}/adapter_model.safetensors"
    save_file({name: value for name, value in with_adapter(1).state_dict().items() if "lora_" in name}, saved)
    model = with_adapter(2)
    if not wrong:
        model.load_state_dict(load_file(saved), strict=False)
    return greedy(model, prompt(6))
