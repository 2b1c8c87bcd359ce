"""A serving engine at its plainest: it runs a checkpoint on one request at a time, and keeps no pool."""

import contextlib
import functools

import numpy as np
import torch
import transformers

from genscope.adapters.registry import library_of
from genscope.adapters.servers.batch import ArrivedRequest, Batch, tops_of
from genscope.adapters.servers.outside.handover import Handover, LoadedCheckpoint
from genscope.adapters.servers.readings import Readings
from genscope.adapters.servers.recording import ServerRecording
from genscope.capture.model import anatomy
from genscope.capture.model.model import Model
from genscope.reference.aside import RUNNING


class PlainEngine:
    def __init__(self, output, folder, is_first_rank=True, trusts_code=False, problem=""):
        self.model = model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        for weight in model.parameters():
            weight.data = weight.data.clone()  # and no longer mapped from the file
        reference = Handover(
            output, model, LoadedCheckpoint(folder, torch.float32, trusts_code, is_first_rank, problem)
        )
        described = Model(model.model, model, anatomy.find_layers(model.model), library_of(model.model))
        self._recording, self._count = ServerRecording(output, described.record, "cpu", reference), 0
        self.hands_on = lambda hidden: hidden  # what its layers seem to give

    def _keep(self, index, layer, given, hidden):
        self._readings.outputs[index] = self.hands_on(hidden[0])

    def spoil(self, layer):
        """As a wrong kernel does, with the weights left as they are."""
        self.model.model.layers[layer].self_attn.scaling *= 4

    def _step(self, name, cache, ids):
        self._readings, past = Readings(), cache.get_seq_length()
        batch = Batch([name], [0, len(ids)], [past], ids, np.arange(past, past + len(ids)).tolist())
        try:
            RUNNING.is_in_pass = True
            with torch.no_grad(), contextlib.ExitStack() as hooks:
                for index, layer in enumerate(self.model.model.layers):
                    hooks.enter_context(layer.register_forward_hook(functools.partial(self._keep, index)))
                logits = self.model(torch.tensor([ids]), past_key_values=cache).logits[:, -1]
        finally:
            RUNNING.is_in_pass = False
        batch.tops, batch.chosen = tops_of(logits), [logits.argmax(1).tolist()]
        self._readings.add_to(batch, None)
        self._recording.add(batch)
        return batch.chosen[0]

    def ask(self, ids=(5, 9, 14, 20, 33), count=3):
        name, ids, cache = f"user-{self._count}", list(ids), transformers.DynamicCache()
        self._count += 1
        self._recording.on_request(ArrivedRequest(name, ids, max_new_tokens=count))
        for _ in range(count):
            ids = self._step(name, cache, ids)
        self._recording.release([name], has_ended=True)
