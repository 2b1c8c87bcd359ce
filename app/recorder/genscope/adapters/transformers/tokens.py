"""A model's tokenizer: the files beside its checkpoint, or else the one that the program used last."""

import functools
import json
import re
import sys
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

from ...base.errors import attempt
from ...base.process import is_users, variables_of
from ...records.schema import ModelInfo

STAGES = ("normalizer", "pre_tokenizer", "post_processor", "decoder")


def checkpoint_folder(name: str) -> Path | None:
    """Looks only on this machine."""
    if not name:
        return None
    if attempt(Path(name).is_dir):
        return Path(name).resolve()
    found = attempt(lambda: sys.modules["huggingface_hub"].try_to_load_from_cache(name, "config.json"))
    return Path(found).parent if isinstance(found, str) else None


def byte_alphabet() -> dict[str, int]:
    """Byte-level BPE writes printable bytes as themselves, and the others, in order, from U+0100 on."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + index): byte for index, byte in enumerate(others)}


class Vocabulary:
    def __init__(self, text: str | bytes) -> None:
        tokenizer = json.loads(text)
        self.wrapping = json.dumps(tokenizer.get("post_processor"), ensure_ascii=False)  # names what it adds to a text
        listed = tokenizer["model"]["vocab"]
        self._texts: dict[int, str] = (
            dict(zip(listed.values(), listed, strict=True))
            if isinstance(listed, dict)
            else {token: entry[0] for token, entry in enumerate(listed)}
        )
        self.added: dict[int, str] = {entry["id"]: entry["content"] for entry in tokenizer.get("added_tokens", ())}
        self._alphabet = byte_alphabet() if "ByteLevel" in json.dumps(tokenizer.get("decoder")) else {}

    def bytes_of(self, token: int) -> bytes | None:
        if token in self.added:
            return self.added[token].encode(errors="replace")
        text = self._texts.get(token)
        if text is None:
            return None
        if self._alphabet and all(letter in self._alphabet for letter in text):
            return bytes(self._alphabet[letter] for letter in text)
        if re.fullmatch("<0x[0-9A-F]{2}>", text):
            return bytes([int(text[3:5], 16)])
        return text.replace("▁", " ").encode(errors="replace")


@functools.lru_cache(maxsize=2)
def vocabulary_in(file: Path, changed: int) -> Vocabulary:
    """Kept, since reading one takes as long as a few steps."""
    return Vocabulary(file.read_bytes())


@dataclass
class Tokenizer:
    vocabulary: Vocabulary
    bos: str
    eos: str
    pad: str
    template: Any


class LastUse:
    """Of any tokenizer in the program."""

    tokenizer: Callable[[], Any] = type(None)
    adds_special_tokens = True

    def note(self, tokenizer: Any, adds_special_tokens: bool) -> None:
        self.tokenizer, self.adds_special_tokens = weakref.ref(tokenizer), adds_special_tokens


LAST_USE = LastUse()


def tokenizer_in(folder: Path) -> Tokenizer:
    file, template, config = (
        folder / name for name in ("tokenizer.json", "chat_template.jinja", "tokenizer_config.json")
    )
    settings = json.loads(config.read_bytes()) if config.is_file() else {}
    texts = [settings.get(f"{name}_token") for name in ("bos", "eos", "pad")]
    bos, eos, pad = (str((text.get("content") if isinstance(text, dict) else text) or "") for text in texts)
    chat = template.read_text(encoding="utf-8") if template.is_file() else settings.get("chat_template")
    return Tokenizer(vocabulary_in(file, file.stat().st_mtime_ns), bos, eos, pad, chat)


def tokenizer_of(used: Any) -> Tokenizer:
    bos, eos, pad = (str(used.special_tokens_map.get(f"{name}_token") or "") for name in ("bos", "eos", "pad"))
    return Tokenizer(Vocabulary(used.backend_tokenizer.to_str()), bos, eos, pad, used.chat_template)


def stages_of(used: Any) -> dict[str, str]:
    """As the library has built them, which need not be as its files have them."""
    stages = {name: getattr(used.backend_tokenizer, name) for name in STAGES}
    found = {name: "null" if each is None else each.__getstate__().decode() for name, each in stages.items()}
    return found | {"size": str(len(used)), "padding_side": str(used.padding_side)}


def suits(size: int, info: ModelInfo) -> bool:
    """A table may be padded, but another model's tokenizer is seldom of nearly its size."""
    return 0.9 * info.vocabulary <= size <= info.vocabulary + 8


def tokenizer_for(info: ModelInfo) -> Tokenizer | None:
    saved = attempt(lambda: tokenizer_in(Path(info.path))) if info.path else None
    used = LAST_USE.tokenizer()
    if saved is None and used is not None and suits(len(used), info):
        return attempt(lambda: tokenizer_of(used))
    return saved


def tokenizer_among_variables(info: ModelInfo) -> Tokenizer | None:
    """One of the tokenizers library, whose calls cannot be seen, that a caller holds alone or inside an object."""
    if (kind := getattr(sys.modules.get("tokenizers"), "Tokenizer", None)) is None:
        return None
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        for _, value in variables_of(frame) if is_users(frame) else ():
            has_attributes = type(value).__dictoffset__ and not issubclass(type(value), type)
            for each in (value, *(object.__getattribute__(value, "__dict__").values() if has_attributes else ())):
                if type(each) is kind and suits(each.get_vocab_size(), info):
                    return Tokenizer(Vocabulary(each.to_str()), "", "", "", None)
        frame = frame.f_back
    return None


class TokenPieces:
    """Gives each token's bytes once. Without a tokenizer it gives none, and the trace shows ids."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._vocabulary = None if tokenizer is None else tokenizer.vocabulary
        self._given: set[int] = set()

    def take(self, tokens: Iterable[int]) -> dict[int, bytes]:
        if self._vocabulary is None:
            return {}
        fresh = set(tokens) - self._given
        self._given |= fresh
        return {token: piece for token in fresh if (piece := self._vocabulary.bytes_of(token)) is not None}
