"""With `--verify`, a NaN is traced to the operation that makes it."""

import subprocess
import sys

PROGRAM = """\
import sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
class Root(torch.nn.Module):
    def forward(self, x):
        return torch.sqrt(x)
model.model.layers[1].mlp.act_fn = Root()
model.generate(torch.tensor([[5, 6, 7, 30]]), max_new_tokens=2, do_sample=False)
"""


def test_the_operation_and_its_line_are_named(cli, checkpoints, tmp_path):
    (script := tmp_path / "program.py").write_text(PROGRAM)
    record = [sys.executable, "-m", "genscope", "record", "--verify", "-o", tmp_path / "run.gstrace"]
    subprocess.run([*record, script, checkpoints / "llama"], check=True, timeout=600)
    finding = cli("check", tmp_path / "run.gstrace", status=1)["findings"][0]
    assert (finding["rule"], finding["layer"], finding["places"][0]["line"]) == ("non-finite", 1, 5)
    assert "`sqrt`" in finding["message"]
