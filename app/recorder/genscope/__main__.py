"""python -m genscope record [--verify] -o TRACE SCRIPT [ARGS...]"""

import argparse
import os
import runpy
import sys
from pathlib import Path

from .recorder import Recorder
from .session import VERSION, InputError


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m genscope")
    parser.add_argument("--version", action="version", version=f"genscope {VERSION}")
    commands = parser.add_subparsers(dest="command", required=True)
    record = commands.add_parser("record", help="run a script unchanged, and record every decoder that it calls")
    record.add_argument("-o", "--output", required=True, metavar="TRACE", help="the .gstrace to write")
    record.add_argument("--verify", action="store_true", help="compare each step with a cache-free forward pass")
    record.add_argument("script", metavar="SCRIPT")
    record.add_argument("arguments", metavar="ARGS", nargs=argparse.REMAINDER)
    return parser.parse_args()


def main() -> int:
    options = parse()
    try:
        if not Path(options.script).is_file():
            raise InputError(options.script, "no such script")
        sys.argv = [options.script, *options.arguments]
        recorder = Recorder(options.output, verify=options.verify)
    except InputError as error:
        print(f"genscope: {error}", file=sys.stderr)
        return 2
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(options.script))
    with recorder:
        recorder.watch_new_models()
        try:
            runpy.run_path(options.script, run_name="__main__")
        except SystemExit as leaving:
            if not leaving.code:
                recorder.wait_for_threads()
            raise
        recorder.wait_for_threads()
    return 0


if __name__ == "__main__":
    sys.exit(main())
