"""Installing genscope breaks no run of any pytest. These download."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PLAIN = """
import pytest

@pytest.mark.genscope_allow("cache-growth")
def test_plain(): pass
"""
WITH_A_MODEL = """
from zoo import Form, Net, decode

def test_right(): decode(Net(Form()))
def test_wrong(): decode(Net(Form(mistake="rotation from 0")))
"""


def install(folder, *packages):
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--target", folder, *packages]
    subprocess.run(command, env=os.environ | {"GENSCOPE_CHECKER": "none"}, check=True)


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    """As pip installs it, with its entry points, but without NumPy."""
    folder = tmp_path_factory.mktemp("package")
    shutil.copytree(ROOT / "app" / "recorder", folder / "source", ignore=shutil.ignore_patterns("build", "__pycache__"))
    install(folder / "installed", "--no-deps", folder / "source")
    return folder / "installed"


@pytest.mark.parametrize(
    ("release", "pluggy", "records"),
    [
        ("6.2.5", "0.13.1", False),
        ("6.2.5", "1.6.0", False),
        ("7.0.0", "1.0.0", False),
        ("7.0.0", "1.2.0", True),
        ("8.0.0", "1.3.0", True),
    ],
)
def test_a_run_is_unharmed_and_the_option_works_or_is_refused(tmp_path, package, release, pluggy, records):
    install(tmp_path / "pytest", f"pytest=={release}", f"pluggy=={pluggy}")
    (tmp_path / "test_plain.py").write_text(PLAIN)
    (tmp_path / "test_model.py").write_text(WITH_A_MODEL)
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, [tmp_path / "pytest", package, ROOT / "tests" / "app" / "recorder"])),
        "GENSCOPE_BUILD": os.environ.get("GENSCOPE_BUILD", str(ROOT / "build")),
    }

    def run(*options, has_torch):
        # The other plugins beside torch need a newer pytest.
        python = [
            sys.executable,
            *([] if has_torch else ["-S"]),
            "-m",
            "pytest",
            "-p",
            "no:anyio",
            "-p",
            "no:huggingface_hub",
        ]
        command = [*python, "--strict-markers", *options]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)

    for has_torch in (False, True):
        done = run("test_plain.py", has_torch=has_torch)
        assert (done.returncode, f"pytest-{release}" in done.stdout, "warning" in done.stdout) == (0, True, False), done
    bare, done = run("--genscope", "test_plain.py", has_torch=False), run("--genscope", "test_model.py", has_torch=True)
    if records:
        assert bare.returncode == 0, bare
        assert "1 failed, 1 passed" in done.stdout, done
        assert "position-continuity" in done.stdout
    else:
        assert (bare.returncode, done.returncode) == (4, 4), (bare, done)
        assert f"This is pytest {release} with pluggy {pluggy}." in done.stderr
