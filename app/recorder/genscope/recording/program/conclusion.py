"""How `python -m genscope record` ends: with the verdict, the trace's path and the next command."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from ...base.errors import InputError, warn
from ...base.shell import shell_word
from ..checker import run_checker


def tell_verdict(traces: list[Path], required: Sequence[str] = ()) -> int:
    """On standard error. Gives the status that `genscope-cli check` has."""
    if not traces:
        return 2
    name = shell_word(str(traces[0]))
    try:
        done = run_checker("check", traces[0], *(f"--require={rule}" for rule in required))
    except InputError as error:
        warn(f"{error}\nThe trace is {name}")
        return 2
    page = shell_word(str(traces[0].with_suffix(".html")))
    command = f"genscope {name}" if shutil.which("genscope") else f"python -m genscope report {name} --full -o {page}"
    warn(f"the verdict on {name}\n{done.stdout}To see its steps: {command}")
    return done.returncode
