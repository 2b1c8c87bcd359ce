"""A prompt is held to its text and its messages, and a printed reply to its tokens."""

import pytest
import torch
import transformers as tf
from tokenizers import decoders, pre_tokenizers
from witnessed import TEMPLATE, TEXT, assert_clean, first_of, loop, new_tokenizer, publish

CHAT = [dict(role="system", content="Speak of rivers only."), dict(role="user", content="Where is the bridge?")]
NO_SYSTEM = TEMPLATE.replace("m in messages", "m in messages if m.role != 'system'")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return publish(tmp_path_factory.mktemp("model"))


@pytest.fixture
def ask(watch, folder):
    """Answers the prompt that `encode` makes with the checkpoint's tokenizer."""

    def ask(encode):
        def program():
            model = tf.AutoModelForCausalLM.from_pretrained(folder)
            model.generate(**encode(tf.AutoTokenizer.from_pretrained(folder)), max_new_tokens=2)

        return watch(program, None)

    return ask


def chat(messages=CHAT, **options):
    return lambda tokenizer: tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=True, return_tensors="pt", **options
    )


def test_a_right_chat_is_clean(ask):
    assert_clean(ask(chat()), "tokenizer file", "chat template")


def test_a_raw_completion_is_only_noted(ask):
    verdict = ask(lambda tokenizer: tokenizer("Où est l\u2019été? 桥在哪里", return_tensors="pt"))
    assert_clean(verdict, "tokenizer file")
    assert any("chat template" in note for note in verdict["notes"])


@pytest.mark.parametrize(
    ("encode", "severity", "words"),
    [
        (chat(chat_template=NO_SYSTEM), "warning", ["system message", "Speak of rivers"]),
        (chat([dict(role="user", content=[dict(type="text", text=TEXT)])]), "error", ["Python list"]),
        (chat(truncation=True, max_length=20), "warning", ["truncates"]),
        (lambda _: new_tokenizer("a b ab ba")(TEXT, return_tensors="pt"), "error", ["another vocabulary"]),
        (lambda own: own("café".encode().decode("latin-1"), return_tensors="pt"), "warning", ["Latin-1", "é"]),
    ],
    ids=["dropped", "parts", "truncated", "other tokenizer", "garbled"],
)
def test_a_prompt_that_is_not_its_text(ask, encode, severity, words):
    first_of(ask(encode), "prompt-text", severity, *words)


def test_a_tokenizer_that_is_not_built_as_its_file_says(ask):
    def encode(tokenizer):
        tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
        return tokenizer(TEXT, return_tensors="pt")

    first_of(ask(encode), "prompt-text", "error", "theriver", "Whitespace", "ByteLevel")


@pytest.fixture
def reply(watch, folder):
    """The loop is made to generate `text`, and prints what `show` makes of it."""

    def reply(text, show, prompt=TEXT, decoder=None):
        def program():
            model, tokenizer = tf.AutoModelForCausalLM.from_pretrained(folder), tf.AutoTokenizer.from_pretrained(folder)
            tokenizer.backend_tokenizer.decoder = decoder or decoders.ByteLevel()
            tokens = tokenizer.backend_tokenizer.encode(text).ids
            forced, ids = iter([*tokens, 0]), tokenizer(prompt, return_tensors="pt").input_ids
            loop(model, lambda _: torch.tensor([[next(forced)]]), len(tokens) + 1, ids)
            print(show(tokenizer, ids[0].tolist(), tokens))

        return watch(program, None)

    return reply


def test_a_reply_that_is_decoded_whole_is_clean(reply):
    assert_clean(reply(" café crème brûlée", lambda tokenizer, _, tokens: tokenizer.decode(tokens)), "printed text")


def test_a_reply_that_the_program_rewrites_is_no_fault(reply):
    assert_clean(reply(" the river runs", lambda tokenizer, _, tokens: tokenizer.decode(tokens).upper()))


@pytest.mark.parametrize(
    ("text", "show", "words"),
    [
        (" café crème brûlée", lambda own, _, tokens: "".join(own.decode([each]) for each in tokens), "incomplete"),
        (" the gardens run", lambda own, _, tokens: " ".join(own.decode([each]) for each in tokens), "splits words"),
        (" the river runs", lambda own, _, tokens: "".join(own.convert_ids_to_tokens(tokens)), "markers"),
    ],
    ids=["bytes", "spaces", "markers"],
)
def test_a_reply_that_is_decoded_token_by_token(reply, text, show, words):
    first_of(reply(text, show), "reply-text", "warning", words)


def test_a_reply_that_is_cut_by_the_prompts_characters(reply):
    prompt = "<|turn|>the river<|end|>"

    def show(tokenizer, ids, tokens):
        return tokenizer.decode(ids + tokens, skip_special_tokens=True)[len(prompt) :]

    first_of(reply(f" {TEXT}", show, prompt), "reply-text", "warning", "cut off")


def test_nothing_else_that_is_printed_reaches_the_trace(reply, path):
    verdict = reply(" the river runs", lambda own, _, tokens: "pin 90210 " + "".join(own.convert_ids_to_tokens(tokens)))
    assert verdict["findings"]
    assert b"90210" not in path.read_bytes()


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_stream_that_is_tidied_after_it_is_printed(watch, folder, is_streamed):
    def program():
        model = tf.AutoModelForCausalLM.from_pretrained(folder)
        tokenizer = tf.AutoTokenizer.from_pretrained(folder, clean_up_tokenization_spaces=True)
        tokens = tokenizer.encode(" the river , the garden")
        forced, ids = iter([*tokens, 0]), tokenizer(TEXT, return_tensors="pt").input_ids
        loop(model, lambda _: torch.tensor([[next(forced)]]), len(tokens) + 1, ids)
        before = ""
        for count in range(1 if is_streamed else len(tokens), len(tokens) + 1):
            now = tokenizer.clean_up_tokenization(tokenizer.backend_tokenizer.decode(tokens[:count]))
            print(now[len(before) :], end="")
            before = now

    verdict = watch(program, None)
    first_of(verdict, "reply-text", "warning", "takes back") if is_streamed else assert_clean(verdict, "printed text")
