"""Finds attention written out as a product, a softmax and another product, and kernels that no patch reached."""

import string
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..taps.methods import by_name
from ..taps.modes import Mode
from ..tensors import local
from .call import WATCHED, LayerAttention
from .folding import add_call
from .kernels import SDPA_NAMES, read_flex_call, read_sdpa
from .masks import VisibleKeys, read_mask

PRODUCTS = frozenset({"matmul", "__matmul__", "bmm", "baddbmm", "einsum"})
KERNELS = {
    "scaled_dot_product_attention": (read_sdpa, SDPA_NAMES),
    "flex_attention": (read_flex_call, ["query", "key", "value", "score_mod", "block_mask"]),
}
HEAD_LETTERS = "hgr"
MOST_PRODUCTS = 4


@dataclass
class Operand:
    tensor: Tensor
    letters: str

    def size(self, letter: str) -> int:
        return self.tensor.shape[self.letters.index(letter)]

    def arranged(self, batch: str, length: str, width: str) -> Tensor:
        """[batch, length, width], of the first head."""
        kept = [letter for letter in (batch, length, width) if letter and letter in self.letters]
        others = [letter for letter in self.letters if letter not in kept]
        tensor = local(self.tensor).permute([self.letters.index(letter) for letter in (*others, *kept)])
        tensor = tensor[(0,) * len(others)]
        return tensor if len(kept) == 3 else tensor[None]


@dataclass
class Product:
    left: Operand
    right: Operand
    result: str

    def summed(self) -> str:
        return "".join(each for each in self.left.letters if each in self.right.letters and each not in self.result)


def product_of(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Product | None:
    """Every product as an einsum of two operands."""
    operands = [*args, *(kwargs[key] for key in ("other", "mat2", "batch1", "batch2") if key in kwargs)]
    equation = "...qd,...dk->...qk"
    if name == "einsum":
        equation, operands = args[0], list(args[1] if isinstance(args[1], list | tuple) else args[1:])
    operands = operands[1:] if name == "baddbmm" else operands
    if len(operands) != 2 or not isinstance(equation, str) or "->" not in equation:
        return None
    if not all(isinstance(each, Tensor) and each.dim() >= 2 for each in operands) or any(
        each.is_leaf and each.requires_grad for each in operands
    ):
        return None
    terms = equation.replace(" ", "").replace("->", ",").split(",")
    spare = "".join(letter for letter in string.ascii_uppercase if letter not in equation)
    counts = [each.dim() - len(term) + 3 if "..." in term else 0 for each, term in zip(operands, terms, strict=False)]
    counts.append(max(counts))
    left, right, result = (
        term.replace("...", spare[counts[2] - count : counts[2]]) for term, count in zip(terms, counts, strict=True)
    )
    product = Product(Operand(operands[0], left), Operand(operands[1], right), result)
    return product if len(product.summed()) == 1 else None


@dataclass
class Scores:
    """Attention that waits for its values."""

    query: Tensor
    key: Tensor
    visible: VisibleKeys
    has_batch: bool
    lines: Tensor | None  # [batch, heads, queries, keys], with the column of any sink, if they are to be kept


def scores_of(attention: LayerAttention, product: Product, scores: Tensor) -> Scores | None:
    keys = product.result[-1]
    query, key = (product.left, product.right) if keys in product.right.letters else (product.right, product.left)
    own = [letter for letter in product.result if letter in query.letters and letter not in key.letters]
    # A sink is one more column. An outer product, such as that of positions and frequencies, is no attention.
    if (
        not own
        or key.size(product.summed()) == 1
        or keys in query.letters
        or not 0 <= scores.shape[-1] - key.size(keys) <= 1
    ):
        return None
    queries = max(own, key=lambda each: (query.size(each) == attention.fed, each not in HEAD_LETTERS, own.index(each)))
    batch = product.result[0] if product.result[0] in query.letters and product.result[0] != queries else ""
    if batch and attention.rows == 1 < query.size(batch) and query.size(queries) == attention.fed:
        batch = ""  # its tokens lie flat, and that axis is the heads'
    count, entries, heads = query.size(queries), query.size(batch) if batch else 1, 1
    if len(product.result) == 3:
        rows = attention.rows if entries % attention.rows == 0 and (count == attention.fed or attention.fed == 1) else 1
        entries, heads = rows, entries // rows
    is_folded = attention.fed == 1 and count > 1 and entries == attention.rows  # the heads stand where queries do
    axis = product.result.index(queries) if scores.dim() == len(product.result) else -2
    lines = local(scores).movedim(axis, -2)
    if not is_folded and lines.shape[-2] != count:
        return None
    lines = lines.reshape(entries, -1, 1 if is_folded else count, lines.shape[-1])
    width = product.summed()
    return Scores(
        query.arranged(batch, queries, width)[::heads, None, : lines.shape[2]],
        key.arranged(batch, keys, width)[:, None],
        read_mask(lines[..., : key.size(keys)], lines.shape[2], has_scores=True),
        bool(batch),
        None if attention.keep is None else lines,
    )


class ProductMode(Mode):
    """It sees every call of torch, which is slow, so it is on only inside layers that need it."""

    def __init__(self, attention: LayerAttention) -> None:
        super().__init__()
        self._attention = attention
        self._products: list[Product] = []
        self._scores: Scores | None = None

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs, attention = kwargs or {}, self._attention
        if self.is_on and attention.is_open and (WATCHED.attention is attention or attention in WATCHED.all()):
            name = getattr(func, "__name__", "")
            if name in PRODUCTS or name in KERNELS or name == "softmax":
                with attention.remarks:
                    self._on_call(attention, name, args, kwargs)
        return func(*args, **kwargs)

    def _on_call(self, attention: LayerAttention, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if name in KERNELS:
            read, names = KERNELS[name]
            read(attention, by_name(names, args, kwargs))
        elif name == "softmax":
            given = by_name(["input", "dim"], args, kwargs)
            if given.get("dim") in (-1, given["input"].dim() - 1) and given["input"].dim() > 1:
                found = (scores_of(attention, product, given["input"]) for product in self._products)
                self._scores = next(filter(None, found), None)
        elif (product := product_of(name, args, kwargs)) is not None:
            if self._scores is None:
                self._products = [*self._products[1 - MOST_PRODUCTS :], product]
            else:
                self._on_values(attention, self._scores, product)

    def _on_values(self, attention: LayerAttention, scores: Scores, product: Product) -> None:
        keys = product.summed()
        value = product.right if product.left.letters[-1] == keys else product.left
        other = product.left if value is product.right else product.right
        widths = [letter for letter in value.letters if letter not in other.letters]
        self._scores, self._products = None, []
        if widths and value.size(keys) == scores.visible.keys:
            values = value.arranged(product.result[0] if scores.has_batch else "", keys, widths[-1])[:, None]
            key, values = (each[:: max(len(each) // len(scores.query), 1)] for each in (scores.key, values))
            add_call(attention, scores.query, key, values, scores.visible, {"scores": scores.lines})
