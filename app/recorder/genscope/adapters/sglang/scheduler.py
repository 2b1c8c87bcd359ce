"""The taps on SGLang's scheduler process."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from ...errors import Remarks
from ...imports import AfterImport
from ...observe.taps import Arguments, Observer, Proceed, Taps
from ...output import Output
from ..served import References
from .describe import checkpoint_of
from .limits import unfollowed_request, unfollowed_setup
from .runner import Watched


class SchedulerTaps:
    """A failure of its own ends the recording, with a note, and never reaches the engine."""

    def __init__(self, output: Output) -> None:
        self._output, self._taps, self._references = output, Taps(), References(output)
        self._watched: Watched | None = None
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
            self._stop(f"perhaps as its release is unknown: {note}")

    def _with_watched(self, work: Callable[[Watched], object]) -> None:
        if (watched := self._watched) is not None:
            self._guarded(lambda: work(watched))

    def _begin(self, worker: Any, arguments: Arguments) -> None:
        if self._untapped:  # without it, a run would be misjudged
            raise LookupError(f"there is no {self._untapped[0]}")
        use = unfollowed_setup(worker) if self._watched is None else None
        if use is None and arguments.get("input_ids_from_graph"):
            use = "a graph that feeds itself its tokens"
        if use := use or next(filter(None, map(unfollowed_request, arguments["batch"].reqs)), None):
            self._stop(f"since genscope does not follow {use}")
            return
        if self._watched is None:
            runner = worker.model_runner
            reference = self._references.of(runner, {runner.kv_cache_dtype}, runner.model_config.dtype)
            self._watched = Watched(runner, self._output, reference)
        self._requests = arguments["batch"].reqs

    def _around_step(self, worker: Any, arguments: Arguments, proceed: Proceed) -> Any:
        self._guarded(lambda: self._begin(worker, arguments))
        try:
            result = proceed()
        except Exception as error:
            self._with_watched(functools.partial(Watched.finish, error=error))
            raise
        finally:
            self._requests = []
        self._with_watched(lambda watched: watched.meet_choices(result.next_token_ids))
        self._with_watched(Watched.finish)
        return result

    def _around_model(self, runner: Any, arguments: Arguments, proceed: Proceed) -> Any:
        if not self._requests:
            return proceed()
        self._with_watched(lambda watched: watched.meet_step(runner, self._requests, arguments["forward_batch"]))
        output = proceed()
        self._with_watched(lambda watched: watched.meet_logits(output))
        return output

    def _around_embeddings(self, runner: Any, arguments: Arguments, proceed: Proceed) -> Any:
        given = proceed()
        self._with_watched(lambda watched: watched.meet_embeddings(given.get("input_embeds")))
        return given

    def _around_loading(self, runner: Any, arguments: Arguments, proceed: Proceed) -> Any:
        result = proceed()
        self._references.meet_loaded(runner, lambda: checkpoint_of(runner))
        return result

    def _around_answers(self, streamer: Any, arguments: Arguments, proceed: Proceed) -> Any:
        """Once it has its last answer, the program may kill this process at any moment."""

        def rest(watched: Watched) -> None:
            watched.requests.release_stopped()
            watched.recording.rest_if_idle()

        self._with_watched(rest)
        return proceed()

    def _around_idle(self, scheduler: Any, arguments: Arguments, proceed: Proceed) -> Any:
        """A request that is aborted in the queue just vanishes."""

        def rest(watched: Watched) -> None:
            if watched.requests and scheduler.is_fully_idle():
                watched.requests.release_all()
                watched.recording.rest_if_idle()

        self._with_watched(rest)
        return proceed()

    def close(self) -> None:
        self._with_watched(Watched.finish)
        self._taps.remove()
