"""Watches continuous batching, which `generate_batch` runs in a thread, as a server."""

import contextlib
import functools
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from torch import nn

from ...base import process
from ...base.errors import Remarks, attempt
from ...base.identity import ByIdentity
from ...capture.taps.methods import Arguments, Proceed, Taps, positional_names
from ...capture.tensors import device_name, first_tensor
from ...records.output import Output
from ...reference.aside import RUNNING
from ...reference.budget import Budget
from ...reference.passes import Reference
from ..outside.model import model_in
from ..servers.batch import ArrivedRequest, Batch, tops_of
from ..servers.own_reference import OwnReference
from ..servers.parts import BatchParts
from ..servers.readings import Readings
from ..servers.recording import ServerRecording
from .page_layouts import layouts_of, size_of
from .pages import BlockMoves, Group

SAMPLING = ("temperature", "top_k", "top_p")
COMPILED = "continuous batching ran a compiled or captured graph, so its layers' outputs and logits were not recorded"


class ServedModel:
    """A model, which each call of `generate_batch` gives a new pool."""

    def __init__(self, root: nn.Module, output: Output, budget: Budget | None, hint: Reference | None) -> None:
        """Without a `budget` it has no reference."""
        self.model = model_in(root)
        reference = None if budget is None else OwnReference(output, root, self.model, hint, budget)
        device = device_name(next(root.parameters()).device)
        self.recording = ServerRecording(output, self.model.record, device, reference)
        self.has_steps = False

    def window_of(self, layer: int) -> int | None:
        """The one that a flash kernel is given."""
        return next(
            filter(None, (vars(part).get("sliding_window") for part in self.model.layers[layer].modules())), None
        )


@dataclass
class Pool:
    """One cache, and the requests that have used it."""

    served: ServedModel
    cache: weakref.ref[Any]
    moves: BlockMoves
    end: int  # of its blocks' numbers
    states: dict[str, Any] = field(default_factory=dict)  # by the library's id of each request that has not ended
    freed: set[str] = field(default_factory=set)

    def name_of(self, request: str) -> str:
        """Each pool counts its requests from 0."""
        return f"{request} at block {self.moves.first_block}" if self.moves.first_block else request

    def goes_on(self, request: str, state: Any) -> bool:
        """A preempted request comes back as another object, with its answer so far as part of its prompt."""
        return state is not None and (state is self.states.get(request) or bool(state._true_initial_tokens))

    def release(self, scheduler: Any) -> None:
        freed, self.freed = self.freed & self.states.keys(), set()
        present = {} if scheduler is None or not freed else scheduler.waiting_requests | scheduler.active_requests
        ended = {each for each in freed if not self.goes_on(each, present.get(each))}
        self.served.recording.release(map(self.name_of, freed - ended), has_ended=False)
        self.served.recording.release(map(self.name_of, ended), has_ended=True)
        self.states = {request: state for request, state in self.states.items() if request not in ended}

    def on_request(self, state: Any, samples: bool) -> None:
        if state.request_id not in self.states:
            ids = list(state.initial_tokens[: state._true_initial_tokens or None])
            asked = ArrivedRequest(self.name_of(state.request_id), ids, max_new_tokens=state.max_new_tokens)
            given = {name: value for name, value in state.logit_processor_kwargs.items() if name in SAMPLING}
            asked.settings = {name: str(value) for name, value in ({"do_sample": samples} | given).items()}
            asked.stop_ids = sorted(state._eos_token_ids)
            self.served.recording.on_request(asked)
        self.states[state.request_id] = state


def forward_of(runner: Any, given: Arguments) -> tuple[Any, bool]:
    """The function that will run the step, and whether a graph of it is captured."""
    is_by_length = "is_varlen_batch" in positional_names(runner._get_forward_fn)
    choice = given["max_length_q"] > 1 if is_by_length else given.get("block_table") is not None
    return runner._get_forward_fn(choice)  # type: ignore[no-any-return]


class Step:
    def __init__(self, pool: Pool, runner: Any, given: Arguments) -> None:
        """Before the model runs."""
        self._given, self._served, queues = given, pool.served, runner.inputs_and_outputs
        self._stream, self._chosen = queues.compute_stream, queues.get_cb_kwargs()[2]
        self._wait()
        # With asynchronous batching there are two sets of inputs, which take turns.
        host = queues.io_pairs[queues.current_pair].host_io if hasattr(queues, "io_pairs") else queues
        listed = host.requests_in_batch
        starts = given["cu_seq_lens_q"][: len(listed) + 1].tolist()
        pasts = [each.state.position_offset - each.query_length for each in listed]
        # A request that is about to fork may be listed with nothing to feed.
        feeding = [index for index in range(len(listed)) if starts[index] < starts[index + 1]]
        self.states = [listed[index].state for index in feeding]
        self._have_logits = [bool(listed[index].has_new_token) for index in feeding]
        self.batch = batch = Batch(
            [pool.name_of(state.request_id) for state in self.states],
            [starts[index] for index in (*feeding, -1)],
            [pasts[index] for index in feeding],
            [],
            given["position_ids"][0, : starts[-1]].tolist(),
        )
        for layout in layouts_of(runner.cache):
            group = Group(layout, given, starts, pasts)
            batch.attention.append(group.attention(pool.moves, pool.served.window_of(layout.layers[0])))
            batch.remarks += [each for each in group.remarks if each not in batch.remarks]
        pool.moves.copies.clear()
        self._readings = Readings()

    def _wait(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()

    def _keep_output(self, index: int, layer: nn.Module, given: Any, output: Any) -> None:
        with self._readings.remarks:
            if (hidden := first_tensor(output)) is not None:
                self._readings.outputs[index] = hidden[0, : self.batch.starts[-1]].clone()

    def _keep_logits(self, model: nn.Module, given: Any, output: Any) -> None:
        with self._readings.remarks:
            logits, indices = output.logits[0], self._given["logits_indices"]
            if count := sum(self._have_logits):
                kept = logits if "logits_to_keep" in self._given else logits[indices]
                self.batch.tops = tops_of(kept[:count], self._have_logits)

    def add_hooks(self, root: nn.Module, undo: contextlib.ExitStack) -> None:
        layers = self._served.model.layers
        undo.enter_context(root.register_forward_hook(self._keep_logits))
        for index, layer in enumerate(layers):
            undo.enter_context(layer.register_forward_hook(functools.partial(self._keep_output, index)))
        if self._served.recording.wants_parts():
            self._readings.parts = parts = BatchParts(self.batch.starts, layers)
            undo.callback(parts.stop)

    def finish(self, error: BaseException | None) -> None:
        batch, served = self.batch, self._served
        self._wait()
        self._readings.add_to(batch, error)
        # Asynchronous batching puts the last step's choices in as the step begins.
        batch.ids = self._given["input_ids"][0, : batch.starts[-1]].tolist()
        if error is None:
            tokens = iter(self._chosen[0, : len(self.states)].tolist())
            batch.chosen = [[next(tokens)] if has_logits else [] for has_logits in self._have_logits]
        batch.remarks += self._readings.remarks.notes
        served.has_steps = True
        served.recording.add(batch)


class BatchingTaps:
    """Where something cannot be read, the model's calls are recorded from then on as any program's are."""

    def __init__(
        self,
        output: Output,
        watches: Callable[[nn.Module], bool],
        verify: bool | None,
        hint: Reference | None,
        compiled: bool,
    ) -> None:
        self._output, self._watches, self._hint, self._compiled = output, watches, hint, compiled
        self._budget = None if verify is False else Budget(is_timed=verify is None)
        self._taps, self._has_failed = Taps(), False
        self._served: ByIdentity[ServedModel] = ByIdentity()
        self._everyone: list[ServedModel] = []  # whose passes may outlast their models
        self._pools: list[Pool] = []
        self._scheduled: ByIdentity[bool] = ByIdentity()  # by cache: its next batch is of requests, and no warm-up

    def add(self, library: ModuleType) -> None:
        """Does nothing in a release that lacks one of these."""
        is_by_kind = hasattr(getattr(library, "PagedAttentionCache", None), "perform_cache_copy")
        wanted = [
            ("ContinuousBatchProcessor", "prepare_next_batch", self._around_schedule),
            ("ModelRunner", "compute_batch", self._around_step),
            ("PagedAttentionCache", "free_blocks", self._around_free),
            ("PagedAttentionCache", "perform_cache_copy" if is_by_kind else "copy_cache", self._around_copy),
            ("OffloadingManager", "restore_scheduled_requests", self._around_restoration),
        ]
        if all(hasattr(getattr(library, kind, None), method) for kind, method, _ in wanted):
            for kind, method, observer in wanted:
                self._taps.add_to_class(getattr(library, kind), method, observer)
            self._taps.add_to_class(library.ContinuousBatchingManager, "_get_batch_processor", self._around_sizing)

    def _around_sizing(self, manager: Any, arguments: Arguments, proceed: Proceed) -> Any:
        """It runs the model on made-up tokens, to learn how large the cache can be."""
        outer = RUNNING.is_in_pass
        try:
            RUNNING.is_in_pass = True
            return proceed()
        finally:
            RUNNING.is_in_pass = outer

    def _guarded(self, work: Callable[[], Any]) -> Any:
        remarks = Remarks()
        with remarks:
            return None if self._has_failed or not self._output.is_open() else work()
        self._has_failed = True
        self._output.add_note(f"continuous batching is unlike the releases that genscope supports: {remarks.notes[0]}")
        return None

    def _pool_of(self, cache: Any) -> Pool | None:
        return next((each for each in self._pools if each.cache() is cache), None)

    def _open_pool(self, cache: Any, root: nn.Module) -> Pool:
        for pool in [each for each in self._pools if each.cache() is None]:
            pool.freed = set(pool.states)
            pool.release(None)
            self._pools.remove(pool)
        if (served := self._served.get(root)) is None or not served.model.is_current():
            self._served[root] = served = ServedModel(root, self._output, self._budget, self._hint)
            self._everyone.append(served)
        first = max((each.end for each in self._pools), default=0)
        moves = BlockMoves(defaultdict(list), first)
        self._pools.append(pool := Pool(served, weakref.ref(cache), moves, first + size_of(cache)))
        return pool

    def _around_schedule(self, processor: Any, arguments: Arguments, proceed: Proceed) -> Any:
        has_work = proceed()

        def release() -> None:
            self._scheduled[processor.cache] = bool(has_work)
            if (pool := self._pool_of(processor.cache)) is not None:
                pool.release(processor.scheduler)
                if not has_work:
                    pool.served.recording.rest_if_idle()

        self._guarded(release)
        return has_work

    def _around_free(self, cache: Any, arguments: Arguments, proceed: Proceed) -> Any:
        if (pool := self._pool_of(cache)) is not None:
            self._guarded(lambda: pool.freed.add(arguments["request_id"]))
        return proceed()

    def _around_copy(self, cache: Any, arguments: Arguments, proceed: Proceed) -> Any:
        """It is given the sources and the targets: for each kind of layer, or else once for all."""

        def copy() -> None:
            if (pool := self._pool_of(cache)) is not None:
                given = list(arguments.values())
                for layout in layouts_of(cache):
                    pairs = given[0].get(layout.kind, ()) if isinstance(given[0], dict) else given
                    pool.moves.copies[layout.number] += zip(*pairs, strict=True)

        self._guarded(copy)
        return proceed()

    def _around_restoration(self, manager: Any, arguments: Arguments, proceed: Proceed) -> Any:
        """Blocks that come back from the host count as cleared, and so as filled where the trace did not see it."""

        def clear() -> None:
            if (pool := self._pool_of(manager.cache)) is not None:
                names = [
                    each.state.request_id for each in arguments["requests_in_batch"] if each.state.is_cpu_offloaded
                ]
                for layout in layouts_of(manager.cache) if names else ():
                    pool.moves.copies[layout.number] += [
                        (None, block) for name in names for block in layout.tables[name]
                    ]

        self._guarded(clear)
        return proceed()

    def _begin(self, runner: Any, root: nn.Module, given: Arguments, undo: contextlib.ExitStack) -> Step:
        pool = self._pool_of(runner.cache) or self._open_pool(runner.cache, root)
        step = Step(pool, runner, given)
        if step.batch.remarks and not pool.served.has_steps:
            raise LookupError(step.batch.remarks[0])  # attention is then read where it is computed
        for state in step.states:
            pool.on_request(state, runner.do_sample)
        function, is_captured = forward_of(runner, given)
        if is_captured or (self._compiled and hasattr(function, "_torchdynamo_orig_callable")):
            step.batch.remarks.append(COMPILED)
        else:
            step.add_hooks(root, undo)
        return step

    def _around_step(self, runner: Any, arguments: Arguments, proceed: Proceed) -> Any:
        root, outer = arguments.get("model"), RUNNING.is_in_pass
        if self._has_failed or root is None or not self._watches(root) or process.rank() is not None:
            return proceed()
        is_warm_up = attempt(lambda: not self._scheduled.get(runner.cache))
        step: Step | None = None
        try:
            with contextlib.ExitStack() as undo:
                if not is_warm_up:
                    step = self._guarded(lambda: self._begin(runner, root, arguments["batch_data"], undo))
                try:
                    RUNNING.is_in_pass = is_warm_up or step is not None
                    result = proceed()
                finally:
                    RUNNING.is_in_pass = outer
        except Exception as error:
            if step is not None:
                self._guarded(functools.partial(step.finish, error))
            raise
        if step is not None:
            self._guarded(functools.partial(step.finish, None))
        return result

    def close(self, verifies: bool) -> None:
        self._taps.remove()
        for served in self._everyone if verifies else ():
            with Remarks():  # the verdict then says for how many steps the reference was never run
                served.recording.run_pending_checks()
