"""Runs one cache-free pass."""

import contextlib
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from ..base.errors import attempt
from ..base.identity import ByIdentity
from ..capture.attention.kernels import KERNELS
from ..capture.model import anatomy
from ..capture.model.model import Model, arithmetic
from ..capture.step.logits import logits_in
from ..capture.taps.modes import without_modes
from ..capture.tensors import Floats, local, on_host
from .arguments import FirstCall, Row, call_with
from .aside import undisturbed
from .beginning import Beginning, row_lists
from .budget import OutOfTime
from .changes import Changes, version_of
from .fence import Fence
from .frozen import frozen
from .guard import Guard
from .hooks import Change, Replay
from .memory import require_room
from .model_copy import ModelCopy
from .opening import Feed
from .pace import Pace
from .refusal import NoReference, reason_of
from .surroundings import Surroundings
from .tampering import chunked_parts
from .watch import PLAIN, Pass, Variant, Watch

MOST_LOGITS = 1 << 24  # of one pass, which the head computes for only so many of the positions
Reference = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Job:
    """All that a pass is told, but for its input."""

    wanted: dict[int, list[int]] = field(default_factory=dict)  # the tokens whose logits count, by position
    variant: Variant = PLAIN
    beginning: Beginning | None = None
    changes: list[Change | None] = field(default_factory=list)  # that hooks made, by position
    deadline: float = math.inf
    is_set_back: bool = True  # the variables around the model, to what they were as the sequence began
    is_as_called: bool = False  # it makes one of the program's calls again, and changes nothing about it


class FrozenModel:
    """A model as it stood at some step: enough to run it again, though the program has changed or dropped it since."""

    def __init__(
        self,
        model: Model,
        module: nn.Module,
        replacements: dict[int, Any],
        changes: Changes,
        first: FirstCall,
        surroundings: Surroundings | None = None,
    ) -> None:
        """`module` is the stack, or the module around it that gave the logits."""
        stack = model.stack()
        assert stack is not None
        self.model, self.changes, self.first, self.surroundings = model, changes, first, surroundings
        self.key, self._shared = id(module), surroundings.shared if surroundings else {}
        model_copy = ModelCopy(module, self._shared | replacements)
        copies, parts = model_copy.copies, model_copy.originals
        self._root, self.left_out_hooks = model_copy.root, model_copy.left_out_hooks
        self._parts = {id(part): copies[id(part)] for part in parts}
        self._twins: ByIdentity[nn.Module] = ByIdentity()
        for part in parts:
            self._twins[part] = copies[id(part)]
        self._holders = surroundings.twins_in(copies) if surroundings else {}
        self._stack, self._layers = copies[id(stack)], [copies[id(layer)] for layer in model.layers]
        # In float32 the layers' outputs show all that their parts would.
        added = [copies.get(id(part())) for part in model.parts] if model.info.dtype != "float32" else []
        self._added = [part for part in added if part is not None] if len(set(added) - {None}) == len(added) else []
        self._table, self._head = (copies.get(id(each)) for each in (model.table.module(), model.head_of(module)))
        self._weights = [weight for part in parts for weight in part._parameters.values() if weight is not None]
        self._versions = self._current_versions()
        self._sums: list[Tensor | None] | None = None
        self._code = model.library.code_of(stack)
        self._form: tuple[bool, bool] | None = None
        self.reference: Reference | None = None
        self.may_race = True  # with other threads, for the variables around it
        model_copy.release()

    def _current_versions(self) -> list[Any]:
        def is_held(weight: Tensor) -> bool:
            """A sharded one's memory is freed between calls."""
            return attempt(lambda: local(weight).untyped_storage().size()) != 0 or not weight.numel()

        present = [each for each in self._weights if not each.is_meta]  # offloaded ones are made anew at each call
        return [(each.dtype, each.device, version_of(each)) if is_held(each) else object() for each in present]

    @property
    def root(self) -> nn.Module:
        """To be read, and never run."""
        return self._root

    def _current_sums(self) -> list[Tensor | None]:
        def sums_of(weight: Tensor) -> Tensor | None:
            return None if weight.is_meta else attempt(lambda: local(weight).sum(-1).nan_to_num())

        with without_modes():
            return list(map(sums_of, self._weights))

    def note_values(self) -> None:
        """Before the program goes on. A write through `.data`, as in a merge of an adapter, changes no version."""
        if self._sums is None and self.is_intact():
            self._sums = self._current_sums()

    def is_intact(self) -> bool:
        return self._current_versions() == self._versions

    def has_its_values(self) -> bool:
        """It reads all the weights, so it is asked only before a step is accused."""
        pairs = () if self._sums is None else zip(self._sums, self._current_sums(), strict=True)
        return all(then is None or now is None or torch.equal(then, now) for then, now in pairs)

    @property
    def device(self) -> torch.device:
        weight = next((self._table or self._stack).parameters(), None)
        return torch.device("cpu") if weight is None or weight.is_meta else weight.device

    def embed(self, ids: Tensor) -> Tensor:
        if self._table is None:
            raise NoReference("the model has no embedding table, so one pass cannot mix tokens and embedding rows")
        model_copy = ModelCopy(self._table, self._shared)
        rows: Tensor = self._undisturbed(lambda: model_copy.root(ids), Guard(), model_copy)
        return rows

    def run(self, given: Tensor, job: Job) -> Pass:
        """`given` is one row of ids or embeddings."""
        if self.reference is not None:
            if given.is_floating_point():
                raise NoReference("the reference that was given takes ids, and the sequence holds embedding rows")
            output = self._undisturbed(functools.partial(self.reference, given), Guard(only=()), None)
            logits = getattr(output, "logits", output)
            return Pass(logits=gather(logits.reshape(-1, logits.shape[-1]), given.shape[1], job.wanted))
        first = self.first if job.beginning is None else job.beginning.step.calls.get(self.key, self.first)
        # A model's own cache may need its positions, and as many rows as it was made for.
        forms = [(is_whole, is_alone) for is_whole in (False, True) for is_alone in {True: 0, first.rows == 1: 0}]
        forms = [self._form] if self._form else forms[:1] if self.model.library.has_standard_arguments else forms
        failure = ""
        for form in forms:
            try:
                done = self._run(self._feed_of(first, given, job, *form), job)
            except OutOfTime:
                raise
            except Exception as error:
                failure = reason_of(error)
                continue
            if (done.layers and not done.sees_ahead) or form == forms[-1]:
                self._form = form
                return done
        raise NoReference(
            failure if self.model.library.has_standard_arguments else f"{failure}; pass reference= to record()"
        )

    def _feed_of(self, first: FirstCall, given: Tensor, job: Job, is_whole: bool, is_alone: bool) -> Feed:
        row, rows = Row() if job.beginning is None else job.beginning.row, 1 if is_alone else first.rows

        def arguments(module: nn.Module) -> dict[str, Any]:
            repeated = given.repeat(rows, *[1] * (given.dim() - 1))
            return first.arguments_for(module, self.model.library, repeated, is_whole, row)

        return Feed(arguments, rows, row.index % rows, lambda length: list(range(length)), length=given.shape[1])

    def run_from(self, feeds: list[Feed], job: Job) -> Pass:
        """With the first of them that keeps the prompt from seeing what follows it."""
        for feed in feeds:
            if not (done := self._run(feed, job)).leaks:
                return done
        raise NoReference("queries attend to later keys, so a longer sequence would change them")

    def run_again(self, line: int, places: list[int], job: Job) -> Pass:
        """The call that began a sequence, with its whole batch, its mask and its cache as they were."""
        assert job.beginning is not None
        calls = [(key, call) for key, call in job.beginning.step.calls.items() if key in self._parts]
        if not calls or calls[0][1].tokens is None:
            raise NoReference("the call that began the sequence was not kept")
        key, call = calls[0]
        feed = Feed(lambda _: call.again(), call.rows, line, lambda _: places)
        return self._run(feed, replace(job, is_as_called=True), self._parts[key])

    def _prepare(self, model_copy: ModelCopy, feed: Feed, job: Job, watch: Watch) -> None:
        """Under the guard, which then knows the caches that are made here as the pass's own."""
        stack, layers = model_copy.copies[id(self._stack)], [model_copy.copies[id(each)] for each in self._layers]
        self.changes.set_back(stack)
        for part in () if job.is_as_called else chunked_parts(stack):
            vars(part)["chunk_size"] *= 2  # so that the pass does not share a fault between two chunks
        job.variant.tampering.prepare(stack, layers)
        for layer in {id(each): each for each in layers}.values():
            indices = [index for index, each in enumerate(layers) if each is layer]
            vars(layer)["forward"] = functools.partial(watch.around_layer, indices, layer, layer.forward)
        for number, part in enumerate(model_copy.copies[id(each)] for each in self._added):
            vars(part)["forward"] = functools.partial(watch.around_part, number, part.forward)
        if (beginning := job.beginning) is not None and beginning.step.of_hooks and not job.is_as_called:
            later = len(job.changes) + beginning.row.padding - beginning.step.end
            for keywords, name in [each for part in model_copy.root.modules() for each in row_lists(part)]:
                own = beginning.step.of_hooks[name].at(beginning.row.index)
                keywords[name] = [self.model.library.for_whole_row(name, own, later)] * feed.rows

    def _run(self, feed: Feed, job: Job, module: nn.Module | None = None) -> Pass:
        require_room(self.model, self.device, feed.rows, feed.length or len(job.changes), self._head is not None)
        with self._set_back(job):
            model_copy = ModelCopy(self._root if module is None else module, self._shared)
            try:
                return self._run_on(model_copy, feed, job)
            finally:
                for each in (*self._layers, *self._added):
                    vars(model_copy.copies[id(each)]).pop(
                        "forward", None
                    )  # a cycle, which would keep the copied caches
                model_copy.release()

    def _set_back(self, job: Job) -> contextlib.AbstractContextManager[None]:
        if self.surroundings is None:
            return contextlib.nullcontext()
        return self.surroundings.set_back(self._holders, job.is_set_back, not self.may_race)

    def _run_on(self, model_copy: ModelCopy, feed: Feed, job: Job) -> Pass:
        model, rows, wanted, root = self.model, feed.rows, job.wanted, model_copy.root
        guard = Guard(pace := Pace(job.deadline, len(self._layers), self.device))
        watch, replay = Watch(model, feed, job.variant, pace.after_layer), Replay(job.changes, feed.line, feed.places)
        copies = model_copy.copies
        replay.add_to({key: copies[id(part)] for key, part in self._parts.items() if id(part) in copies})
        places = sorted(wanted) or [-1]
        stride = -(-len(places) * rows * model.info.vocabulary // MOST_LOGITS) or 1
        places, was_cut = places[::-stride][::-1], []

        def cut(head: nn.Module, arguments: tuple[Any, ...]) -> Any:
            if not arguments or arguments[0].dim() != 3 or arguments[0].shape[:2] != (rows, watch.length):
                return None
            was_cut.append(True)
            return arguments[0][:, [watch.places[place] for place in places]], *arguments[1:]

        def work() -> Any:
            self._prepare(model_copy, feed, job, watch)
            arguments, layer = feed.arguments(root), job.variant.layer
            if layer is not None and "use_cache" in arguments and "recurrent" in model.kinds[layer]:
                arguments = arguments | {
                    "use_cache": True
                }  # which then holds the states that the whole sequence leaves
            own = {
                name: frozen(each, thaws=True) if isinstance(each, Tensor) else each for name, each in arguments.items()
            }
            return job.variant.tampering.around_model(root, lambda: call_with(root, own))

        if id(self._head) in copies and not job.variant.tampering.needs_all_logits:
            copies[id(self._head)]._forward_pre_hooks[-1] = cut
        try:
            KERNELS.enter()
            output = self._undisturbed(work, guard, model_copy)
        finally:
            KERNELS.leave()
        done = watch.result()
        done.doubt, done.rounds = replay.doubt, not guard.rounded.isdisjoint((watch.length, rows * watch.length))
        logits = logits_in(output, rows, model, anatomy.generates(root))
        if logits is not None and was_cut and logits.shape[1] == len(places):
            done.logits = {
                place: on_host(line[wanted[place]])
                for place, line in zip(places, logits[feed.line], strict=True)
                if place in wanted
            }
        elif logits is not None and not was_cut:
            found = gather(logits[feed.line], watch.length, {watch.places[place]: ids for place, ids in wanted.items()})
            done.logits = {place: found[watch.places[place]] for place in wanted if watch.places[place] in found}
        return done

    def _undisturbed(self, work: Callable[[], Any], guard: Guard, model_copy: ModelCopy | None) -> Any:
        """Without a copy it runs the user's own reference, which is meant to reach the model."""
        weight, kind = arithmetic(self._layers)
        dtype = getattr(torch, self.model.info.dtype)
        casting = (
            contextlib.nullcontext() if dtype == weight else torch.autocast(kind, dtype, dtype != torch.float32, False)
        )
        with casting:
            if model_copy is None:
                return undisturbed(work, guard, None, [])
            return undisturbed(work, guard, Fence(model_copy, self._twins), model_copy.shared() + self._code)


def gather(logits: Tensor, length: int, wanted: dict[int, list[int]]) -> dict[int, Floats]:
    """`logits` are those of the last positions."""
    return {
        place: on_host(logits[place - length, ids]) for place, ids in wanted.items() if length - place <= len(logits)
    }
