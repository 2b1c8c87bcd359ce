"""Commands for a POSIX shell, in the forms that core/base/shell.h reads."""

import os
import re
import shlex
from collections.abc import Iterable

from .errors import UNPRINTABLE

HOME_IN_WORD = "\0"  # no real argument holds it


def shell_word(text: str) -> str:
    """Quoted so that a shell reads back exactly its bytes, and so that it is safe to print."""

    def quoted(index: int, part: str) -> str:
        if index % 2 == 0:
            return part and shlex.quote(part)
        escapes = "".join(f"\\{byte:03o}" for byte in os.fsencode(part))
        return '"$HOME"' if part == HOME_IN_WORD else f"\"$(printf '{escapes}')\""

    parts = re.split(f"({UNPRINTABLE.pattern})", text)
    return "".join(quoted(*each) for each in enumerate(parts)) or "''"


def join_command(words: Iterable[str]) -> str:
    return " ".join(map(shell_word, words))
