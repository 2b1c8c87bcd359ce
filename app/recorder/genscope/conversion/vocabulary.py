"""A tokenizer, its special tokens and its chat template, from a GGUF file or from a checkpoint."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors

from ..adapters.transformers.loading import load_tokenizer
from ..base.errors import attempt
from .gguf_file import GgufFile
from .pre_tokenizers import LIKE_LLAMA3, PATTERNS, pre_tokenizer_named

# llama.cpp stops at these and treats them as special, whatever the file says.
STOP_NAMES = {
    *"<|eot_id|> <|eom_id|> <|im_end|> <|end|> <|return|> <|call|> <end_of_turn> <|endoftext|> <|end_of_text|>".split(),
    *"</s> <eos> <EOT> [EOT] [EOS] <end_of_utterance> <turn|> <|tool_response> <｜end▁of▁sentence｜>".split(),
}
BYTE_LEVEL, SENTENCE_PIECE = "gpt2", "llama"


@dataclass
class Vocabulary:
    tokens: dict[int, str]
    specials: set[int]  # that are never split
    encoder: Any  # a `tokenizers.Tokenizer`, or None if genscope cannot make one that behaves like llama.cpp's
    bos: int | None
    adds_bos: set[bool]  # both, if a checkpoint's files contradict one another
    adds_eos: bool
    eos: int | None
    stops: set[int]
    template: str | None
    pre: str | None = None  # the name of a file's pre-tokenizer
    kind: str = ""  # of a file's tokenizer

    def quote(self, token: int | None) -> str:
        return "none" if token is None else f"{token} ({json.dumps(self.tokens.get(token, '?'), ensure_ascii=False)})"


def merges_by_score(tokens: list[str], scores: list[float], types: list[int]) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours whose union has the best score."""
    known = set(tokens)
    normal = (token for token in range(len(tokens)) if types[token] == TokenType.NORMAL)
    best = (tokens[token] for token in sorted(normal, key=lambda token: -scores[token]))
    pairs = ((text[:cut], text[cut:]) for text in best for cut in range(1, len(text)))
    return [pair for pair in pairs if known.issuperset(pair)]


def marking_blanks(prefix: int) -> Any:
    return normalizers.Sequence([normalizers.Prepend("▁")] * prefix + [normalizers.Replace(" ", "▁")])


def encoder_of(file: GgufFile, tokens: list[str], types: list[int], pre: str) -> Any:
    ids = {text: token for token, text in enumerate(tokens)}
    if file.of_tokenizer("model") == BYTE_LEVEL and pre in PATTERNS:
        merges = [tuple(each.split(" ", 1)) for each in file.of_tokenizer("merges", [])]
        usable = [pair for pair in merges if len(pair) == 2 and all(each in ids for each in (*pair, "".join(pair)))]
        encoder = Tokenizer(models.BPE(ids, usable, ignore_merges=pre in LIKE_LLAMA3))
        encoder.pre_tokenizer, encoder.decoder = pre_tokenizer_named(pre), decoders.ByteLevel()
        return encoder
    if file.of_tokenizer("model") != SENTENCE_PIECE:
        return None
    scores = file.of_tokenizer("scores", [0] * len(tokens))
    encoder = Tokenizer(models.BPE(ids, merges_by_score(tokens, scores, types), byte_fallback=True))
    prefix = int(file.of_tokenizer("add_space_prefix", True))
    encoder.normalizer = marking_blanks(prefix)
    joining = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", prefix)]
    encoder.decoder = decoders.Sequence(joining)
    return encoder


def vocabulary_of_file(file: GgufFile) -> Vocabulary | None:
    tokens = file.of_tokenizer("tokens", [])
    types = file.of_tokenizer("token_type", [TokenType.NORMAL] * len(tokens))
    if not tokens or len(types) < len(tokens):
        return None
    kind, pre = file.of_tokenizer("model"), file.of_tokenizer("pre")
    known = {token for token, text in enumerate(tokens) if text in STOP_NAMES}
    whole = (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
    specials = known | {token for token in range(len(tokens)) if types[token] in whole}
    usual = {SENTENCE_PIECE: (1, 2), BYTE_LEVEL: (11, 11)}.get(kind, (None, None))
    bos, eos = (file.of_tokenizer(f"{name}_token_id", each) for name, each in zip(("bos", "eos"), usual, strict=True))
    adds_bos = bool(file.of_tokenizer("add_bos_token", kind == SENTENCE_PIECE or pre in LIKE_LLAMA3))
    stops = known | {eos, file.of_tokenizer("eot_token_id"), file.of_tokenizer("eom_token_id")} - {None}
    if (encoder := encoder_of(file, tokens, types, pre or "default")) is not None:
        for token in sorted(specials):
            is_control = types[token] != TokenType.USER_DEFINED
            encoder.add_tokens([AddedToken(tokens[token], special=is_control, normalized=False)])
        if adds_bos and bos is not None and bos < len(tokens):
            encoder.post_processor = processors.TemplateProcessing(["BOS", "$A"], None, [special_named(tokens, bos)])
    adds_eos, template = bool(file.of_tokenizer("add_eos_token")), file.values.get("tokenizer.chat_template")
    return Vocabulary(
        dict(enumerate(tokens)), specials, encoder, bos, {adds_bos}, adds_eos, eos, stops, template, pre, kind
    )


def special_named(tokens: list[str], token: int) -> dict[str, Any]:
    return {"id": "BOS", "ids": [token], "tokens": [tokens[token]]}


def vocabulary_of_checkpoint(folder: Path, config: Any) -> Vocabulary | None:
    import transformers

    tokenizer = load_tokenizer(folder, False)
    if tokenizer is None and (folder / "tokenizer.json").exists():  # its class may be unknown to this release
        tokenizer = attempt(lambda: transformers.PreTrainedTokenizerFast.from_pretrained(folder, local_files_only=True))
    if tokenizer is None:
        return None

    def read(name: str) -> dict[str, Any]:
        return attempt(lambda: json.loads((folder / name).read_bytes())) or {}

    # A class of transformers may replace the stages that the file has.
    encoder = attempt(lambda: Tokenizer.from_file(str(folder / "tokenizer.json")))
    encoder = encoder or getattr(tokenizer, "backend_tokenizer", None)
    if encoder is not None:
        encoder.no_truncation()
        encoder.no_padding()
    plain, whole = (tokenizer("a", add_special_tokens=each)["input_ids"] for each in (False, True))
    adds_bos = whole[: len(plain)] != plain
    stops = read("generation_config.json").get("eos_token_id", getattr(config, "eos_token_id", None))
    template = tokenizer.chat_template
    return Vocabulary(
        {token: text for text, token in tokenizer.get_vocab().items()},
        {token for token, each in tokenizer.added_tokens_decoder.items() if each.special},
        encoder,
        whole[0] if adds_bos else tokenizer.bos_token_id,
        {adds_bos, bool(read("tokenizer_config.json").get("add_bos_token", adds_bos))},
        len(whole) > len(plain) + adds_bos,
        tokenizer.eos_token_id,
        {*(stops if isinstance(stops, list) else [stops]), tokenizer.eos_token_id} - {None},
        template.get("default") if isinstance(template, dict) else template,
    )
