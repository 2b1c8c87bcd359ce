"""A worker's side of the reference: it hands over its checkpoint, and says for which steps that can speak."""

import contextlib
import hashlib
import os
import pickle
import sys
import tempfile
import time
import weakref
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from ....base.errors import attempt
from ....base.process import LIBRARIES
from ....capture.tensors import dtype_name
from ....records.output import Output
from ....records.rows import ModelRecord, StepRecord
from ....records.schema import ReferenceGap
from ....reference.budget import OUT_OF_TIME, Budget
from ...outside.checkpoint import CheckpointFile, files_of
from ..batch import Batch
from ..requests import LiveRequest, LiveRequests
from . import inbox
from .job import add_note

MOST_HELD_BYTES = 4 << 30  # unasked, since the space of a deleted file is not freed while it is held
MOST_PARTS_BYTES = 256 << 20
TIMES_THE_SUMS = 50  # that pass before a busy server's weights are summed again
NOT_SEEN = "the server loaded its weights before the recording began, so the checkpoint may not hold them"
NO_FILES = "the server's checkpoint is not a readable folder on this machine, and the reference never downloads one"
NO_INBOX = (
    "the server's worker could not reach the recorded program (it may be on another machine), so no reference was run"
)
UNREADABLE = "the server's weights cannot be read, so genscope cannot confirm that they still match the checkpoint"
NEW_WEIGHTS = "the server's weights were changed after it had loaded them, so the checkpoint is not comparable"


@dataclass
class LoadedCheckpoint:
    folder: Path | None
    dtype: torch.dtype
    trusts_code: bool  # as the program told its server
    is_first_rank: bool
    problem: str = ""  # why transformers would rightly compute something else from it


def sums_of(model: nn.Module) -> Tensor:
    """A write through `.data`, as servers make them, changes no version."""
    with torch.no_grad():
        sums = [each.sum(-1).flatten() for each in model.parameters() if each.is_floating_point() and not each.is_meta]
        return torch.cat([each.to(sums[0].device) for each in sums]).nan_to_num()


def has_hooks(model: nn.Module) -> bool:
    """Whether the program has put any on it."""
    tables = [table for part in model.modules() for table in (part._forward_hooks, part._forward_pre_hooks)]
    hooks = [getattr(hook, "func", hook) for table in tables for hook in table.values()]
    return any(str(getattr(hook, "__module__", "")).partition(".")[0] not in LIBRARIES for hook in hooks)


class Handover:
    """Made as soon as the model is loaded, since the program may then delete its files or change its weights."""

    def __init__(self, output: Output, model: nn.Module, checkpoint: LoadedCheckpoint | None) -> None:
        self._output, self._model = output, weakref.ref(model)
        self._budget = Budget(is_timed=not output.order.verify)
        self._is_first_rank = checkpoint is not None and checkpoint.is_first_rank
        self._vouched: int | None = None  # the last step after which the weights were still the checkpoint's
        self._next_sums = 0.0
        self._has_ended = self._has_hooks = False
        self._problem = NOT_SEEN if checkpoint is None else checkpoint.problem
        if checkpoint is not None and not self._problem:
            with self._budget.spending():
                self._sums = attempt(lambda: sums_of(model))
                self._problem = UNREADABLE if self._sums is None else self._send(checkpoint)

    def _send(self, checkpoint: LoadedCheckpoint) -> str:
        folder, is_asked = checkpoint.folder, bool(self._output.order.verify)
        files = folder and attempt(lambda: [CheckpointFile.at(each) for each in files_of(folder)])
        if not files:
            return NO_FILES
        files = files if checkpoint.is_first_rank else []
        holds = len(files) + 2 <= inbox.MOST_FILES and (is_asked or sum(each.size for each in files) <= MOST_HELD_BYTES)
        try:
            with contextlib.ExitStack() as opened:
                self._notes, self._parts = (tempfile.TemporaryFile(buffering=0) for _ in range(2))  # noqa: SIM115
                for file in (self._notes, self._parts):
                    weakref.finalize(self, file.close).atexit = False  # a last step may be written at exit
                add_note(self._notes, python=sys.executable, search_path=[*map(os.path.abspath, sys.path)])
                add_note(self._notes, dtype=dtype_name(checkpoint.dtype), files=[*map(asdict, files)])
                add_note(self._notes, trusts_code=checkpoint.trusts_code and is_asked)
                held = [opened.enter_context(open(each.path, "rb")) for each in files if holds]
                descriptors = [each.fileno() for each in (self._notes, self._parts, *held)]
                return "" if inbox.send(self._output.order, descriptors) else NO_INBOX
        except OSError:
            return NO_FILES

    def wants_parts(self) -> bool:
        """Reading them slows each step, so they are only for a reference that was asked for."""
        is_due = self._is_first_rank and not (self._budget.is_timed or self._problem or self._has_ended)
        return is_due and self._parts.tell() < MOST_PARTS_BYTES

    def rule_out(self, problem: str) -> None:
        """Before the first step."""
        self._problem = self._problem or problem

    def _begin(self, model: ModelRecord, step: int, batch: Batch) -> None:
        self._vouched = step - 1
        if self._problem:
            self._has_ended = True
            self._output.attach([ReferenceGap(step, 0, problem=self._problem)])
            return
        # The ranks of one model take the same steps, and vLLM and SGLang put random digits in a request's name.
        server = hashlib.sha256(repr((model.info.path, step, batch.names, batch.ids)).encode()).hexdigest()
        add_note(self._notes, trace=str(self._output.path), model=model.number, server=server)

    def _end(self, why: str) -> None:
        assert self._vouched is not None
        self._has_ended = True
        add_note(self._notes, end=self._vouched + 1, why_it_ends=why)

    def _vouch_for(self, step: int) -> None:
        if self._budget.seconds_left() <= 0:
            return self._end(OUT_OF_TIME)
        began, model = time.perf_counter(), self._model()
        with self._budget.spending():
            sums = None if model is None else attempt(lambda: sums_of(model))
            is_same = sums is not None and self._sums is not None and torch.equal(sums, self._sums)
            if model is not None and not self._has_hooks and has_hooks(model):
                self._has_hooks = True
                add_note(self._notes, has_hooks=True)
        self._next_sums = began + TIMES_THE_SUMS * (time.perf_counter() - began)
        if not is_same:
            return self._end(NEW_WEIGHTS)
        self._vouched = step

    def add(self, model: ModelRecord, record: StepRecord, batch: Batch, live: LiveRequests) -> None:
        """The weights are read only just after a step, since a server that sleeps has unmapped them."""
        assert record.number is not None
        if self._vouched is None:
            self._begin(model, record.number, batch)
        if self._has_ended:
            return
        if batch.parts:
            with contextlib.suppress(OSError):  # a mismatch is then named by its layer alone
                self._parts.write(pickle.dumps((record.number, batch.parts)))
        if time.perf_counter() >= self._next_sums or live.are_answered():
            self._vouch_for(record.number)

    def forget(self, live: LiveRequest) -> None: ...
    def rest(self) -> None: ...
