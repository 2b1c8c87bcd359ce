"""What was seen of one call of a decoder stack. Watchers fill it in, and analysis reads it."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...base.errors import Remarks
from ...records.schema import RequestAttachment, TransferRecord
from ..attention.parts import PartReader
from ..model.inputs import Call, Given, Inputs, cache_among
from ..model.library import CacheView
from ..model.media import kind_of
from ..model.model import Model
from ..model.positions import start_among
from ..model.states import reach
from ..readback import Copies, after_sync, counts_later, has_gpu
from ..taps.methods import Arguments
from .cache_digests import CacheDigests
from .cross import CrossVisit
from .kept import KeptTensors
from .outputs import LayerOutputs
from .visit import LayerVisit


@dataclass(slots=True)
class StepPositions:
    """What says where in its sequence a step lies."""

    ids: Tensor | None = None
    slots: Tensor | None = None  # its `cache_position`
    start: int | None = None  # as the caller says
    first_hidden: Tensor | None = None  # the first layer's input, to which rows of a table may have been added


@dataclass(slots=True)
class StepCache:
    holder: Any = None
    view: CacheView | None = None  # if its layout is known
    past: int = 0  # as the view says
    pruned_to: int | None = None  # as it says in the end, if a hook has dropped keys since they were stored
    has_state: bool = False
    digests: CacheDigests | None = None  # taken where this step or a later one may be compiled


class Step:
    def __init__(self, model: Model, calls: tuple[Call, ...], kept: KeptTensors | None, is_compiled: bool) -> None:
        """`calls` has the outermost first, and the stack's last."""
        call = calls[-1]
        self.model = model
        self.calls = calls
        self.arguments, self.ids, self.embeddings = call.arguments, call.ids, call.embeddings
        self.rows, self.fed = self._layout()
        self.is_reshaped = False  # the layers ran other positions than the stack was given
        self.is_compiled = is_compiled  # so its layers cannot be watched
        self.ran_compiled = False  # some part of it did
        self.uses_gpu = has_gpu()
        self.behaviour = model.behaviour.copy()  # with what this step adds to it
        self.remarks = Remarks()
        self.copies = Copies()
        self.kept = kept
        self.inputs = Inputs()
        self.inputs.keep = None if kept is None else kept.add_input
        self.side_inputs: list[str] = []
        self.attachments: list[RequestAttachment] = []
        self.embedded_tokens: list[int] = []  # if a GPU was asked for them
        self.positions = StepPositions()
        self.cache = StepCache()
        self.visits: dict[int, LayerVisit] = {}
        self.visit: LayerVisit | None = None  # the layer that is running, or that threw
        self.outputs = LayerOutputs(self.remarks, model.behaviour.leaves_outputs_alone)
        self.added = LayerOutputs(Remarks(), model.behaviour.leaves_parts_alone)  # by the number of the part
        # It gets the terms of each layer's output, and then the logits.
        self.on_value: Callable[[int | None, list[Tensor]], None] | None = None
        self.parts: PartReader | None = None
        self.crossings: list[CrossVisit] = []
        self.transfers: list[TransferRecord] = []
        with self.remarks:
            self._read_inputs()
        with self.remarks:
            if not model.library.has_standard_arguments and (start := start_among(self.arguments)) is not None:
                counts_later(lambda found: setattr(self.positions, "start", found[0]), [start])
            self.note_cache(self.arguments)
        self.started = time.perf_counter()

    def _layout(self) -> tuple[int, int]:
        """Its rows, and the positions of each."""
        if self.embeddings is not None:
            shape = self.embeddings.shape[:-1]
        else:
            assert self.ids is not None
            shape = self.ids.shape
        rows, fed = (1, 1, *shape)[-2:] if len(shape) < 2 else shape[:2]
        return (fed, 1) if self._holds_one_token_a_row(shape) else (rows, fed)

    def _holds_one_token_a_row(self, shape: torch.Size) -> bool:
        """Flat ids are one row, unless a recurrent model steps a batch with them."""
        attends = self.model.behaviour.attending or any("attention" in kinds for kinds in self.model.kinds)
        if len(shape) != 1 or attends:
            return False
        states: dict[str, Tensor] = {}
        reach(self.arguments, "", shape[0], states)
        return bool(states) or not self.calls[-1].is_forward

    def _read_inputs(self) -> None:
        library, outer, inner = self.model.library, self.calls[0], self.calls[-1]
        # They are asked for before the model runs, since a GPU that fails in it gives nothing more.
        for call in self.calls if self.uses_gpu else ():
            mask = call.arguments.get("attention_mask")
            for tensor in (call.ids, call.arguments.get("input_pos"), mask if getattr(mask, "ndim", 0) == 2 else None):
                self.copies.ask(tensor)
        given, adapters = outer.digests, library.adapters_of(outer.module)
        after_sync(lambda: self._attach(given, adapters))
        self.inputs.add_callers(inner, outer, library.is_input)
        self.remarks.add(library.remark_on(inner))

    def _attach(self, given: list[Given], adapters: list[RequestAttachment]) -> None:
        self.attachments = [
            RequestAttachment(each.path, each.tensor.shape, each.digest, kind)
            for each in given
            if each.tensor.is_floating_point() and (kind := kind_of(each.path, each.tensor))
        ] + adapters

    def note_cache(self, arguments: Arguments) -> None:
        """Among the arguments of the stack, or of a part of it."""
        positions, cache = self.positions, self.cache
        if positions.slots is None and isinstance(arguments.get("cache_position"), Tensor):
            positions.slots = arguments["cache_position"].clone()
            self.copies.ask(positions.slots)
        if cache.view is None and (view := self.model.library.view_cache(arguments)) is not None:
            counts_later(lambda found: setattr(cache, "past", next(filter(None, found), 0)), view.pasts())
            cache.holder, cache.view = view.cache, view
        elif cache.holder is None and arguments is self.arguments:
            cache.holder = cache_among(arguments)

    def note_positions(self, positions: Any) -> None:
        if self.positions.ids is None and isinstance(positions, Tensor) and not positions.is_floating_point():
            self.positions.ids = positions.clone()
            self.copies.ask(self.positions.ids)

    def take_cache_digests(self) -> None:
        self.cache.digests = CacheDigests(self.model, self.calls[-1], self.cache.holder, self.rows, self.fed)

    def running_layer(self) -> int | None:
        return None if self.visit is None else self.visit.index
