"""Starts that process, and waits for it."""

import json
import math
import os
import subprocess
import tempfile
from dataclasses import asdict
from pathlib import Path

from ...base.children import VARIABLE, Unrecorded
from ...base.errors import is_interrupt
from ...reference.budget import OUT_OF_TIME
from .checkpoint import Checkpoint

START = Path(__file__).with_name("start.py")
SHARE_OF_PASSES = 0.9  # the rest is for the pass that is running when the time is up
INTERRUPTED = "the reference was interrupted"
ENDED_EARLY = (
    "the reference's process ended before it returned a result, possibly because the machine ran out of memory"
)


def run_outside(module: str, job: Checkpoint, seconds: float, may_skip: bool = False) -> tuple[bytes, str]:
    """What the `answer` of that module writes for the job, with the reason if it did not end.

    Ctrl-C is meant for the program, unless that has ended and the user `may_skip` this.
    """
    with tempfile.TemporaryDirectory(prefix="genscope-") as folder, tempfile.TemporaryFile() as results:
        inherited = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", VARIABLE)}
        settings = {"HF_HUB_OFFLINE": "1", "HF_MODULES_CACHE": folder, "TMPDIR": folder, "CUDA_VISIBLE_DEVICES": ""}
        given = {"job": asdict(job), "folder": folder, "results": results.fileno(), "parent": os.getpid()}
        try:
            status = subprocess.run(
                [job.python, START],
                input=json.dumps(given | {"module": module, "seconds": SHARE_OF_PASSES * seconds}).encode(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=Unrecorded(inherited | settings),
                cwd=folder,
                pass_fds=[results.fileno(), *job.descriptors()],
                timeout=None if seconds == math.inf else seconds,
                check=False,
            ).returncode
            problem = ENDED_EARLY if status else ""
        except subprocess.TimeoutExpired:
            problem = OUT_OF_TIME
        except KeyboardInterrupt:
            if not may_skip:
                raise
            problem = INTERRUPTED
        except OSError as error:
            if is_interrupt(error):
                raise
            problem = ENDED_EARLY
        results.seek(0)
        return results.read(), problem
