"""`run --chat`, against transformers' `apply_chat_template`."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer

from genscope.base.errors import InputError
from genscope.control import chat

EMBEDDING = -1
END = 2
TEMPLATE = """{{ bos_token }}{% for turn in messages %}
{% if turn.role == 'system' and not loop.first %}{{ raise_exception('a system turn comes first') }}{% endif %}
<turn>{{ turn.role }}
{{ turn.content | trim }}</s>
{% endfor %}
{% if add_generation_prompt %}<turn>assistant
{% endif %}"""


@pytest.fixture
def folder(checkpoints, tmp_path):
    """Its tokenizer puts a space before a text, and merges across words, so tokenizing in parts gives other ids."""
    made = shutil.copytree(checkpoints / "llama", tmp_path / "model")
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Metaspace(prepend_scheme="first", split=False)
    text = ["user\nthe sea is wide", "assistant\nthe sky is blue", "system\nbe brief and kind.", "what is this? why?"]
    specials = ["<pad>", "<s>", "</s>", "<turn>", "<rows>"]
    tokenizer.train_from_iterator(text, trainers.BpeTrainer(vocab_size=80, special_tokens=specials))
    tokenizer.save(str(made / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "chat_template": TEMPLATE}
    (made / "tokenizer_config.json").write_text(json.dumps(settings))
    return made


def due(folder, *turns, **options):
    """The turns are pairs of a role and a text, in which <rows> stands for two embedding rows."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    messages = [{"role": role, "content": text} for role, text in turns]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, **options)["input_ids"]
    rows = tokenizer.convert_tokens_to_ids("<rows>")
    return [each for token in ids for each in ([EMBEDDING] * 2 if token == rows else [token])]


def choosing(ids):
    return [word for step, token in enumerate(ids) for word in ("--edit", f"{step}:choose token={token}")]


def test_turns_and_the_embeddings_in_them(cli, folder, tmp_path):
    np.save(tmp_path / "rows.npy", np.full((2, 32), 0.5, np.float32))
    block, system = ("--embeds", tmp_path / "rows.npy"), ("system", "be brief.")
    rows = {
        " what is\nthis? ": ("--chat", " what i", "--chat", "s\nthis? "),
        "<rows>why?": (*block, "--chat", "why?"),
        "is <rows> the sea<rows>": ("--chat", "is ", *block, "--chat", " the sea", *block),
        "": ("--chat", ""),
    }
    inputs = [word for row in rows.values() for word in (*row, "--next-row")][:-1]
    cli("run", folder, *inputs, "--system", system[1], "--max-new-tokens", 1, "--trace", tmp_path / "a.gstrace")
    fed = [request["prompts"][0]["ids"] for request in cli("show", tmp_path / "a.gstrace")["requests"]]
    assert fed == [due(folder, system, ("user", text)) for text in rows]


def test_a_further_turn_follows_the_reply(cli, folder, tmp_path):
    turns = [("user", "why?"), ("assistant", "wide is the sea"), ("user", "what is this?")]
    opening, whole = due(folder, turns[0]), due(folder, *turns)
    reply = whole[len(opening) : whole.index(END, len(opening)) + 1]
    assert whole[: len(opening)] == opening
    first = cli("run", folder, "--chat", "why?", *choosing(reply), "--trace", tmp_path / "a.gstrace")
    assert first["rows"][0]["ids"] == reply
    more = ("--chat", turns[2][1], "--max-new-tokens", 1, "--trace", tmp_path / "b.gstrace")
    assert cli("run", "--from", tmp_path / "a.gstrace", *more)["findings"] == []
    assert cli("show", tmp_path / "b.gstrace")["requests"][-1]["prompts"][0]["ids"] == whole


@pytest.mark.parametrize("closing", [[], [END]])
def test_a_reply_stays_as_it_was_generated(folder, closing):
    """Letter by letter, as the tokenizer would not have spelled it. The turn is closed once, by whoever comes first."""
    template, turns = chat.Template(folder, trusts_code=True), [("user", "why?"), ("assistant", "sky"), ("user", "is")]
    opening, whole = due(folder, turns[0]), due(folder, *turns)
    letters = AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids(list("the▁sky"))
    earlier = [chat.Part("user", "why?", opening), chat.Part("", None, letters + closing)]
    ids, rewrites = chat.go_on(earlier, [chat.Part("user", "is")], template)
    assert (closing + ids, rewrites) == (whole[whole.index(END, len(opening)) :], False)


def test_a_template_that_rewrites_earlier_turns_is_noticed(folder):
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("| trim", "| replace('sky', '')"))
    template = chat.Template(folder, trusts_code=True)
    earlier = [chat.Part("user", "why?", due(folder, ("user", "why?"))), chat.Part("", None, template.encode("sky"))]
    assert chat.go_on(earlier, [chat.Part("user", "is")], template)[1]


def test_a_processors_template_that_takes_only_lists(folder):
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    source = "{% for turn in messages %}<turn>{% for item in turn.content %}{{ item.text }}{% endfor %}{% endfor %}"
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": source}))
    ids = chat.Template(folder, trusts_code=True).ids_of([chat.Part("user", "the sea")])
    assert ids == due(folder, ("user", [{"type": "text", "text": "the sea"}]), chat_template=source)


def test_what_a_template_refuses_is_passed_on(folder):
    with pytest.raises(InputError, match="a system turn comes first"):
        chat.Template(folder, trusts_code=True).ids_of([chat.Part("user", "is"), chat.Part("system", "is")])


def test_refusals(cli, build, folder, tmp_path):
    assert "no chat template" in cli("run", "--chat", "why?", status=2)
    assert "--chat" in cli("run", folder, "--system", "be brief.", "--prompt", "why?", status=2)
    # Installed, with only a bare Python to be found.
    shutil.copytree(build / "share", tmp_path / "share", symlinks=True)
    (tmp_path / "bin").mkdir()
    for name in ("genscope-cli", "genscope-engine"):
        shutil.copy(build / "bin" / name, tmp_path / "bin")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    command = [tmp_path / "bin" / "genscope-cli", "run", folder, "--chat", "why?"]
    environment = {"PATH": str(tmp_path / "bare" / "bin"), "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", "")}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False, timeout=600)
    assert done.returncode == 2
    assert "pip install transformers jinja2" in done.stderr
