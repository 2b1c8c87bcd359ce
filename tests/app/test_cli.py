import sqlite3
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from safetensors.numpy import load_file

PROMPT = ("--prompt", "Once upon a time,")


def test_run_writes_the_logits_of_transformers(cli, checkpoints, tmp_path):
    answers = load_file(checkpoints / "llama.answers")
    np.save(tmp_path / "rows.npy", answers["rows"][0, 2:5])
    ids = ",".join(str(int(token)) for token in answers["ids"][0, :2])
    inputs = ("--ids", ids, "--embeds", tmp_path / "rows.npy")
    out = cli("run", checkpoints / "llama", *inputs, "--max-new-tokens", 1, "--logits", tmp_path / "logits.npy")
    assert out["rows"] == [{"ids": [int(answers["logits"][0, 4].argmax())], "text": None}]
    np.testing.assert_allclose(np.load(tmp_path / "logits.npy"), answers["logits"][:1, 4:5], atol=1e-3)


def test_show_and_restart(cli, tmp_path):
    whole = cli("run", *PROMPT, "--max-new-tokens", 6, "--trace", tmp_path / "a.gstrace")
    assert whole["rows"][0]["text"] == " Mia went to the garden."
    steps = cli("show", tmp_path / "a.gstrace")["steps"]
    assert [(step["past"], step["fed"]) for step in steps[:2]] == [(0, 5), (5, 1)]
    rest = cli("run", "--from", f"{tmp_path}/a.gstrace@1", "--max-new-tokens", 4)
    assert rest["rows"][0]["ids"] == whole["rows"][0]["ids"][2:]


def test_a_bug_garbles_the_demo_and_allow_clears_the_status(cli, build, tmp_path):
    prefix = ("--embeds", build / "share/genscope/demo/sea.npy", "--max-new-tokens", 12)
    assert "went to the sea." in cli("run", *prefix)["rows"][0]["text"]
    broken = cli("run", *prefix, "--fault", "refeed-single-embedding", "--trace", tmp_path / "a.gstrace", status=1)
    assert "went to" not in broken["rows"][0]["text"]
    checked = cli("check", tmp_path / "a.gstrace", "--allow", "input-continuity")
    assert checked["findings"] == broken["findings"]
    assert (checked["unchecked"], checked["reference"]["judged"]) == ([], 12)
    assert "input-continuity" in cli("check", tmp_path / "a.gstrace", "--allow", "continuity", status=2)


def test_replay_notices_other_weights(cli, checkpoints, tmp_path):
    cli("run", checkpoints / "llama", "--ids", "5,6", "--top-k", 9, "--max-new-tokens", 8, "--trace", tmp_path / "a")
    assert not cli("replay", tmp_path / "a")["diverged"]
    other = cli("replay", tmp_path / "a", "--model", checkpoints / "llama-yarn", status=1)
    assert (other["step"], other["position"], other["layer"]) == (0, 0, 0)


def redacted_contents(cli, folder, *inputs):
    folder.mkdir()
    fault = ("--prefill-chunk", 2, "--fault", "state-dropped-between-chunks", "--max-new-tokens", 3)
    found = cli("run", *inputs, *fault, "--trace", folder / "a.gstrace", status=1)["findings"]
    assert [each["rule"] for each in found] == ["state-continuity", "reference-mismatch"]
    cli("report", folder / "a.gstrace", "-o", folder / "a.zip", "--redact")
    zipfile.ZipFile(folder / "a.zip").extractall(folder)
    state, reference = cli("check", folder / "trace.gstrace", status=1)["findings"]
    words = dict.fromkeys(("message", "facts", "cause", "fix"))
    assert (state, reference | words) == (found[0] | {"part": None}, found[1] | words | {"part": None})
    assert str(folder).encode() not in (folder / "trace.gstrace").read_bytes()
    database = sqlite3.connect(folder / "trace.gstrace")
    database.execute("UPDATE steps SET seconds = 0")
    return (folder / "report.md").read_text(), list(database.iterdump())


def test_two_secrets_of_one_length_redact_to_the_same_report(cli, tmp_path):
    contents = []
    for seed, prompt in enumerate(("Tom went to the moon", "Ada found a red tulip")):
        np.save(tmp_path / f"secret{seed}.npy", np.random.default_rng(seed).normal(0, 0.03, (2, 96)))
        ids = ",".join(map(str, cli("tokenize", "--prompt", prompt)["ids"][:4]))
        contents.append(
            redacted_contents(cli, tmp_path / str(seed), "--ids", ids, "--embeds", tmp_path / f"secret{seed}.npy")
        )
    assert contents[0] == contents[1]


def test_redaction_hides_the_name_of_a_local_model(cli, checkpoints, tmp_path):
    cli("run", checkpoints / "llama-yarn", "--ids", 5, "--max-new-tokens", 1, "--trace", tmp_path / "a.gstrace")
    cli("report", tmp_path / "a.gstrace", "-o", tmp_path / "a.zip", "--redact")
    archive = zipfile.ZipFile(tmp_path / "a.zip")
    assert not any(b"yarn" in archive.read(name) for name in archive.namelist())


def test_a_report_keeps_text_as_text(cli, tmp_path):
    cli("run", "--prompt", "``<img src=x>\n| @me \x1b[2J", "--max-new-tokens", 1, "--trace", tmp_path / "a b.gstrace")
    cli("report", tmp_path / "a b.gstrace", "-o", tmp_path / "r.md")
    report = (tmp_path / "r.md").read_text()
    assert r'``` "``<img src=x>\n| @me \x1b[2J" ```' in report
    assert "genscope-cli replay 'a b.gstrace'" in report


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (("run", "absent", "--ids", "1"), "absent"),
        (("run", "--ids", "99999"), "99999"),
        (("run", "--ids", "1", "--devices", "cuda:63"), "cuda:63"),
        (("run", "--ids", "1", "--fault", "refeed"), "refeed-single-embedding"),
        (("show", __file__), "not a genscope trace"),
    ],
)
def test_bad_input_exits_2(cli, arguments, says):
    assert says in cli(*arguments, status=2)


def test_the_window_takes_a_screenshot_without_a_display(build, tmp_path):
    if not (build / "bin" / "genscope").exists():
        pytest.skip("the window is not built")
    command = [build / "bin" / "genscope", "--step", "3", "--screenshot", tmp_path / "a.png"]
    subprocess.run(command, env={"HOME": str(tmp_path), "LANG": "C.UTF-8"}, check=True, timeout=300)
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_the_window_compares_two_scripts_that_it_is_given(build, tmp_path):
    if not (build / "bin" / "genscope").exists():
        pytest.skip("the window is not built")
    for name in ("good", "bad"):
        (tmp_path / f"{name}.py").write_text(
            "import pathlib, torch, transformers as tf\n"
            "config = tf.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=16)\n"
            "torch.manual_seed(0)\n"
            "tf.GPT2LMHeadModel(config).eval()(torch.tensor([[1, 2]]))\n"
            "pathlib.Path(__file__).with_suffix('.ran').touch()\n"
        )
    command = [build / "bin" / "genscope", "good.py", "bad.py", "--python", sys.executable, "--screenshot", "a.png"]
    subprocess.run(command, cwd=tmp_path, env={"HOME": str(tmp_path), "LANG": "C.UTF-8"}, check=True, timeout=300)
    assert {each.stem for each in tmp_path.glob("*.ran")} == {"good", "bad"}
