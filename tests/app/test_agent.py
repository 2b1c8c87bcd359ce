"""genscope.open and genscope.diff, and the MCP server through the SDK's own client."""

import base64
import contextlib
import json
import os
import shlex
import sys

import anyio.from_thread
import numpy as np
import pytest
import stepped
from mcp import Client, StdioServerParameters
from stepped import PROMPT

import genscope

MOST_OF_ANSWER = 12000


class Agent:
    def __init__(self, portal, client):
        self._portal, self._client = portal, client
        self.tools = {each.name: each for each in portal.call(client.list_tools).tools}

    def raw(self, tool, /, **arguments):
        return self._portal.call(self._client.call_tool, tool, json.loads(json.dumps(arguments, default=str)))

    def __call__(self, tool, /, **arguments):
        result = self.raw(tool, **arguments)
        assert not result.is_error, result.content[0].text
        assert json.loads(result.content[0].text) == result.structured_content
        assert len(result.content[0].text) < MOST_OF_ANSWER
        assert result.structured_content["next"]
        return result.structured_content

    def refusal(self, tool, /, **arguments):
        result = self.raw(tool, **arguments)
        assert result.is_error
        return result.content[0].text


@pytest.fixture(scope="module")
def agent():
    server = StdioServerParameters(command=sys.executable, args=["-m", "genscope", "mcp"], env=dict(os.environ))
    with (
        anyio.from_thread.start_blocking_portal() as portal,
        portal.wrap_async_context_manager(Client(server)) as client,
    ):
        yield Agent(portal, client)


def test_from_a_buggy_script_to_its_line(agent, llama, answers, tmp_path):
    script = stepped.loop(tmp_path / "loop.py", llama, is_right=False, ending="print('x' * 99999)")
    recorded = agent("record", script=script)
    first = recorded["findings"][0]
    assert (first["rule"], first["step"]) == ("position-continuity", 1)
    assert f"loop.py:{stepped.LINE_OF_CALL}" in recorded["next"]
    assert len(recorded["rows"][0]["ids"]) == 3  # a hand-written loop never feeds its last token
    assert recorded["rows"][0]["ids"][0] == answers.generate(1, PROMPT)[0]
    assert f"{stepped.LINE_OF_CALL}     out = model(" in "\n".join(agent("source", file=script, line=7)["lines"])
    assert agent("check", trace=recorded["trace"])["findings"] == recorded["findings"]
    assert agent("show", trace=recorded["trace"], step=1)["positions"] == [[0]]
    picture = agent.raw("view", trace=recorded["trace"], name="masks").content[0]
    assert base64.b64decode(picture.data).startswith(b"\x89PNG")
    assert agent("report", trace=recorded["trace"], output=tmp_path / "bug.md")["verdict"] == "errors"

    assert agent("open", path=script)["verdict"] == "incomplete"
    stopped = agent("step", until="finding")
    assert (stopped["step"], stopped["findings"][0]["rule"]) == (1, "position-continuity")
    assert "model" in [each["path"] for each in agent("items")["items"]]
    seen = agent("tensor", path="model.layers.1.mlp", step=0, at="0,-2,4:9")
    np.testing.assert_allclose(seen["values"], answers.output_of("model.layers.1.mlp", PROMPT)[0, -2, 4:9], rtol=1e-3)
    assert "hide-key" in str(agent("edit")["edits"])
    edited = agent("edit", edit="hide-key slot=1", step=0)
    assert (edited["branch"], edited["compared"]["diverged"]) == (1, True)
    agent("step", branch=0)
    assert "status 0" in agent("step", until="end")["news"]
    assert agent("close", save=tmp_path / "kept.gstrace")["trace"]
    assert {each["branch"] for each in agent("check", trace=tmp_path / "kept.gstrace")["findings"]} == {0, 1}


def test_only_the_tools_that_say_so_run_a_program(agent, llama, tmp_path):
    (script := tmp_path / "a.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    for name, tool in agent.tools.items():
        assert ("RUN" in tool.description) == bool(tool.annotations.destructive_hint), name
    for tool in ("check", "show", "view"):
        assert "no trace" in agent.refusal(tool, trace=script)
    assert "no trace" in agent.refusal("report", trace=script, output=tmp_path / "a.md")
    for command in (script, f"{sys.executable} {script}", f"{sys.executable} -m a"):
        agent.refusal("diff", good=command, bad=command, folder=tmp_path)
    assert not (tmp_path / "ran").exists()
    agent("close")
    assert "Nothing is open" in agent.refusal("step")


def test_diff_goes_down_to_the_operation(agent, llama, tmp_path):
    command = shlex.join([sys.executable, str(stepped.wrong_mlp(tmp_path / "port.py", llama))])
    told = agent("diff", good=f"{command} right", bad=command, run=True)
    assert told["cause"]["places"][0]["line"] == stepped.LINE_OF_GELU
    assert "gelu" in told["cause"]["statement"]


def test_long_answers_come_in_pages(agent, llama, tmp_path):
    agent("open", path=llama, ids=PROMPT)
    agent("step", count=300)
    steps, offset = [], 0
    while offset is not None:
        page = agent("show", offset=offset)
        steps += [each["step"] for each in page["steps"]]
        offset = page["next_offset"]
    assert steps == list(range(len(steps)))
    assert len(steps) > len(page["steps"])
    assert agent("show", step=3, field="layers")["layers"][0]["layer"] == 0
    assert "at most 256" in agent.refusal("tensor", path="model.embed_tokens.weight", at=":,:")
    assert "no index" in agent.refusal("tensor", path="logits", at="__import__('os')")
    (tmp_path / "mine.md").write_text("mine")
    agent.refusal("report", output=tmp_path / "mine.md")
    agent.refusal("close", save=tmp_path / "mine.md")
    assert (tmp_path / "mine.md").read_text() == "mine"


def test_a_script_that_hangs_is_stopped(agent, tmp_path):
    (script := tmp_path / "a.py").write_text(
        "import os, time\nprint('process', os.getpid(), flush=True)\ntime.sleep(999)"
    )
    refusal = agent.refusal("record", script=script, seconds=5)
    assert "stopped after 5 seconds" in refusal
    with contextlib.suppress(ProcessLookupError):
        os.kill(int(refusal.partition("process ")[2].split()[0]), 0)
        pytest.fail("it is still running")
    assert "stopped after 2 seconds" in agent.refusal("open", path=script, seconds=2)


def test_a_session_in_python(llama, answers, tmp_path):
    rows = np.random.default_rng(1).normal(size=(2, 32)).astype(np.float32)
    with genscope.open(llama, ids=PROMPT, ignore_eos=True) as session:
        ids = session.step(4).rows[0]["ids"]
        assert ids == answers.generate(4, PROMPT)
        due = answers.output_of("model.layers.0.mlp", PROMPT)
        np.testing.assert_allclose(session.tensor("model.layers.0.mlp", step=0), due, atol=2e-5)
        np.testing.assert_allclose(session.tensor("model.layers.0.mlp", 0, np.s_[0, 1:3]), due[0, 1:3], atol=2e-5)
        assert session.describe("model.layers.0.mlp", 0).figures["most"] == pytest.approx(due.max(), abs=2e-5)
        state = session.inject(embeddings=rows, step=1)
        assert (state.branch, state.step, state.compared["with_branch"]) == (1, 2, 0)
        np.testing.assert_allclose(session.tensor("logits").ravel(), answers.logits(PROMPT, ids[:2], rows), atol=2e-5)
        for wrong in (
            lambda: session.go_to(9),
            lambda: session.inject(ids=[10**6], step=0),
            lambda: session.tensor("x"),
        ):
            with pytest.raises(genscope.InputError):
                wrong()
        assert (session.go_to().branch, session.state.step) == (1, 2)
        assert "<svg" in session.view("cache")._repr_html_()
        trace = session.save(tmp_path / "a.gstrace")
    with pytest.raises(genscope.InputError, match="closed"):
        session.step()
    told = genscope.diff(trace, trace, branches=(0, 1))
    assert (told.diverged, told["position"]) == (True, len(PROMPT) + 2)
    assert genscope.diff(trace, trace).diverged is False
    with genscope.open(trace) as again:
        assert again.step(2).rows[0]["ids"] == answers.generate(6, PROMPT)
    with pytest.raises(genscope.InputError, match=r"none\.gstrace"):
        genscope.open(tmp_path / "none.gstrace")


def test_a_script_that_is_saved_before_its_end_is_not_clean(cli, llama, tmp_path):
    with genscope.open(stepped.loop(tmp_path / "loop.py", llama)) as session:
        assert session.step(2).verdict == "incomplete"
        cli("check", session.save(tmp_path / "a.gstrace"), status=3)
        assert session.run().verdict == "clean"
        cli("check", session.save(tmp_path / "a.gstrace"))
