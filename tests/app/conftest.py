import json
import os
import subprocess
from pathlib import Path

import pytest

BUILD = Path(os.environ.get("GENSCOPE_BUILD", Path(__file__).parents[2] / "build"))


@pytest.fixture(scope="session")
def build():
    return BUILD


@pytest.fixture(scope="session")
def cli():
    """Runs genscope-cli with --json, checks its exit status, and gives its object, or its message for status 2."""

    def run(*arguments, status=0):
        command = [BUILD / "bin" / "genscope-cli", str(arguments[0]), "--json", *map(str, arguments[1:])]
        done = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
        assert status in (None, done.returncode), done.stderr + done.stdout
        return done.stderr if done.returncode == 2 else json.loads(done.stdout)

    return run


@pytest.fixture(scope="session")
def checkpoints():
    return BUILD / "fixtures" / "checkpoints"


@pytest.fixture(scope="module")
def llama(checkpoints):
    return checkpoints / "llama"


@pytest.fixture(scope="module")
def answers(llama):
    import stepped  # it loads torch, which not every test needs

    return stepped.Answers(llama)
