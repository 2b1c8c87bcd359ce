"""One `pip install` and one command give a verdict, far from this checkout."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from llama_builds import convert, programs

sys.path.append(str(Path(__file__).parents[1] / "app"))
from gguf_families import make_checkpoint

ROOT = Path(__file__).parents[2]
BUILD = ROOT / "build"
# All that the manylinux policies let a wheel take from the system.
SYSTEM = re.compile(r"ld-linux|lib(c|m|dl|rt|z|pthread|gcc_s|stdc\+\+)\.so")
ONE_ROW_PREFIX = """
import torch, transformers as tf
assert tf.__version__ == "4.57.1"
model = tf.GPT2LMHeadModel(tf.GPT2Config(n_layer=2, n_embd=24)).eval()
model.generate(inputs_embeds=0.02 * torch.randn(1, 1, 24), max_new_tokens=4)
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, errors="replace", check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(folder, package, **environment):
    """Into a new venv, which then borrows torch and an old transformers. Gives the package's folder."""
    run(sys.executable, "-m", "venv", folder / "venv")
    run(folder / "venv/bin/pip", "install", "--quiet", package, env=os.environ | environment)
    [packages] = folder.glob("venv/lib/*/site-packages")
    assert not (packages / "torch").exists()
    lenders = [*BUILD.glob("venv-4.57/lib/*/site-packages"), *sys.path]
    (packages / "lent.pth").write_text("\n".join(str(each) for each in lenders if str(each).endswith("site-packages")))
    return packages / "genscope"


def record_the_bug(folder):
    """With the built programs and the system's headers out of sight, where this machine lets a user hide them."""
    (folder / "bug.py").write_text(ONE_ROW_PREFIX)
    command = [str(folder / "venv/bin/python"), "-m", "genscope", "record", "--check", "bug.py"]
    hidden = [each for each in (BUILD / "bin", BUILD / "wheel", ROOT / "app", Path("/usr/include")) if each.exists()]
    hide = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mounts = " && ".join(f"mount -t tmpfs none {shlex.quote(str(each))}" for each in hidden)
    if shutil.which("unshare") and subprocess.run([*hide, mounts], capture_output=True, check=False).returncode == 0:
        command = [*hide, f"{mounts} && exec {shlex.join(command)}"]
    environment = {"PATH": "/usr/bin:/bin", "HOME": str(folder)}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)


def assert_named(done):
    assert done.returncode == 1, done.stderr
    assert re.search(r"error \[input-continuity\] steps 1–3\n  Step 1 fed embedding row 0 again", done.stderr), (
        done.stderr
    )


@pytest.fixture
def url(tmp_path):
    """Of a repository of the files as they are now."""
    repository = tmp_path / "repository"
    shutil.copytree(ROOT, repository, symlinks=True, ignore=shutil.ignore_patterns("build", "build-*", ".*", "tests"))
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], ["commit", "-m", "Add genscope"]):
        run(*git, *command)
    return f"git+{repository.as_uri()}#subdirectory=app/recorder"


def assert_records_llama_cpp(folder):
    make_checkpoint("llama", folder / "checkpoint")
    file = convert(folder / "checkpoint", folder / "model.gguf", pre="gpt-2")
    genscope, trace = [folder / "venv/bin/python", "-m", "genscope"], folder / "llama.gstrace"
    program = [programs(9222) / "llama-completion", "-m", file, "-p", "the quiet", "-n", 4, "--ignore-eos", "-no-cnv"]
    run(*genscope, "record", "--check", "-o", trace, "--", *program, stdin=subprocess.DEVNULL)
    assert "No findings in 4 steps" in run(*genscope, "check", trace, "--model", folder / "checkpoint")


def test_the_wheel(tmp_path):
    run(ROOT / "packaging/setup.sh", "wheel", "--yes")
    [wheel] = BUILD.glob("packages/genscope-*-py3-none-manylinux*.whl")
    assert wheel.stat().st_size < 20e6
    assert wheel.name.split("-")[1] == run(BUILD / "bin/genscope-cli", "--version").split()[-1]
    with zipfile.ZipFile(wheel) as archive:
        assert archive.read("genscope/records/schema.sql") == (ROOT / "core/trace/schema.sql").read_bytes()
        assert "genscope/py.typed" in archive.namelist()
    package = install(tmp_path, wheel)
    assert_records_llama_cpp(tmp_path)
    needed = re.findall(r"=> (.*?)(?: \(|\n)", run("/usr/bin/ldd", package / "bin/genscope-cli", env={}))
    assert [each for each in needed if not each.startswith(str(tmp_path)) and not SYSTEM.match(Path(each).name)] == []
    assert_named(record_the_bug(tmp_path))

    (package.parent / "lent.pth").unlink()
    run(tmp_path / "venv/bin/python", "-m", "genscope", "report", "bug.gstrace", "-o", "bug.html", cwd=tmp_path)
    assert "input-continuity" in (tmp_path / "bug.html").read_text()


def test_a_git_url(tmp_path, url):
    compiler = tmp_path / "c++"  # which does not optimise, and so takes half the time
    compiler.write_text('#!/bin/sh\nexec c++ "$@" -O0\n')
    compiler.chmod(0o755)
    install(tmp_path, url, CXX=str(compiler))
    assert_named(record_the_bug(tmp_path))


def test_without_a_compiler_it_still_records(tmp_path, url):
    install(tmp_path, url, CXX="false")
    done = record_the_bug(tmp_path)
    assert (done.returncode, "there is no verdict" in done.stderr) == (2, True), done.stderr
    assert "input-continuity" in run(BUILD / "bin/genscope-cli", "show", tmp_path / "bug.gstrace")
