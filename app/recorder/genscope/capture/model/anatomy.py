"""Finds the parts of a model by their shape, so that no family has to be known by name."""

import functools
import inspect
import re
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from ...base.errors import attempt
from ..taps.methods import parameters_in, without_taps

PLAIN_ID_NAMES = ("input_ids", "idx", "in_idx", "ids", "token_ids", "tokens")
ID_NAMES = (*PLAIN_ID_NAMES, "x", "input", "inputs")
TOKEN_TABLE = re.compile(r"^W_E$|wte|emb", re.IGNORECASE)
EMBEDDING_NAMES = ("inputs_embeds", "input_embeds")
POSITION_TABLE = re.compile(r"wpe|(^|_)pos(itions?|itional)?(_|$)")
CROSS_ATTENTION = re.compile(r"cross|encoder_attn|encdec", re.IGNORECASE)
RECURRENT_PARTS = {"A_log", "slope_rate", "time_decay", "rg_lru", "L_cache", "mlstm_backend", "dt_proj_weight"}
TORCHS_OWN = frozenset({*vars(nn.Module()), "_is_torch_compile"}) - {"training"}

Named = list[tuple[str, nn.Module]]


@functools.lru_cache(maxsize=1024)
def parameters_of(method: Any) -> dict[str, inspect.Parameter]:
    return dict(list(parameters_in(method).items())[1:])


def parameters(module: nn.Module) -> dict[str, inspect.Parameter]:
    return parameters_of(without_taps(getattr(type(module), "forward", None)))


def children_of(module: nn.Module) -> Named:
    """With those that are kept in a plain list or dict, which torch does not know of."""
    found: Named = [(name, child) for name, child in module._modules.items() if child is not None]
    own = vars(module)
    for name in sorted(own.keys() - TORCHS_OWN):
        if type(held := own[name]) in (list, tuple, dict):
            found += [(f"{name}.{key}", each) for key, each in items_of(held) if isinstance(each, nn.Module)]
    return found


def items_of(container: Any) -> Iterable[tuple[Any, Any]]:
    return container.items() if isinstance(container, dict) else enumerate(container)


def attributes_of(module: nn.Module) -> dict[str, Any]:
    """Its buffers, and whatever else its own code has put on it."""
    return {name: value for name, value in vars(module).items() if name not in TORCHS_OWN} | module._buffers


def parts_of(module: nn.Module, name: str = "", seen: set[int] | None = None) -> Named:
    """The module and all that is in it, each once."""
    seen = set() if seen is None else seen
    seen.add(id(module))
    found = [(name, module)]
    for key, child in children_of(module):
        if id(child) not in seen:
            found += parts_of(child, f"{name}.{key}" if name else key, seen)
    return found


def generates(module: nn.Module) -> bool:
    return hasattr(type(module), "generate")


def names_its_tokens(module: nn.Module) -> bool:
    return any(name == "input_ids" or name in EMBEDDING_NAMES for name in parameters(module))


def is_given_ids(module: nn.Module) -> bool:
    return next(iter(parameters(module)), "") in PLAIN_ID_NAMES


def bare_table(stack: nn.Module, outside: Named) -> Tensor | None:
    """A matrix of embeddings that a model indexes itself, with no `nn.Embedding`."""
    for module in (stack, *(part for _, part in outside)):
        for name, each in (module._parameters | module._buffers).items():
            if each is not None and each.dim() == 2 and TOKEN_TABLE.search(name) and not POSITION_TABLE.search(name):
                return each
    return None


def is_table(module: nn.Module) -> bool:
    if isinstance(module, nn.Embedding):
        return True
    weight = module._parameters.get("weight")
    return "Embed" in type(module).__name__ and weight is not None and weight.dim() == 2


def holds_table(module: nn.Module) -> bool:
    return any(map(is_table, module.modules()))


def entry_points(module: nn.Module) -> list[str]:
    """`forward`, and the other public methods that its author wrote, one of which may decode."""
    own = [base for base in type(module).__mro__ if base.__module__.partition(".")[0] not in ("torch", "builtins")]
    names = [name for base in own for name, value in vars(base).items() if type(without_taps(value)) is FunctionType]
    return list(
        dict.fromkeys(["forward", *(name for name in names if name[0] != "_" and not hasattr(nn.Module, name))])
    )


def takes_tokens(module: nn.Module, part: nn.Module | None = None) -> bool:
    """A hand-written model may call its ids anything, and is then known by the embedding table in it, or in `part`."""
    if (part is None and not module._modules) or is_table(module) or isinstance(module, nn.ModuleDict | nn.ModuleList):
        return False
    return names_its_tokens(module) or is_given_ids(module) or holds_table(module if part is None else part)


def is_block(module: nn.Module) -> bool:
    return bool(module._modules) or isinstance(module, nn.RNNBase | nn.RNNCellBase) or is_attention(module)


def members_of(name: str, layer: nn.Module) -> Named:
    """A layer that is only a container is never called, so the blocks in it stand for it."""
    if not isinstance(layer, nn.ModuleList | nn.ModuleDict) or type(layer).forward is not nn.Module.forward:
        return [(name, layer)]
    blocks = [(f"{name}.{key}", each) for key, each in layer.named_children() if is_block(each)]
    blocks = [(key, each) for key, each in blocks if not isinstance(each, nn.ModuleList | nn.ModuleDict)]
    return [(key, each) for key, each in blocks if mixers(each)] or blocks


def listed_rows(module: nn.Module, prefix: str = "") -> Iterator[Named]:
    """Each list of blocks in it, whether torch's or a plain one."""
    plain: dict[str, Named] = {}
    for key, child in children_of(module):
        name = prefix + key
        items: Named = [(f"{name}.{place}", each) for place, each in child._modules.items() if each is not None]
        if "." in key:
            plain.setdefault(key.partition(".")[0], []).append((name, child))
        elif isinstance(child, nn.ModuleList | nn.Sequential) and items and all(is_block(each) for _, each in items):
            if row := [member for item in items for member in members_of(*item)]:
                yield row
        else:
            yield from listed_rows(child, f"{name}.")
    yield from (row for row in plain.values() if all(is_block(each) for _, each in row))


def loose_rows(module: nn.Module, prefix: str = "") -> Iterator[Named]:
    """Blocks side by side as attributes, or in a dict or a Sequential among other things."""
    blocks: Named = []
    for key, child in module.named_children():
        if is_block(child):
            yield from loose_rows(child, f"{prefix}{key}.")
            if not isinstance(child, nn.ModuleDict | nn.ModuleList) and not holds_table(child):
                blocks.append((prefix + key, child))
    kinds = [type(each) for _, each in blocks]
    row = [(name, each) for name, each in blocks if mixers(each)]
    row = row or [(name, each) for name, each in blocks if kinds.count(type(each)) > 1]
    # One block that only wraps several layers is not itself a layer.
    if len(row) > 1 or (row and len([kind for kind, _, _ in mixers(row[0][1]) if kind != "cross"]) == 1):
        yield row


def find_layers(module: nn.Module) -> Named:
    def size_of(row: Named) -> int:
        return sum(weight.numel() for _, layer in row for weight in layer.parameters())

    rows = list(listed_rows(module))
    rows = [row for row in rows if row[0][0] == "layers.0"] or rows
    listed = rows[0] if len(rows) == 1 else max(rows, key=size_of, default=[])
    if listed and listed[0][0].count(".") == 1:
        return listed
    loose = max(loose_rows(module) if holds_table(module) else (), key=size_of, default=[])
    # A list may be only the heads or the experts of one of the blocks.
    is_inner = bool(listed) and len(loose) > 1 and any(listed[0][0].startswith(f"{name}.") for name, _ in loose)
    is_alike = len({type(each) for _, each in loose}) == 1
    return loose if not listed or (is_inner and is_alike) else listed


def runs_layers(module: nn.Module) -> bool:
    layers = find_layers(module) if takes_tokens(module) else []
    if all(holds_table(layer) and not mixers(layer) for _, layer in layers):
        return False  # it only embeds, as a wrapper that trains some tokens does
    # A layer with a table of relative positions has it inside what looks like its own layers.
    outside = outside_layers(module, [layer for _, layer in layers])
    if names_its_tokens(module) or token_table(module, outside) is not None:
        return True
    return is_given_ids(module) and bare_table(module, outside) is not None


def is_stack(module: nn.Module) -> bool:
    """Whether it is the innermost module that takes tokens and runs a row of layers."""
    counts = names_its_tokens if names_its_tokens(module) else takes_tokens
    return (
        takes_tokens(module)
        and not any(counts(part) and runs_layers(part) for part in holders_in(module))
        and runs_layers(module)
    )


def holders_in(module: nn.Module) -> Iterator[nn.Module]:
    """Its parts that have parts, outermost first."""
    return (part for part in module.modules() if part._modules and part is not module)


def is_recurrent(module: nn.Module) -> bool:
    if isinstance(module, nn.RNNBase | nn.RNNCellBase) or type(module).__name__.endswith("ShortConv"):
        return True
    held = (vars(module), module._parameters, module._buffers, module._modules) if module._modules else ()
    return not all(map(RECURRENT_PARTS.isdisjoint, held))


def is_attention(module: nn.Module) -> bool:
    if "is_causal" in vars(module):
        return True
    named = re.search(r"(Attention|Attn|MHA|MLA)(\d*|Module|Block|Layer)$", type(module).__name__)
    return named is not None and next(module.parameters(), None) is not None


def mixers(module: nn.Module, name: str = "") -> list[tuple[str, str, nn.Module]]:
    """The kind, name and module of each part of a layer that looks as if it mixes positions."""
    if CROSS_ATTENTION.search(name.rpartition(".")[2] + type(module).__name__):
        # A whole layer may be named for the cross-attention in it.
        parts = [] if name else [found for key, child in module.named_children() for found in mixers(child, key)]
        return parts if any(kind == "cross" for kind, _, _ in parts) else [("cross", name, module)]
    if is_recurrent(module):
        return [("recurrent", name, module)]
    if isinstance(module, nn.TransformerDecoderLayer) and "multihead_attn" in module._modules:
        kinds = ("attention", "self_attn"), ("cross", "multihead_attn")
        return [(kind, f"{name}.{key}".lstrip("."), getattr(module, key)) for kind, key in kinds]
    inner = [found for key, child in module.named_children() for found in mixers(child, f"{name}.{key}".lstrip("."))]
    if "is_causal" in vars(module) or (not inner and is_attention(module)):
        return [("attention", name, module)]
    return inner


def added_parts(layer: nn.Module) -> Named:
    """The blocks whose outputs a layer probably adds to the residual stream. Those that mix positions come first."""
    blocks = [
        (name, part)
        for name, part in layer.named_children()
        if part._modules and type(part).forward is not nn.Module.forward and not hasattr(part, "out_features")
    ]
    blocks = [(name, part) for name, part in blocks if "norm" not in (name + type(part).__name__).lower()]
    return sorted(blocks, key=lambda each: not mixers(each[1], each[0]))


def outside_layers(stack: nn.Module, layers: list[nn.Module]) -> Named:
    parts = parts_of(stack, seen=set(map(id, layers)))[1:]
    return [(name, part) for name, part in parts if not re.search("vis(ion|ual)|image|audio", name)]


def is_position_table(name: str, module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding) and POSITION_TABLE.search(name.rpartition(".")[2]) is not None


def is_rotary(module: nn.Module) -> bool:
    return re.search("Rotary|RoPE|Rope", type(module).__name__) is not None


def token_table(stack: nn.Module, outside: Named) -> nn.Module | None:
    table = attempt(lambda: stack.get_input_embeddings())  # type: ignore[operator]
    if isinstance(table, nn.Module):
        return table
    return next((part for name, part in outside if is_table(part) and not is_position_table(name, part)), None)
