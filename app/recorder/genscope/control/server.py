"""The questions that every Python target answers alike."""

import math

import numpy as np
import torch

from ..base.errors import InputError
from ..capture.step.items import Item, Items
from ..capture.step.kept import KeptTensors
from ..capture.tensors import on_host
from ..records.edits import Edit
from ..records.output import Output
from ..records.schema import PinnedTensor
from . import held_tensors, numbers
from .channel import Channel, End, Message
from .following import Following
from .inputs import Segment, ids_of, require_tokens
from .journal import Entry, Journal, Place
from .live_model import LiveModel
from .loop import Loop, StepRequest
from .loop_reference import LoopReference
from .sampling import RunOptions

LOGITS = "logits"
NOT_KEPT = "The program's steps keep no tensors. Restart it with that option on."


def place_of(question: Message) -> Place:
    return Place(question["branch"], question["step"])


def put_pieces(live: LiveModel, question: Message, answer: Message) -> None:
    found = live.model.library.token_pieces(live.model.info)(question["ids"])
    answer.fields["pieces"] = [[token, answer.put(piece)] for token, piece in found.items()]


class Server:
    """For one trace."""

    def __init__(self, channel: Channel, output: Output, live: LiveModel | None = None) -> None:
        self._channel, self.output, self.journal = channel, output, Journal()
        self._has_program = live is None  # whose own run branch 0 is
        self.live = live  # the model that was called last
        self.loop = Loop(output, self.journal)
        self.reference: LoopReference | None = None
        self.order = StepRequest(Place(0, -1), RunOptions(), [], [], "")
        self._lens: tuple[KeptTensors, int, PinnedTensor | None] | None = None

    def _model(self) -> LiveModel:
        entry = self.journal.find(self.order.place)
        if (live := (entry and entry.live) or self.live) is None:
            raise InputError("the program", "it has not called a model")
        return live

    def prepare(self, question: Message, answer: Message) -> None:
        options = RunOptions.of(question.record_at(question["options"])[0])
        inputs = [Segment(*question.record_at(pair)) for pair in question["inputs"]]
        self.order = StepRequest(place_of(question), options, inputs, [], "")

    def step(self, question: Message, answer: Message) -> None:
        if question["fault"]:
            raise InputError(
                question["fault"], "only genscope's engine can turn on a fault, and Python runs this model"
            )
        self.order.edits = [
            Edit(each["text"], each["kind"], each["parameters"], each["values"] and question.array_at(each["values"]))
            for each in question["edits"]
        ]
        self.order.label = question["label"]
        must_fork = self._has_program and self.order.place.branch == 0
        entry = self.loop.step(self.order, self.live, must_fork, self._channel.report)
        self.order = StepRequest(entry.place, self.order.options, [], [], "")
        is_over = all(row.has_stopped for row in entry.rows)
        end = (
            End.FAILED
            if entry.has_failed
            else End.NONE
            if not is_over
            else End.EOS
            if "eos" in entry.stops
            else End.LIMIT
        )
        assert self.loop.last_record is not None
        is_judged = self.reference is not None and self.reference.add(entry, self.loop.last_record)
        answer.fields.update(entry.place._asdict(), end=end, is_judged=is_judged)

    def _kept(self, entry: Entry) -> KeptTensors:
        if entry.kept is None and entry.is_own:
            self.loop.repeat_for_numbers(entry, self._channel.report)
        if entry.kept is None:
            cause = (
                "The program has moved on from this step, and its tensors are gone. Set a breakpoint at this step "
                "and restart."
            )
            raise InputError(f"step {entry.place.step}", cause if entry.live else "No model ran in this step.")
        return entry.kept

    def logits(self, question: Message, answer: Message) -> None:
        entry = self.journal.at(self.order.place)
        logits = self._kept(entry).logits
        unknown = np.full((max(len(entry.rows), 1), self._model().info.vocabulary), math.nan, np.float32)
        answer.fields["logits"] = answer.put_record(unknown if logits is None else on_host(logits))

    def inspect(self, question: Message, answer: Message) -> None:
        entry, row = self.journal.at(place_of(question)), question["row"]
        kept = self._kept(entry)
        assert entry.live is not None
        if self._lens is None or self._lens[:2] != (kept, row):
            self._lens = kept, row, numbers.lens(entry.live, kept, row, self._channel.report)
        found = numbers.layer_tensors(kept, entry.end, row, question["layer"], question["head"])
        answer.fields["tensors"] = answer.put_records(filter(None, [*found, self._lens[2]]))

    def values(self, question: Message, answer: Message) -> None:
        entry = self.journal.at(place_of(question))
        inputs = {} if entry.kept is None else entry.kept.inputs
        answer.fields["values"] = [
            numbers.text_of(*inputs[index]) if index in inputs else "" for index in range(max(inputs, default=-1) + 1)
        ]

    def attach(self, question: Message, answer: Message) -> None:
        entry, (info, floats) = self.journal.at(place_of(question)), question["record"]
        model = None if entry.live is None else entry.live.model.record
        row = question["kind"], question.blobs[info].decode(), question.blobs[floats]
        self.output.attach_row(entry.place, row, model, question["tokens"])

    def _items(self, entry: Entry, path: str | None = None) -> Items:
        """One of genscope's own steps is run again for them, and again for a tensor that was not kept whole."""
        items = None if entry.kept is None else entry.kept.items
        item = held_tensors.find(items, path) if items is not None and path is not None else None
        is_whole = item is not None and item.tensor is not None and item.tensor.shape == tuple(item.shape)
        is_enough = items is not None and not items.remark and (path is None or is_whole or path in items.wanted)
        if entry.is_own and not is_enough:
            following = Following([path] if path else [], everything=True, has_stack=False)
            self.loop.repeat_for_numbers(entry, self._channel.report, following)
        kept = self._kept(entry)
        if kept.items is None:
            raise InputError(f"step {entry.place.step}", NOT_KEPT)
        return kept.items

    def _logits(self, entry: Entry) -> Item | None:
        if (logits := self._kept(entry).logits) is None:
            return None
        logits = logits[:, None]
        return Item(LOGITS, "operation", LOGITS, tensor=logits, shape=logits.shape, axes=("row", "position", "token"))

    def _item(self, question: Message) -> tuple[Item, torch.Tensor]:
        entry, path = self.journal.at(place_of(question)), question["path"]
        item = (path == LOGITS and self._logits(entry)) or held_tensors.require(self._items(entry, path), path)
        assert item.tensor is not None
        return item, item.tensor

    def items(self, question: Message, answer: Message) -> None:
        entry = self.journal.at(place_of(question))
        found = held_tensors.listing(self._items(entry), entry.end)
        if (logits := self._logits(entry)) is not None:
            found.items.append(held_tensors.describe(logits, entry.end))
        answer.fields["record"] = answer.put_record(found)

    def tensor(self, question: Message, answer: Message) -> None:
        end = self.journal.at(place_of(question)).end
        answer.fields["record"] = answer.put_record(held_tensors.describe(self._item(question)[0], end))

    def read(self, question: Message, answer: Message) -> None:
        values = held_tensors.read(self._item(question)[1], question["window"])
        answer.fields["record"] = answer.put_record(on_host(values))

    def figures(self, question: Message, answer: Message) -> None:
        answer.fields["record"] = answer.put_record(held_tensors.figures(self._item(question)[1], self._channel.report))

    def nearest(self, question: Message, answer: Message) -> None:
        rows = torch.tensor(question.array_at(question["rows"]))
        found = numbers.nearest_tokens(self._model(), rows, question["count"], self._channel.report)
        answer.fields["tokens"] = answer.put_records(found)

    def embed(self, question: Message, answer: Message) -> None:
        live, words = self._model(), question["text"].replace(",", " ").split()
        are_ids = live.encode is None and all(word.isdecimal() for word in words)
        if not (ids := list(map(int, words)) if are_ids else ids_of(question["text"], live, False)):
            raise InputError("the text", "it has no tokens")
        require_tokens(ids, live)
        if (rows := live.model.table.rows_of(torch.tensor(ids))) is None:
            raise live.refusal("its embedding table cannot be read")
        answer.fields["rows"] = answer.put_record(on_host(rows))

    def pieces(self, question: Message, answer: Message) -> None:
        put_pieces(self._model(), question, answer)
