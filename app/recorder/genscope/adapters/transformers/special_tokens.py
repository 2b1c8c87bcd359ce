"""The tokens that give a prompt its form: from a model's configuration, and from the tokenizer beside its weights."""

import functools
import re
import time
from typing import Any

from ...base.errors import attempt
from ...records.schema import ChatForm, Placeholder, SpecialTokens
from .tokens import Tokenizer

KINDS = ("image", "video", "audio")
SPELLED = re.compile(r"<\|?(image|video|audio)(_?(pad|placeholder|soft_token|patch|token))?\|?>", re.IGNORECASE)
QUESTION, ANSWER = "Xquestion", "Xanswer"


def token_id(configs: list[Any], *names: str) -> int | None:
    found = (attempt(functools.partial(getattr, config, name)) for config in configs for name in names)
    return next((value for value in found if type(value) is int and value >= 0), None)


@functools.lru_cache(maxsize=4)
def renderings(template: str, bos: str, eos: str) -> tuple[str, str, str]:
    """Of a question, of the same with the generation prompt, and of a question with its answer."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    compiled = environment.from_string(re.sub(r"{%-?\s*(end)?generation\s*-?%}", "", template))
    turns = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}]
    render = functools.partial(compiled.render, bos_token=bos, eos_token=eos, strftime_now=time.strftime)
    return (
        render(messages=turns[:1], add_generation_prompt=False),
        render(messages=turns[:1], add_generation_prompt=True),
        render(messages=turns, add_generation_prompt=False),
    )


def chat_form(template: str, bos: str, eos: str, added: dict[str, int]) -> ChatForm | None:
    closed, opened, answered = renderings(template, bos, eos)
    if QUESTION not in closed or ANSWER not in answered:
        return None
    after = answered.rpartition(ANSWER)[2].lstrip()
    return ChatForm(
        added.get(max((text for text in added if after.startswith(text)), key=len, default="")),
        bool(bos) and closed.lstrip().startswith(bos),
        closed.rpartition(QUESTION)[2],
        opened[len(closed) :] if opened.startswith(closed) else "",
        sorted(text for text in added if text.strip() and text in opened + answered),
    )


def add_tokenizer(tokens: SpecialTokens, tokenizer: Tokenizer) -> None:
    added = {text: token for token, text in tokenizer.vocabulary.added.items()}
    declared = {each.id for each in tokens.placeholders}
    tokens.placeholders += [
        Placeholder(match[1].lower(), token, False)
        for text, token in added.items()
        if not declared and (match := SPELLED.fullmatch(text))
    ]
    bos, eos = tokenizer.bos, tokenizer.eos
    tokens.bos, tokens.eos, tokens.pad = (
        added.get(bos, tokens.bos),
        added.get(eos),
        added.get(tokenizer.pad, tokens.pad),
    )
    tokens.adds_bos = bos in added and bos != eos and f'"{bos}"' in tokenizer.vocabulary.wrapping
    if isinstance(tokenizer.template, str):
        tokens.chat = attempt(lambda: chat_form(tokenizer.template, bos, eos, added))


def special_tokens(configs: list[Any], tokenizer: Tokenizer | None) -> SpecialTokens:
    """`configs` has the outermost first."""
    tokens = SpecialTokens(token_id(configs, "bos_token_id"), token_id(configs, "pad_token_id"))
    for kind in KINDS:
        if (token := token_id(configs, f"{kind}_token_id", f"{kind}_token_index")) is not None:
            tokens.placeholders.append(Placeholder(kind, token, True))
    if tokenizer is not None:
        add_tokenizer(tokens, tokenizer)
    return tokens
