"""The taps on vLLM's model runner."""

import functools
import sys
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import Tensor

from ...base.errors import Remarks
from ...base.identity import ByIdentity
from ...base.imports import AfterImport
from ...capture.taps.methods import Arguments, Proceed, Taps
from ...records.output import Output
from ...reference.aside import RUNNING
from ..servers.served_model import References
from . import describe
from .limits import unfollowed_setup
from .runner_watcher import RunnerWatcher

SCHEDULER = "vllm.v1.core.sched.scheduler"


def is_warm_up(scheduled: Any) -> bool:
    return any(name.startswith("_") and "warmup" in name for name in scheduled.num_scheduled_tokens)


class RunnerTaps:
    """A failure of its own ends the recording, with a note, and never reaches the server."""

    def __init__(self, output: Output) -> None:
        self._output, self._taps, self._references = output, Taps(), References(output)
        self._watched: ByIdentity[RunnerWatcher | None] = ByIdentity()
        self._running: tuple[Any, RunnerWatcher] | None = None
        self._scheduler: Callable[[], Any] = lambda: None
        self._has_stopped = False

    def add(self, kind: type) -> None:
        self._taps.add_to_class(kind, "load_model", self._around_loading)
        self._taps.add_to_class(kind, "execute_model", self._around_step)
        self._taps.add_to_class(kind, "sample", self._around_sample)
        self._taps.add_to_class(kind, "sample_tokens", self._around_end)
        AfterImport(SCHEDULER, self._tap_scheduler)

    def _tap_scheduler(self) -> None:
        with Remarks():  # a request is then known only as its worker is told of it
            self._taps.add_to_class(sys.modules[SCHEDULER].Scheduler, "schedule", self._around_schedule)

    def _stop(self, why: str) -> None:
        self._has_stopped, self._running = True, None
        for watched in filter(None, self._watched.values()):
            watched.batch = None
        self._output.lose(f"vLLM was not recorded from here on, {why}")
        self._output.mark_idle(True)  # which writes the reason, before the worker is killed

    def _guarded(self, work: Callable[[], object]) -> None:
        remarks = Remarks()
        with remarks:
            if not self._has_stopped:
                work()
        for note in remarks.notes:
            self._stop(f"possibly because this version is not supported: {note}")

    def _around_loading(self, runner: Any, arguments: Arguments, proceed: Proceed) -> Any:
        result = proceed()
        is_given = arguments.get("model") is not None
        self._references.on_loaded(runner, lambda: None if is_given else describe.checkpoint_of(runner))
        return result

    def _around_schedule(self, scheduler: Any, arguments: Arguments, proceed: Proceed) -> Any:
        self._scheduler = weakref.ref(scheduler)
        return proceed()

    def _watch(self, runner: Any) -> None:
        if use := unfollowed_setup(runner):
            return self._stop(f"because genscope does not support {use}")
        reference = self._references.of(runner, describe.cache_dtypes(runner), runner.model_config.dtype)
        self._watched[runner] = RunnerWatcher(runner, self._output, reference)
        self._taps.add(runner.model_state, "prepare_attn", self._around_metadata)
        self._taps.add(runner.model_state, "prepare_inputs_embeds", self._around_embeddings)
        self._taps.add(runner.model, "compute_logits", self._around_logits)
        if (connector := getattr(runner.kv_connector, "kv_connector", None)) is not None:
            self._taps.add(connector, "get_block_ids_with_load_errors", self._around_failed_loads)

    def _begin(self, runner: Any, scheduled: Any) -> None:
        if is_warm_up(scheduled):
            return
        if self._watched.get(runner) is None and scheduled.num_scheduled_tokens:
            self._watch(runner)
        if (watched := self._watched.get(runner)) is not None:
            watched.on_schedule(runner, scheduled, getattr(self._scheduler(), "requests", {}))
            self._running = runner, watched

    def _around_step(self, runner: Any, arguments: Arguments, proceed: Proceed) -> Any:
        scheduled, self._running = arguments.get("scheduler_output"), None
        if not arguments.get("dummy_run"):
            self._guarded(lambda: self._begin(runner, scheduled))
        result = self._proceed(proceed)

        def require_step(runner: Any, watched: RunnerWatcher) -> None:
            if watched.batch is None and arguments["scheduler_output"].num_scheduled_tokens:
                self._stop(
                    "possibly because this version is not supported: it took a step without calling prepare_attn"
                )

        self._with_step(require_step)
        return result

    def _proceed(self, proceed: Proceed) -> Any:
        outer = RUNNING.is_in_pass
        try:
            RUNNING.is_in_pass = True  # its model may be made of transformers' modules, whose calls are no steps
            return proceed()
        except Exception as error:
            if self._running is not None:
                self._guarded(functools.partial(self._running[1].finish, error))
            raise
        finally:
            RUNNING.is_in_pass = outer

    def _with_step(self, work: Callable[[Any, RunnerWatcher], object]) -> None:
        if (running := self._running) is not None:
            self._guarded(lambda: work(*running))

    def _around_metadata(self, state: Any, arguments: Arguments, proceed: Proceed) -> Any:
        by_layer = proceed()

        def read(runner: Any, watched: RunnerWatcher) -> None:
            if watched.batch is None:  # a later call is for a model that drafts
                watched.on_metadata(runner, arguments, by_layer)

        self._with_step(read)
        return by_layer

    def _around_embeddings(self, state: Any, arguments: Arguments, proceed: Proceed) -> Any:
        rows = proceed()
        if self._running is not None and (batch := self._running[1].batch) is not None and isinstance(rows, Tensor):
            batch.embeddings = rows[: batch.starts[-1]].clone()
        return rows

    def _around_logits(self, model: Any, arguments: Arguments, proceed: Proceed) -> Any:
        logits = proceed()
        self._with_step(lambda runner, watched: watched.on_logits(logits))
        return logits

    def _around_sample(self, runner: Any, arguments: Arguments, proceed: Proceed) -> Any:
        result = proceed()
        self._with_step(lambda _, watched: watched.on_choices(result[0].sampled_token_ids, result[1]))
        return result

    def _around_failed_loads(self, connector: Any, arguments: Arguments, proceed: Proceed) -> Any:
        """The step has then run on blocks that were never filled, and vLLM drops its result."""
        blocks = proceed()

        def stop_if_read(runner: Any, watched: RunnerWatcher) -> None:
            if blocks and watched.reads_any_of(set(blocks)):
                self._stop("because genscope does not support a step whose KV connector has failed to load its blocks")

        self._with_step(stop_if_read)
        return blocks

    def _around_end(self, runner: Any, arguments: Arguments, proceed: Proceed) -> Any:
        result = self._proceed(proceed)
        self._with_step(lambda _, watched: watched.finish())
        self._running = None
        return result

    def close(self) -> None:
        for watched in filter(None, self._watched.values()):
            self._guarded(watched.finish)
        self._taps.remove()


def tap(output: Output, module: ModuleType) -> RunnerTaps:
    taps = RunnerTaps(output)
    taps.add(module.GPUModelRunner)
    return taps
