"""`diff --run` on ports of Llama that share no module, name or layout."""

import shlex
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
IDS = "1,17,42,9,33,58,21,7,50,12,29,44"


@pytest.fixture
def against_plain(cli, checkpoints):
    def compare(mistake, *options, dtype="float32", status=1, port="fused"):
        def command(script, *more):
            return shlex.join(map(str, [sys.executable, HERE / script, checkpoints / "llama", dtype, IDS, *more]))

        plain, other = command("plain_llama.py"), command(f"{port}_llama.py", mistake)
        return cli("diff", "--run", plain, "--run", other, *options, status=status)

    return compare


@pytest.mark.parametrize(
    ("port", "variant", "dtype"), [("fused", "", "float32"), ("fused", "int8", "bfloat16"), ("flat", "", "bfloat16")]
)
def test_a_right_port_agrees(against_plain, port, variant, dtype):
    told = against_plain(variant, dtype=dtype, status=0, port=port)
    assert (told["diverged"], told["cause"]) == (False, None)
    assert len(told["parts"]) > 4
    assert not any("Not compared" in note for note in told["notes"] if variant != "int8")


@pytest.mark.parametrize(
    ("port", "mistake", "text"),
    [
        ("fused", "theta", "theta"),
        ("fused", "tiled", ".repeat("),
        ("fused", "window", "behind"),
        ("fused", "parallel", "self.second("),
        ("fused", "no_residual", "self.feed("),
        ("fused", "values_turned", "turn(v, table)"),
        ("fused", "keys_unpermuted", "torch.cat([interleave"),
        ("fused", "capped", "tanh"),
        ("fused", "shared_cache", "torch.zeros"),
        ("flat", "epsilon", "rms_norm"),
        ("flat", "forgets", "[self.keys, k]"),
        ("flat", "values_first", "[v, self.values]"),
        ("flat", "last_sum", "self.last("),
        ("flat", "skips", "torch.arange(start"),
    ],
)
def test_a_mistake_is_traced_to_its_line(against_plain, port, mistake, text):
    place = against_plain(mistake, port=port)["cause"]["places"][0]
    assert place["file"].endswith(f"{port}_llama.py")
    assert text in Path(place["file"]).read_text().splitlines()[place["line"] - 1]


def test_an_error_that_bfloat16_hides_is_found_in_float32(against_plain):
    cause = against_plain("faint", dtype="bfloat16")["cause"]
    assert cause["places"][0]["function"] == "Feed.forward"


def test_a_report_carries_the_comparison(against_plain, tmp_path):
    told = against_plain("unloaded", "-o", tmp_path / "bug.md")
    assert "feed.w2.weight" in told["message"]
    assert "never loaded" in (tmp_path / "bug.md").read_text()
