"""Keeps the last few GGUF files that were unpacked, since that takes about as long as copying the weights."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from ..base.errors import InputError
from .gguf_file import GgufFile

KEPT = 2


def unpacked(file: GgufFile, source: Path | None, progress: Callable[[float], None]) -> Path:
    """A checkpoint's folder, which has the file's name."""
    read = [*file.files, *(sorted(source.iterdir()) if source else ()), *sorted(Path(__file__).parent.glob("*.py"))]
    marks = [(str(each.resolve()), each.stat().st_size, each.stat().st_ctime_ns) for each in read if each.is_file()]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "genscope", "unpacked")
    entry = cache / hashlib.sha256(ascii(marks).encode()).hexdigest()[:16]
    try:
        if not entry.exists():
            cache.mkdir(0o700, parents=True, exist_ok=True)
            by_age = sorted(cache.iterdir(), key=lambda each: each.stat().st_mtime, reverse=True)
            for old in by_age[KEPT - 1 :]:
                shutil.rmtree(old, ignore_errors=True)
            fill(file, source, entry, progress)
        entry.touch()
    except OSError as error:
        raise InputError(file.path, f"it cannot be unpacked into {cache}: {error.strerror}") from None
    return entry / file.path.name


def fill(file: GgufFile, source: Path | None, entry: Path, progress: Callable[[float], None]) -> None:
    from . import unpacking  # only now is torch needed

    needed = sum(each.size * (4 if each.dtype == "F32" else 2) for each in file.tensors.values())
    if needed > shutil.disk_usage(entry.parent).free:
        raise InputError(
            file.path, f"unpacking it needs {needed / 1e9:.1f} GB in {entry.parent}. XDG_CACHE_HOME names another place"
        )
    with tempfile.TemporaryDirectory(dir=entry.parent) as scratch:
        folder = Path(scratch, "entry", file.path.name)
        folder.mkdir(parents=True)
        if source is None:
            unpacking.unpack_alone(file, folder, progress)
        else:
            unpacking.unpack_into(file, source, folder, progress)
        if not entry.exists():  # another process may have been quicker
            folder.parent.rename(entry)
