"""A serving engine's trace: its size limit, one request of it, and what a report gives away."""

import re
import sqlite3
import subprocess
import sys
import zipfile
from contextlib import closing

import numpy as np
import pytest
import torch
from synthetic_server import FIRST_GENERATED, FIRST_SECRET, Server, secret_of
from test_batching import generate_batch, memory  # noqa: F401

import genscope
from genscope.adapters.servers.tables import Tables
from genscope.recording.destination import output_at


def serve(path, steps, steals_at=None, seed=0, most_bytes=None):
    output = output_at(path, ["server"])
    output.order.most_bytes = most_bytes
    Server(output, live=6, layers=2, longest=24, seed=seed).run(steps, steals_at)
    output.close()
    return path


def drop_before(path, step):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("UPDATE session SET info = json_set(info, '$.keeps', 'latest')")
        database.execute("DELETE FROM steps WHERE step < ?", [step])


def secrets_in(text):
    return {each for each in map(int, re.findall(r"<(\d+)>", text)) if FIRST_SECRET <= each < FIRST_GENERATED}


@pytest.mark.parametrize("seed", range(5))
def test_the_changes_to_block_tables_add_up_to_the_tables(seed):
    random, tables, told = np.random.default_rng(seed), Tables(), np.full((9, 12), -1)
    for _ in range(40):
        seats = random.permutation(9)[: random.integers(1, 9)]
        given, counts = random.integers(0, 3, (len(seats), 12)), random.integers(1, 13, len(seats))
        for change in tables.changes(seats, given, counts):
            index, blocks = change["sequence"], change["blocks"]
            places = slice(change["first"], change["first"] + len(blocks))
            assert places.stop <= counts[index]
            assert (told[seats[index], places] != blocks).all()
            told[seats[index], places] = blocks
        for seat, table, count in zip(seats, given, counts, strict=True):
            assert (told[seat, :count] == table[:count]).all()
        tables.clear(seats[0])
        told[seats[0]] = -1


def test_a_right_server_is_clean_from_whichever_step_its_trace_begins(cli, path):
    verdict = cli("check", serve(path, 60))
    assert verdict["findings"] == []
    assert "slot-ownership" not in verdict["unchecked"]
    assert "input-continuity" not in verdict["unchecked"]
    for step in range(1, 60, 3):
        drop_before(path, step)
        verdict = cli("check", path, status=3)
        assert verdict["findings"] == []
        assert f"before step {step} were dropped" in verdict["incomplete_because"][0]


def test_under_a_size_limit_a_late_bug_is_still_named_at_its_own_step(cli, path):
    whole = cli("check", serve(path, 1500, steals_at=1490), status=1)["findings"][0]
    assert path.stat().st_size > 1_000_000
    kept = cli("check", serve(path, 1500, steals_at=1490, most_bytes=300_000), status=1)["findings"][0]
    assert path.stat().st_size <= 300_000
    assert kept == whole
    assert kept["step"] == 1490
    shown = cli("show", path)
    assert shown["steps"][0]["step"] > 1000
    assert shown["steps"][-1]["step"] == 1499
    assert len(shown["requests"]) < 100
    assert "the first is" in cli("show", path, "--step", 3, status=2)
    cli("report", path, "-o", path.with_suffix(".html"))


PROGRAM = """
import torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained({folder!r}, dtype=torch.float32)
for first in range(3, 13):
    model.generate(torch.tensor([[first, 5, 7, 9]]), min_new_tokens=20, max_new_tokens=20, do_sample=False)
"""


def test_a_plain_program_keeps_its_latest_steps_too(cli, checkpoints, tmp_path, path):
    (script := tmp_path / "long.py").write_text(PROGRAM.format(folder=str(checkpoints / "llama")))
    command = [
        sys.executable,
        "-m",
        "genscope",
        "record",
        "--verify",
        "--check",
        "--max-size",
        "0.2",
        "-o",
        path,
        script,
    ]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 3, done.stderr
    assert "were dropped" in done.stderr
    assert path.stat().st_size <= 200_000
    assert cli("show", path)["steps"][-1]["step"] == 199


@pytest.mark.parametrize("name", ["llama", "gemma3", "nemotron-h"])
@pytest.mark.parametrize("settings", [{}, {"num_beams": 2}, {"do_sample": True}], ids=str)
def test_dropping_the_first_steps_makes_no_finding(cli, load, path, name, settings):
    model, ids = load(name), torch.tensor([[0, 0, 5, 6, 7], [3, 4, 5, 6, 9]])
    with genscope.record(model, path, verify=True):
        for _ in range(2):
            model.generate(ids, attention_mask=(ids > 0).long(), min_new_tokens=5, max_new_tokens=5, **settings)
    for step in range(10):
        drop_before(path, step)
        assert cli("check", path, status=3 if step else 0)["findings"] == []


def test_one_request_is_shown_as_though_it_had_run_alone(cli, path):
    shown = cli("show", serve(path, 80), "--request", 9)
    (request,), steps = shown["requests"], shown["steps"]
    assert request["name"] == "user-9"
    assert steps[0]["step"] == request["step"] > 0
    assert len(steps) == request["max_new_tokens"] == len(shown["rows"][0]["ids"])
    assert [step["past"] for step in steps[1:]] == [step["past"] + step["fed"] for step in steps[:-1]]
    assert steps[1]["past"] == len(request["prompts"][0]["ids"])
    assert "request 999" in cli("show", path, "--request", 999, status=2)


def report_on(cli, path, *options):
    """The text of all that it holds, and its trace."""
    cli("report", path, "-o", zipped := path.with_suffix(".zip"), *options)
    with zipfile.ZipFile(zipped) as archive:
        text = "".join(archive.read(name).decode(errors="replace") for name in archive.namelist())
        return text.replace("&lt;", "<").replace("&gt;", ">"), archive.extract("trace.gstrace", path.parent / "cut")


def test_a_report_holds_the_two_requests_involved_and_no_other(cli, path, read):
    finding = cli("check", serve(path, 80, steals_at=50), status=1)["findings"][0]
    involved = [int(each) for each in re.findall(r"request (\d+) \(", finding["message"])]
    text, cut = report_on(cli, path)
    assert len(involved) == 2
    assert secrets_in(text) == set(map(secret_of, involved))
    assert set(re.findall(r"user-(\d+)", text)) == set(map(str, involved))
    assert cli("check", cut, status=1)["findings"][0] == finding
    fed = {each for batch in filter(None, read(cut).column("batch")) for each in batch["ids"]}
    assert {each for each in fed if FIRST_SECRET <= each < FIRST_GENERATED} == secrets_in(text)
    assert secrets_in(report_on(cli, path, "--redact")[0]) == set()


def test_a_report_on_a_clean_server_holds_only_the_request_that_is_named(cli, path):
    text, _ = report_on(cli, serve(path, 40))
    assert secrets_in(text) == set()
    assert "It holds no prompt" in text
    assert secrets_in(report_on(cli, path, "--request", 7)[0]) == {secret_of(7)}


def test_columns_that_do_not_fit_leave_only_their_step_out(cli, path):
    for field in ("starts", "pasts", "ids", "masks[0].lengths"):
        with closing(sqlite3.connect(serve(path, 12))) as database, database:
            database.execute(
                "UPDATE details SET info = json_set(info, ?, 2) WHERE id = 6", [f"$.batch.{field}.integers"]
            )
        verdict = cli("check", path, status=3)
        assert verdict["findings"] == []
        assert verdict["complete"] is False
        assert "step 5 was left out" in verdict["remarks"][0]


class TestAgainstTransformers:
    """`generate_batch` is the engine here. It runs the last prompt before the first, which has a prefix hit."""

    PROMPTS = ([*range(3, 23)], [*range(30, 60)], [*range(3, 19), 40, 41])

    @pytest.fixture
    def served(self, load, tmp_path):
        def served(spoil=lambda model: None):
            spoil(model := load("llama"))
            with genscope.record(model, path := tmp_path / "served.gstrace"):
                generate_batch(model, self.PROMPTS, max_batch_tokens=20)
            return path

        return served

    def number_of(self, cli, trace, prompt):
        return next(each["id"] for each in cli("show", trace)["requests"] if each["prompts"][0]["ids"] == prompt)

    def alone(self, model, path, prompt):
        with genscope.record(model, path):
            model.generate(torch.tensor([prompt]), max_new_tokens=4, do_sample=False, eos_token_id=-1)
        return path

    def test_each_request_agrees(self, cli, served, load, checkpoints, path):
        trace = served()
        number = self.number_of(cli, trace, self.PROMPTS[0])
        hit = cli("show", trace, "--request", number)["steps"][0]["past"]
        assert hit > 0
        verdict = cli("check", trace, "--model", checkpoints / "llama", "--require", "reference-mismatch")
        assert verdict["findings"] == []
        alone = self.alone(load("llama"), path, self.PROMPTS[0])
        assert cli("diff", trace, alone)["only_in_b"] == 0
        assert cli("diff", trace, alone, "--request-a", number)["compared"] == len(self.PROMPTS[0]) - hit + 3
        assert cli("diff", trace, self.alone(load("llama"), path, [60, 61]), status=3)["diverged"] is None

    def test_a_wrong_weight_is_found_at_its_layer(self, cli, served, load, checkpoints, path):
        trace = served(lambda model: model.model.layers[1].mlp.up_proj.weight.mul_(2))
        finding = cli("check", trace, "--model", checkpoints / "llama", status=1)["findings"][0]
        assert (finding["rule"], finding["layer"], finding["request"]) == ("reference-mismatch", 1, 0)
        parting = cli("diff", trace, self.alone(load("llama"), path, self.PROMPTS[1]), status=1)
        assert parting["layer"] == 1
        assert f"of request {self.number_of(cli, trace, self.PROMPTS[1])}," in parting["message"]
