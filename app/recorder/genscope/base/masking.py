"""Masks keys, passwords and the home folder before they reach a trace. secrets.txt says what a secret looks like."""

import functools
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from .shell import HOME_IN_WORD, join_command

MASK = "***"
SHORTEST_KNOWN = 6  # a shorter one could as well be an ordinary word
JSON_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"(:?)')

_known: set[str] = set()  # these are masked wherever they recur, whatever stands around them


@functools.cache
def patterns() -> list[re.Pattern[str]]:
    found, parts = [], dict[str, str]()
    for line in Path(__file__).with_name("secrets.txt").read_text(encoding="utf-8").splitlines():
        name, sign, rest = functools.reduce(lambda text, part: text.replace(*part), parts.items(), line).partition(
            " := "
        )
        if line.startswith("#") or not line:
            continue
        if sign:
            parts[name] = rest
        else:
            found.append(re.compile(name, re.IGNORECASE | re.ASCII))
    return found


def _masked_match(match: re.Match[str]) -> str:
    begin, end = match.span("secret")
    return (
        match.string[match.start() : begin]
        + MASK
        + "\n" * match["secret"].count("\n")
        + match.string[end : match.end()]
    )


def by_patterns(text: str) -> str:
    return functools.reduce(lambda rest, pattern: pattern.sub(_masked_match, rest), patterns(), text)


@functools.lru_cache(maxsize=1024)
def is_secret(name: str, value: str) -> bool:
    """Whether the name of a flag or a variable says that its value is one."""
    plain = re.sub('["\n]', "_", value)
    return by_patterns(f'{name}="{plain}"').endswith(f'="{MASK}"')


def flag_secrets(words: list[str]) -> Iterator[tuple[int, str]]:
    """Each with the index of the word that ends in it."""
    flag = ""  # that the next word is a value of
    for index, word in enumerate(words):
        name, _, value = word.partition("=") if word.startswith("-") else (flag, "", word)
        flag = word if word.startswith("-") and "=" not in word else name if name.endswith("keys") else ""
        if name.startswith("-") and value and is_secret(name, value):
            yield index, value


@functools.lru_cache(maxsize=16)
def secrets_in(text: str) -> list[str]:
    return [match["secret"] for pattern in patterns() for match in pattern.finditer(text)]


def learn(words: Iterable[str] = (), script: str = "") -> None:
    """The secrets of a command, of a script, and of the environment as it now is."""
    words = list(map(str, words))
    found = [value for _, value in flag_secrets(words)] + secrets_in("\n".join(words)) + secrets_in(script)
    found += [value for name, value in os.environ.copy().items() if value[:1] != "/" and is_secret(name, value)]
    if fresh := {each for each in found if len(each) >= SHORTEST_KNOWN} - _known:
        _known.update(fresh)
        masked.cache_clear()
        _masked_literal.cache_clear()


@functools.cache
def home_pattern(home: str) -> re.Pattern[str] | None:
    paths = sorted({home.rstrip("/"), os.path.realpath(home)} - {"", "/"}) if home.startswith("/") else []
    return (
        re.compile(rf"(?:(?<![\w-])|(?<=-[A-Za-z]))(?:{'|'.join(map(re.escape, paths))})(?!\.?[\w-])")
        if paths
        else None
    )


def _masked(text: str, home_mark: str) -> str:
    text = by_patterns(text)
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, MASK)
    home = home_pattern(os.path.expanduser("~"))
    return home.sub(home_mark, text) if home else text


@functools.lru_cache(maxsize=4096)
def masked(text: str) -> str:
    return _masked(text, "~")


@functools.lru_cache(maxsize=4096)
def _masked_literal(literal: str) -> str:
    text = json.loads(literal)
    return literal if masked(text) == text else json.dumps(masked(text), ensure_ascii=False)


def masked_json(record: str) -> str:
    """Every string of it, but for the names of its fields."""
    return JSON_STRING.sub(lambda match: match[0] if match[1] else _masked_literal(match[0]), record)


def masked_command(words: list[str]) -> str:
    """It still runs, for whoever puts the secrets back."""
    words = list(map(str, words))
    for index, value in list(flag_secrets(words)):
        words[index] = words[index].removesuffix(value) + MASK
    return join_command(_masked(word, HOME_IN_WORD) for word in words)
