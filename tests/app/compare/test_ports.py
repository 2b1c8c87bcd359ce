"""`diff --run` on two ports of Llama that share no module, name or layout."""

import shlex
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
IDS = "1,17,42,9,33,58,21,7,50,12,29,44"


@pytest.fixture
def against_plain(cli, checkpoints):
    def compare(mistake, *options, dtype="float32", status=1):
        def command(script, *more):
            return shlex.join(map(str, [sys.executable, HERE / script, checkpoints / "llama", dtype, IDS, *more]))

        plain, fused = command("plain_llama.py"), command("fused_llama.py", mistake)
        return cli("diff", "--run", plain, "--run", fused, *options, status=status)

    return compare


@pytest.mark.parametrize(("variant", "dtype"), [("", "float32"), ("int8", "bfloat16")])
def test_a_right_port_agrees(against_plain, variant, dtype):
    told = against_plain(variant, dtype=dtype, status=0)
    assert (told["diverged"], told["cause"]) == (False, None)
    assert len(told["parts"]) > 4


@pytest.mark.parametrize(
    ("mistake", "text"),
    [
        ("theta", "theta"),
        ("tiled", ".repeat("),
        ("relu", "F.relu"),
        ("window", "behind"),
    ],
)
def test_a_mistake_is_traced_to_its_line(against_plain, mistake, text):
    place = against_plain(mistake)["cause"]["places"][0]
    assert place["file"].endswith("fused_llama.py")
    assert text in (HERE / "fused_llama.py").read_text().splitlines()[place["line"] - 1]


def test_a_report_carries_the_comparison(against_plain, tmp_path):
    told = against_plain("unloaded", "-o", tmp_path / "bug.md")
    assert "feed.w2.weight" in told["message"]
    assert "never loaded" in (tmp_path / "bug.md").read_text()
