"""Watches SGLang's model runner. All that it reads lies outside its graphs, but for the layers' outputs."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from ...capture.tensors import device_name
from ...records.output import Output
from ..servers.batch import COMPILED, Batch, tops_of
from ..servers.outside.handover import Handover
from ..servers.readings import Readings
from ..servers.recording import ServerRecording
from . import describe, metadata
from .parts import SglangParts
from .requests import Requests


class RunnerWatcher:
    """One runner."""

    def __init__(self, runner: Any, output: Output, reference: Handover | None) -> None:
        model, self._groups = describe.describe(runner), metadata.groups_of(runner)
        self._layers = layers = describe.layers_of(runner)[1]
        self.recording = ServerRecording(output, model, device_name(torch.device(runner.device)), reference)
        self.requests = Requests(self.recording, runner.model_config.dtype)
        self._batch: Batch | None = None  # from the model's call until its tokens have been chosen
        self._choosers: list[bool] = []
        self._readings = Readings()
        graphs = runner.decode_cuda_graph_runner, runner.prefill_cuda_graph_runner
        self._is_eager = all(each is None or each is runner.eager_runner for each in graphs)
        for index, layer in enumerate(layers if self._is_eager else ()):
            layer.register_forward_hook(functools.partial(self._keep_output, index), with_kwargs=True)

    def _keep_output(self, index: int, layer: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if self._batch is not None:
            with self._readings.remarks:
                whole = metadata.hidden_state([*args, *kwargs.values()], output)
                self._readings.outputs[index] = whole.flatten(0, -2)[: self._batch.starts[-1]]

    def on_step(self, runner: Any, requests: list[Any], given: Any) -> None:
        self._readings = Readings()
        self.requests.release_stopped()
        self._batch = batch = metadata.batch_of([self.requests.name_of(each) for each in requests], given)
        # A token is sampled after each chunk of a prompt, and dropped unless that is the last.
        self._choosers = [
            not given.is_prefill_only and past + end - begin >= len(each.origin_input_ids) + len(each.output_ids)
            for each, past, begin, end in zip(requests, batch.pasts, batch.starts, batch.starts[1:], strict=False)
        ]
        if self._is_eager and self.recording.wants_parts():
            self._readings.parts = SglangParts(batch.starts, self._layers)
        with self._readings.of_pool:
            batch.attention = [metadata.attention_of(runner, group, given, batch) for group in self._groups]

    def on_embeddings(self, rows: Tensor | None) -> None:
        if self._batch is not None and rows is not None:
            self._batch.embeddings = rows[: self._batch.starts[-1]].clone()

    def on_logits(self, output: Any) -> None:
        """Before the sampler changes them."""
        with self._readings.remarks:
            if self._batch is not None and (logits := output.logits_output.next_token_logits) is not None:
                self._batch.tops = tops_of(logits[: len(self._batch.names)])

    def on_choices(self, tokens: Tensor) -> None:
        if self._batch is not None:
            with self._readings.remarks:
                pairs = zip(tokens.tolist(), self._choosers, strict=True)
                self._batch.chosen = [[token] if chooses else [] for token, chooses in pairs]

    def finish(self, error: BaseException | None = None) -> None:
        batch, self._batch = self._batch, None
        if batch is None:
            return
        self._readings.add_to(batch, error)
        batch.remarks = self._readings.remarks.notes + ([] if self._is_eager else [COMPILED])
        self.recording.add(batch)
