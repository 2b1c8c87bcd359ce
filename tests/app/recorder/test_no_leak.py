"""Traces and reports can be posted in public."""

import json
import os
import random
import shutil
import sqlite3
import subprocess
import sys
import zipfile
from contextlib import closing
from pathlib import Path

import torch
import zoo
from programs import NEW
from zoo import Form, Net, decode

from genscope.base.masking import by_patterns
from genscope.base.shell import join_command

SAMPLES = Path(__file__).parents[2] / "core" / "trace" / "samples"
KEY = "Zq8" * 12
# Each has a secret where {} stands.
SECRET = [
    'api_key = "{}"',
    "client = OpenAI(api_key='{}')",
    'login(token="{}")',
    '{{"password": "{}"}}',
    'os.environ["WANDB_API_KEY"] = "{}"',
    'parser.add_argument("--hf-token", default="{}")',
    "HF_TOKEN={} python run.py",
    "serve --api-key {} --port 80",
    "postgresql://me:{}@db/main",
    "https://host/v1?access_token={}&n=1",
    "Authorization: Bearer {}",
    "use hf_{} here",
    "ghp_{}",
    'API_KEY: Optional[str] = "{}"',
    'API_KEYS = ["first", "{}"]',
    'PASSWORD = """{}"""',
    'os.environ.get("API_KEY") or "{}"',
    'OPENAI_KEY = "{}"',
    'api_key_prod = "{}"',
    'auth=("bob", "{}")',
    '{{"Cookie": "session={}"}}',
    "--model_args pretrained=x,token={}",
    "Server=x;Pwd={};",
    "password = {}",
    "postgres://me:a/{}@db/main",
    "https://host/m.bin?sv=1&sig={}",
]
HARMLESS = [
    "--max-tokens 128 --max-new-tokens=256000 --tokenizer meta-llama/Llama-3.2-1B",
    'eos_token = "endoftext"; pad_token="<|finetune_right_pad_id|>"; --stop-token=ENDOFTURN',
    "next_token = logits.argmax(-1); token = tokenizer.decode(ids)",
    'api_key = os.environ["KEY"]; password=None; token=args.token; api_key: str',
    'cache["key"] = key_states; task-specific-fine-tuning-of-models',
    "https://huggingface.co/org/model@main http://host:8000/org/model@main",
    'INPUT_KEY = "input_ids"; api_key_file = "keys.txt"; Tell me the secret "rosebud" story',
    "token = candidates2[0]; token: 128009; token=layer12.weight",
]


def contents_of(path):
    if path.suffix != ".zip":
        return path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        return b"".join(map(archive.read, archive.namelist()))


def reports_of(cli, trace, *flags):
    for name in ("out.md", "out.html", "out.zip"):
        cli("report", trace, "-o", trace.with_name(name), *flags)
    return b"".join(contents_of(trace.with_name(name)) for name in ("out.md", "out.html", "out.zip"))


def test_the_recorder_masks_secrets_and_nothing_else():
    assert [line for line in SECRET if KEY[3:] in by_patterns(line.format(KEY))] == []
    assert list(map(by_patterns, HARMLESS)) == HARMLESS


def test_an_older_trace_is_masked_alike_on_export_and_is_not_rewritten(cli, path):
    lines = [line.format(f"{index:02}{KEY}") for index, line in enumerate(SECRET)] + HARMLESS
    fields = {
        "script": "\n".join(lines),
        "command": f"{Path.home()}/run.py --password 'two words' -o{Path.home()}/out --api-keys a 'two words2'",
    }
    with closing(sqlite3.connect(shutil.copyfile(SAMPLES / "version-2.gstrace", path))) as database, database:
        database.execute("UPDATE session SET info = json_patch(info, ?)", [json.dumps(fields)])
    before, posted = path.read_bytes(), reports_of(cli, path, "--full")
    assert [each for each in (KEY, "two words", f"{Path.home()}/") if each.encode() in posted] == []
    assert path.read_bytes() == before
    shutil.unpack_archive(path.with_name("out.zip"), path.parent)
    with closing(sqlite3.connect(path.with_name("trace.gstrace"))) as database:
        (script,) = database.execute("SELECT info ->> 'script' FROM session").fetchone()
    assert script.splitlines() == list(map(by_patterns, lines))


SCRIPT = """
import os, sys
from zoo import Form, Net, PROMPT
UPLOAD = "hf_{key}"
MINE = "a line far from the finding"



model = Net(Form(mistake="rotation from 0"))
model(PROMPT[:, :1], 6, model(PROMPT)[1])



raise RuntimeError(f"no login for {{sys.argv[2]}} or {{os.environ['DB_PASSWORD']}} in {{os.getcwd()}}\\x1b[2J\\u202e")
"""


def test_a_trace_holds_no_secret_and_a_report_only_the_lines_that_matter(python, tmp_path, cli, path):
    (tmp_path / "run.py").write_text(SCRIPT.format(key=KEY))
    variables = dict(HOME=str(tmp_path), DB_PASSWORD="correct-horse")
    done = python("genscope", "record", "run.py", "--api-key", "opensesame", **variables)
    assert [
        each for each in (KEY, "opensesame", "correct-horse", str(tmp_path)) if each.encode() in path.read_bytes()
    ] == []
    assert not set("\x1b\u202e") & set(done.stderr.partition("genscope: the verdict")[2])
    assert path.stat().st_mode & 0o777 == 0o600
    posted = reports_of(cli, path)
    assert (b"rotation from 0" in posted, b"far from the finding" in posted) == (True, False)
    assert b"far from the finding" in reports_of(cli, path, "--full")
    assert "\u202e" not in (tmp_path / "out.md").read_text() + (tmp_path / "out.html").read_text()


def test_a_report_holds_only_the_request_that_went_wrong(load, record, cli, path, read):
    def program(model):
        model.generate(torch.tensor([[71, 72, 73]]), **NEW)
        cache = model(torch.tensor([[5, 6, 7]])).past_key_values
        model(torch.tensor([[8]]), past_key_values=cache, position_ids=torch.tensor([[0]]))
        model.generate(torch.tensor([[74, 75, 76]]), **NEW)
        raise ValueError("no answer to the last prompt")

    due = record(load("llama"), program, throws=ValueError).findings()[:-1]
    assert b"the last prompt" not in reports_of(cli, path)
    cli("report", path, "-o", path.with_name("out.zip"))
    shutil.unpack_archive(path.with_name("out.zip"), path.parent)
    cut = read(path.with_name("trace.gstrace"))
    assert (cut.column("ids"), len(cut.requests), cut.findings()) == ([[[5, 6, 7]], [[8]]], 1, due)


def test_a_redacted_report_keeps_no_private_name(record, cli, path):
    class ProjectFalconError(Exception):
        pass

    def program(model):
        decode(model)
        raise ProjectFalconError("falcon")

    model = type("FalconNet", (Net,), {})(Form(mistake="rotation from 0", layers="ModuleDict"))
    model.body = torch.nn.ModuleDict({f"falcon_{name}": part for name, part in model.body.items()})
    kind = type("FalconPart", (zoo.Part,), {})
    for part in model.parts():
        part.__class__ = kind
    record(model, program, throws=ProjectFalconError)
    assert b"falcon" in reports_of(cli, path).lower()
    assert b"falcon" not in reports_of(cli, path, "--redact").lower()


def test_a_rewritten_file_keeps_its_mode(record, cli, path):
    record(Net(Form()), decode)
    cli("report", path, "-o", report := path.with_name("out.md"))
    for each in (path, report):
        each.chmod(0o640)
    record(Net(Form()), decode)
    cli("report", path, "-o", report)
    cli("run", "--ids", "1,2", "--max-new-tokens", 1, "--trace", path)
    assert [each.stat().st_mode & 0o777 for each in (path, report)] == [0o640] * 2


def test_a_shell_reads_back_every_word():
    chance = random.Random(0)
    letters = [
        "a",
        " ",
        "'",
        '"',
        "$",
        "`",
        "\\",
        "*",
        "~",
        "#",
        "%",
        "-",
        "!",
        "é",
        "\x1b",
        "\u202e",
        "\udcff",
        "\n",
        "\t",
    ]
    words = ["".join(chance.choices(letters, k=chance.randrange(6))) for _ in range(400)]
    command = join_command(words)
    assert not set("\x1b\u202e\udcff") & set(command)
    printed = subprocess.run(["sh", "-c", f"printf '%s\\0' {command}"], capture_output=True, check=True).stdout
    assert list(map(os.fsdecode, printed.split(b"\0")[:-1])) == words


def test_the_command_in_a_report_repeats_the_run(python, tmp_path, cli, path):
    (tmp_path / "run.py").write_text("import sys; from zoo import *; decode(Net(Form())); print(ascii(sys.argv))")
    first = python("genscope", "record", "--no-verify", "run.py", "it's $(touch x)", "", "\x1b[0m", "-o", "*")
    cli("report", path, "-o", tmp_path / "out.md")
    (line,) = [each for each in (tmp_path / "out.md").read_text().splitlines() if each.startswith("python -m")]
    environment = {"PATH": f"{Path(sys.executable).parent}:/usr/bin", "PYTHONPATH": str(Path(zoo.__file__).parent)}
    again = subprocess.run(["sh", "-c", line], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (again.stdout, "--no-verify" in line) == (first.stdout, True)
    assert "touch x" in first.stdout
