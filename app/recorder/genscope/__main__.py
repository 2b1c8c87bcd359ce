"""python -m genscope (record | audit | mcp) ..."""

import argparse
import importlib.util
import math
import os
import shutil
import sys
from pathlib import Path

from .base.errors import InputError, warn
from .base.process import VERSION
from .base.programs import NAME, find_checker
from .recording.program.launch import Options, Program

LEAST_MEGABYTES = 0.1
OF_THE_CHECKER = {
    "check": "say which step of a trace went wrong, and why",
    "show": "print what a trace holds",
    "diff": "explain the difference between two traces, checkpoints or programs",
    "report": "write a bug report, or a page with the views",
}


def megabytes(text: str) -> int:
    """In bytes."""
    if not LEAST_MEGABYTES <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a size of at least {LEAST_MEGABYTES} MB")
    return int(float(text) * 1e6)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m genscope")
    parser.add_argument("--version", action="version", version=f"genscope {VERSION}")
    commands = parser.add_subparsers(dest="command", required=True)
    record = commands.add_parser("record", help="run a script unchanged, and record every decoder that it calls")
    record.add_argument(
        "-o", "--output", metavar="TRACE", help="the .gstrace file to write (default: named after the script)"
    )
    either = argparse.BooleanOptionalAction
    record.add_argument(
        "--verify",
        action=either,
        help="compare every step with a cache-free pass, however long that takes; --no-verify compares none",
    )
    record.add_argument(
        "--check",
        action="store_true",
        help="if the script exits 0, exit 1 if an error was found and 3 if the verdict is incomplete",
    )
    record.add_argument(
        "--require",
        action="append",
        default=[],
        metavar="RULE",
        help="like --check, and also fail if this rule could not be checked",
    )
    record.add_argument(
        "--model", metavar="CHECKPOINT", help="hold the script's model to this checkpoint in transformers"
    )
    record.add_argument("--compiled", action=either, default=True, help="leave torch.compile on, or turn it off")
    record.add_argument("--max-size", type=megabytes, metavar="MB", help="keep only the latest steps, within this size")
    record.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    record.add_argument("script", metavar="SCRIPT [ARGS]", nargs=argparse.REMAINDER)
    audit = commands.add_parser("audit", help="drive a model through the usual ways to generate, and verify each")
    audit.add_argument("model", metavar="MODEL", help="a folder, a name, or FILE.py:FUNCTION that returns a model")
    audit.add_argument("--tiny", action="store_true", help="shrink the model's configuration, and use random weights")
    audit.add_argument(
        "--model", dest="checkpoint", metavar="CHECKPOINT", help="hold a port to this checkpoint in transformers"
    )
    audit.add_argument("--trust-remote-code", action="store_true", help="run the code that comes with the checkpoint")
    audit.add_argument("--json", action="store_true", help="print one JSON object")
    audit.add_argument(
        "-o",
        "--output",
        default="genscope-audit",
        metavar="FOLDER",
        help="the folder for the traces of failed scenarios",
    )
    commands.add_parser("mcp", help="serve genscope's tools to a coding agent, on standard input and output")
    for name, purpose in OF_THE_CHECKER.items():
        commands.add_parser(name, help=purpose)
    options = parser.parse_args()
    if options.command != "record":
        return options
    # argparse hands whatever follows a -- to the positional argument.
    options.words = (options.module or []) + options.script
    if options.words[:1] == ["--"]:
        del options.words[0]
    if options.model is not None and options.verify is False:
        record.error("--model cannot go with --no-verify")
    if not options.words:
        record.error("give a script, or -m and a module")
    return options


def serve_agent() -> None:
    if not all(map(importlib.util.find_spec, ("mcp", "resvg_py"))):
        raise InputError("mcp", f"it needs two more packages. To install: {sys.executable} -m pip install mcp resvg-py")
    from .agent.server import serve

    find_checker()
    serve()


def is_native(name: str) -> bool:
    path = shutil.which(name)
    if path is None or "python" in Path(path).name:
        return False
    with open(path, "rb") as file:
        return file.read(4) == b"\x7fELF"


def record_llama_cpp(options: argparse.Namespace) -> None:
    """The wheel's genscope-cli is not on the PATH."""
    if options.verify or options.require or options.model or options.max_size:
        raise InputError(options.words[0], "it is no Python script, so record takes only -o and --check for it")
    flags = ["--check"] * options.check + ["-o", options.output] * (options.output is not None)
    os.execv(find_checker(), [NAME, "record", *flags, "--", *options.words])


def main() -> None:
    try:
        if sys.argv[1:] and sys.argv[1] in OF_THE_CHECKER:
            # The checker may need a Python, and this one's environment need not be active.
            os.environ.setdefault("GENSCOPE_PYTHON", sys.executable)
            os.execv(find_checker(), [NAME, *sys.argv[1:]])
        options = parse()
        if options.command == "mcp":
            return serve_agent()
        if options.command == "record" and options.module is None and is_native(options.words[0]):
            record_llama_cpp(options)
        if options.command == "audit":
            from .audit.command import audit

            sys.exit(
                audit(
                    options.model,
                    Path(options.output),
                    options.tiny,
                    options.trust_remote_code,
                    options.json,
                    options.checkpoint,
                )
            )
        program = Program(
            Options(
                options.words,
                options.module is not None,
                options.output,
                options.verify,
                options.compiled,
                options.check,
                options.require,
                options.max_size,
                checkpoint=options.model,
            )
        )
    except InputError as error:
        warn(str(error))
        sys.exit(2)
    program.run()


if __name__ == "__main__":
    main()
