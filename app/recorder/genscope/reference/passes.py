"""Runs one cache-free pass."""

import builtins
import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import attempt, describe_error, is_interrupt
from ..observe import anatomy
from ..observe.attention import WATCHED
from ..observe.compiled import THREAD as COMPILED
from ..observe.kernels import KERNELS
from ..observe.logits import logits_in
from ..observe.model import Model, arithmetic
from ..observe.modes import without_modes
from ..observe.tensors import Floats, local, on_host
from ..patches import wrapped
from .arguments import FirstCall, call_with
from .guard import Guard
from .model_copy import Changes, ModelCopy, NoReference, attributes, copy_model, frozen
from .opening import Feed
from .surroundings import Surroundings
from .tampering import chunked_parts
from .watch import PLAIN, Pass, Variant, Watch

MOST_LOGITS = 1 << 24  # of one pass, which the head computes for only so many of the positions

Reference = Callable[[Tensor], Tensor]


class Running(threading.local):
    is_in_pass = False


RUNNING = Running()  # no recording takes the calls of a pass for steps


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
        self.model, self._changes, self.first, self.surroundings = model, changes, first, surroundings
        parts = [part for _, part in anatomy.parts_of(module)]
        self._model_copy = model_copy = copy_model(module, replacements | (surroundings.shared if surroundings else {}))
        self.left_out_hooks = model_copy.left_out_hooks
        self._stack, self._layers = (
            model_copy.copies[id(stack)],
            [model_copy.copies[id(layer)] for layer in model.layers],
        )
        self._table, self._head = (
            model_copy.copies.get(id(each)) for each in (model.table.module(), model.head_of(module))
        )
        model_copy.copies = {}
        self._weights = [weight for part in parts for weight in part._parameters.values() if weight is not None]
        self._versions, self._sums = self._current_versions(), self._current_sums()
        self._form: tuple[bool, int] | None = None
        self.reference: Reference | None = None

    def _current_versions(self) -> list[Any]:
        present = [each for each in self._weights if not each.is_meta]  # offloaded ones are made anew at each call
        return [(each.dtype, each.device, 0 if each.is_inference() else each._version) for each in present]

    def _current_sums(self) -> list[Tensor | None]:
        """A write through `.data`, as in a merge of an adapter, changes no version."""

        def sums_of(weight: Tensor) -> Tensor | None:
            return None if weight.is_meta else attempt(lambda: local(weight).sum(-1).nan_to_num())

        with without_modes():
            return list(map(sums_of, self._weights))

    def is_intact(self) -> bool:
        pairs = zip(self._sums, self._current_sums(), strict=True)
        return self._current_versions() == self._versions and all(
            then is None or now is None or torch.equal(then, now) for then, now in pairs
        )

    @property
    def device(self) -> torch.device:
        weight = next((self._table or self._stack).parameters(), None)
        return torch.device("cpu") if weight is None or weight.is_meta else weight.device

    def embed(self, ids: Tensor) -> Tensor:
        if (table := self._table) is None:
            raise NoReference("the model has no table of embeddings, so one pass cannot mix tokens and embedding rows")
        rows: Tensor = self._undisturbed(lambda: table(ids), [])
        return rows

    def run(self, given: Tensor, wanted: dict[int, list[int]], variant: Variant = PLAIN) -> Pass:
        """`given` is one row of ids or embeddings, and `wanted` the tokens whose logits count, by position."""
        if self.reference is not None:
            if given.is_floating_point():
                raise NoReference("the reference that was given takes ids, and the sequence holds embedding rows")
            output = self._undisturbed(functools.partial(self.reference, given), [])
            logits = getattr(output, "logits", output)
            return Pass(logits=gather(logits.reshape(-1, logits.shape[-1]), given.shape[1], wanted))
        # A model's own cache may need its positions, and as many rows as it was made for.
        forms = [(is_whole, rows) for is_whole in (False, True) for rows in dict.fromkeys((1, self.first.rows))]
        forms = [self._form] if self._form else forms[:1] if self.model.library.is_regular else forms
        failure: Exception = NoReference()
        for form in forms:
            try:
                done = self._run(
                    self._feed_of(given.repeat(form[1], *[1] * (given.dim() - 1)), form[0]), wanted, variant
                )
            except Exception as error:
                if is_interrupt(error):
                    raise
                failure = NoReference(
                    str(error) if isinstance(error, NoReference) else f"the pass failed: {describe_error(error)}"
                )
                continue
            if (done.layers and not done.sees_ahead) or form == forms[-1]:
                self._form = form
                return done
        hint = "" if self.model.library.is_regular else "; give record() a reference="
        raise NoReference(f"{failure}{hint}")

    def _feed_of(self, given: Tensor, is_whole: bool) -> Feed:
        arguments = functools.partial(
            self.first.arguments_for, library=self.model.library, given=given, is_whole=is_whole
        )
        return Feed(arguments, len(given), 0, lambda length: list(range(length)), length=given.shape[1])

    def run_from(self, feeds: list[Feed], wanted: dict[int, list[int]], variant: Variant) -> Pass:
        """With the first of them that keeps the prompt from seeing what follows it."""
        for feed in feeds:
            if not (done := self._run(feed, wanted, variant)).leaks:
                return done
        raise NoReference("queries see later keys, so a longer sequence would change them")

    def _run(self, feed: Feed, wanted: dict[int, list[int]], variant: Variant) -> Pass:
        model, rows = self.model, feed.rows
        model_copy = copy_model(self._model_copy.root, {})
        stack = ModelCopy(model_copy.copies[id(self._stack)], {})
        initial = dict(self._changes.initial)
        held = [
            value
            for place, value in attributes(stack.root).items()
            if isinstance(value, Tensor) and place not in initial
        ]
        stack.put({place: frozen(value, thaws=True) for place, value in initial.items()})
        for part in chunked_parts(stack.root):
            vars(part)["chunk_size"] *= 2  # so that the pass does not share a fault between two chunks
        variant.tampering.prepare(stack.root, [model_copy.copies[id(each)] for each in self._layers])
        watch = Watch(model, feed, variant)
        for layer in {id(each): model_copy.copies[id(each)] for each in self._layers}.values():
            indices = [index for index, each in enumerate(self._layers) if model_copy.copies[id(each)] is layer]
            vars(layer)["forward"] = functools.partial(watch.around_layer, indices, layer, layer.forward)
        places = sorted(wanted) or [-1]
        stride = -(-len(places) * rows * model.info.vocabulary // MOST_LOGITS) or 1
        places, was_cut = places[::-stride][::-1], []

        def cut(head: nn.Module, arguments: tuple[Any, ...]) -> Any:
            if not arguments or arguments[0].dim() != 3 or arguments[0].shape[:2] != (rows, watch.length):
                return None
            was_cut.append(True)
            return arguments[0][:, [watch.places[place] for place in places]], *arguments[1:]

        if self._head is not None:
            model_copy.copies[id(self._head)]._forward_pre_hooks[-1] = cut
        arguments = feed.arguments(model_copy.root)
        if variant.layer is not None and "use_cache" in arguments and "recurrent" in model.kinds[variant.layer]:
            arguments = arguments | {"use_cache": True}  # which then holds the states that the whole sequence leaves
        try:
            KERNELS.enter()
            output = self._undisturbed(lambda: call_with(model_copy.root, arguments), [*self._weights, *held])
        finally:
            KERNELS.leave()
            for each in self._layers:
                vars(model_copy.copies[id(each)]).pop("forward", None)  # a cycle, which would keep the copied caches
        done = watch.result()
        logits = logits_in(output, rows, model, anatomy.generates(model_copy.root))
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

    def _undisturbed(self, work: Callable[[], Any], shared: list[Tensor]) -> Any:
        weight, kind = arithmetic(self._layers)
        dtype = getattr(torch, self.model.info.dtype)
        casting = contextlib.nullcontext() if dtype == weight else torch.autocast(kind, dtype, dtype != torch.float32)
        guard, had_gradients, attention = Guard(shared), torch.is_grad_enabled(), WATCHED.attention
        try:
            RUNNING.is_in_pass, COMPILED.stays_eager, WATCHED.attention = True, True, None
            torch._C._set_grad_enabled(False)
            with casting, wrapped(builtins, "print", print_unless_in_pass):
                return guard.around(work)
        finally:
            RUNNING.is_in_pass, COMPILED.stays_eager, WATCHED.attention = False, False, attention
            torch._C._set_grad_enabled(had_gradients)


def print_unless_in_pass(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """What a model prints in its forward, the program has printed already."""
    if not RUNNING.is_in_pass:
        original(*args, **kwargs)


def gather(logits: Tensor, length: int, wanted: dict[int, list[int]]) -> dict[int, Floats]:
    """`logits` are those of the last positions."""
    return {
        place: on_host(logits[place - length, ids]) for place, ids in wanted.items() if length - place <= len(logits)
    }
