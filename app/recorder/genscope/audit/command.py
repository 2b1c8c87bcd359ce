"""Loads the model, runs each scenario under the recorder, and prints what was found."""

import json
import re
import runpy
import sys
import tempfile
import textwrap
import traceback
import warnings
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from ..adapters.transformers.loading import model_class
from ..base.checkpoints import named_checkpoint
from ..base.errors import InputError, describe_error, printable
from ..base.programs import find_checker
from ..capture.taps.methods import parameters_in
from ..recording.api import record
from ..recording.checker import verdict_of
from ..records import files
from ..reference.plan import NOT_RETURNED
from .scenarios import NotApplicable, scenarios_for, text_config


@dataclass
class Case:
    name: str
    findings: list[dict[str, Any]] = field(default_factory=list)  # as genscope-cli gives them
    skipped: str | None = None
    unchecked: dict[str, str] = field(default_factory=dict)
    trace: str | None = None
    verdict: str | None = None  # unless it was skipped
    incomplete_because: list[str] = field(default_factory=list)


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


def load(name: str, is_tiny: bool, trusts: bool, checkpoint: str | None) -> Any:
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
    if not isinstance(model, torch.nn.Module):
        raise InputError(name, "it does not give a torch.nn.Module")
    if not hasattr(model, "generation_config") and checkpoint is None:
        raise InputError(
            name, "the model does not have transformers' generate method, so name its checkpoint with --model"
        )
    parameters = list(parameters_in(model.forward).values())
    needed = [
        each.name for each in parameters[1:] if each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD
    ]
    if not hasattr(model, "generation_config") and needed:
        raise InputError(
            name, f"its forward needs {needed[0]} beside the ids; record your own loop with --model instead"
        )
    return model.eval()


def is_refusal(error: Exception) -> bool:
    """Whether it says that the model has no such way: in so many words, or from transformers' checks of a call."""
    frame = [each for each, _ in traceback.walk_tb(error.__traceback__)][-1]
    is_check = frame.f_code.co_name.startswith("_validate") and "transformers" in str(frame.f_globals.get("__name__"))
    says_so = re.search(r"(not|n't|only)( \w+){0,3} (support|implement|compatib)|unsupported", str(error), re.I)
    return isinstance(error, NotImplementedError) or (isinstance(error, ValueError) and (is_check or bool(says_so)))


def run_case(model: Any, name: str, trace: Path, checkpoint: str | None = None) -> Case:
    try:
        with torch.no_grad(), record(model, trace, verify=True, checkpoint=checkpoint):
            scenarios_for(model)[name](model)
    except NotApplicable as reason:
        return Case(name, skipped=str(reason))
    except InputError:
        raise
    except Exception as error:
        # The trace has any other exception, and so any refusal that comes too late to be one.
        findings = verdict_of(trace)["findings"]
        is_at_once = [(each["step"], each["layer"]) for each in findings[:1]] == [(0, None)]
        if is_at_once and is_refusal(error) and name != "plain":
            return Case(name, skipped=describe_error(error))
    verdict = verdict_of(trace)
    unchecked = {rule: why for rule, why in verdict["unchecked_because"].items() if why != NOT_RETURNED}
    return Case(name, verdict["findings"], None, unchecked, None, verdict["verdict"], verdict["incomplete_because"])


def print_table(cases: list[Case]) -> None:
    for case in cases:
        first = min(case.findings, key=lambda finding: finding["severity"] != "error", default=None)
        outcome = "skipped" if case.skipped else "partly" if case.unchecked else "clean"
        lines = (
            [case.skipped] if case.skipped else [f"not checked [{rule}] {why}" for rule, why in case.unchecked.items()]
        )
        if first is not None:
            outcome, lines = (
                first["severity"],
                [f"[{first['rule']}] {first['message']}", *filter(None, [first["proof"]])],
            )
        if case.verdict == "incomplete":
            outcome, lines = "incomplete", case.incomplete_because + (lines if first else [])
        wrapped = [part for line in lines for part in textwrap.wrap(printable(line), 88)]
        wrapped += [printable(case.trace)] if case.trace else []
        print((f"{case.name:18}{outcome:12}" + ("\n" + " " * 30).join(wrapped)).rstrip())


def audit(name: str, folder: Path, is_tiny: bool, trusts: bool, as_json: bool, checkpoint: str | None = None) -> int:
    """Gives the exit status."""
    find_checker()
    if folder.exists() and not folder.is_dir():
        raise InputError(folder, "not a folder")
    warnings.simplefilter("ignore")
    checkpoint = checkpoint and str(named_checkpoint(checkpoint))
    model, cases = load(name, is_tiny, trusts, checkpoint), []
    with tempfile.TemporaryDirectory() as scratch:
        for number, scenario in enumerate(scenarios := scenarios_for(model), 1):
            print(f"[{number}/{len(scenarios)}] {scenario}", file=sys.stderr, flush=True)
            trace = Path(scratch) / f"{scenario}.gstrace"
            cases.append(case := run_case(model, scenario, trace, checkpoint if number == 1 else None))
            if case.findings or case.incomplete_because:
                files.copy(trace, folder / trace.name)
                case.trace = str(folder / trace.name)
    if as_json:
        print(json.dumps({"cases": list(map(asdict, cases))}))
    else:
        print_table(cases)
    verdicts = {case.verdict for case in cases}
    return 1 if "errors" in verdicts else 3 if "incomplete" in verdicts else 0
