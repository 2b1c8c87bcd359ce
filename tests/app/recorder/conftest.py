import json
import os
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import genscope
from genscope.base.errors import Remarks
from genscope.recording.destination import output_at
from genscope.recording.recorder import Recorder

DTYPE = "torch_dtype" if transformers.__version__.startswith("4.") else "dtype"


class Trace:
    """A trace, read with SQL alone."""

    def __init__(self, path, cli):
        self.path, self._cli = path, cli
        self.steps = []
        for row in self.query("SELECT * FROM steps JOIN details USING (id) ORDER BY step"):
            lists = {name: json.loads(row[name]) for name in ("origins", "ids", "positions", "slots", "chosen")}
            self.steps.append(dict(row) | lists | self.decode(row))
        self.session = json.loads(self.query("SELECT info FROM session")[0]["info"])
        self.models = [json.loads(row["info"]) for row in self.query("SELECT info FROM models ORDER BY id")]
        self.segments = [self.decode(row) for row in self.query("SELECT * FROM segments ORDER BY id")]
        self.requests = [json.loads(row["info"]) for row in self.query("SELECT info FROM requests ORDER BY id")]
        gaps = self.query("SELECT * FROM attachments WHERE kind NOT IN ('contents', 'testimony')")
        self.references = [self.decode(row) for row in gaps]

    def query(self, sql):
        with closing(sqlite3.connect(self.path)) as database:
            database.row_factory = sqlite3.Row
            return database.execute(sql).fetchall()

    @staticmethod
    def decode(row):
        floats = np.frombuffer(row["floats"], "<f4")

        def resolve(field):
            if set(field) == {"at", "integers"}:
                return floats[field["at"] :][: field["integers"]].view("<i4").tolist()
            if set(field) != {"at", "shape"}:
                return {name: value for name, value in field.items() if value is not None}
            return floats[field["at"] :][: int(np.prod(field["shape"]))].reshape(field["shape"])

        return json.loads(row["info"], object_hook=resolve)

    def column(self, name):
        return [step.get(name) for step in self.steps]

    def verdict(self, *options):
        verdict = self._cli("check", self.path, *options, status=None)
        assert isinstance(verdict, dict), verdict
        return verdict

    def findings(self, *options):
        return [(finding["rule"], finding["step"]) for finding in self.verdict(*options)["findings"]]

    def doubts(self):
        """All that the verdict says it could not judge."""
        verdict = self.verdict()
        return [*verdict["unchecked_because"].values(), *verdict["remarks"]]

    def is_verified(self):
        judged = {gap["step"] for gap in self.references if "indices" in gap}
        return judged == set(range(len(self.steps))) and not any("problem" in gap for gap in self.references)


@pytest.fixture(autouse=True)
def quiet_inference():
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    with torch.no_grad():
        yield


@pytest.fixture(autouse=True)
def strict(request, monkeypatch):
    """A failure that the recorder would swallow is raised, in child processes too, unless the test provokes one."""
    if request.node.get_closest_marker("recorder_fails") is None:
        monkeypatch.setenv("GENSCOPE_STRICT", "1")
        monkeypatch.setattr(Remarks, "is_strict", True)


@pytest.fixture
def load(checkpoints):
    def load(name, **options):
        kind = transformers.AutoModelForImageTextToText if name == "qwen3-vl" else transformers.AutoModelForCausalLM
        return kind.from_pretrained(checkpoints / name, **{DTYPE: torch.float32}, **options)

    return load


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.gstrace"


@pytest.fixture
def python(tmp_path):
    """Runs `python -m WORDS` in the test's folder, where it can import this folder's models."""

    def python(*words, **variables):
        environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent), "OMP_NUM_THREADS": "1"} | variables
        command = [sys.executable, "-m", *map(str, words)]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)

    return python


@pytest.fixture
def read(cli):
    return lambda path: Trace(path, cli)


@pytest.fixture
def record(path, read):
    """Runs `program(model)` under the recorder, and gives its trace, with what it returned or threw."""

    def record(model, program, verify=False, throws=(), **hints):
        try:
            with genscope.record(model, path, verify=verify, **hints):
                result = program(model)
        except throws as error:
            result = error
        trace = read(path)
        trace.result = result
        return trace

    return record


@pytest.fixture
def watch(path, read):
    """Gives the verdict on all that `program()` does, as `record` sees a script: its loading and its printing too."""

    def watch(program, verify=True, throws=(), **options):
        torch.manual_seed(0)
        with suppress(throws), Recorder(output_at(path), verify, **options) as recorder:
            recorder.watch_new_models()
            program()
        return read(path).verdict()

    return watch
