"""What a call of `generate` asks for: its prompts, its attachments and its settings."""

from typing import Any

from torch import Tensor, nn

from ...base.identity import ByIdentity
from ...capture.attention.masks import runs_in
from ...capture.model.embeddings import TokenTable
from ...capture.model.inputs import Call, tensors_among
from ...capture.model.media import kind_of
from ...capture.taps.methods import Arguments
from ...capture.tensors import digest, digest_sums, format_digests, local
from ...records.schema import NO_TOKEN, Prompt, RequestAttachment

PROMPT_NAMES = ("inputs", "input_ids", "inputs_embeds", "decoder_input_ids", "attention_mask")


def has_encoder(module: nn.Module) -> bool:
    return bool(getattr(getattr(module, "config", None), "is_encoder_decoder", False))


def embedded_prompt(rows: Tensor, table: TokenTable) -> Prompt:
    ids, digests = table.tokens_of(rows, None).tolist(), format_digests(digest_sums(rows))
    return Prompt(ids, [each for each, token in zip(digests, ids, strict=True) if token == NO_TOKEN])


def prompts_of(call: Call, table: TokenTable) -> list[Prompt]:
    """For a model without an encoder."""
    mask, slots, ids = call.arguments.get("attention_mask"), call.arguments.get("cache_position"), call.ids
    if call.embeddings is not None and "inputs_embeds" in call.arguments:
        prompts = [embedded_prompt(rows, table) for rows in local(call.embeddings)]
    else:
        prompts = [Prompt(row) for row in ids.tolist()] if ids is not None and ids.dim() == 2 else []
    length = len(prompts[0].ids) if prompts else 0
    past = int(slots[0]) if isinstance(slots, Tensor) and slots.shape == (length,) and length else 0
    if isinstance(mask, Tensor) and mask.dim() == 2 and mask.shape[1] >= length:
        past = max(past, mask.shape[1] - length)
        hidden = (mask[:, mask.shape[1] - length :] == 0).cpu().numpy()
        for prompt, padding in zip(prompts, runs_in(hidden), strict=False):
            prompt.padding = padding
    for prompt in prompts:
        prompt.past = past
    return prompts


def places_for(call: Call, path: str, tensor: Tensor) -> int | None:
    """The placeholders that an image needs, where its grid says."""
    grid = call.arguments.get(f"{kind_of(path, tensor)}_grid_thw")
    merged = getattr(getattr(getattr(call.module, "config", None), "vision_config", None), "spatial_merge_size", None)
    return int(grid.cpu().prod(-1).sum()) // merged**2 if isinstance(grid, Tensor) and type(merged) is int else None


def attachments_of(call: Call) -> list[RequestAttachment]:
    """An encoder's input is one, and no part of the decoder's prompt."""
    is_encoded = has_encoder(call.module)
    return [
        RequestAttachment(
            path,
            each.shape,
            digest(each),
            kind_of(path, each) or ("source" if is_source else ""),
            places_for(call, path, each),
        )
        for path, each in tensors_among(call.arguments)
        if (is_source := is_encoded and path in PROMPT_NAMES[:3]) or path not in PROMPT_NAMES
    ]


def settings_of(config: Any, *names: str) -> dict[str, str]:
    """Those that are not the library's defaults, and those that are named."""
    settings = config.to_diff_dict() | {name: vars(config)[name] for name in names if name in vars(config)}
    return {name: str(value) for name, value in settings.items() if name[0] != "_" and name != "transformers_version"}


def given_settings(arguments: Arguments, named: ByIdentity[tuple[str, ...]]) -> dict[str, str]:
    """`named` has the settings that each configuration was made with, which it cannot itself tell from its defaults."""
    config = arguments.get("generation_config")
    given = {} if config is None else settings_of(config, *(named.get(config) or ["do_sample"]))
    if arguments.get("stopping_criteria"):
        given["stopping_criteria"] = ", ".join(type(each).__name__ for each in arguments["stopping_criteria"])
    return given | {
        name: str(value)
        for name, value in arguments.items()
        if type(value) in (int, float, bool, str, list) or (value is None and (name in given or name == "eos_token_id"))
    }
