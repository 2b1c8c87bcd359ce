"""The files of tensors that the program reads. Each is fingerprinted at once, since it may soon be deleted."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..base.errors import Remarks, attempt
from ..base.imports import AfterImport
from ..base.libraries import SERVERS
from ..base.process import package_of
from ..capture.model.weights import stored_fingerprint
from ..capture.taps.methods import Arguments, Proceed, Taps
from ..records.schema import WeightFile, WeightPrint
from ..reference.budget import Budget
from .places import calling_places

MOST_TENSORS = 8192  # of the latest files together
MOST_DEPTH = 3  # at which a training job's file keeps its weights


def tensors_in(value: Any, depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    """By their names in the innermost dictionary, which is the model's own."""
    for name, each in list(value.items()) if isinstance(value, Mapping) and depth < MOST_DEPTH else ():
        if isinstance(each, Tensor) and isinstance(name, str):
            yield name, each
        elif not str(name).startswith("optim"):
            yield from tensors_in(each, depth + 1)


def prints_of(tensors: Iterable[tuple[str, Tensor]], budget: Budget) -> list[WeightPrint] | None:
    """None if there is no time for all. Half of it is left for the reference."""
    end, prints = time.perf_counter() + budget.seconds_left() / 2, list[WeightPrint]()
    with budget.spending(), torch._C.DisableTorchFunction():
        for name, tensor in tensors:
            if time.perf_counter() > end or len(prints) == MOST_TENSORS:
                return None
            prints.append(stored_fingerprint(name, tensor))
    return prints


class Inside(threading.local):
    is_reading = False  # a file, for the recorder


class WeightFiles:
    def __init__(self, budget: Budget, on_folder: Callable[[Path], None]) -> None:
        self._budget, self._on_folder = budget, on_folder
        self._files: dict[tuple[str, int], WeightFile] = {}  # by path and time of change
        self._inside = Inside()
        self.is_partial = False  # there was no time for some

    def all(self) -> list[WeightFile]:
        return list(self._files.values())

    def watch(self, taps: Taps, undo: contextlib.ExitStack) -> None:
        taps.add(torch, "load", self._around_load)
        undo.callback(AfterImport("safetensors", lambda: attempt(lambda: self._watch_safetensors(undo))).cancel)

    def _watch_safetensors(self, undo: contextlib.ExitStack) -> None:
        """Its class does all in `__new__`, so it stays the class that it is, under each name that it has been given."""
        kind = sys.modules["safetensors"].safe_open
        earlier = vars(kind).get("__init__")

        def opened(file: Any, filename: Any, *args: Any, **kwargs: Any) -> None:
            if earlier is not None:
                earlier(file, filename, *args, **kwargs)
            if "is_removed" not in vars(opened) and package_of(sys._getframe(1)) != "genscope":
                self.add_safetensors(filename)

        def remove() -> None:
            vars(opened)["is_removed"] = True
            if vars(kind).get("__init__") is opened:
                delattr(kind, "__init__") if earlier is None else setattr(kind, "__init__", earlier)

        kind.__init__ = opened
        undo.callback(remove)

    def add_safetensors(self, name: Any, is_programs: bool = True) -> None:
        """Without `is_programs`, the program was not seen to read it."""

        def tensors() -> Iterator[tuple[str, Tensor]]:
            with sys.modules["safetensors"].safe_open(name, "pt") as file:
                yield from ((each, file.get_tensor(each)) for each in file.keys())  # noqa: SIM118 (it is no dict)

        self._add(name, tensors(), is_programs)

    def _around_load(self, _: Any, arguments: Arguments, proceed: Proceed) -> Any:
        loaded, source = proceed(), arguments.get("f")
        self._add(
            source if isinstance(source, str | os.PathLike) else getattr(source, "name", None), tensors_in(loaded)
        )
        return loaded

    def _add(self, name: Any, tensors: Iterable[tuple[str, Tensor]], is_programs: bool = True) -> None:
        if self._inside.is_reading or any(server.package in sys.modules for server in SERVERS):
            return
        try:
            self._inside.is_reading = True
            attempt(lambda: self._read(Path(name).absolute(), tensors, is_programs))
        finally:
            self._inside.is_reading = False

    def _read(self, path: Path, tensors: Iterable[tuple[str, Tensor]], is_programs: bool) -> None:
        if (key := (str(path), path.stat().st_mtime_ns)) in self._files:
            return
        with Remarks():
            self._on_folder(path.parent)
        if (prints := prints_of(tensors, self._budget)) is None:
            self.is_partial = True
        elif any(each.sums is not None for each in prints):  # transformers first reads some only for their shapes
            self._files[key] = WeightFile(str(path), prints, is_programs, calling_places() if is_programs else ())
        while sum(len(each.weights) for each in self.all()) > MOST_TENSORS:
            del self._files[next(iter(self._files))]
