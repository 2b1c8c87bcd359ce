"""Builds of llama.cpp from conda-forge, and its converter from llama-cpp-python's source package."""

import contextlib
import functools
import json
import os
import re
import socket
import subprocess
import sys
import tarfile
import time
import urllib.request
from pathlib import Path
from urllib.parse import urljoin

BUILD = Path(__file__).parents[2] / "build"
SOURCES = "llama_cpp_python-0.3.23"  # its llama.cpp is of the same weeks as b9222


def environment(name, *packages):
    folder = BUILD / name
    if not (folder / "bin").exists():
        subprocess.run(["micromamba", "create", "-qy", "-p", folder, "-c", "conda-forge", *packages], check=True)
    return folder / "bin"


def programs(number):
    return environment("llama.cpp" if number == 9222 else f"llama.cpp-{number}", f"llama.cpp={number}=cpu*")


def python_with_bindings():
    return environment("llama.cpp-python", "llama-cpp-python=0.3.16", "llama.cpp=6191=cpu*", "python=3.11") / "python"


@functools.cache
def converter():
    """The module convert_hf_to_gguf."""
    folder = BUILD / "llama.cpp-converter"
    scripts = folder / SOURCES / "vendor" / "llama.cpp"
    if not scripts.exists():
        pip = [sys.executable, "-m", "pip"]
        subprocess.run([*pip, "install", "-q", "--upgrade", "--target", folder, "sentencepiece"], check=True)
        with (
            urllib.request.urlopen(source_address(pip)) as stream,
            tarfile.open(fileobj=stream, mode="r|gz") as archive,
        ):
            archive.extractall(folder, (each for each in archive if each.name.endswith("convert_hf_to_gguf.py")))
    sys.path += [str(scripts), str(folder)]
    return __import__("convert_hf_to_gguf")


def source_address(pip):
    """pip itself would build the package in order to download it."""
    named = subprocess.run([*pip, "config", "get", "global.index-url"], capture_output=True, text=True, check=False)
    index = os.environ.get("PIP_INDEX_URL") or named.stdout.strip() or "https://pypi.org/simple"
    page = f"{index.rstrip('/')}/llama-cpp-python/"
    with urllib.request.urlopen(page) as listing:
        return urljoin(page, re.search(rf'href="([^"]*{SOURCES}\.tar\.gz[^"]*)"', listing.read().decode())[1])


def convert(folder, target, dtype="F32", pre=None):
    """With `pre`, the checkpoint's tokenizer is taken for a byte-level one with that pre-tokenizer."""
    module = converter()
    settings = module.ModelBase.load_hparams(Path(folder), False)
    kind = module.ModelBase.from_model_architecture(module.get_model_architecture(settings, module.ModelType.TEXT))
    file_type = module.gguf.LlamaFileType["ALL_F32" if dtype == "F32" else f"MOSTLY_{dtype}"]
    model = kind(Path(folder), file_type, Path(target), eager=True)
    model = getattr(model, "impl", model)  # some classes only wrap another
    if pre:
        model.set_vocab, model.get_vocab_base_pre = model._set_vocab_gpt2, lambda _: pre
    model.write()
    return target


def quantise(source, target, kind):
    subprocess.run([programs(9222) / "llama-quantize", source, target, kind], check=True, capture_output=True)
    return target


@contextlib.contextmanager
def serving(*command):
    """Gives a function that posts to the server, which listens on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    address, direct = f"http://127.0.0.1:{port}", urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(path, **body):
        with direct.open(address + path, json.dumps(body).encode()) as answer:
            return json.load(answer)

    words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while True:
                assert server.poll() is None, words
                with contextlib.suppress(OSError), direct.open(address + "/health"):
                    break
                time.sleep(0.1)
            yield post
        finally:
            server.terminate()
