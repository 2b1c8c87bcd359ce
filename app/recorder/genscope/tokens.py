"""The bytes of tokens, read from the tokenizer.json beside a model's checkpoint."""

import json
import re
import sys
from collections.abc import Iterable
from pathlib import Path


def checkpoint_folder(name: str) -> Path | None:
    """Looks only on this machine."""
    if not name:
        return None
    try:
        if Path(name).is_dir():
            return Path(name).resolve()
        found = sys.modules["huggingface_hub"].try_to_load_from_cache(name, "config.json")
    except (KeyError, OSError, ValueError):
        return None
    return Path(found).parent if isinstance(found, str) else None


def byte_alphabet() -> dict[str, int]:
    """Byte-level BPE writes printable bytes as themselves, and the others, in order, from U+0100 on."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + index): byte for index, byte in enumerate(others)}


class TokenPieces:
    """Gives each token's bytes once."""

    def __init__(self, folder: str) -> None:
        self._texts: dict[int, str] = {}
        self._added: dict[int, str] = {}
        self._alphabet: dict[str, int] = {}
        if not folder:
            return
        try:
            tokenizer = json.loads((Path(folder) / "tokenizer.json").read_bytes())
            vocabulary = tokenizer["model"]["vocab"]
            if isinstance(vocabulary, dict):
                self._texts = {token: text for text, token in vocabulary.items()}
            else:
                self._texts = {token: entry[0] for token, entry in enumerate(vocabulary)}
            self._added = {entry["id"]: entry["content"] for entry in tokenizer.get("added_tokens", ())}
            self._texts |= self._added
            if "ByteLevel" in json.dumps(tokenizer.get("decoder")):
                self._alphabet = byte_alphabet()
        except (OSError, ValueError, LookupError, TypeError):
            self._texts = {}  # the trace then shows ids

    def _bytes_of(self, token: int, text: str) -> bytes:
        if token not in self._added:
            if self._alphabet and all(letter in self._alphabet for letter in text):
                return bytes(self._alphabet[letter] for letter in text)
            if re.fullmatch("<0x[0-9A-F]{2}>", text):
                return bytes([int(text[3:5], 16)])
            text = text.replace("▁", " ")
        return text.encode(errors="replace")

    def take(self, tokens: Iterable[int]) -> dict[int, bytes]:
        return {token: self._bytes_of(token, self._texts.pop(token)) for token in set(tokens) if token in self._texts}
