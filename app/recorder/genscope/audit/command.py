"""Loads the model, runs each scenario under the recorder, and prints what was found."""

import json
import runpy
import shutil
import sys
import tempfile
import textwrap
import warnings
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from ..adapters.transformers.loading import model_class
from ..api import record
from ..checker import find_checker, verdict_of
from ..errors import InputError, describe_error
from ..reference.plan import NOT_RETURNED
from ..run import CUT_SHORT
from .scenarios import SCENARIOS, NotApplicable, text_config


@dataclass
class Case:
    name: str
    findings: list[dict[str, Any]] = field(default_factory=list)  # as genscope-cli gives them
    skipped: str | None = None
    unchecked: dict[str, str] = field(default_factory=dict)
    trace: str | None = None

    def has_error(self) -> bool:
        return any(finding["severity"] == "error" for finding in self.findings)


def from_checkpoint(name: str, is_tiny: bool, trusts: bool) -> Any:
    import transformers

    from .tiny import tiny_model

    transformers.logging.set_verbosity_error()
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=trusts)
    has_no_weights = Path(name).is_dir() and not any(
        each.suffix in (".safetensors", ".bin") for each in Path(name).iterdir()
    )
    if is_tiny or has_no_weights:
        return tiny_model(text_config(config))
    # In float32, rounding hides the least.
    return model_class(config, trusts).from_pretrained(name, trust_remote_code=trusts).float()


def load(name: str, is_tiny: bool, trusts: bool) -> Any:
    file, _, function = name.rpartition(":")
    try:
        if file.endswith(".py"):
            sys.path.insert(0, str(Path(file).resolve().parent))
            if not callable(make := runpy.run_path(file).get(function)):
                raise LookupError(f"the file has no function {function}")
            model = make()
        else:
            model = from_checkpoint(name, is_tiny, trusts)
    except Exception as error:
        raise InputError(name, f"cannot be loaded: {describe_error(error)}") from None
    if not isinstance(model, torch.nn.Module) or not hasattr(model, "generation_config"):
        raise InputError(name, "not a model with transformers' generate; record your own loop with --verify instead")
    return model.eval()


def run_case(model: Any, name: str, trace: Path) -> Case:
    try:
        with torch.no_grad(), record(model, trace, verify=True):
            SCENARIOS[name](model)
    except NotApplicable as reason:
        return Case(name, skipped=str(reason))
    except InputError:
        raise
    except Exception as error:
        # A refusal before the first step is how a model says that it has no such way. The trace has any other.
        places = [(each["step"], each["layer"]) for each in verdict_of(trace)["findings"][:1]]
        if not places or (isinstance(error, ValueError | NotImplementedError) and places == [(0, None)]):
            return Case(name, skipped=describe_error(error))
    verdict = verdict_of(trace)
    unchecked = {rule: why for rule, why in verdict["unchecked_because"].items() if why != NOT_RETURNED}
    if not verdict["complete"]:
        unchecked["every rule"] = CUT_SHORT
    return Case(name, verdict["findings"], unchecked=unchecked)


def print_table(cases: list[Case]) -> None:
    for case in cases:
        first = next(iter(case.findings), None)
        outcome = "skipped" if case.skipped else first["severity"] if first else "partly" if case.unchecked else "clean"
        lines = (
            [case.skipped] if case.skipped else [f"not checked [{rule}] {why}" for rule, why in case.unchecked.items()]
        )
        if first is not None:
            lines = [f"[{first['rule']}] {first['message']}", *filter(None, [first["proof"]])]
        wrapped = [part for line in lines for part in textwrap.wrap(line, 90)] + ([case.trace] if case.trace else [])
        print((f"{case.name:18}{outcome:10}" + ("\n" + " " * 28).join(wrapped)).rstrip())


def audit(name: str, folder: Path, is_tiny: bool, trusts: bool, as_json: bool) -> int:
    """Gives the exit status."""
    find_checker()
    if folder.exists() and not folder.is_dir():
        raise InputError(folder, "not a folder")
    warnings.simplefilter("ignore")
    model, cases = load(name, is_tiny, trusts), []
    with tempfile.TemporaryDirectory() as scratch:
        for number, scenario in enumerate(SCENARIOS, 1):
            print(f"[{number}/{len(SCENARIOS)}] {scenario}", file=sys.stderr, flush=True)
            trace = Path(scratch) / f"{scenario}.gstrace"
            cases.append(case := run_case(model, scenario, trace))
            if case.findings:
                try:
                    folder.mkdir(parents=True, exist_ok=True)
                    case.trace = str(shutil.copy(trace, folder))
                except OSError as error:
                    raise InputError(folder, f"cannot be written: {error.strerror}") from None
    if as_json:
        print(json.dumps({"cases": list(map(asdict, cases))}))
    else:
        print_table(cases)
    return int(any(case.has_error() for case in cases))
