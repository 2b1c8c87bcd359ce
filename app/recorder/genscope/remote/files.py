"""What the relay tells of the host's files."""

import contextlib
import filecmp
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from ..base.checkpoints import cached_names, cached_snapshot
from ..base.errors import InputError, attempt
from ..control.channel import Handler, Message

NOTHING, FILE, FOLDER = range(3)  # as core/target/host.h has them
SETTINGS = (
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "chat_template.json",
    "chat_template.jinja",
)
VARIABLES = ("PATH", "GENSCOPE_PYTHON", "VIRTUAL_ENV", "CONDA_PREFIX")


def greeting() -> Message:
    told = Message({"variables": {name: os.environ[name] for name in VARIABLES if name in os.environ}})
    home = Path(os.path.expanduser("~"))
    # A command of ssh's has no environment activated, so the usual ones are offered.
    environments = (attempt((home / ".conda" / "environments.txt").read_text) or "").splitlines()
    pythons = [home / each / "bin" / "python" for each in (".venv", "venv", *environments)]
    folder, package, python = told.put_paths(
        [Path(sys.prefix).parent / "bin", Path(__file__).parents[1], sys.executable]
    )
    told.fields.update(own_folder=folder, package=package, python=python, other_pythons=told.put_paths(pythons))
    return told


def path_of(request: Message) -> Path:
    """The first of its two forms that exists."""
    forms = [Path(os.path.expanduser(request.path(name))).absolute() for name in ("path", "or")]
    return next(filter(os.path.exists, forms), forms[0])


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(path, (error.strerror or str(error)).lower()) from None


def find(request: Message, answer: Message) -> None:
    path = path_of(request)
    kind = FILE if os.path.isfile(path) else FOLDER if os.path.isdir(path) else NOTHING
    answer.fields.update(path=answer.put(os.fsencode(path)), kind=kind)


def programs(request: Message, answer: Message) -> None:
    found = [each for each in request.paths("paths") if os.path.isfile(each) and os.access(each, os.X_OK)]
    answer.fields["paths"] = answer.put_paths(found)


def model_folder(path: Path, name: str) -> Path | None:
    if not os.path.exists(path):
        return attempt(lambda: cached_snapshot(name))
    return Path(os.path.normpath(path if os.path.isdir(path) else path.parent))


def model(request: Message, answer: Message) -> None:
    if (folder := model_folder(path_of(request), request.path("path"))) is None:
        cause = "no such file or folder, and no model of that name in the host's Hugging Face cache"
        raise InputError(request.path("path"), f"{cause}. genscope downloads nothing")
    answer.fields["path"] = answer.put(os.fsencode(folder))


def folders_of(folder: Path) -> list[Path]:
    """An adapter's base, if there is one, and then the folder itself."""
    adapter = folder / "adapter_config.json"
    name = attempt(lambda: json.loads(adapter.read_bytes())["base_model_name_or_path"])
    if not name or (folder / "config.json").exists():
        return [folder]
    bases = (model_folder(place, name) for place in (Path(name), folder / name, folder.parent / name))
    return [*[each for each in bases if each is not None and (each / "config.json").exists()][:1], folder]


def folder_with(request: Message, answer: Message) -> None:
    folders = folders_of(path_of(request))
    answer.fields["path"] = answer.put(os.fsencode(folders[-1 if (folders[-1] / request["name"]).exists() else 0]))


def settings(request: Message, answer: Message) -> None:
    names = (*SETTINGS, "tokenizer.json") if request["with_vocabulary"] else SETTINGS
    found = {name: each / name for each in folders_of(path_of(request)) for name in names if (each / name).is_file()}
    with naming(path_of(request)):
        answer.fields["files"] = {name: answer.put(file.read_bytes()) for name, file in found.items()}


def compare_weights(request: Message, answer: Message) -> None:
    def weights_in(side: str) -> list[Path]:
        folders = folders_of(Path(request.path(side)))
        return [file for each in folders for file in sorted(each.iterdir()) if file.suffix in (".safetensors", ".bin")]

    a, b = weights_in("a"), weights_in("b")
    pairs = zip(a, b, strict=True)
    answer.fields["are_same"] = len(a) == len(b) and all(filecmp.cmp(*pair, shallow=False) for pair in pairs)


def list_folder(request: Message, answer: Message) -> None:
    with naming(folder := Path(os.path.normpath(path_of(request)))):
        names = sorted((name for name in os.listdir(folder) if not name.startswith(".")), key=str.casefold)
    folders = {name for name in names if os.path.isdir(folder / name)}
    answer.fields.update(
        path=answer.put(os.fsencode(folder)),
        folders=answer.put_paths(name for name in names if name in folders),
        files=answer.put_paths(name for name in names if name not in folders),
        models=cached_names(),
    )


def read(request: Message, answer: Message) -> None:
    if not os.path.isfile(path := path_of(request)):
        raise InputError(path, "no such file")
    with naming(path), path.open("rb") as file:
        answer.put(os.pread(file.fileno(), request["count"], request["offset"]))
        answer.fields["size"] = os.fstat(file.fileno()).st_size


def write(request: Message, answer: Message) -> None:
    with naming(path := Path(request.path("path"))), path.open("ab" if request["offset"] else "wb") as file:
        file.write(request.blobs[request["bytes"]])


HANDLERS: dict[str, Handler] = {
    "find": find,
    "programs": programs,
    "model": model,
    "folder_with": folder_with,
    "settings": settings,
    "compare_weights": compare_weights,
    "list": list_folder,
    "read": read,
    "write": write,
}
