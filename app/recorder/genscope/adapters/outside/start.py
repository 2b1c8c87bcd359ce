"""python start.py: a reference's process. What it is to do comes on standard input.

It loads the package from where this file lies, so the program's Python needs no genscope of its own.
"""

import contextlib
import ctypes
import importlib
import importlib.util
import json
import os
import shutil
import signal
import sys
import time

SET_DEATH_SIGNAL = 1  # for prctl


def main() -> None:
    began, given = time.monotonic(), json.load(sys.stdin)

    def leave(*_: object) -> None:
        shutil.rmtree(given["folder"], ignore_errors=True)
        os._exit(1)

    signal.signal(signal.SIGTERM, leave)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    ctypes.CDLL(None).prctl(SET_DEATH_SIGNAL, signal.SIGTERM)
    if os.getppid() != given["parent"]:
        leave()
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")  # if memory does run out, it goes before any other process
    package = os.path.abspath(os.path.join(__file__, *[os.pardir] * 3))
    sys.path[:] = given["job"]["search_path"]
    spec = importlib.util.spec_from_file_location("genscope", os.path.join(package, "__init__.py"))
    assert spec is not None
    assert spec.loader is not None
    sys.modules["genscope"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["genscope"])
    work = importlib.import_module(given["module"])
    with open(given["results"], "wb") as results:
        work.answer(work.Job.of(given["job"]), given["folder"], began + given["seconds"], results)
    os._exit(0)  # torch takes most of a second to unload


if __name__ == "__main__":
    main()
