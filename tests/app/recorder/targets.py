"""Asks a Python target's server what the window would, in this process."""

import json
import sqlite3
import threading
from contextlib import closing

import numpy as np
import torch

from genscope.adapters.decoders import decoders_in
from genscope.control.channel import Message
from genscope.control.debug_session import DebugSession
from genscope.control.gate import Gate
from genscope.control.journal import Keeping
from genscope.control.live_model import loaded
from genscope.control.server import Server
from genscope.recording.destination import output_at
from genscope.recording.recorder import Recorder

USUAL = {"row": "0", "index": "-1", "by": "1", "head": "0"}


class NoChannel:
    def report(self, share=None):
        pass


def resolved(info, floats):
    values = np.frombuffer(floats, "<f4")

    def resolve(field):
        is_array = set(field) == {"at", "shape"}
        return values[field["at"] :][: int(np.prod(field["shape"]))].reshape(field["shape"]) if is_array else field

    return json.loads(info, object_hook=resolve)


def floats_in(answer, pair):
    return resolved(*(answer.blobs[number] for number in pair))


def findings_on(cli, path, branch):
    return [(each["rule"], each["step"]) for each in cli("check", path, "--branch", branch, status=None)["findings"]]


class Target:
    def __init__(self, path, live=None):
        self.path, self.place = path, (0, -1)
        self.server = Server(NoChannel(), output_at(path), live)

    def ask(self, name, question=None, **fields):
        question, answer = question or Message(), Message()
        question.fields.update(fields)
        getattr(self.server, name)(question, answer)
        return answer

    def prepare(self, place=None, inputs=(), **options):
        """An input is a list of ids or an array of rows, or a pair of a row and either."""
        question = Message()
        question.fields["inputs"] = []
        for each in inputs:
            row, given = each if isinstance(each, tuple) else (0, each)
            segment = (
                {"kind": "ids", "ids": given}
                if isinstance(given, list)
                else {"kind": "embeddings", "embeddings": given}
            )
            question["inputs"].append(question.put_record(segment | {"row": row}))
        branch, step = place or self.place
        self.ask("prepare", question, branch=branch, step=step, options=question.put_record(options))

    def step(self, *edits, label=""):
        """Gives the logits."""
        read = [
            {"text": text, "kind": kind, "parameters": USUAL | dict(word.split("=") for word in words), "values": None}
            for text, (kind, *words) in zip(edits, map(str.split, edits), strict=True)
        ]
        answer = self.ask("step", fault="", edits=read, label=label)
        self.place, self.end = (answer["branch"], answer["step"]), answer["end"]
        answer = self.ask("logits")
        return floats_in(answer, answer["logits"])

    def inspect(self, place, layer=0, head=0, row=0):
        answer = self.ask("inspect", branch=place[0], step=place[1], row=row, layer=layer, head=head)
        return {each["name"]: each for each in (floats_in(answer, pair) for pair in answer["tensors"])}

    def _query(self, sql, *values):
        with closing(sqlite3.connect(self.path)) as database:
            return database.execute(sql, values).fetchall()

    def column(self, name, branch):
        found = self._query(f"SELECT {name} FROM steps WHERE branch = ? ORDER BY step", branch)
        return [json.loads(str(value)) for (value,) in found]

    def chosen(self, branch):
        return [tokens[0] for tokens in self.column("chosen", branch)]

    def details(self, *place):
        return resolved(
            *self._query(
                "SELECT info, floats FROM steps JOIN details USING (id) WHERE branch = ? AND step = ?", *place
            )[0]
        )

    def logits_at(self, place):
        self.prepare(place)
        answer = self.ask("logits")
        return floats_in(answer, answer["logits"])

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.server.live.release()
        self.server.output.close()


def checkpoint(model, path):
    return Target(path, loaded(model, decoders_in(model)[0].stack, None))


class Program(Target):
    """Runs `work` on a thread, which stops as a script does."""

    def __init__(self, path, model, work, verify=False):
        super().__init__(path)
        self._gate, self.result = Gate(), None
        self._following = DebugSession(self.server, self._gate, Keeping(everything=True))
        self._recorder = Recorder(self.server.output, verify, listener=self._following)
        self._recorder.watch(decoders_in(model))

        def run():
            try:
                with torch.no_grad():
                    self.result = work()
            finally:
                self._gate.end(self.server.output.step_count(), 0)

        threading.Thread(target=run, daemon=True).start()

    def run_to(self, step=1 << 30):
        self._following.release()
        self._gate.wait_until(lambda: self._gate.steps > step, lambda: None, opens=True)

    def __exit__(self, *error):
        self.run_to()
        self._recorder.close(verifies=True)
