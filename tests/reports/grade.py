"""Records each re-created bug report with and without its bug, and grades the first finding.

usage: python tests/reports/grade.py [-v] [KIND | CASE]...
"""

import contextlib
import importlib
import pkgutil
import re
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import bugs
import torch
import transformers
from case import CASES

from genscope.recording.checker import verdict_of
from genscope.recording.destination import output_at
from genscope.recording.recorder import Recorder


def all_cases():
    for module in pkgutil.iter_modules(bugs.__path__):
        importlib.import_module(f"bugs.{module.name}")
    return CASES


def findings_of(case, wrong):
    """As `python -m genscope record --verify` would find them."""
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder) / "run.gstrace"
        torch.manual_seed(0)
        with contextlib.suppress(*[Exception] * wrong), torch.no_grad(), Recorder(output_at(trace), True) as recorder:
            recorder.watch_new_models()
            case.program(wrong)
        return verdict_of(trace)["findings"]


def grade(case, findings):
    if not findings:
        return "missed"
    first = findings[0]
    if case.steps and first["step"] not in case.steps:
        return "elsewhere"
    # A message can quote the case's own function, whose name gives the bug away.
    told = f"{first['rule']}: {first['message']}".replace(case.program.__name__, "")
    return "named" if re.search(case.says, told, re.IGNORECASE) else "located"


def main(words):
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    chosen, counts = [word for word in words if word != "-v"], Counter()
    for case in all_cases():
        program = case.program
        if chosen and not {program.__name__, case.kind} & set(chosen):
            continue
        findings, alarms = findings_of(case, True), findings_of(case, False)
        mark = grade(case, findings)
        counts.update([mark, *["false alarms"] * bool(alarms)])
        if mark != "named" or "-v" in words:
            told = "{step}, {rule}: {message} {proof}".format(**findings[0]) if findings else "nothing"
            print(f"{mark.upper():10}{program.__name__}\n    bug:  {program.__doc__}\n    told: {told}")
        if alarms:
            print(f"NOT CLEAN {program.__name__}\n    {alarms[0]['rule']}: {alarms[0]['message']}")
    print(dict(counts))


if __name__ == "__main__":
    main(sys.argv[1:])
