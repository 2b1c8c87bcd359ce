"""How llama.cpp splits text before it merges, for each name that `tokenizer.ggml.pre` may have."""

from typing import Any

from tokenizers import Regex, pre_tokenizers

ENDINGS = "'(?:[stmd]|re|ve|ll)"
SPACES = r"\s+(?!\S)"
GPT2 = rf"{ENDINGS}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|{SPACES}"
LEAD = r"[^\r\n\p{L}\p{N}]?"
UPPER, LOWER = r"[\p{L}&&[^a-z]]", r"[\p{L}&&[^A-Z]]"
CASED = rf"{LEAD}(?:{UPPER}*{LOWER}+|{UPPER}+{LOWER}*)"
MARKS = r"[\p{P}$+<=>^~|]+"


def after_words(digits: int, letters: str = r"\p{L}", breaks: str = r"\r\n") -> str:
    return rf"\p{{N}}{{1,{digits}}}| ?[^\s{letters}\p{{N}}]+[{breaks}]*|\s*[\r\n]+|{SPACES}|\s+"


def like_gpt4(digits: int, letters: str = r"\p{L}") -> str:
    return rf"(?i:{ENDINGS})|{LEAD}[{letters}]+|{after_words(digits, letters)}"


# These put a BOS first unless the file says otherwise, and take a piece that is in the vocabulary without merging.
LIKE_LLAMA3 = "llama-bpe llama3 llama-v3 falcon3 falcon-h1 pixtral midm-2.0 lfm2 tekken".split()
FAMILIES = {  # the patterns, each of which splits the pieces that those before it left
    "default": [MARKS, GPT2, r"\p{N}+", "[0-9]{3}"],
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling exaone4 gigachat mellum": [GPT2],
    "smollm starcoder refact command-r codeshell exaone minerva-7b": [r"\p{N}", GPT2],
    " ".join(LIKE_LLAMA3[:-1]) + " dbrx smaug-bpe glm4 chatglm-bpe": [like_gpt4(3)],
    "qwen2 deepseek-r1-qwen stablelm2 hunyuan megrez solar-open grok-2": [like_gpt4(1)],
    "qwen35": [like_gpt4(1, r"\p{L}\p{M}")],
    "tekken": [f"{CASED}|" + after_words(1, breaks=r"\r\n/")],
    "gpt-4o llama4 minimax-m2": [f"{CASED}(?i:{ENDINGS})?|" + after_words(3, breaks=r"\r\n/")],
    "falcon": [MARKS.replace("|", "|`"), GPT2, "[0-9]{3}"],
}
PATTERNS = {name: patterns for names, patterns in FAMILIES.items() for name in names.split()}


def pre_tokenizer_named(name: str) -> Any:
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in PATTERNS[name]]
    return pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])
