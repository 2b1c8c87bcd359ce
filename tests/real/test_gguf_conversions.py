"""Each architecture whose conversion genscope knows, as llama.cpp's own converter writes it."""

import sys
from pathlib import Path

import pytest
import torch
import transformers
from llama_builds import convert

from genscope.conversion import configs, layouts, unpacking
from genscope.conversion.comparison import compare
from genscope.conversion.gguf_file import GgufFile

sys.path.append(str(Path(__file__).parents[1] / "app"))
from gguf_families import FAMILIES, make_checkpoint

IDS = torch.arange(3, 33)[None]


def ignore(share):
    pass


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    made = {}
    for name in FAMILIES:
        folder = tmp_path_factory.mktemp("family")
        logits = make_checkpoint(name, folder / "checkpoint")(IDS, use_cache=False).logits.detach()
        made[name] = folder, GgufFile(convert(folder / "checkpoint", folder / "model.gguf", pre="gpt-2")), logits
    return made


def test_every_known_architecture_is_tried(converted):
    assert {file.architecture for _, file, _ in converted.values()} == layouts.KNOWN >= set(configs.FAMILIES)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_file_has_no_fault_and_gives_the_model_back(converted, tmp_path, name):
    folder, file, due = converted[name]
    report = compare(folder / "checkpoint", file.path, ignore)
    assert (report.faults, report.unjudged) == ([], [])
    (tmp_path / "into").mkdir()
    unpacking.unpack_into(file, folder / "checkpoint", tmp_path / "into", ignore)
    if file.architecture in configs.FAMILIES:
        (tmp_path / "alone").mkdir()
        unpacking.unpack_alone(file, tmp_path / "alone", ignore)
    for each in tmp_path.iterdir():
        model = transformers.AutoModelForCausalLM.from_pretrained(each, dtype=torch.float32)
        torch.testing.assert_close(model(IDS, use_cache=False).logits, due, atol=1e-5, rtol=0)
