"""Turns chat turns into ids, by the `apply_chat_template` of a model's own tokenizer."""

import functools
import itertools
import json
import os
import signal
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..base.errors import InputError, attempt, describe_error
from .channel import Channel, Message

MOST_SECONDS = 20  # for a template, which is a program, to run
# A special token that holds a block's place in a turn, as an image's placeholder does. No text can hold it by chance.
MARKER = f"<|{uuid.uuid4().hex}|>"


@dataclass
class Part:
    """Of a turn. One without text is a block of embeddings or ids, which the template does not get to see."""

    role: str  # empty for a part of the model's reply
    text: str | None = None
    ids: list[int] | None = None  # None for embeddings


@dataclass
class Piece:
    """Of what is to be fed: one of the parts, or else only what the template wrote."""

    part: int | None
    ids: list[int]
    text: str = ""


@contextmanager
def running_template(folder: Path) -> Iterator[None]:
    """Turns its failure, or its running without end, into a refusal."""

    def give_up(*_: object) -> None:
        raise TimeoutError(f"it did not finish within {MOST_SECONDS} seconds")

    handler = signal.signal(signal.SIGALRM, give_up)
    signal.alarm(MOST_SECONDS)
    try:
        yield
    except Exception as error:
        raise InputError(folder, f"its chat template fails: {describe_error(error)}") from error
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, handler)


def load_tokenizer(folder: Path, trusts_code: bool) -> Any:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not trusts_code:
        # transformers then takes torch for absent, which saves most of its time to start.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    from transformers import AddedToken, AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=trusts_code)
    except Exception as error:
        raise InputError(folder, f"transformers cannot load its tokenizer: {describe_error(error)}") from error
    # Without its files, transformers makes a tokenizer that knows only the special tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise InputError(folder, "its tokenizer has no vocabulary; tokenizer.json is probably missing")
    tokenizer.add_tokens([AddedToken(MARKER, normalized=False, special=True)])
    return tokenizer


def processors_template(folder: Path) -> str:
    """A multimodal model may keep its template where only its processor looks."""
    file = folder / "chat_template.json"
    if not file.is_file():
        raise InputError(folder, "it has no chat template")
    template = attempt(lambda: json.loads(file.read_bytes())["chat_template"])
    if not isinstance(template, str):
        raise InputError(file, 'expected a JSON object with a string under "chat_template"')
    return template


class Template:
    def __init__(self, folder: Path, trusts_code: bool) -> None:
        self._folder = folder
        self._tokenizer = load_tokenizer(folder, trusts_code)
        self._source = None if self._tokenizer.chat_template else processors_template(folder)
        self.marker: int = self._tokenizer.convert_tokens_to_ids(MARKER)
        added = self._tokenizer.added_tokens_decoder
        self.specials = {token for token in added if added[token].special} | set(self._tokenizer.all_special_ids)
        # Some multimodal templates take only a list of typed items, and pass over a plain text in silence.
        with running_template(folder):
            self._takes_lists = not self._shows_content(False) and self._shows_content(True)

    def _shows_content(self, as_lists: bool) -> bool:
        return MARKER in (attempt(lambda: self._text_of([Part("user")], as_lists)) or "")

    def _text_of(self, parts: list[Part], as_lists: bool) -> str:
        messages = []
        for role, turn in itertools.groupby(parts, lambda part: part.role):
            text = "".join(MARKER if part.text is None else part.text for part in turn)
            content = [{"type": "text", "text": text}] if as_lists else text
            messages.append({"role": role or "assistant", "content": content})
        options = {"chat_template": self._source, "add_generation_prompt": True, "tokenize": False}
        return str(self._tokenizer.apply_chat_template(messages, **options))

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=False)["input_ids"])

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def ids_of(self, parts: list[Part]) -> list[int]:
        """With the generation prompt, and the marker in the place of each block."""
        with running_template(self._folder):
            text = self._text_of(parts, self._takes_lists)
        return self.encode(text)

    def stretches_of(self, ids: list[int], blocks: int) -> list[list[int]]:
        """The ids before, between and after that many blocks."""
        places = [index for index, token in enumerate(ids) if token == self.marker]
        if len(places) != blocks:
            raise InputError(self._folder, "its chat template leaves out or repeats a turn that holds embeddings")
        return [ids[before + 1 : after] for before, after in itertools.pairwise([-1, *places, len(ids)])]


template_in = functools.lru_cache(maxsize=1)(Template)


def count_blocks(parts: list[Part]) -> int:
    return sum(part.text is None for part in parts)


def closing_of(reply: list[int], template: Template) -> list[int]:
    """The special tokens with which the model has closed its turn, and any white space after them."""
    start = len(reply)
    for index in reversed(range(len(reply))):
        if reply[index] in template.specials:
            start = index
        elif template.decode([reply[index]]).strip():
            break
    return reply[start:]


def as_said(part: Part, template: Template) -> Part:
    """An earlier part, as a caller of `apply_chat_template` would give it."""
    if part.role or part.text is not None or part.ids is None:
        return part
    return Part("", template.decode(part.ids[: len(part.ids) - len(closing_of(part.ids, template))]))


def as_fed(part: Part, template: Template) -> list[int]:
    if part.ids is None or (part.role and part.text is None):
        return [template.marker]
    return part.ids or template.encode(part.text or "")


def without_closing(ids: list[int], closing: list[int], template: Template) -> list[int]:
    """`ids` follow a reply. They begin by closing it, which the model may have done already."""
    start = next((index for index, token in enumerate(ids) if token in template.specials), 0)
    if not closing or ids[start : start + 1] != closing[:1] or template.decode(ids[:start]).strip():
        return ids
    shared = max(count for count in range(len(closing) + 1) if ids[start : start + count] == closing[:count])
    return ids[start + shared :]


def go_on(earlier: list[Part], parts: list[Part], template: Template) -> tuple[list[int], bool]:
    """The ids that follow those of `earlier`, and whether the template would now write the earlier text otherwise."""
    fed = [token for part in earlier for token in as_fed(part, template)]
    said = [as_said(part, template) for part in earlier if part.role != "template"]
    whole = template.ids_of(said + parts)
    if whole[: len(fed)] == fed:
        return whole[len(fed) :], False
    # What was fed cannot be taken back, so all that is wanted is what comes after the reply.
    while not said[-1].role:
        said.pop()
    ids = template.ids_of([*(Part(part.role, part.text or "") for part in said), Part(""), *parts])
    reply_end = len(template.stretches_of(ids, 1 + count_blocks(parts))[0]) + 1
    words, words_fed = ("".join(template.decode(each).split()) for each in (whole, fed))
    closing = closing_of(as_fed(earlier[-1], template), template)
    return without_closing(ids[reply_end:], closing, template), not words.startswith(words_fed)


def share_out(ids: list[int], texts: dict[int, str], template: Template) -> Iterator[Piece]:
    """Gives each text the ids up to about the end of its words, and the last text all that are left."""
    written = template.decode(ids)
    if ids and not texts:
        yield Piece(None, ids, written)
    start = letters = 0
    for rank, (part, text) in enumerate(texts.items()):
        later = len(texts) - 1 - rank
        if (found := written.find(text.strip(), letters)) >= 0:
            letters = found + len(text.strip())
        end = min(max(len(template.encode(written[:letters])), start + 1), len(ids) - later) if later else len(ids)
        if end > start:
            yield Piece(part, ids[start:end])
            start = end


def pieces_of(ids: list[int], parts: list[Part], template: Template) -> Iterator[Piece]:
    stretches = iter(template.stretches_of(ids, count_blocks(parts)))
    texts: dict[int, str] = {}
    for index, part in enumerate(parts):
        if part.text is not None:
            texts[index] = part.text
            continue
        yield from share_out(next(stretches), texts, template)
        yield Piece(index, [])
        texts = {}
    yield from share_out(next(stretches), texts, template)


def render(question: Message, answer: Message) -> None:
    template = template_in(Path(question.path("folder")), question["trusts_code"])
    earlier, parts = ([Part(**part) for part in question[name]] for name in ("earlier", "parts"))
    ids, rewrites = go_on(earlier, parts, template) if earlier else (template.ids_of(parts), False)
    if not ids:
        raise InputError(question.path("folder"), "its chat template writes nothing for these turns")
    answer.fields.update(pieces=[asdict(piece) for piece in pieces_of(ids, parts, template)], rewrites=rewrites)


def serve(channel: Channel) -> None:
    channel.answer_all({"render": render})
