"""Starts the recorder in a Python that a recorded program has started, and leaves no sign of itself.

Any Python may run this, so it must parse on old ones.
"""

import importlib
import importlib.util
import os
import sys


def take_order(here: str) -> "str | None":
    sys.path[:] = [each for each in sys.path if each != here]
    rest = [each for each in os.environ.pop("PYTHONPATH", here).split(os.pathsep) if each != here]
    if rest:
        os.environ["PYTHONPATH"] = os.pathsep.join(rest)
    return os.environ.pop("GENSCOPE_RECORD", None)


def run_the_real_one() -> None:
    own = sys.modules.pop("sitecustomize")
    try:
        if importlib.util.find_spec("sitecustomize") is not None:
            importlib.import_module("sitecustomize")
    finally:
        sys.modules.setdefault("sitecustomize", own)


def start(package: str, order: str) -> None:
    """From where this file lies, so that this Python needs no genscope of its own."""
    spec = importlib.util.spec_from_file_location("genscope", os.path.join(package, "__init__.py"))
    if "genscope" not in sys.modules and spec is not None and spec.loader is not None:
        sys.modules["genscope"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["genscope"])
    importlib.import_module("genscope.recording.program.whole_process").obey(order)


def main() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    order = take_order(here)
    try:
        run_the_real_one()
    finally:
        if order is not None and sys.version_info >= (3, 10):
            start(os.path.dirname(here), order)


if __name__ == "sitecustomize":
    main()
