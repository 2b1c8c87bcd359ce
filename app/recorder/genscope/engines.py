"""Has a serving engine recorded in whichever process runs its model: this one, a fork of it, or one that it starts."""

import json
import os
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from .errors import Remarks, warn
from .imports import AfterImport
from .output import Output
from .records.writer import close_if_idle

if TYPE_CHECKING:
    from .adapters.vllm.runner import RunnerTaps

VARIABLE = "GENSCOPE_RECORD"
RUNNER = "vllm.v1.worker.gpu.model_runner"


@dataclass
class Order:
    """It reaches a worker through the environment."""

    trace: str
    verify: bool
    command: list[str]
    script: str | None
    began: float


class Engines:
    current: "Engines | None" = None  # of this process

    def __init__(self, order: Order, output: Output | None) -> None:
        self._order, self._output = order, output
        self._taps: RunnerTaps | None = None
        Engines.current = self
        AfterImport(RUNNER, self._tap)

    def announce(self) -> None:
        """Once the program has imported an engine, so that other programs' environments stay as they are."""
        os.environ[VARIABLE] = json.dumps(asdict(self._order))

    def _tap(self) -> None:
        remarks = Remarks()
        with remarks:
            from .adapters.vllm.runner import RunnerTaps

            self._taps = RunnerTaps(self._own_output, self._order.verify)
            self._taps.add(sys.modules[RUNNER].GPUModelRunner)
        for note in remarks.notes:
            warn(f"vLLM cannot be recorded, and goes on without it: {note}")

    def _own_output(self) -> Output:
        if self._output is None or not self._output.is_ours():
            import multiprocessing.util

            self._output = Output(self._order.trace, self._order.command, self._order.script, began=self._order.began)
            # A process of `multiprocessing` runs these as it ends, and no exit handlers.
            multiprocessing.util.Finalize(None, self._close_worker, exitpriority=100)
        return self._output

    def _close_worker(self) -> None:
        assert self._output is not None
        try:
            self.close(verifies=True)
        finally:
            self._output.close()

    def close(self, verifies: bool) -> None:
        if self._taps is not None and self._output is not None and self._output.is_ours():
            self._taps.close(verifies)

    def close_for_workers(self) -> None:
        """In the program that started them, once it has ended."""
        trace = Path(self._order.trace)
        with Remarks():  # the verdict then says that a trace is incomplete
            for path in trace.parent.iterdir() if "vllm" in sys.modules else ():
                if path.name.startswith(f"{trace.stem}.") and path.suffix == trace.suffix:
                    close_if_idle(path)


def plug_in() -> None:
    """vLLM calls this in each of its processes. It does nothing unless `python -m genscope record` has asked."""
    if Engines.current is None and VARIABLE in os.environ:
        Engines(Order(**json.loads(os.environ[VARIABLE])), None)
