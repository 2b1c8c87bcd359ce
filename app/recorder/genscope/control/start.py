"""python start.py JOB [ARGS...]: serves the inherited channel with one of the modules beside this file.

It loads the package from where this file lies, so a Python needs no genscope of its own, and its path stays as it is.
"""

import importlib
import importlib.util
import os
import sys


def main() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    if sys.path and os.path.realpath(sys.path[0]) == os.path.realpath(here):
        sys.path[0] = os.devnull  # a script's own folder takes this place
    spec = importlib.util.spec_from_file_location("genscope", os.path.join(os.path.dirname(here), "__init__.py"))
    assert spec is not None
    assert spec.loader is not None
    sys.modules["genscope"] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    globals()["__package__"] = "genscope.control"  # so that this frame is not taken for the user's
    channel = importlib.import_module("genscope.control.channel").Channel.inherited()
    importlib.import_module(f"genscope.control.{sys.argv[1]}").serve(channel)


if __name__ == "__main__":
    main()
