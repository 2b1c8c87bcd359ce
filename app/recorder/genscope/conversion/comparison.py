"""Holds a GGUF file to the checkpoint that it was converted from, or to another GGUF file."""

from collections.abc import Callable
from pathlib import Path

from .gguf_file import GgufFile
from .layouts import KNOWN
from .links import architecture_of, links_to, paired, pieces_in
from .report import Report
from .settings import compare_settings, head_size, note_ignored_window, settings_of_config, settings_of_file
from .text import compare_text
from .vocabulary import vocabulary_of_checkpoint, vocabulary_of_file
from .weights import WeightComparison

Progress = Callable[[float], None]


def compare_with_checkpoint(folder: Path, file: GgufFile, progress: Progress) -> Report:
    from .checkpoint import Checkpoint  # two GGUF files need no torch

    source, report = Checkpoint(folder), Report("the checkpoint")
    if source.is_quantised:
        report.unjudged.append("the checkpoint is quantised itself, so its weights were not compared")
    elif architecture_of(file) is None:
        report.unjudged.append(f"the gguf package does not know the architecture {file.architecture}, so upgrade it")
    else:
        links = links_to(file, source.tensors, source.config)
        WeightComparison(links, head_size(source.config), file.architecture in KNOWN, report).run(progress)
    compare_settings(settings_of_config(source.config, file), file, report)
    note_ignored_window(source.config, file, report)
    due = vocabulary_of_checkpoint(folder, source.config)
    if due is None and any(folder.glob("tokenizer*")):
        report.unjudged.append("transformers cannot load the checkpoint's tokenizer, so that was not compared")
    else:
        compare_text(due, vocabulary_of_file(file), report)
    return report


def compare_with_file(source: GgufFile, file: GgufFile, progress: Progress) -> Report:
    report, settings = Report("the first file"), settings_of_file(source)
    if source.architecture != file.architecture:
        report.differ("config", "general.architecture", source.architecture, file.architecture)
        report.blame(
            f"The architecture is {source.architecture} in the first file, but {file.architecture} in the second."
        )
    links = paired(pieces_in(source), pieces_in(file))
    WeightComparison(links, settings["attention.key_length"], True, report).run(progress)
    compare_settings(settings, file, report)
    compare_text(vocabulary_of_file(source), vocabulary_of_file(file), report)
    return report


def compare(source: Path, path: Path, progress: Progress) -> Report:
    file = GgufFile(path)
    if source.is_dir():
        return compare_with_checkpoint(source, file, progress)
    return compare_with_file(GgufFile(source), file, progress)
