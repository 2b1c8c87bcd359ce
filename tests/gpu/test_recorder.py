import sys
from pathlib import Path

from stand_in import ARCHITECTURES, Machine, run


def test_the_checks_of_a_real_gpu_hold_under_the_stand_in():
    command = [sys.executable, Path(__file__).with_name("recorder_check.py"), "--stand-in", *ARCHITECTURES]
    result = run(command, Machine(devices=2, keeps_values=True))
    assert result.status == 0, result.output + result.log
    assert all(line.startswith("ok") for line in result.output.splitlines())
    assert not result.misuses
    assert result.rest.captured > 0
    assert result.rest.replays == 1
