"""The taps on SGLang's scheduler process."""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ...base.errors import Remarks
from ...base.imports import AfterImport
from ...capture.taps.methods import Arguments, Observer, Proceed, Taps
from ...records.output import Output
from ..servers.served_model import References
from .describe import checkpoint_of
from .limits import unfollowed_request, unfollowed_setup
from .runner import RunnerWatcher


class SchedulerTaps:
    """A failure of its own ends the recording, with a note, and never reaches the server."""

    def __init__(self, output: Output) -> None:
        self._output, self._taps, self._references = output, Taps(), References(output)
        self._watched: RunnerWatcher | None = None
        self._requests: list[Any] = []  # of the step that is running
        self._untapped: list[str] = []
        self._has_stopped = False

    def add(self) -> None:
        """SGLang imports some of these modules only when it needs them."""
        streamer, runner = "managers.scheduler_components.output_streamer", "model_executor.model_runner"
        for module, method, observer in (
            ("managers.tp_worker", "TpModelWorker.forward_batch_generation", self._around_step),
            ("managers.scheduler", "Scheduler.on_idle", self._around_idle),
            (streamer, "SchedulerOutputStreamer.stream_output", self._around_answers),
            (runner, "ModelRunner.forward", self._around_model),
            (runner, "ModelRunner._extend_forward_kwargs", self._around_embeddings),
            (runner, "ModelRunner.load_model", self._around_loading),
        ):
            self._untapped.append(method)
            name = f"sglang.srt.{module}"
            AfterImport(name, functools.partial(self._tap, name, method, observer))

    def _tap(self, module: str, method: str, observer: Observer) -> None:
        owner, name = method.split(".")
        if isinstance(kind := getattr(sys.modules[module], owner, None), type) and hasattr(kind, name):
            self._taps.add_to_class(kind, name, observer)
            self._untapped.remove(method)

    def _stop(self, why: str) -> None:
        self._watched, self._has_stopped = None, True
        # The note is kept in the trace's ending, which a process that is killed would never write.
        with Remarks():
            self._output.lose(f"SGLang was not recorded from here on, {why}")
            self._output.close()

    def _guarded(self, work: Callable[[], object]) -> None:
        remarks = Remarks()
        with remarks:
            if not self._has_stopped:
                work()
        for note in remarks.notes:
            self._stop(f"possibly because this version is not supported: {note}")

    def _with_watched(self, work: Callable[[RunnerWatcher], object]) -> None:
        if (watched := self._watched) is not None:
            self._guarded(lambda: work(watched))

    def _begin(self, worker: Any, arguments: Arguments) -> None:
        if self._untapped:  # without it, a run would be misjudged
            raise LookupError(f"there is no {self._untapped[0]}")
        use = unfollowed_setup(worker) if self._watched is None else None
        if use is None and arguments.get("input_ids_from_graph"):
            use = "a graph that feeds its own output tokens back in"
        if use := use or next(filter(None, map(unfollowed_request, arguments["batch"].reqs)), None):
            self._stop(f"because genscope does not support {use}")
            return
        if self._watched is None:
            runner = worker.model_runner
            reference = self._references.of(runner, {runner.kv_cache_dtype}, runner.model_config.dtype)
            self._watched = RunnerWatcher(runner, self._output, reference)
        self._requests = arguments["batch"].reqs

    def _around_step(self, worker: Any, arguments: Arguments, proceed: Proceed) -> Any:
        self._guarded(lambda: self._begin(worker, arguments))
        try:
            result = proceed()
        except Exception as error:
            self._with_watched(functools.partial(RunnerWatcher.finish, error=error))
            raise
        finally:
            self._requests = []
        self._with_watched(lambda watched: watched.on_choices(result.next_token_ids))
        self._with_watched(RunnerWatcher.finish)
        return result

    def _around_model(self, runner: Any, arguments: Arguments, proceed: Proceed) -> Any:
        if not self._requests:
            return proceed()
        self._with_watched(lambda watched: watched.on_step(runner, self._requests, arguments["forward_batch"]))
        output = proceed()
        self._with_watched(lambda watched: watched.on_logits(output))
        return output

    def _around_embeddings(self, runner: Any, arguments: Arguments, proceed: Proceed) -> Any:
        given = proceed()
        self._with_watched(lambda watched: watched.on_embeddings(given.get("input_embeds")))
        return given

    def _around_loading(self, runner: Any, arguments: Arguments, proceed: Proceed) -> Any:
        result = proceed()
        self._references.on_loaded(runner, lambda: checkpoint_of(runner))
        return result

    def _around_answers(self, streamer: Any, arguments: Arguments, proceed: Proceed) -> Any:
        """Once it has its last answer, the program may kill this process at any moment."""

        def rest(watched: RunnerWatcher) -> None:
            watched.requests.release_stopped()
            watched.recording.rest_if_idle()

        self._with_watched(rest)
        return proceed()

    def _around_idle(self, scheduler: Any, arguments: Arguments, proceed: Proceed) -> Any:
        """A request that is aborted in the queue just vanishes."""

        def rest(watched: RunnerWatcher) -> None:
            if watched.requests and scheduler.is_fully_idle():
                watched.requests.release_all()
                watched.recording.rest_if_idle()

        self._with_watched(rest)
        return proceed()

    def close(self) -> None:
        self._with_watched(RunnerWatcher.finish)
        self._taps.remove()


def tap(output: Output, module: ModuleType) -> SchedulerTaps:
    taps = SchedulerTaps(output)
    taps.add()
    return taps
