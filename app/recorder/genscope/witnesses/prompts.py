"""Holds a prompt to the text that it was made from, the tokenizer's own file, and the messages of its chat."""

import functools
import itertools
import json
import operator
import re
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..adapters.transformers.tokens import STAGES, checkpoint_folder
from ..base.errors import attempt
from ..capture.taps.methods import Arguments, Observer, Proceed
from ..records.schema import CHAT_TEMPLATE, TOKENIZER_FILE, LostMessage, ModelInfo, PromptText, SourcePlace, Testimony
from .places import calling_places

MOST_KEPT = 128  # texts
MOST_CHARACTERS = 1 << 18
SHOWN = 80  # characters
CONTINUATION = "[\x80-\xbf" + bytes(range(0x80, 0xA0)).decode("cp1252", "ignore") + "]"
# One such pair may be honest, as a capital with an accent before a closing quote is.
GARBLED = re.compile(
    f"(?:[\xc2\xc3]{CONTINUATION}|[\xe0-\xef]{CONTINUATION}{{2}}|[\xf0-\xf4]{CONTINUATION}{{3}}|(?:[\xc4-\xdf]{CONTINUATION}){{2}})+"
)


@dataclass
class Encoding:
    text: str
    ids: list[int]
    folder: str  # that the tokenizer was loaded from
    backend: Any  # its part in the tokenizers library, if it has one
    tidy: Callable[[str], str] | None  # what it does to the spaces of decoded text
    truncates: bool
    places: list[SourcePlace]


@dataclass
class Rendering:
    messages: list[Any]
    text: str
    places: list[SourcePlace] = field(default_factory=calling_places)


def spelled(ids: list[int]) -> str:
    return f",{','.join(map(str, ids))},"


def holds(whole: list[int], part: list[int]) -> bool:
    return bool(part) and spelled(part) in spelled(whole)


@functools.lru_cache(maxsize=2)
def tokenizer_in(file: Path, changed: int) -> Any:
    stored = sys.modules["tokenizers"].Tokenizer.from_file(str(file))
    stored.no_truncation()
    stored.no_padding()
    return stored


def words_of(stored: Any, ids: list[int], others: list[int]) -> list[str]:
    """Tokenizers differ harmlessly in the spaces around a special token, so one of either list counts as a space."""
    text, added = stored.decode(ids, skip_special_tokens=False), stored.get_added_tokens_decoder()
    for token in added.keys() & {*ids, *others}:
        text = text.replace(added[token].content, " ")
    words: list[str] = text.split()
    return words


def stages_in(tokenizer: Any) -> dict[str, str]:
    """The type of each stage that shapes the ids."""

    def types_in(stage: Any) -> list[str]:
        inner = (
            next((each for each in stage.values() if isinstance(each, list)), []) if stage["type"] == "Sequence" else []
        )
        return [name for each in inner for name in types_in(each)] or [stage["type"]]

    stages = {name: getattr(tokenizer, name) for name in STAGES[:2]}
    return {
        name: " + ".join(types_in(json.loads(each.__getstate__()))) if each else "none" for name, each in stages.items()
    }


def compare_with_file(found: PromptText, encoding: Encoding, file: Path) -> None:
    stored = tokenizer_in(file, file.stat().st_mtime_ns)
    due = stored.encode(encoding.text, add_special_tokens=False).ids
    own = encoding.backend.get_added_tokens_decoder() if encoding.backend is not None else {}
    is_added = any(stored.id_to_token(token) != own[token].content for token in own.keys() & set(encoding.ids))
    is_other = encoding.backend is not None and any(
        encoding.backend.id_to_token(token) != stored.id_to_token(token) for token in set(encoding.ids) - own.keys()
    )
    if holds(encoding.ids, due) or (is_added and not is_other):
        return
    theirs, ours = words_of(stored, due, encoding.ids), words_of(stored, encoding.ids, due)
    meant, read = (" ".join(each).casefold() for each in (theirs, ours))
    if meant == read or (encoding.truncates and read in meant):
        return
    start = max(len(list(itertools.takewhile(bool, map(operator.eq, theirs, ours)))) - 2, 0)
    found.file, found.is_other_tokenizer = str(file), is_other
    found.text, found.read_back = (" ".join(each[start:])[:SHOWN] for each in (theirs, ours))
    if encoding.backend is not None:
        found.own_stages, found.stored_stages = attempt(lambda: stages_in(encoding.backend)) or {}, stages_in(stored)


def find_garbled(found: PromptText, text: str) -> None:
    for match in GARBLED.finditer(text):
        raw = b"".join(each.encode("latin-1" if each <= "\xff" else "cp1252") for each in match[0])
        if (repaired := attempt(raw.decode)) is not None:
            found.garbled, found.repaired = match[0][:SHOWN], repaired[:SHOWN]
            return


def lost_messages(rendering: Rendering) -> Iterator[LostMessage]:
    """A template may well drop the assistant's reasoning, trim a text, or quote it."""
    written = re.findall(r"\w+", rendering.text)
    for message in rendering.messages:
        content = message.get("content") if message.get("role") in ("user", "system") else None
        parts = content if isinstance(content, list) else [content]
        for text in [each.get("text") if isinstance(each, Mapping) else each for each in parts]:
            words = (
                set(re.findall(r"[^\W_]+", re.sub(r"<[^>]*>|/\w*think", " ", text))) if isinstance(text, str) else set()
            )
            has_parts = isinstance(content, list)
            is_quoted = has_parts and repr(content) in rendering.text
            is_there = (
                str(text) in rendering.text or 2 * len(words.intersection(written)) > len(words) if words else True
            )
            if is_quoted or not is_there:
                yield LostMessage(message["role"], str(text or "")[:SHOWN], has_parts, is_quoted)


class Prompts:
    """Keeps the program's latest calls of its tokenizers, until a step shows which of them made its prompt."""

    def __init__(self) -> None:
        self._encodings = deque[Encoding](maxlen=MOST_KEPT)
        self._renderings = deque[Rendering](maxlen=MOST_KEPT)

    def class_taps(self) -> list[tuple[str, str, str, Observer]]:
        tokenizer = "transformers.tokenization_utils_base", "PreTrainedTokenizerBase"
        return [
            (*tokenizer, "__call__", self._around_tokenizer),
            (*tokenizer, "encode", self._around_tokenizer),
            (*tokenizer, "apply_chat_template", self._around_template),
            ("transformers.processing_utils", "ProcessorMixin", "apply_chat_template", self._around_template),
        ]

    def _around_tokenizer(self, tokenizer: Any, arguments: Arguments, proceed: Proceed) -> Any:
        result = proceed()
        attempt(lambda: self._note_encodings(tokenizer, arguments, result))
        return result

    def _note_encodings(self, tokenizer: Any, arguments: Arguments, result: Any) -> None:
        given = arguments.get("text")
        texts = [given] if isinstance(given, str) else given
        is_plain = not arguments.get("text_pair") and not arguments.get("is_split_into_words")
        if not is_plain or not texts or len(texts) > MOST_KEPT or sum(map(len, texts)) > MOST_CHARACTERS:
            return
        ids = result["input_ids"] if isinstance(result, Mapping) else result
        rows = ids.tolist() if hasattr(ids, "tolist") else list(ids)
        facts = (
            tokenizer.name_or_path,
            vars(tokenizer).get("_tokenizer"),
            getattr(tokenizer, "clean_up_tokenization", None) if tokenizer.clean_up_tokenization_spaces else None,
            bool(arguments.get("truncation")),
            calling_places(),
        )
        for text, row in zip(texts, rows if isinstance(rows[0], list) else [rows], strict=True):
            if isinstance(text, str):
                self._encodings.appendleft(Encoding(text, list(row), *facts))

    def _around_template(self, tokenizer: Any, arguments: Arguments, proceed: Proceed) -> Any:
        result = proceed()
        attempt(lambda: self._note_renderings(arguments["conversation"], result))
        return result

    def _note_renderings(self, given: Any, result: Any) -> None:
        chats = [given] if isinstance(given[0], Mapping) else given
        texts = [result] if isinstance(result, str) else result
        if not (isinstance(texts, list) and isinstance(texts[0], str)):  # it has been tokenised, just now
            texts = [each.text for each in list(self._encodings)[: len(chats)]][::-1]
        for chat, text in zip(chats, texts, strict=True):
            self._renderings.appendleft(Rendering([dict(each) for each in chat], text))

    def encoding_of(self, prompt: list[int]) -> Encoding | None:
        """The longest that the prompt holds, or that begins with the prompt."""
        fitting = [
            each for each in list(self._encodings) if holds(prompt, each.ids) or each.ids[: len(prompt)] == prompt
        ]
        return max(fitting, key=lambda each: len(each.ids), default=None)

    def hear(self, encoding: Encoding, info: ModelInfo, step: int, row: int) -> Iterator[Testimony]:
        found = PromptText(encoding.places)
        find_garbled(found, encoding.text)
        folders = [Path(info.path).expanduser() if info.path else None, checkpoint_folder(encoding.folder)]
        file = next((each / "tokenizer.json" for each in folders if each and (each / "tokenizer.json").is_file()), None)
        if file is not None and "tokenizers" in sys.modules:
            compare_with_file(found, encoding, file)
        if file is not None or found.garbled:
            yield Testimony(step, TOKENIZER_FILE, row, prompt=found if found.garbled or found.file else None)
        if (
            chat := next((each for each in list(self._renderings) if each.text and each.text in encoding.text), None)
        ) is None:
            return
        found = PromptText(chat.places, lost=list(lost_messages(chat))[:3])
        if encoding.truncates and encoding.backend is not None:
            kept = "".join(encoding.backend.decode(encoding.ids, skip_special_tokens=False).split())
            found.cut_off = "" if "".join(encoding.text.split())[-16:] in kept else encoding.text[-SHOWN // 2 :]
            found.places = encoding.places if found.cut_off else found.places
        yield Testimony(step, CHAT_TEMPLATE, row, prompt=found if found.lost or found.cut_off else None)
