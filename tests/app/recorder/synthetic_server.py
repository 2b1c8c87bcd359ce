"""A serving engine's scheduler and pool with no model, which is quick enough to record at any scale."""

import itertools
import random
from collections import deque
from dataclasses import dataclass, field

import numpy as np

from genscope.adapters.servers.batch import TOP_K, ArrivedRequest, Attention, Batch
from genscope.adapters.servers.recording import ServerRecording
from genscope.records.rows import ModelRecord
from genscope.records.schema import FULL_ATTENTION, DeviceInfo, Holding, LayerInfo, ModelInfo, ModuleInfo, Tops

BLOCK, VOCABULARY = 16, 32_000
SYSTEM = list(range(100, 100 + 2 * BLOCK))  # every prompt starts with it
FIRST_SECRET, FIRST_GENERATED = 1000, 20_000


def secret_of(number):
    """The token that fills one request's prompt, and no other's nearby."""
    return FIRST_SECRET + number % (FIRST_GENERATED - FIRST_SECRET)


@dataclass
class Running:
    name: str
    waiting: list
    left: int
    past: int = 0
    blocks: list = field(default_factory=list)


class Server:
    def __init__(self, output, live=256, layers=32, longest=400, seed=0):
        weights = [Holding("cpu", 1 << 28)]
        infos = [
            LayerInfo(f"layers.{n}", weights=weights, mask=FULL_ATTENTION, blocks=[ModuleInfo("attention", "attn")])
            for n in range(layers)
        ]
        info = ModelInfo("synthetic", family="llama", dtype="float32", vocabulary=VOCABULARY, layers=infos)
        info.devices = [DeviceInfo("cpu", "")]
        self._spelt = set()
        self.recording = ServerRecording(output, ModelRecord(info, self._pieces), "cpu", None)
        self._live, self._layers, self._longest, self._random = live, list(range(layers)), longest, random.Random(seed)
        self._numbers, self._new_blocks, self._free = itertools.count(), itertools.count(), deque()
        self._system = [next(self._new_blocks) for _ in range(len(SYSTEM) // BLOCK)]
        self.running, self.steps = [], 0

    def _pieces(self, tokens):
        self._spelt |= (fresh := set(tokens) - self._spelt)
        return {each: b"<%d>" % each for each in fresh if each >= 0}

    def _admit(self):
        number = next(self._numbers)
        prompt = SYSTEM + [secret_of(number)] * self._random.randint(4, 64)
        hit = len(SYSTEM) if number else 0
        left = self._random.randint(self._longest // 4, self._longest)
        self.running.append(Running(f"user-{number}", prompt[hit:], left, hit, list(self._system)))
        return ArrivedRequest(f"user-{number}", prompt, max_new_tokens=left)

    def schedule(self, steals=False):
        """Gives the requests that have ended, those that arrive, and the batch.

        If it `steals`, a new request is given a block of the youngest one's.
        """
        ended = [each for each in self.running if not each.left]
        self.running = [each for each in self.running if each.left]
        self._free += [block for each in ended for block in each.blocks[len(self._system) :]]
        if steals:
            self._free.appendleft(self.running[-1].blocks[len(self._system)])
        arrived = [self._admit() for _ in range(1 if steals else min(self._live - len(self.running), 8))]
        for each in reversed(self.running):
            while len(each.blocks) * BLOCK < each.past + len(each.waiting):
                each.blocks.append(self._free.popleft() if self._free else next(self._new_blocks))
        return [each.name for each in ended], arrived, self._batch()

    def _batch(self):
        running = self.running
        lengths = [each.past + len(each.waiting) for each in running]
        starts = [0, *itertools.accumulate(len(each.waiting) for each in running)]
        places = [(each, at) for each, end in zip(running, lengths, strict=True) for at in range(each.past, end)]
        ids = [token for each in running for token in each.waiting]
        names, pasts = [each.name for each in running], [each.past for each in running]
        batch = Batch(names, starts, pasts, ids, [at for _, at in places], seconds=0.01)
        tables = np.zeros((len(running), max(lengths) // BLOCK + 1), np.int32)
        for table, each in zip(tables, running, strict=True):
            table[: len(each.blocks)] = each.blocks
        slots = [each.blocks[at // BLOCK] * BLOCK + at % BLOCK for each, at in places]
        batch.attention = [Attention(self._layers, BLOCK, None, slots, lengths, tables)]
        best = FIRST_GENERATED + (np.array(lengths) * 31 + self.steps) % (VOCABULARY - FIRST_GENERATED - TOP_K)
        logits = np.tile(-np.arange(TOP_K, dtype=np.float32), (len(running), 1))
        batch.tops = Tops((best[:, None] - logits).astype(np.float32), logits, np.exp(logits) / 2)
        batch.chosen = best[:, None].tolist()
        for each, length, tokens in zip(running, lengths, batch.chosen, strict=True):
            each.past, each.waiting, each.left = length, tokens, each.left - 1
        self.steps += 1
        return batch

    def record(self, ended, arrived, batch):
        self.recording.release(ended, has_ended=True)
        for asked in arrived:
            self.recording.on_request(asked)
        self.recording.add(batch)

    def run(self, steps, steals_at=None):
        for _ in range(steps):
            self.record(*self.schedule(self.steps == steals_at))
