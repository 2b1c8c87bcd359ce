"""What a PEFT model adds to a prompt."""

from typing import Any

from torch import nn

from ..capture.taps.methods import without_taps
from ..records.schema import RequestAttachment


def wrapper_of(module: nn.Module) -> nn.Module:
    """While a PEFT model generates, it lends its base model a method, and is otherwise not seen."""
    lender = getattr(without_taps(vars(module).get("prepare_inputs_for_generation")), "__self__", None)
    return lender if isinstance(lender, nn.Module) and is_peft(lender) else module


def is_peft(module: nn.Module) -> bool:
    return hasattr(type(module), "active_peft_config")


def adapters_of(module: nn.Module) -> list[RequestAttachment]:
    if not is_peft(module):
        return []
    config: Any = module.active_peft_config
    name = str(module.active_adapter)
    if not config.is_prompt_learning:
        return [RequestAttachment(name, [], None, "adapter")]
    # Disabling one swaps its base model's `forward` in.
    if getattr(without_taps(vars(module).get("forward")), "__self__", module) is not module:
        return []
    is_prefix = any(word in str(config.peft_type) for word in ("PREFIX", "CARTRIDGE"))
    shape = [config.num_virtual_tokens, config.token_dim]
    return [RequestAttachment(name, shape, None, "prefix" if is_prefix else "soft_prompt")]


def for_whole_row(name: str, value: Any, later: int) -> Any:
    """An activated LoRA counts its start from the end of the call's tokens."""
    return value + later if name == "alora_offsets" and value is not None else value
