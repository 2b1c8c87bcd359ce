"""Gathers each step of one model runner. All that it reads lies outside compiled code, but for the layers' outputs."""

import functools
from typing import Any

from torch import Tensor, nn

from ...capture.taps.methods import Arguments
from ...capture.tensors import device_name
from ...records.output import Output
from ..servers.batch import COMPILED, Batch, tops_of
from ..servers.outside.handover import Handover
from ..servers.readings import Readings
from ..servers.recording import ServerRecording
from . import describe, metadata
from .connector import LoadedBlocks
from .parts import VllmParts

DRAFTED_STATES = "with speculative decoding, a request has several recurrent states, which genscope does not track"


class RunnerWatcher:
    def __init__(self, runner: Any, output: Output, reference: Handover | None) -> None:
        model, self._groups = describe.describe(runner), metadata.groups_of(runner)
        self._layers = layers = describe.layers_of(runner)[1]
        self.recording = ServerRecording(output, model, device_name(runner.device), reference)
        self.batch: Batch | None = None  # from its attention's metadata until its tokens have been chosen
        self._scheduled: Any = None
        self._logits_ends: list[int] = []
        self._readings = Readings()
        self._is_eager = runner.model_config.enforce_eager
        self._remarks = [] if self._is_eager else [COMPILED]
        self._remarks += [
            f"genscope does not support vLLM's {kind}, so its cache reads were not checked"
            for kind in self._groups.unfollowed
        ]
        if self._groups.states and runner.speculative_config is not None:
            self._groups.states = []
            self._remarks.append(DRAFTED_STATES)
        has_connector = runner.vllm_config.kv_transfer_config is not None
        self._loads = [LoadedBlocks(group) for group in self._groups.keys if has_connector]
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

    def on_schedule(self, runner: Any, scheduled: Any, originals: dict[str, Any]) -> None:
        """`originals` are the scheduler's requests, if it runs in this process."""
        self.finish()
        self._scheduled, self._readings = scheduled, Readings()
        self.recording.release(scheduled.finished_req_ids, has_ended=True)
        self.recording.release(scheduled.preempted_req_ids or (), has_ended=False)
        for request in scheduled.scheduled_new_reqs:
            self.recording.on_request(
                describe.asked_of(request, originals.get(request.req_id), runner.model_config.dtype)
            )
        if not scheduled.num_scheduled_tokens:
            self.recording.rest_if_idle()

    def on_metadata(self, runner: Any, given: Arguments, by_layer: dict[str, Any]) -> None:
        self.batch = batch = metadata.batch_of(given["input_batch"])
        self._logits_ends = given["input_batch"].cu_num_logits_np[1 : len(batch.names) + 1].tolist()
        if self._is_eager and self._readings.parts is None and self.recording.wants_parts():
            self._readings.parts = VllmParts(batch.starts, self._layers)
        with self._readings.of_pool:
            batch.attention = [
                metadata.attention_of(runner, group, given, by_layer.get(group.name), self._scheduled, batch)
                for group in self._groups.keys
            ]
            batch.states = [metadata.states_of(group, by_layer[group.name], batch) for group in self._groups.states]

    def on_logits(self, logits: Tensor | None) -> None:
        """Before the sampler changes them."""
        if self.batch is not None and logits is not None and self.batch.tops is None:
            with self._readings.remarks:
                self.batch.tops = tops_of(logits[[end - 1 for end in self._logits_ends]])

    def on_choices(self, tokens: Tensor, counts: Tensor) -> None:
        if self.batch is not None:
            with self._readings.remarks:
                self.batch.chosen = [row[:count] for row, count in zip(tokens.tolist(), counts.tolist(), strict=True)]

    def reads_any_of(self, blocks: set[int]) -> bool:
        tables = [] if self.batch is None else [each.tables for each in self.batch.attention]
        return any(not blocks.isdisjoint(each.ravel().tolist()) for each in tables)

    def finish(self, error: BaseException | None = None) -> None:
        batch, self.batch = self.batch, None
        if batch is None:
            return
        with self._readings.of_pool:
            for group, states in zip(self._groups.states, batch.states, strict=False):
                states.after = metadata.state_digests(group, states.slots)
            arrived = {each.req_id for each in self._scheduled.scheduled_new_reqs}
            for loads, attention in zip(self._loads, batch.attention, strict=False):
                attention.loaded = loads.after_step(batch, attention, arrived)
        self._readings.add_to(batch, error)
        batch.remarks = self._readings.remarks.notes + self._remarks
        self.recording.add(batch)
