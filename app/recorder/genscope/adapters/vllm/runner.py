"""Watches vLLM's model runner. All that it reads lies outside compiled code and graphs, but for the layers' outputs."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ...errors import Remarks
from ...observe.identity import ByIdentity
from ...observe.taps import Arguments, Proceed, Taps
from ...observe.tensors import device_name
from ...output import Output
from ...reference.passes import RUNNING
from ...serving.batch import COMPILED, Batch, tops_of
from ...serving.readings import Readings
from ...serving.recording import EngineRecording
from ...serving.reference import EngineReference
from . import describe, metadata
from .parts import VllmParts


def is_warm_up(scheduled: Any) -> bool:
    return any(name.startswith("_") and "warmup" in name for name in scheduled.num_scheduled_tokens)


class Watched:
    """One runner."""

    def __init__(self, runner: Any, output: Output, verify: bool) -> None:
        model, self._groups = describe.describe(runner), metadata.groups_of(runner)
        self._layers = layers = describe.layers_of(runner)[1]
        reference = EngineReference(describe.reference_loader(runner), len(layers)) if verify else None
        self.recording = EngineRecording(output, model, device_name(runner.device), reference)
        self.batch: Batch | None = None  # from its attention's metadata until its tokens have been chosen
        self.scheduled: Any = None
        self._logits_ends: list[int] = []
        self._states: list[metadata.Group] = []
        self._readings, self._verify = Readings(), verify
        self._is_eager = runner.model_config.enforce_eager
        for index, layer in enumerate(layers if self._is_eager else ()):
            layer.register_forward_hook(functools.partial(self._keep_output, index))

    def _keep_output(self, index: int, layer: nn.Module, given: Any, output: Any) -> None:
        """Most layers leave their last addition to the next one's norm."""
        if self.batch is not None:
            with self._readings.remarks:
                given = output if isinstance(output, tuple) else [output]
                parts = [each.flatten(0, -2) for each in given if isinstance(each, Tensor)]
                fed = self.batch.starts[-1]
                hidden = parts[0][:fed] + parts[1][:fed] if len(parts) > 1 else parts[0][:fed].clone()
                self._readings.outputs[index] = hidden

    def meet_schedule(self, runner: Any, scheduled: Any) -> None:
        self.finish()
        self.scheduled, self._readings = scheduled, Readings()
        self.recording.release(scheduled.finished_req_ids, has_ended=True)
        self.recording.release(scheduled.preempted_req_ids or (), has_ended=False)
        for request in scheduled.scheduled_new_reqs:
            self.recording.meet(describe.asked_of(request, runner.model_config.dtype))
        if not scheduled.num_scheduled_tokens:
            self.recording.rest_if_idle()

    def meet_metadata(self, runner: Any, given: Any, by_layer: dict[str, Any]) -> None:
        count = given.num_reqs
        starts = given.query_start_loc[: count + 1].tolist()
        fed, lengths = starts[-1], given.seq_lens[:count].tolist()
        pasts = [length - (end - begin) for length, begin, end in zip(lengths, starts, starts[1:], strict=False)]
        self.batch = batch = Batch(
            list(given.req_ids), starts, pasts, given.input_ids[:fed].tolist(), given.positions[:fed].tolist()
        )
        self._logits_ends, self._states = given.cu_num_logits_np[1 : count + 1].tolist(), []
        if self._verify and self._is_eager and self._readings.parts is None:
            self._readings.parts = VllmParts(starts, self._layers)
        for group in self._groups:
            with self._readings.remarks:
                if metadata.is_state(group):
                    batch.states.append(metadata.states_of(group, by_layer[group.name], count))
                    self._states.append(group)
                else:
                    batch.attention.append(
                        metadata.attention_of(runner, group, by_layer[group.name], self.scheduled, count, fed)
                    )

    def meet_logits(self, logits: Tensor | None) -> None:
        """Before the sampler changes them."""
        if self.batch is not None and logits is not None and self.batch.tops is None:
            with self._readings.remarks:
                self.batch.tops = tops_of(logits[[end - 1 for end in self._logits_ends]])

    def meet_choices(self, tokens: Tensor, counts: Tensor) -> None:
        if self.batch is not None:
            with self._readings.remarks:
                self.batch.chosen = [row[:count] for row, count in zip(tokens.tolist(), counts.tolist(), strict=True)]

    def finish(self, error: BaseException | None = None) -> None:
        batch, self.batch = self.batch, None
        if batch is None:
            return
        self._readings.add_to(batch, error)
        with self._readings.remarks:
            for group, states in zip(self._states, batch.states, strict=True):
                states.after = metadata.state_digests(group, states.slots)
        batch.states = [each for each in batch.states if each.after is not None]
        batch.remarks = self._readings.remarks.notes + ([] if self._is_eager else [COMPILED])
        self.recording.add(batch)


class RunnerTaps:
    """A failure of its own ends the recording, with a note, and never reaches the engine."""

    def __init__(self, output: Callable[[], Output], verify: bool) -> None:
        self._output, self._verify, self._taps = output, verify, Taps()
        self._watched: ByIdentity[Watched | None] = ByIdentity()
        self._running: tuple[Any, Watched] | None = None
        self._has_failed = False

    def add(self, kind: type) -> None:
        self._taps.add_to_class(kind, "execute_model", self._around_step)
        self._taps.add_to_class(kind, "sample", self._around_sample)

    def _guarded(self, work: Callable[[], object]) -> None:
        remarks = Remarks()
        with remarks:
            if not self._has_failed:
                work()
        for note in remarks.notes:
            self._has_failed, self._running = True, None
            self._output().lose(f"vLLM was not recorded from here on, perhaps as its release is unknown: {note}")

    def _begin(self, runner: Any, scheduled: Any) -> None:
        watched = self._watched.get(runner)
        if watched is None and scheduled.num_scheduled_tokens:
            self._watched[runner] = watched = Watched(runner, self._output(), self._verify)
            self._taps.add(runner.model_state, "prepare_attn", self._around_metadata)
            self._taps.add(runner.model_state, "prepare_inputs_embeds", self._around_embeddings)
            self._taps.add(runner.model, "compute_logits", self._around_logits)
        if watched is not None:
            watched.meet_schedule(runner, scheduled)
            self._running = runner, watched

    def _around_step(self, runner: Any, arguments: Arguments, proceed: Proceed) -> Any:
        scheduled, self._running = arguments.get("scheduler_output"), None
        if not arguments.get("dummy_run"):
            self._guarded(lambda: is_warm_up(scheduled) or self._begin(runner, scheduled))  # type: ignore[func-returns-value]
        return self._proceed(proceed)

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

    def _with_step(self, work: Callable[[Any, Watched], object]) -> None:
        if (running := self._running) is not None:
            self._guarded(lambda: work(*running))

    def _around_metadata(self, state: Any, arguments: Arguments, proceed: Proceed) -> Any:
        by_layer = proceed()
        self._with_step(lambda runner, watched: watched.meet_metadata(runner, next(iter(arguments.values())), by_layer))
        return by_layer

    def _around_embeddings(self, state: Any, arguments: Arguments, proceed: Proceed) -> Any:
        rows = proceed()
        if self._running is not None and (batch := self._running[1].batch) is not None and isinstance(rows, Tensor):
            batch.embeddings = rows[: batch.starts[-1]].clone()
        return rows

    def _around_logits(self, model: Any, arguments: Arguments, proceed: Proceed) -> Any:
        logits = proceed()
        self._with_step(lambda runner, watched: watched.meet_logits(logits))
        return logits

    def _around_sample(self, runner: Any, arguments: Arguments, proceed: Proceed) -> Any:
        result = self._proceed(proceed)
        self._with_step(lambda _, watched: watched.meet_choices(result[0].sampled_token_ids, result[1]))
        self._with_step(lambda _, watched: watched.finish())
        self._running = None
        return result

    def close(self, verifies: bool) -> None:
        for watched in filter(None, self._watched.values()):
            self._guarded(watched.finish)
            if verifies:
                self._guarded(watched.recording.settle)
        self._taps.remove()
