"""Has a serving engine recorded in whichever process runs its model: this one, a fork of it, or one that it starts."""

import functools
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from .children import VARIABLE
from .errors import Remarks
from .imports import AfterImport
from .output import Output

VLLM_RUNNER = "vllm.v1.worker.gpu.model_runner"


class EngineTaps(Protocol):
    def close(self) -> None: ...


def tap_vllm(output: Output) -> EngineTaps:
    from .adapters.vllm.runner import RunnerTaps

    taps = RunnerTaps(output)
    taps.add(sys.modules[VLLM_RUNNER].GPUModelRunner)
    return taps


def tap_sglang(output: Output) -> EngineTaps:
    from .adapters.sglang.scheduler import SchedulerTaps

    taps = SchedulerTaps(output)
    taps.add()
    return taps


@dataclass(frozen=True)
class Engine:
    name: str
    module: str  # it is tapped once this has been imported
    tap: Callable[[Output], EngineTaps]

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]


ENGINES = (
    Engine("vLLM", VLLM_RUNNER, tap_vllm),
    Engine("SGLang", "sglang.srt.managers.scheduler", tap_sglang),
)


class Engines:
    is_started = False  # in this process

    def __init__(self, output: Output) -> None:
        self._output = output
        self._taps: list[EngineTaps] = []
        Engines.is_started = True
        self._waiting = [AfterImport(engine.package, self._announce) for engine in ENGINES]
        self._waiting += [AfterImport(engine.module, functools.partial(self._tap, engine)) for engine in ENGINES]

    def _announce(self) -> None:
        """An engine hands `os.environ` on to its workers on other machines."""
        os.environ[VARIABLE] = self._output.order.encoded()

    def _tap(self, engine: Engine) -> None:
        remarks = Remarks()
        with remarks:
            self._taps.append(engine.tap(self._output))
        for note in remarks.notes:
            self._output.lose(f"{engine.name} cannot be recorded, and goes on without it: {note}")

    def cancel(self) -> None:
        for each in self._waiting:
            each.cancel()

    def close(
        self,
    ) -> None:
        for taps in self._taps:
            taps.close()


def plug_in() -> None:
    """An engine calls this in each of its processes. It does nothing unless `python -m genscope record` has asked."""
    if not Engines.is_started and VARIABLE in os.environ:
        from .process_recording import obey

        obey(os.environ[VARIABLE])
