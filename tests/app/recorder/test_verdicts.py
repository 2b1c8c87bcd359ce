"""The verdict where its user is: after `record`, in Python, in a notebook and in pytest."""

import shlex
import zipfile
from html.parser import HTMLParser

import pytest
import torch
import transformers as tf
from composite import llama
from programs import PROMPT

import genscope

HOSTILE = "</pre><script>alert(1)</script><img src=x>"
LOOP = f"""
import sys, torch
from zoo import Form, Net, decode  # {HOSTILE}

left_open = open("left-open.txt", "w")
left_open.write("kept")
decode(Net(Form(mistake=sys.argv[1])))
sys.exit(int(sys.argv[2]))
"""
TESTS = """
import pytest, torch
from zoo import Form, Net, decode

EARLY = Net(Form(mistake="rotation from 0"))

@pytest.fixture(scope="module")
def made_by_a_fixture():
    return Net(Form(mistake="rotation from 0"))

def test_right(): decode(Net(Form()))
def test_no_model(): pass
def test_skipped(): decode(Net(Form())); pytest.skip()
def test_own_failure(): decode(Net(Form())); assert 1 == 2
def test_expected_exception():
    with pytest.raises(IndexError):
        Net(Form())(__import__("torch").tensor([[9999]]))
def test_wrong_after_an_expected_exception():
    test_expected_exception()
    decode(Net(Form(mistake="rotation from 0")))
def test_wrong(): decode(Net(Form(mistake="rotation from 0")))
def test_wrong_fixture(made_by_a_fixture): decode(made_by_a_fixture)
def test_wrong_early(): decode(EARLY)

@pytest.mark.genscope_allow("position-continuity")
def test_allowed(): decode(Net(Form(mistake="rotation from 0")))

def test_records_itself():
    import genscope
    model = Net(Form())
    with genscope.record(model) as run:
        decode(model)
    run.assert_clean()
"""


@pytest.fixture(autouse=True)
def loop_script(tmp_path):
    (tmp_path / "loop.py").write_text(LOOP)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, text):
        self.text += text


def restart_positions(model):
    cache = model(PROMPT).past_key_values
    model(PROMPT[:, :1], past_key_values=cache, position_ids=torch.tensor([[0]]))


def test_record_ends_with_the_verdict_and_a_command_that_works(python, tmp_path):
    done = python("genscope", "record", "--verify", "loop.py", "top left", 0)
    assert (done.returncode, "error [mask-causality]" in done.stderr) == (0, True)
    assert str(tmp_path / "loop.gstrace") in done.stderr
    assert "genscope " in done.stderr.splitlines()[-1]
    assert python("genscope", "check", "loop.gstrace").returncode == 1

    assert python("genscope", "report", "loop.gstrace", "--full", "-o", "loop.html").returncode == 0
    page = Page((tmp_path / "loop.html").read_text())
    assert (HOSTILE in page.text, {"script", "img"} & set(page.tags), {"src", "href"} & page.attributes) == (
        True,
        set(),
        set(),
    )
    assert page.tags.count("svg") >= 3

    python("genscope", "report", "loop.gstrace", "--full", "-o", "loop.zip")
    with zipfile.ZipFile(tmp_path / "loop.zip") as archive:
        archive.extractall(tmp_path)
    markdown, attached = (tmp_path / "report.md").read_text(), (tmp_path / "trace.gstrace").read_bytes()
    assert all(each in markdown for each in (LOOP.strip(), "](cache.svg)", "request 0, prompt", "Proof: "))
    assert (tmp_path / "cache.svg").exists()
    again = next(line for line in markdown.splitlines() if line.startswith("python -m"))
    assert "Proof: " in python(*shlex.split(again)[2:]).stderr
    assert (tmp_path / "trace.gstrace").read_bytes() == attached

    python("genscope", "report", "loop.gstrace", "-o", "redacted.html", "--redact")
    assert not [
        each for each in ("alert", "loop.py", str(tmp_path)) if each in (tmp_path / "redacted.html").read_text()
    ]


@pytest.mark.parametrize(
    ("options", "mistake", "own", "due"),
    [
        (["--check"], "", 0, 0),
        (["--check"], "rotation from 0", 0, 1),
        (["--check"], "rotation from 0", 7, 7),
        (["--require", "reference-mismatch", "--no-verify"], "", 0, 1),
        (["--require", "reference-mismatch", "--verify"], "", 0, 0),
    ],
)
def test_the_exit_status_for_ci(python, tmp_path, options, mistake, own, due):
    assert python("genscope", "record", *options, "loop.py", mistake, own).returncode == due
    assert (tmp_path / "left-open.txt").read_text() == "kept"


def test_nothing_recorded_does_not_pass_a_check(python, tmp_path):
    (tmp_path / "idle.py").write_text("pass")
    assert [python("genscope", "record", *more, "idle.py").returncode for more in ([], ["--check"])] == [0, 2]


def test_a_run_has_its_findings(cli, path):
    model = llama()
    with genscope.record(model, path, verify=False) as run:
        model(PROMPT)
        assert run.findings == []
        restart_positions(model)
    assert [vars(each) for each in run.findings] == cli("check", run.path, status=1)["findings"] != []
    assert list(run.unchecked) == ["reference-mismatch"]
    with pytest.raises(AssertionError, match="position-continuity"):
        run.assert_clean()
    run.assert_clean(allow=["position-continuity"])
    with pytest.raises(AssertionError, match="no reference was run"):
        run.assert_clean(allow="position-continuity", require="reference-mismatch")
    with pytest.raises(genscope.InputError, match="no such rule"):
        run.assert_clean(require=["reference"])
    page = Page(run._repr_html_())
    assert (page.tags[0], "svg" in page.tags, run.findings[0].message in page.text) == ("article", True, True)


def test_a_run_without_steps_is_not_clean():
    with genscope.record(tf.GPT2LMHeadModel(tf.GPT2Config(n_layer=1, n_embd=12))) as run:
        pass
    with pytest.raises(genscope.InputError, match="no steps"):
        run.assert_clean()


def test_a_report_says_what_was_edited_by_hand(cli, path, tmp_path):
    cli("run", "--ids", "1,2,3", "--max-new-tokens", 4, "--edit", "2:shift-position by=3", "--trace", path, status=None)
    cli("report", path, "-o", tmp_path / "report.md")
    assert "`shift-position by=3` was made by hand at step 2" in (tmp_path / "report.md").read_text()


def test_pytest_fails_a_test_that_has_an_error_finding(python, tmp_path, cli):
    (tmp_path / "test_theirs.py").write_text(TESTS)

    def failed(*options):
        lines = python("pytest", "-rf", "-p", "no:cacheprovider", *options).stdout.splitlines()
        return [line.split("::")[1].split()[0] for line in lines if line.startswith("FAILED")]

    assert failed() == ["test_own_failure"]
    wrong = ["test_wrong_after_an_expected_exception", "test_wrong", "test_wrong_fixture", "test_wrong_early"]
    assert failed("--genscope") == ["test_own_failure", *wrong]
    kept = [cli("check", each, status=1)["findings"][0]["rule"] for each in (tmp_path / "genscope-traces").iterdir()]
    assert sorted(kept) == ["position-continuity"] * 3 + ["step-failed"]


OLD_PLUGGY = """
import pytest

def hookimpl(function=None, hookwrapper=False, tryfirst=False, trylast=False, mark=pytest.hookimpl):
    return mark(function, hookwrapper=hookwrapper, tryfirst=tryfirst, trylast=trylast)

pytest.hookimpl = hookimpl
"""


def test_pytest_is_not_broken_by_a_pluggy_without_wrappers(python, tmp_path):
    (tmp_path / "old_pluggy.py").write_text(OLD_PLUGGY)
    (tmp_path / "test_theirs.py").write_text("import sys\ndef test(): assert not {'torch', 'numpy'} & set(sys.modules)")
    options = ["pytest", "-p", "old_pluggy", "-p", "genscope.pytest_entry", "-W", "error"]
    assert python(*options, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1").returncode == 0
    refused = python(*options, "--genscope", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert (refused.returncode, "needs pytest 7 and pluggy 1.2" in refused.stderr) == (4, True), refused.stderr


AROUND_TESTS = """
import subprocess, sys, pytest
from zoo import Form, Net, decode

def wrong(): decode(Net(Form(mistake="rotation from 0")))

@pytest.fixture
def before(): wrong()
@pytest.fixture(scope="module")
def shared(): wrong()
@pytest.fixture
def after(): yield; wrong()
@pytest.fixture
def right(): decode(Net(Form()))

def test_before(before): pass
def test_shared(shared): pass
def test_after(after): pass
def test_child(): subprocess.run([sys.executable, "loop.py", "rotation from 0", "0"], check=True)
def test_right(right): pass

import unittest
class Skips(unittest.TestCase):
    def test_skips(self): wrong(); self.skipTest("no GPU")
"""


def test_pytest_judges_fixtures_children_and_imports(python, tmp_path):
    (tmp_path / "test_around.py").write_text(AROUND_TESTS)
    lines = python("pytest", "--genscope", "-rfE", "-p", "no:cacheprovider").stdout.splitlines()
    failed = {line.split()[1].split("::")[-1] for line in lines if line.startswith(("FAILED", "ERROR "))}
    assert failed == {"test_before", "test_shared", "test_after", "test_child", "test_skips"}

    for index, name in enumerate(["test_it.py", "conftest.py", "below/conftest.py"]):
        (file := tmp_path / str(index) / name).parent.mkdir(parents=True)
        file.write_text(AROUND_TESTS.split("@")[0] + "wrong()")
        file.with_name("test_nothing.py").write_text("def test_nothing(): pass")
        done = python("pytest", "--genscope", "-p", "no:cacheprovider", index)
        assert (done.returncode != 0, "position-continuity" in done.stdout) == (True, True), name
