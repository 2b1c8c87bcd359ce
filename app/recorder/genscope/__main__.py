"""python -m genscope record [--verify] -o TRACE (SCRIPT | -m MODULE) [ARGS...]"""

import argparse
import sys

from .errors import InputError, warn
from .launch import Program
from .process import VERSION


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m genscope")
    parser.add_argument("--version", action="version", version=f"genscope {VERSION}")
    commands = parser.add_subparsers(dest="command", required=True)
    record = commands.add_parser("record", help="run a script unchanged, and record every decoder that it calls")
    record.add_argument("-o", "--output", required=True, metavar="TRACE", help="the .gstrace to write")
    record.add_argument("--verify", action="store_true", help="compare each step with a cache-free forward pass")
    record.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    record.add_argument("script", metavar="SCRIPT [ARGS]", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    # argparse hands whatever follows a -- to the positional argument.
    options.words = (options.module or []) + options.script
    if options.words[:1] == ["--"]:
        del options.words[0]
    if not options.words:
        record.error("give a script, or -m and a module")
    return options


def main() -> None:
    options = parse()
    try:
        program = Program(options.words, options.module is not None, options.output, options.verify)
    except InputError as error:
        warn(str(error))
        sys.exit(2)
    program.run()


if __name__ == "__main__":
    main()
