"""The ways to generate. Each gives, for every sequence, all its ids and the logits that it got at the end of them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..adapters.transformers.config import WINDOW_NAMES, setting
from ..capture.taps.methods import parameters_in

NEW_TOKENS = 4
GREEDY = dict(do_sample=False, num_beams=1, repetition_penalty=1.0, output_logits=True, return_dict_in_generate=True)

Results = list[tuple[Tensor, Tensor]]  # [length] and [positions, vocabulary]


class NotApplicable(Exception):
    """The model has no such way, for this reason."""


def text_config(config: Any) -> Any:
    """transformers has the method from 4.45."""
    return config.get_text_config() if hasattr(config, "get_text_config") else config


def prompt_for(model: Any, length: int = 9) -> Tensor:
    """[1, length] of ordinary tokens. Special ones lie at either end of a vocabulary."""
    size, own = model.get_input_embeddings().weight.shape[0], torch.Generator().manual_seed(0)
    return torch.randint(size // 8, size * 5 // 8, (1, length), generator=own).to(model.device)


def generate(model: Any, prompts: list[Tensor], new: int = NEW_TOKENS, **given: Any) -> Results:
    if "attention_mask" not in parameters_in(model.forward) and given["attention_mask"].all():
        del given["attention_mask"]
    out = model.generate(**GREEDY | given, max_new_tokens=new, min_new_tokens=new)
    logits = torch.stack(out.logits, 1)
    if given.get("num_beams"):
        logits = logits[out.beam_indices[:, :new].long(), torch.arange(new)]
    tokens = out.sequences[:, -new:-1]
    return [(torch.cat(parts), rows) for *parts, rows in zip(prompts, tokens, logits, strict=True)]


def from_ids(model: Any, length: int = 9, **given: Any) -> Results:
    ids = prompt_for(model, length)
    return generate(
        model,
        [ids[0]] * given.get("num_return_sequences", 1),
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        **given,
    )


def cache_name(model: Any) -> str:
    takes = parameters_in(model.forward)
    name = next((name for name in ("cache", "cache_params", "past_key_values", "state") if name in takes), None)
    if name is None or model.config.is_encoder_decoder:
        raise NotApplicable("it takes no cache for its prompt")
    return name


def in_pieces(model: Any, ids: Tensor, sizes: list[int]) -> tuple[Any, Tensor]:
    name, cache, logits = cache_name(model), None, []
    for piece in ids.split(sizes, 1):
        out = model(piece, use_cache=True, **{name: cache})
        if (cache := getattr(out, name, None)) is None:
            raise NotApplicable("it returns no cache")
        logits.append(out.logits[0])
    return cache, torch.cat(logits)


def padded_batch(model: Any) -> Results:
    ids = prompt_for(model, 18).view(2, 9)
    mask = torch.ones_like(ids)
    ids[1, :4], mask[1, :4] = getattr(text_config(model.config), "pad_token_id", None) or 0, 0
    return generate(model, [ids[0], ids[1, 4:]], input_ids=ids.clamp(min=0), attention_mask=mask)


def chunked_prefill(model: Any) -> Results:
    ids = prompt_for(model, 25)
    return [(ids[0], in_pieces(model, ids, [16, 8, 1])[1])]


def static_cache(model: Any) -> Results:
    try:
        return from_ids(model, cache_implementation="static")
    except Exception as error:
        # Many a model takes one without declaring that.
        if getattr(model, "_can_compile_fullgraph", getattr(model, "_supports_static_cache", False)):
            raise
        raise NotApplicable("it does not declare that it takes a static cache, and fails with one") from error


def restarted(model: Any) -> Results:
    ids = prompt_for(model, 12)
    cache = in_pieces(model, ids[:, :8], [8])[0]
    # Under its other names a cache has no length, so such a model is given only what is new.
    is_counted = cache_name(model) in ("past_key_values", "cache")
    given = ids if is_counted else ids[:, 8:]
    return generate(
        model, [ids[0]], input_ids=given, attention_mask=torch.ones_like(given), **{cache_name(model): cache}
    )


def assisted(model: Any) -> Results:
    if getattr(model, "_is_stateful", False):
        raise NotApplicable("a recurrent state cannot be rolled back after a rejected draft")
    ids = prompt_for(model, 5).repeat(1, 2)[:, :-2]  # which gives the lookup something to find
    return generate(model, [ids[0]], input_ids=ids, attention_mask=torch.ones_like(ids), prompt_lookup_num_tokens=3)


def past_the_window(model: Any) -> Results:
    config = text_config(model.config)
    window = setting(config, *WINDOW_NAMES, "attention_chunk_size")
    if window is None or window + 2 * NEW_TOKENS > (setting(config, "max_position_embeddings") or 1 << 30):
        raise NotApplicable("it has no sliding window that is shorter than its context")
    return from_ids(model, max(window - 3, 2), new=2 * NEW_TOKENS)


def from_embeddings(model: Any, length: int) -> Results:
    ids = prompt_for(model, length)
    rows = model.get_input_embeddings()(ids)
    return generate(model, [ids[0]], inputs_embeds=rows, attention_mask=torch.ones_like(ids))


SCENARIOS: dict[str, Callable[[Any], Results]] = {
    "plain": from_ids,
    "padded-batch": padded_batch,
    "chunked-prefill": chunked_prefill,
    "static-cache": static_cache,
    "restarted": restarted,
    "beam-search": lambda model: from_ids(model, num_beams=3, num_return_sequences=3, output_scores=True),
    "assisted": assisted,
    "past-the-window": past_the_window,
    "one-embedding": lambda model: from_embeddings(model, 1),
    "many-embeddings": lambda model: from_embeddings(model, 9),
}


def whole_sequence(model: Any) -> Results:
    """All that can be asked of a port with no `generate`. It is long enough for wrong rotary frequencies to show."""
    table = next(each for each in model.modules() if isinstance(each, torch.nn.Embedding))
    size, own = table.num_embeddings, torch.Generator().manual_seed(0)
    model(torch.randint(size // 8, size * 5 // 8, (1, 32), generator=own).to(table.weight.device))
    return []


def scenarios_for(model: Any) -> dict[str, Callable[[Any], Results]]:
    return SCENARIOS if hasattr(model, "generation_config") else {"plain": whole_sequence}
