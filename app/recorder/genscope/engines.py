"""Has a serving engine recorded in whichever process runs its model: this one, a fork of it, or one that it starts."""

import functools
import json
import os
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Protocol

from .errors import Remarks, warn
from .imports import AfterImport
from .output import Output
from .records.writer import close_if_idle

VARIABLE = "GENSCOPE_RECORD"
VLLM_RUNNER = "vllm.v1.worker.gpu.model_runner"


class EngineTaps(Protocol):
    def close(self, verifies: bool) -> None: ...


def tap_vllm(output: Callable[[], Output], verify: bool) -> EngineTaps:
    from .adapters.vllm.runner import RunnerTaps

    taps = RunnerTaps(output, verify)
    taps.add(sys.modules[VLLM_RUNNER].GPUModelRunner)
    return taps


def tap_sglang(output: Callable[[], Output], verify: bool) -> EngineTaps:
    from .adapters.sglang.scheduler import SchedulerTaps

    taps = SchedulerTaps(output, verify)
    taps.add()
    return taps


@dataclass(frozen=True)
class Engine:
    name: str
    module: str  # it is tapped once this has been imported
    tap: Callable[[Callable[[], Output], bool], EngineTaps]

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]


ENGINES = (
    Engine("vLLM", VLLM_RUNNER, tap_vllm),
    Engine("SGLang", "sglang.srt.managers.scheduler", tap_sglang),
)


@dataclass
class Order:
    """It reaches a worker through the environment."""

    trace: str
    verify: bool
    command: list[str]
    script: str | None
    began: float
    most_bytes: int | None


class Engines:
    current: "Engines | None" = None  # of this process

    def __init__(self, order: Order, output: Output | None) -> None:
        self._order, self._output = order, output
        self._taps: list[EngineTaps] = []
        Engines.current = self
        for engine in ENGINES:
            AfterImport(engine.package, self.announce)
            AfterImport(engine.module, functools.partial(self._tap, engine))

    def announce(self) -> None:
        """Once the program has imported an engine, so that other programs' environments stay as they are."""
        os.environ[VARIABLE] = json.dumps(asdict(self._order))

    def _tap(self, engine: Engine) -> None:
        remarks = Remarks()
        with remarks:
            self._taps.append(engine.tap(self._own_output, self._order.verify))
        for note in remarks.notes:
            warn(f"{engine.name} cannot be recorded, and goes on without it: {note}")

    def _own_output(self) -> Output:
        if self._output is None or not self._output.is_ours():
            import multiprocessing.util

            order = self._order
            self._output = Output(
                order.trace, order.command, order.script, began=order.began, most_bytes=order.most_bytes
            )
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
        if self._output is not None and self._output.is_ours():
            for taps in self._taps:
                taps.close(verifies)

    def close_for_workers(self) -> None:
        """In the program that started them, once it has ended."""
        trace = Path(self._order.trace)
        with Remarks():  # the verdict then says that a trace is incomplete
            for path in trace.parent.iterdir() if any(each.package in sys.modules for each in ENGINES) else ():
                if path.name.startswith(f"{trace.stem}.") and path.suffix == trace.suffix:
                    close_if_idle(path, str(self._order.began))


def plug_in() -> None:
    """An engine calls this in each of its processes. It does nothing unless `python -m genscope record` has asked."""
    if Engines.current is None and VARIABLE in os.environ:
        Engines(Order(**json.loads(os.environ[VARIABLE])), None)
