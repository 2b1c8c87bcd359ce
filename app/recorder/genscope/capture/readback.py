"""Brings a step's evidence from a GPU with one wait.

A copy to pinned memory takes its place in the GPU's queue, and the host goes on. Whoever asks for one leaves a
function, which `sync` calls once the copy is there. For a tensor anywhere else it is called at once.
"""

import ctypes
import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..base.errors import Remarks, is_interrupt
from .tensors import local

FEWEST_BYTES = 1 << 22
MOST_BYTES = 1 << 27
ALIGNMENT = 16
UNWRITTEN = 0xA5  # fills the pinned memory, so that after a GPU has failed it shows which copies were still made

Place = tuple[slice, torch.dtype, torch.Size]

SPARE_BUFFERS: list[Tensor] = []


def has_gpu() -> bool:
    """Whether the program has started CUDA."""
    return bool(torch.cuda.is_initialized())


def is_capturing() -> bool:
    """Whether this thread's work goes into a CUDA graph. A wait would break that, and a copy would be replayed."""
    try:
        return has_gpu() and torch.cuda.is_current_stream_capturing()
    except RuntimeError:  # the GPU has failed, which the program is to learn for itself
        return False


def buffer_of(size: int) -> Tensor:
    while SPARE_BUFFERS:
        if len(spare := SPARE_BUFFERS.pop()) >= size:
            return spare
    with torch.inference_mode(False):
        buffer = torch.empty(
            max(1 << size.bit_length(), FEWEST_BYTES), dtype=torch.uint8, device="cpu", pin_memory=True
        )
    # It is never freed: once a GPU has failed, freeing pinned memory aborts the process.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(buffer))
    return buffer.fill_(UNWRITTEN)


@dataclass
class Receiver:
    receive: Callable[..., object]
    batch: "Batch | None" = None
    places: list[Place] | None = None  # once its copies have been started


@dataclass
class Batch:
    """The copies that one wait brings."""

    buffer: Tensor
    used: int = 0
    streams: set[Any] = field(default_factory=set)
    arrived: Tensor | None = None
    failure: Exception | None = None

    def add(self, tensor: Tensor) -> Place:
        span = slice(self.used, self.used + tensor.nbytes)
        self.used += -(-tensor.nbytes // ALIGNMENT) * ALIGNMENT
        if tensor.is_cuda:
            self.streams.add(torch.cuda.current_stream(tensor.device))
        self.buffer[span].view(tensor.dtype).copy_(tensor.contiguous().view(-1), non_blocking=True)
        return span, tensor.dtype, tensor.shape

    def tensors_at(self, places: list[Place] | None) -> list[Tensor] | None:
        if places is None or self.arrived is None:
            return None
        parts = [self.arrived[span] for span, _, _ in places]
        if self.failure is not None and any(len(part) and (part == UNWRITTEN).all() for part in parts):
            return None
        return [part.view(dtype).view(shape) for part, (_, dtype, shape) in zip(parts, places, strict=True)]


class Readback(threading.local):
    batch: Batch | None = None
    is_syncing = False
    loss: Exception | None = None  # the failure of a GPU, once it has cost a receiver of this sync

    def __init__(self) -> None:
        self.receivers: list[Receiver] = []
        self.remarks = Remarks()

    def send(self, receive: Callable[..., object], tensors: Sequence[Tensor]) -> None:
        size = sum(each.nbytes + ALIGNMENT for each in tensors)
        if self.batch is not None and self.batch.used + size > len(self.batch.buffer):
            size = min(self.batch.used + size, MOST_BYTES)  # so that the next such step fits
            self.wait()
        self.batch = batch = self.batch or Batch(buffer_of(size))
        self.receivers.append(receiver := Receiver(receive, batch))
        with self.remarks:
            receiver.places = [batch.add(local(each)) for each in tensors]

    def wait(self) -> None:
        if (batch := self.batch) is None:
            return
        for stream in batch.streams:
            try:
                stream.synchronize()
            except RuntimeError as error:
                if is_interrupt(error):
                    raise
                batch.failure = error.with_traceback(None)
        batch.arrived, self.batch = batch.buffer[: batch.used].clone(), None
        batch.buffer[: batch.used].fill_(UNWRITTEN)
        SPARE_BUFFERS.append(batch.buffer)

    def sync(self) -> None:
        self.wait()
        try:
            self.is_syncing = True
            while self.receivers:
                receiver = self.receivers.pop(0)
                tensors = [] if receiver.batch is None else receiver.batch.tensors_at(receiver.places)
                if tensors is not None:
                    with self.remarks:
                        receiver.receive(*tensors)
                elif receiver.batch is not None:
                    self.loss = self.loss or receiver.batch.failure
        finally:
            self.is_syncing, self.loss = False, None


READBACK = Readback()


def later(receive: Callable[..., object], *tensors: Tensor) -> None:
    """Gives `receive` the tensors on the host, as they are now. It is never called if their GPU fails first."""
    if not any(each.is_cuda for each in tensors):
        receive(*[each if each.is_cpu else each.cpu() for each in tensors])
    elif READBACK.is_syncing or sum(each.nbytes + ALIGNMENT for each in tensors) > MOST_BYTES:
        receive(*[each.cpu() for each in tensors])
    else:
        READBACK.send(receive, tensors)


def after_sync(work: Callable[[], object]) -> None:
    """Does it once all that has been asked for so far is there."""
    if READBACK.receivers and not READBACK.is_syncing:
        READBACK.receivers.append(Receiver(work))
    else:
        work()


def sync(remarks: Remarks | None = None) -> None:
    """Waits, if anything has been asked for. `remarks` get the failures of the functions that were left."""
    if READBACK.receivers and not READBACK.is_syncing:
        READBACK.sync()
    while remarks is not None and READBACK.remarks.notes:
        remarks.add(READBACK.remarks.notes.pop(0))


def set_later(owner: object, name: str, tensor: Tensor | None) -> None:
    """For a field that holds a tensor on a GPU. It holds None until the copy takes its place."""
    if tensor is not None and tensor.is_cuda:
        setattr(owner, name, None)
        later(functools.partial(setattr, owner, name), tensor)


Count = int | Tensor  # a tensor only where it is kept on a GPU


def count_of(value: Any) -> Count:
    return value if type(value) is int or (isinstance(value, Tensor) and value.is_cuda) else int(value)


def counts_later(receive: Callable[[list[int]], object], counts: list[Any]) -> None:
    there = [each for each in counts if type(each) is not int]
    if not there:
        receive(counts)
        return

    def merge(values: Tensor) -> None:
        found = iter(values.tolist())
        receive([each if type(each) is int else int(next(found)) for each in counts])

    later(merge, torch.stack([each.reshape(()).to(there[0].device) for each in there]))


class Copies:
    """The host's copies of tensors that must themselves stay where they are."""

    def __init__(self) -> None:
        self._held: dict[int, list[Tensor]] = {}  # each tensor, and then its copy

    def ask(self, tensor: Any) -> None:
        if isinstance(tensor, Tensor) and tensor.is_cuda and id(tensor) not in self._held:
            self._held[id(tensor)] = held = [tensor]
            later(held.append, tensor)

    def of(self, tensor: Tensor) -> Tensor:
        """The tensor itself, if there is none."""
        return self._held.get(id(tensor), (tensor,))[-1]
