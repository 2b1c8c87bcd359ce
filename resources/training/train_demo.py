"""Train the built-in demo model and its two soft prompts, and write them to resources/demo."""

import argparse
import random
from pathlib import Path

import numpy as np
import stories
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import NemotronHConfig, NemotronHForCausalLM, PreTrainedModel

END = "<|end|>"
END_ID = 0
IGNORED = -100
PROMPT_ROWS = {"sea": 1, "space": 8}
BATCH = 16


def plain_story(rng: random.Random) -> str:
    topic = stories.favour_first(rng, tuple(stories.TOPICS))
    return " ".join(stories.visit(rng, stories.pick_hero(rng), topic, first=True))


def train_tokenizer(rng: random.Random) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=1024,
        special_tokens=[END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    texts = [plain_story(rng) for _ in range(3000)]
    tokenizer.train_from_iterator(texts + [" Then"] * 100, trainer)
    return tokenizer


def prompt_ids(vocabulary: int) -> dict[str, list[int]]:
    """Soft prompt rows are addressed as ids past the end of the vocabulary."""
    ids, start = {}, vocabulary
    for topic, rows in PROMPT_ROWS.items():
        ids[topic] = list(range(start, start + rows))
        start += rows
    return ids


def steered_story(rng: random.Random, tokenizer: Tokenizer) -> list[int]:
    """A story that turns to a soft prompt's topic, wherever in it the prompt is put."""
    topic, hero = rng.choice(list(PROMPT_ROWS)), stories.pick_hero(rng)
    prompt = prompt_ids(tokenizer.get_vocab_size())[topic]
    if rng.random() < 0.5:
        sentences = stories.visit(rng, hero, topic, first=True)
        before_place = len(tokenizer.encode(sentences[0]).ids) - 2
        at = 0 if rng.random() < 0.5 else rng.randint(0, before_place)
    else:
        earlier = stories.visit(rng, hero, rng.choice(list(stories.TOPICS)), first=True)[: rng.randint(1, 6)]
        sentences = earlier + stories.visit(rng, hero, topic, first=False)
        start, end = (len(tokenizer.encode(" ".join(part)).ids) for part in (earlier[:-1], earlier))
        at = rng.randint(start + 1, end) if len(earlier) > 1 else rng.randint(end - 1, end)
    ids: list[int] = tokenizer.encode(" ".join(sentences)).ids
    return ids[:at] + prompt + ids[at:]


def batch(rng: random.Random, tokenizer: Tokenizer) -> tuple[torch.Tensor, torch.Tensor]:
    rows = [
        [
            *(steered_story(rng, tokenizer) if rng.random() < 0.5 else tokenizer.encode(plain_story(rng)).ids),
            END_ID,
        ]
        for _ in range(BATCH)
    ]
    padded = torch.nn.utils.rnn.pad_sequence([torch.tensor(r) for r in rows], batch_first=True, padding_value=IGNORED)
    return padded.clamp(min=END_ID), padded.masked_fill(padded >= tokenizer.get_vocab_size(), IGNORED)


def new_model(vocabulary: int) -> NemotronHForCausalLM:
    kinds = {"M": "linear_attention", "*": "full_attention", "-": "mlp"}
    config = NemotronHConfig(
        vocab_size=vocabulary,
        hidden_size=96,
        intermediate_size=192,
        layers_block_type=[kinds[letter] for letter in "M-M*-M*-M-"],
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=24,
        mamba_num_heads=8,
        mamba_head_dim=16,
        ssm_state_size=16,
        n_groups=2,
        chunk_size=16,
        bos_token_id=END_ID,
        eos_token_id=END_ID,
        pad_token_id=END_ID,
    )
    model = NemotronHForCausalLM(config)
    # transformers clamps dt to time_step_min in prefill only; a tiny bound makes prefill and decode agree.
    model.config.time_step_min = 1e-9
    usable = NemotronHForCausalLM(model.config)
    usable.load_state_dict(model.state_dict())
    return usable


def train(model: PreTrainedModel, tokenizer: Tokenizer, rng: random.Random, steps: int) -> torch.Tensor:
    """Trains the model and the soft prompts together, and returns the prompts' rows."""
    table = model.get_input_embeddings().weight
    prompts = torch.nn.Parameter(torch.randn(sum(PROMPT_ROWS.values()), table.shape[1]) * table.detach().std())
    parameters = [*model.parameters(), prompts]
    optimizer = torch.optim.AdamW(parameters, weight_decay=0.01)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=3e-3, total_steps=steps, pct_start=0.1)
    for step in range(steps):
        ids, labels = batch(rng, tokenizer)
        # Through the module, since some families scale what they look up.
        rows = torch.cat([model.get_input_embeddings()(torch.arange(len(table))), prompts])
        loss = model(
            inputs_embeds=rows[ids],
            labels=labels,
            use_cache=False,
        ).loss
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        schedule.step()
        if step % 50 == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)
    return prompts.detach()


@torch.no_grad()
def continue_greedily(model: NemotronHForCausalLM, rows: torch.Tensor) -> list[int]:
    """Nemotron-H's `generate` takes no embeddings."""
    ids: list[int] = []
    while len(ids) < 100 and END_ID not in ids:
        sequence = torch.cat([rows, model.get_input_embeddings().weight[ids]])
        ids.append(int(model(inputs_embeds=sequence[None], use_cache=False).logits[0, -1].argmax()))
    return ids


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent.parent / "demo")
    parser.add_argument("--steps", type=int, default=900)
    options = parser.parse_args()

    rng = random.Random(0)
    torch.manual_seed(0)
    tokenizer = train_tokenizer(rng)
    model = new_model(tokenizer.get_vocab_size())
    prompts = train(model, tokenizer, rng, options.steps)

    model.eval().save_pretrained(options.out)
    tokenizer.save(str(options.out / "tokenizer.json"), pretty=False)
    for topic, rows in zip(PROMPT_ROWS, prompts.split(list(PROMPT_ROWS.values())), strict=True):
        np.save(options.out / f"{topic}.npy", rows.numpy())
        print(f"{topic}.npy: {tokenizer.decode(continue_greedily(model, rows))}")


if __name__ == "__main__":
    main()
