"""Holds a GGUF file's tokenizer, special tokens and chat template to those of its source, by what they do."""

import json
from collections.abc import Sequence
from typing import Any

from ..base.errors import attempt
from .pre_tokenizers import PATTERNS, pre_tokenizer_named
from .report import Report
from .vocabulary import BYTE_LEVEL, STOP_NAMES, Vocabulary, marking_blanks

# SentencePiece and its port in tokenizers treat blanks differently even after a right conversion.
WORDS = ["Hello world", "The harbour was quiet that morning, and 12450 boats lay there."]
SAMPLES = [
    *WORDS,
    "In 1969 they paid $12,450.50 for 3333333 of them (about 7%).",
    "I'm sure she'll say it's THEY'RE who've won... isn't it?",
    "def mean(xs):\n    return sum(xs) / len(xs)\n\n\n\tpass  # done\r\n",
    'camelCaseName = {"a": [1, 22]}; x += y->z; path/to/file',
    "Zoë's café, Привет, мир! 平均值是多少？ 🙂",
]
USER, REPLY = {"role": "user", "content": "Why is the sky blue?"}, {"role": "assistant", "content": "Light scatters."}
SYSTEM = {"role": "system", "content": "Be brief."}
TOOL = {"name": "now", "description": "Tells the time.", "parameters": {"type": "object", "properties": {}}}
CHATS: list[tuple[list[dict[str, str]], Any]] = [
    ([USER], None),
    ([SYSTEM, USER], None),
    ([USER, REPLY, USER], None),
    ([USER], [{"type": "function", "function": TOOL}]),
]


def quoted(text: object) -> str:
    return json.dumps(text, ensure_ascii=False)


def shared_start(a: Sequence[object], b: Sequence[object]) -> int:
    return next((at for at, pair in enumerate(zip(a, b, strict=False)) if pair[0] != pair[1]), min(len(a), len(b)))


def rendered(own: Vocabulary, messages: list[dict[str, str]], tools: Any = None, prompts: bool = True) -> str | None:
    """None if the template refuses these messages. llama.cpp drops a leading BOS that its tokenizer adds anyway."""
    from transformers.utils.chat_template_utils import render_jinja_template

    names = {f"{name}_token": own.tokens.get(getattr(own, name), "") for name in ("bos", "eos")}
    options = {"chat_template": own.template, "add_generation_prompt": prompts, **names}
    text = attempt(lambda: str(render_jinja_template([messages], tools, **options)[0][0]))
    return text and text.removeprefix(names["bos_token"] if True in own.adds_bos else "")


def compare_tokens(due: Vocabulary, own: Vocabulary, report: Report) -> bool:
    """Whether the two have the same."""
    # A converter writes the blanks of an added token as they are.
    wrong = [
        token
        for token, text in sorted(due.tokens.items())
        if token in own.tokens and own.tokens[token].replace("▁", " ") != text.replace("▁", " ")
    ]
    if wrong:
        report.differ("tokenizer", "tokenizer.ggml.tokens", due.quote(wrong[0]), own.quote(wrong[0]))
        report.blame(
            f"Token {wrong[0]} is {quoted(due.tokens[wrong[0]])} in {report.source}, but "
            f"{quoted(own.tokens[wrong[0]])} in the file."
            + (f" In all, {len(wrong)} tokens of the vocabulary differ." if len(wrong) > 1 else ""),
            fix="Convert the model again, with its own tokenizer.",
        )
        return False
    if lost := sorted(each for each in due.specials - own.specials if each in own.tokens):
        report.differ("tokenizer", "tokenizer.ggml.token_type", "special", "ordinary")
        report.blame(
            f"Token {due.quote(lost[0])} is a special token in {report.source}, but the file does not mark it as one.",
            "llama.cpp therefore splits it into pieces wherever a prompt or the chat template spells it.",
            "Give it the type CONTROL in tokenizer.ggml.token_type.",
        )
    return not lost


def compare_splitting(due: Vocabulary, own: Vocabulary, report: Report) -> None:
    if due.encoder is None or own.encoder is None:
        if (due.kind, due.pre) != (own.kind, own.pre):
            report.notes.append(
                f"genscope cannot split text as the tokenizer {own.pre or own.kind} does, to compare it."
            )
        return
    samples = WORDS
    if own.kind == BYTE_LEVEL:
        # Each token of the vocabulary is a piece that the right pre-tokenizer once left whole.
        ordinary = [[token] for token in sorted(due.tokens) if token not in due.specials | own.specials]
        texts = due.encoder.decode_batch(ordinary[:: max(len(ordinary) // 4000, 1)])
        samples = SAMPLES + [text for text in texts if text.isascii() and text.isprintable()]

    def split(encoder: Any) -> list[list[int]]:
        return [each.ids for each in encoder.encode_batch(samples, add_special_tokens=False)]

    expected, found = split(due.encoder), split(own.encoder)
    if expected == found:
        return
    a, b = next(pair for pair in zip(expected, found, strict=True) if pair[0] != pair[1])
    start, end = (shared_start(a[::way], b[::way]) for way in (1, -1))
    first, second = (
        quoted(
            [
                due.encoder.decode([token]) or due.tokens.get(token)
                for token in each[start:][: max(len(each) - start - end, 1)][:6]
            ]
        )
        for each in (a, b)
    )
    facts = f"The file's tokenizer splits text differently: it gives {second} where {report.source} gives {first}."

    for adds in (False, True) if own.kind != BYTE_LEVEL else ():
        own.encoder.normalizer = marking_blanks(adds)
        if split(own.encoder) == expected:
            report.differ("tokenizer", "tokenizer.ggml.add_space_prefix", quoted(adds), quoted(not adds))
            cause = f"The file makes llama.cpp put {'no' if adds else 'a'} blank before the text."
            report.blame(facts, cause, f"Set tokenizer.ggml.add_space_prefix to {quoted(adds)}.")
            return

    def fits(name: str) -> bool:
        own.encoder.pre_tokenizer = pre_tokenizer_named(name)
        return split(own.encoder) == expected

    families = {id(patterns): name for name, patterns in reversed(PATTERNS.items())}
    right = (
        next(filter(fits, [due.pre] if due.pre else reversed(families.values())), None)
        if own.kind == BYTE_LEVEL
        else None
    )
    if right is None:
        report.differ("tokenizer", "splitting", first, second)
        report.blame(facts, fix="Convert the model again, and check its merges and its tokenizer.ggml settings.")
        return
    report.differ("tokenizer", "tokenizer.ggml.pre", right, own.pre)
    state = f"is {quoted(own.pre)}" if own.pre else 'is not named, so llama.cpp uses "default"'
    report.blame(
        facts,
        f"The file's pre-tokenizer {state}, and {quoted(right)} splits as {report.source} does.",
        f"Convert the model again, or give llama.cpp --override-kv tokenizer.ggml.pre=str:{right}.",
    )


def compare_start(due: Vocabulary, own: Vocabulary, report: Report) -> None:
    adds = True in own.adds_bos
    if adds not in due.adds_bos:
        report.differ("tokenizer", "tokenizer.ggml.add_bos_token", quoted(not adds), quoted(adds))
        report.blame(
            f"The file makes llama.cpp put {'a' if adds else 'no'} BOS token before each prompt, but the tokenizer of "
            f"{report.source} adds {'none' if adds else due.quote(due.bos)}.",
            fix=f"Set tokenizer.ggml.add_bos_token to {quoted(not adds)}.",
        )
    elif adds and due.bos is not None and own.bos != due.bos:
        report.differ("tokenizer", "tokenizer.ggml.bos_token_id", due.quote(due.bos), own.quote(own.bos))
        report.blame(
            f"The BOS token is {due.quote(due.bos)} in {report.source}, but {own.quote(own.bos)} in the file.",
            fix=f"Set tokenizer.ggml.bos_token_id to {due.bos}.",
        )
    if own.adds_eos and not due.adds_eos:
        report.differ("tokenizer", "tokenizer.ggml.add_eos_token", "false", "true")
        report.blame(
            f"The file makes llama.cpp put an EOS token after each prompt, but {report.source} adds none.",
            fix="Set tokenizer.ggml.add_eos_token to false.",
        )


def compare_stops(due: Vocabulary, own: Vocabulary, report: Report) -> None:
    """Right files leave out stops that no reply ends in, so only those count that a turn or a text ends in."""
    turn = (due.template and rendered(due, [USER, REPLY], prompts=False)) or ""
    after = turn.partition(REPLY["content"])[2].lstrip()
    closing = {token for token in due.specials if after.startswith(due.tokens.get(token, "\0"))}
    missed = ((closing & due.stops) or {due.eos} - {None}) - own.stops
    is_stray = own.eos not in due.stops | closing and own.tokens.get(own.eos or 0) not in STOP_NAMES
    if own.eos == due.eos and not missed:
        return
    report.differ("tokenizer", "tokenizer.ggml.eos_token_id", due.quote(due.eos), own.quote(own.eos))
    if missed or (is_stray and due.stops):
        right = next(iter(missed), due.eos)
        report.blame(
            f"The file's EOS token is {own.quote(own.eos)}, but {report.source} ends at {due.quote(right)}.",
            "llama.cpp therefore generates past the end of a reply." if missed else "llama.cpp may stop too early.",
            f"Set tokenizer.ggml.eos_token_id to {right}.",
        )


def compare_templates(due: Vocabulary, own: Vocabulary, report: Report) -> None:
    if due.template == own.template:
        return
    sizes = (each.template and f"{len(each.template)} characters" for each in (due, own))
    difference = report.differ("template", "tokenizer.chat_template", *sizes)
    fix = "Convert the model again, or give llama.cpp the right one with --jinja --chat-template-file."
    if not own.template:
        report.blame(f"The file has no chat template, although {report.source} has one.", fix=fix)
    if not due.template or not own.template:
        return
    for messages, tools in CHATS:
        a, b = rendered(due, messages, tools), rendered(own, messages, tools)
        if a is not None and b is None:
            report.blame(f"The file's chat template fails on a chat that the one in {report.source} takes.", fix=fix)
            return
        if a is not None and b is not None and a != b:
            at = shared_start(a, b)
            first, second = (quoted(each[max(at - 20, 0) : at + 20]) for each in (a, b))
            report.blame(
                f"The file's chat template writes {second} where the one in {report.source} writes {first}.", fix=fix
            )
            return
    difference.effect = "writes the same prompts for the chats that were tried"


def compare_text(due: Vocabulary | None, own: Vocabulary | None, report: Report) -> None:
    if due is None or own is None:
        report.notes.append(
            f"The tokenizers were not compared, because {'the file' if due else report.source} has none."
        )
        return
    if compare_tokens(due, own, report):
        compare_splitting(due, own, report)
    compare_start(due, own, report)
    compare_stops(due, own, report)
    compare_templates(due, own, report)
