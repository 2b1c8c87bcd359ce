"""Checkpoints as they arrive give transformers' logits, and broken ones are named for what they are."""

import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

PICKLED = ("pickled", "before-1.6", "slices", "strided", "negated", "no checksums", "deflated", "sharded")
EDITED = tuple(f"édité en {encoding}" for encoding in ("utf-8-sig", "utf-16", "utf-16-be"))
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 548118077\n"
SHARD = "pytorch_model-00002-of-00002.bin"


@pytest.fixture
def forms(checkpoints):
    return checkpoints.parent / "checkpoint_forms"


@pytest.fixture
def assert_is_gpt2(cli, checkpoints, tmp_path):
    def check(model):
        answers = load_file(checkpoints / "gpt2.answers")
        ids = ",".join(str(int(token)) for token in answers["ids"][0, :9])
        cli("run", model, "--ids", ids, "--max-new-tokens", 1, "--logits", tmp_path / "logits.npy")
        np.testing.assert_allclose(np.load(tmp_path / "logits.npy"), answers["logits"][:1, 8:9], atol=1e-3)

    return check


@pytest.mark.parametrize("form", PICKLED + EDITED)
def test_every_form_gives_the_same_logits(assert_is_gpt2, forms, form):
    assert_is_gpt2(forms / form)


def test_a_config_in_a_code_page_is_refused_as_transformers_refuses_it(cli, forms):
    message = cli("inspect", forms / "édité en cp1252", status=2)
    assert "config.json: not valid JSON" in message
    assert "ill-formed UTF-8" in message


def test_the_hugging_face_cache(assert_is_gpt2, cli, forms, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "my hub"))
    repository = tmp_path / "my hub" / "models--owner--tiny"
    for folder in ("blobs", "refs", "snapshots/abc", "snapshots/newer"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text("abc")
    for number, file in enumerate(sorted((forms / "sharded").iterdir())):
        shutil.copy(file, repository / f"blobs/{number}")
        (repository / "snapshots/abc" / file.name).symlink_to(f"../../blobs/{number}")
    for model in ("owner/tiny", repository, repository / "snapshots/abc" / SHARD):
        assert_is_gpt2(model)
    (repository / "snapshots/abc" / SHARD).resolve().unlink()
    assert f"{SHARD}: it is a link to a missing file" in cli("inspect", "owner/tiny", status=2)


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("HF_HOME", "~/my cache/huggingface"),
        ("HF_HUB_CACHE", "$HOME/my ${WORD}/huggingface/hub"),
        ("HUGGINGFACE_HUB_CACHE", "~/my $WORD/huggingface/hub"),
        ("XDG_CACHE_HOME", "~/my cache"),
    ],
)
def test_the_cache_is_where_huggingface_hub_has_it(cli, forms, tmp_path, monkeypatch, variable, value):
    for name in ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    for name, text in {"HOME": str(tmp_path), "WORD": "cache", variable: value}.items():
        monkeypatch.setenv(name, text)
    hub = Path(runpy.run_module("huggingface_hub.constants")["HF_HUB_CACHE"])
    assert hub == tmp_path / "my cache/huggingface/hub"
    shutil.copytree(forms / "pickled", hub / "models--owner--tiny/snapshots/abc")
    assert cli("inspect", "owner/tiny")["model"]["name"] == "owner/tiny"


@pytest.mark.parametrize(
    ("form", "file", "change", "says"),
    [
        ("sharded", SHARD, None, f"{SHARD}: this shard is missing"),
        ("sharded", SHARD, lambda whole: whole[:-500], f"{SHARD}: the zip archive is damaged or cut short"),
        ("sharded", "pytorch_model.bin.index.json", None, ".index.json that lists the shards is missing"),
        ("before-1.6", "pytorch_model.bin", lambda whole: whole[:-500], "cut short"),
        ("pickled", "pytorch_model.bin", lambda _: POINTER, "Git LFS pointer"),
        ("pickled", "pytorch_model.bin", lambda _: b"<!DOCTYPE html>", "web page"),
        ("pickled", "config.json", lambda whole: whole.replace(b'"n_embd": 32', b'"n_embd": 44'), "44"),
        (EDITED[0], "model.safetensors", lambda _: b"GGUF\3\0\0\0" * 4, "GGUF"),
        (EDITED[1], "config.json", lambda whole: whole[:-1], "UTF-16 or UTF-32 does, but is cut short"),
    ],
)
def test_a_broken_checkpoint_is_named(cli, forms, tmp_path, form, file, change, says):
    model = shutil.copytree(forms / form, tmp_path / "model")
    if change:
        (model / file).write_bytes(change((model / file).read_bytes()))
    else:
        (model / file).unlink()
    assert says in cli("run", model, "--ids", "5", status=2)


def test_a_gguf_file_is_not_taken_for_the_weights_beside_it(cli, forms, tmp_path):
    model = shutil.copytree(forms / "pickled", tmp_path / "model")
    (model / "q4.gguf").write_bytes(b"GGUF\3\0\0\0")
    assert "q4.gguf: the file is cut short" in cli("inspect", model / "q4.gguf", status=2)
