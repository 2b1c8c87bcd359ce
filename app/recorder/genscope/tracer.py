"""Follows the calls that pass through the taps, and hands each finished step to the output."""

import contextlib
import functools
import gc
import itertools
import os
import sys
import threading
import weakref
from typing import Any, ClassVar

import torch
from torch import nn

from .adapters import GenerateTaps, Generation, library_of
from .blocks import Block
from .compiled_calls import CompiledCalls, has_compiled_layers
from .errors import Remarks, attempt
from .failures import Failures
from .heap import Heap
from .imports import AfterImport
from .known_models import KnownModels
from .observe import anatomy
from .observe.assembly import Assembly, Context
from .observe.compiled import COMPILER
from .observe.compiled import THREAD as COMPILED
from .observe.cross import Encodings
from .observe.effects import CURRENT, Effects
from .observe.follower import Follower
from .observe.gathering import gather
from .observe.inputs import Call
from .observe.kept import KeptTensors, copy_on_host
from .observe.kernels import KERNELS
from .observe.logits import logits_in
from .observe.model import Model
from .observe.modes import remove_stale_modes
from .observe.outside import COMPILED_LATE, goes_on_from_unknown
from .observe.readback import READBACK, deliver, is_capturing, then
from .observe.requests import Caller, add_requests
from .observe.scatters import SCATTERS
from .observe.step import Step
from .observe.taps import Arguments, Observer, Proceed, Taps
from .output import Sink
from .patches import wrapped
from .process import calling_line
from .records.schema import ReferenceGap, Request
from .reference import fence
from .reference.passes import RUNNING, Reference
from .reference.verifier import StateBefore, Verifier
from .step_taps import StepTaps
from .thread_state import FinishedStep, ThreadState

SENDERS = (
    ("multiprocessing.connection", "_ConnectionBase", "send"),
    ("multiprocessing.queues", "SimpleQueue", "put"),
    ("multiprocessing.queues", "Queue", "put"),
)


BEFORE_WEIGHTS_GO = ((nn.Module, "load_state_dict"), (gc, "collect"), (torch.cuda, "empty_cache"))


def pads_into_state(model: Model, call: Call) -> bool:
    """Padding after a real token may or may not change a recurrent state, and only a reference can tell which."""
    mask = call.arguments.get("attention_mask")
    if not any("recurrent" in kinds for kinds in model.kinds) or getattr(mask, "ndim", 0) != 2:
        return False
    tokens = call.embeddings if call.ids is None else call.ids
    return tokens is not None and tokens.shape[1:2] != (1,) and bool((mask[:, :-1] > mask[:, 1:]).any())  # type: ignore[index]


class Tracer:
    _all: ClassVar["weakref.WeakSet[Tracer]"] = weakref.WeakSet()

    def __init__(
        self,
        output: Sink,
        verify: bool | None,
        reference: Reference | None,
        follower: Follower | None,
        block: Block | None,
    ) -> None:
        self._output, self._verify, self._reference = output, verify, reference
        self._follower, self._block, self._taps = follower, block, Taps()
        self._thread, self._heap = ThreadState(), Heap()
        self._request_taps = GenerateTaps(lambda: self._thread.callers[-1] if self._thread.callers else None)
        self._imports = [
            AfterImport(each[0], functools.partial(self._tap_class, *each)) for each in self._request_taps.class_taps()
        ]
        self._undo = contextlib.ExitStack()
        self._undo.enter_context(KERNELS.in_use())
        self._undo.enter_context(SCATTERS.in_use())
        self._taps.add_to_class(torch.cuda.CUDAGraph, "replay", self._around_replay)
        if verify is not False:
            for owner, name in BEFORE_WEIGHTS_GO:
                self._undo.enter_context(wrapped(owner, name, self._before_weights_go))
        self.models, self._step_taps = KnownModels(self._meet_model), StepTaps(self._taps, self._thread)
        self._watched = self.models.watched
        self.compiled_calls = CompiledCalls(
            self.models, self._taps, self._thread, self._is_ours, self._around_call, self._miss_steps
        )
        self._start_afresh()
        self._all.add(self)

    def _start_afresh(self) -> None:
        output = self._output
        self._verifier = None if self._verify is False else Verifier(output.attach, self._reference, not self._verify)
        self._encodings, self._failures, self._settling = Encodings(), Failures(output, self.models), threading.RLock()
        self._caches, self._requests = itertools.count(), output.request_numbers
        self._last_number: int | None = None
        self._unseen: str | None = None  # why some steps may be missing
        self._has_replayed, self._skipped = False, ""
        for each in SENDERS if output.is_worker else ():
            self._imports.append(AfterImport(each[0], functools.partial(self._tap_class, *each, self._around_send)))

    @classmethod
    def after_fork(cls) -> None:
        """A child has a trace of its own, which holds nothing of what its parent has seen."""
        for tracer in cls._all:
            vars(tracer._thread).clear()
            tracer._follower = None
            tracer._taps.after_fork()
            tracer.models.forget()
            tracer._start_afresh()

    def catch_up(self) -> bool:
        """Verifies the steps that wait, unless this thread is in the middle of a call."""
        thread = self._thread
        is_busy = thread.calls or thread.callers or RUNNING.is_in_pass or COMPILED.is_inside
        if self._last_number is None or is_busy:
            return False
        self._settle()
        return True

    def _before_weights_go(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Once they have changed it is too late for a pass, and a pass that waits keeps them from being freed."""
        if not torch.compiler.is_compiling() and self._verifier is not None and self._verifier.is_waiting():
            self.catch_up()
        return original(*args, **kwargs)

    def _around_send(self, channel: Any, arguments: Arguments, proceed: Proceed) -> Any:
        """A worker may be killed as soon as it has handed its result over."""
        if self.catch_up():
            self._output.mark_idle(True)
        return proceed()

    def _tap_class(self, module: str, kind: str, method: str, observer: Observer) -> None:
        attempt(lambda: self._taps.add_to_class(getattr(sys.modules[module], kind), method, observer))

    def watch(self, module: nn.Module) -> None:
        """For a module that takes tokens or generates. Whether it is a decoder stack shows when it is called."""
        self._watched[module] = True
        if self._verifier is not None and self._verifier.holds_dropped_model():
            self.catch_up()
        if self._follower is not None:
            self._follower.meet_model()
        self._taps.add(module, "forward", self._around_forward)
        self._taps.notice_calls(type(module), self._meet_own_forward)
        self._request_taps.add(self._taps, module, self._around_request)
        for name in library_of(module).methods_of(module)[1:]:
            self._taps.add(module, name, self._around_method)

    def _meet_own_forward(self, module: nn.Module) -> None:
        if not self._is_off(module):
            attempt(lambda: self._taps.add(module, "forward", self._around_forward))

    def watches(self, module: nn.Module) -> bool:
        return module in self._watched

    def _meet_model(self, model: Model, stack: nn.Module) -> None:
        KERNELS.search([] if model.library.is_regular else [part for _, part in anatomy.parts_of(stack)] + model.layers)
        self._step_taps.add_layers(model)

    def _is_ours(self, module: nn.Module | None) -> bool:
        # A call during a backward pass only computes again what was not kept, and torch cuts it short.
        is_repeat = RUNNING.is_in_pass or torch._C._current_graph_task_id() != -1
        has_values = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is None
        is_open = not is_repeat and has_values and self._output.is_open() and not is_capturing()
        return is_open and (self._block is None or self._block.owns(module))

    def _is_off(self, module: nn.Module) -> bool:
        is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined]
        return is_traced or module not in self._watched or not self._is_ours(module)

    def _miss_steps(self, why: str) -> None:
        self._unseen = why
        self._output.lose(why)

    def _around_replay(self, graph: Any, arguments: Arguments, proceed: Proceed) -> Any:
        """A graph runs no Python, and its capture was left alone."""
        if not self._has_replayed and self._watched.values() and self._output.is_open():
            self._has_replayed = True
            self._miss_steps("the program replays a CUDA graph, and replays were not seen, nor any step in them")
        return proceed()

    def _around_method(self, module: nn.Module, arguments: Arguments, proceed: Proceed) -> Any:
        """A hand-written model may decode through another method. Its call is a step if it runs the layers itself."""
        if self._is_off(module) or (call := Call(module, arguments, is_forward=False)).ids is None:
            return proceed()
        return (
            proceed()
            if self._thread.step is not None and self._thread.step.calls[-1].is_forward
            else self._around_call(call, proceed)
        )

    def _around_forward(self, module: nn.Module, arguments: Arguments, proceed: Proceed) -> Any:
        calls = self._thread.calls
        # A subclass's `forward` calls its base's, and an object's own may call its class's.
        if self._is_off(module) or (calls and calls[-1].module is module):
            return proceed()
        return self._around_call(Call(module, arguments), proceed)

    def _around_call(self, call: Call, proceed: Proceed) -> Any:
        thread, remarks, step = self._thread, Remarks(), None
        outer = thread.calls
        with remarks:
            if not outer:
                call.take_digests()
        with remarks:
            step = self._begin((*outer, call))
        for note in remarks.notes:
            self._output.lose(f"a call of {type(call.module).__name__} is missing: {note}")
        try:
            thread.calls = (*outer, call) if call.is_forward else outer
            result = proceed() if step is None else self._run(step, proceed)
            if (
                step is None
                and not call.steps
                and call.is_forward
                and thread.step is None
                and library_of(call.module).is_regular
            ):
                with Remarks():  # without it, the padding of its output is not known
                    self._encodings.add(call, result, library_of(call.module).pad_of(call.module))
            for finished in thread.finished:
                if call.steps == 1 and call in finished.step.calls and not (finished.has_logits or call.is_assumed):
                    with finished.step.remarks:
                        self._meet_result(call, finished, result)
            return result
        except Exception as error:
            if not outer and not thread.callers and not call.steps:
                self._failures.note_outside(error, call, None)
            raise
        finally:
            thread.calls = outer
            if not outer:
                self._leave_model()

    def _begin(self, calls: tuple[Call, ...]) -> Step | None:
        call = calls[-1]
        if len(calls) == 1:
            self._taps.add_to_each(
                [each for each in call.module.children() if each in self._watched], self._around_forward
            )
        running = self._thread.step
        is_inside = running is not None and (running.visit is not None or running.calls[-1].is_forward)
        if (call.ids is None and call.embeddings is None) or is_inside:
            return None
        owners = [each.module for each in calls if anatomy.generates(each.module)]
        model = self.models.of(call.module, owners[0] if owners else calls[0].module)
        if model is None:
            return None
        if not any(each.is_choosing for each in self._thread.callers):
            self.flush()
        elif self._thread.finished:
            deliver()
        self._output.mark_idle(False)
        kept = None if self._follower is None else self._follower.before_step(model, calls)
        is_outside, may_compile = call.is_compiled, call.is_compiled
        if COMPILER.is_in_use() and not is_outside:
            is_outside = has_compiled_layers(model, call.module)
            may_compile = is_outside or COMPILER.may_run(set(map(id, calls[0].module.modules())), call.module)
        if self._verify is None and not model.needs_reference:
            model.needs_reference = may_compile or pads_into_state(model, call)
        step = self._new_step(model, calls, kept)
        if is_outside:
            step.watch_from_outside()
            return step
        if may_compile or model.needs_reference or step.reads_parts:
            with step.remarks:
                step.leave_trail()
        model.lacks_trail |= step.trail is None
        self._step_taps.add_parts(step)
        return step

    def _new_step(self, model: Model, calls: tuple[Call, ...], kept: KeptTensors | None) -> Step:
        verifier, call, callers = self._verifier, calls[-1], self._thread.callers
        tokens = call.ids if call.embeddings is None else call.embeddings[..., 0]
        is_long = tokens is not None and tokens.shape[1:2] not in ((), (1,))
        may_begin = callers[-1].request.step < 0 if callers else is_long or not model.history.last_step
        skipped = "" if verifier is None else verifier.why_skip(model, may_begin)
        is_verified = verifier is not None and not skipped
        reads_parts = verifier is not None and is_verified and verifier.reads_parts(model, may_begin)
        step = Step(model, calls, self._step_taps.add_cache, reads_parts, kept)
        step.is_verified, step.skipped = is_verified, skipped
        return step

    def _spending(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self._verifier is None else self._verifier.budget.spending()

    def _run(self, step: Step, proceed: Proceed) -> Any:
        thread, before = self._thread, None
        with step.remarks:
            if self._verifier is not None and step.is_verified:
                deliver()
                with self._spending():
                    before = self._verifier.before_step(step)
        outer, outer_effects, effects = thread.step, CURRENT.effects, Effects(step.running_layer, step.model.info.width)
        try:
            try:
                thread.step, CURRENT.effects = step, effects
                if step.outside is None:
                    KERNELS.enter()
                with contextlib.nullcontext() if before is None else before.watching():
                    result = proceed()
            finally:
                thread.step, CURRENT.effects = outer, outer_effects
                if outer is None:
                    KERNELS.leave()
        except BaseException as error:
            self._finish(step, effects, None, error)
            raise
        if step.trail is not None:
            with step.remarks:
                step.trail.meet_result(result)
        self._finish(step, effects, before, None)
        return result

    def _finish(self, step: Step, effects: Effects, before: StateBefore | None, error: BaseException | None) -> None:
        if not step.visits and not step.calls[-1].is_forward:
            return
        thread = self._thread
        caller = thread.callers[-1] if thread.callers and not thread.callers[-1].is_choosing else None
        entry = thread.callers[0].call if thread.callers else step.calls[0]
        request, padding_mask = (caller.request.id, caller.padding_mask) if caller else (None, None)
        step.end()
        is_embedded, has_drafts = entry.embeddings is not None, any(each.has_drafts for each in thread.callers)
        context = Context(request, is_embedded, padding_mask, self._caches, self._encodings, effects, has_drafts)
        assembly = Assembly(step, context, error)
        finished, record = FinishedStep(step, assembly, step.calls[-1].module), assembly.record
        if step.uses_gpu:
            step.copies.ask(padding_mask)
            gather(step)
        with step.remarks:
            record.details.source = caller.request.source if caller else calling_line()
            record.details.scatter = SCATTERS.take()
        then(lambda: self._assemble(finished, caller))
        with step.remarks:
            is_plain = step.fed == 1 and step.embeddings is None and not step.reads_parts
            if (step.is_verified and not is_plain) or self._follower is not None or step.trail is not None:
                deliver()  # these go on to read the program's own tensors, which it may change
            if caller is not None and record.fed:
                caller.adopt(step, record, finished.predictions)
            elif caller is not None and caller.request.step < 0:
                caller.read_prompts(step.model.table)
            if self._verifier is not None and before is not None:
                with self._spending():
                    self._verifier.after_step(step, before)
                then(lambda: self._gather(finished, before, caller))
        if error is not None and not (record.details.error and record.details.error.is_stop):
            self._failures.note_in_step(error)
        for call in step.calls:
            call.steps += 1
        thread.finished += (finished,)

    def _assemble(self, finished: FinishedStep, caller: Caller | None) -> None:
        """On a GPU this is put off until the step's logits and its choice can come with the same wait."""
        step, assembly = finished.step, finished.assembly
        with step.model.lock:
            assembly.fill(READBACK.loss)
        with step.remarks:
            add_requests(assembly.record, assembly.spans, caller, self._requests)

    def _gather(self, finished: FinishedStep, before: StateBefore, caller: Caller | None) -> None:
        assert self._verifier is not None
        step, assembly = finished.step, finished.assembly
        with step.remarks, self._spending():
            finished.checks = self._verifier.checks_of(step, assembly, before, caller)
            assembly.record.details.needs_reference = step.outside is not None
            if step.outside is not None and step.model.lacks_trail and goes_on_from_unknown(assembly.spans):
                self._output.lose(COMPILED_LATE)

    def _meet_result(self, call: Call, finished: FinishedStep, result: Any) -> None:
        step, record = finished.step, finished.assembly.record
        generates = anatomy.generates(call.module)
        logits = logits_in(result, record.rows, step.model, generates) if record.fed else None
        if logits is None or (logits.shape[1] > record.fed and not generates):
            return
        # `generate` chooses from the last position, however many there are.
        finished.predictions.take(record, logits[:, -record.fed :], call.arguments.get("logits_to_keep"))
        finished.head = call.module
        if step.kept is not None:
            step.kept.logits = copy_on_host(logits[:, -1])
        if call.ids is step.calls[-1].ids and call.embeddings is step.embeddings:
            finished.module = call.module
        self._freeze(finished)  # now, since a wrapper may have set the model up only for this call

    def _freeze(self, finished: FinishedStep) -> None:
        if self._verifier is not None and finished.checks and not finished.is_frozen:
            finished.is_frozen = True
            with finished.step.remarks, self._spending():
                self._verifier.add_frozen(finished.step, finished.module, finished.checks)

    def _leave_model(self) -> None:
        thread = self._thread
        for finished in thread.finished:
            with finished.step.remarks:
                finished.step.inputs.take_digests_after()
        if not thread.callers:
            starts = any(span.past == 0 for finished in thread.finished for span in finished.assembly.spans[:1])
            self.flush()
            deliver()  # what was asked of a call that made no step
            if self._verifier is not None and self._verifier.is_due(starts):
                self._settle()
            elif self._verifier is not None:
                with Remarks(), self._spending():  # a change of the weights then shows at the sequence's first step
                    self._verifier.leave_waiting()

    def _settle(self, is_extra: bool = False) -> None:
        if self._verifier is None or not self._output.is_open() or (is_extra and not self._verifier.budget.is_fresh()):
            return
        remarks = Remarks()
        # The last waits for a daemon thread's, which Python would otherwise end inside torch, and abort.
        with remarks, self._settling, self._spending():
            self._verifier.settle(is_extra)
        for note in remarks.notes:
            self._output.add_note(f"some steps were not verified: {note}")

    def flush(self) -> None:
        thread = self._thread
        while thread.finished:
            finished, thread.finished = thread.finished[0], thread.finished[1:]
            step, assembly, record = finished.step, finished.assembly, finished.assembly.record
            with step.remarks:
                step.inputs.take_digests_after()
                finished.predictions.rank(record)
            deliver(step.remarks)
            with step.remarks:
                assembly.conclude(finished.has_logits)
            self._freeze(finished)
            self._output.add_step(step.model.record, record)
            assembly.note_number()
            self._last_number = record.number
            if self._verifier is not None and finished.checks:
                self._verifier.wait(finished.checks)
            if self._verifier is not None and record.number is not None and step.skipped not in ("", self._skipped):
                self._verifier.skip(record.number, step.skipped)
            self._skipped = step.skipped
            self._heap.after_step(record.rows * (record.past + record.fed))
            if self._follower is not None:
                self._follower.after_step(step, record, finished.head, lambda: self._settle(is_extra=True))

    def meet_error(self, error: BaseException) -> None:
        self.flush()
        self._failures.write(error)

    def close(self, verifies: bool) -> None:
        try:
            self.flush()
            if verifies:
                self._settle()
            if self._verify and self._unseen is not None and self._last_number is not None:
                self._output.attach([ReferenceGap(self._last_number, 0, problem=self._unseen)])
        finally:
            for waiting in self._imports:
                waiting.cancel()
            self._all.discard(self)
            self._taps.remove()
            remove_stale_modes()
            fence.take_down()
            self.models.remove_hooks()
            self._undo.close()

    def _around_request(self, module: nn.Module, arguments: Arguments, proceed: Proceed) -> Any:
        if self._is_off(module):
            return proceed()
        thread, verifier = self._thread, self._verifier
        outer = thread.callers
        caller = Generation(
            Call(module, arguments),
            Request(next(self._requests), source=calling_line()),
            self.flush,
            self._request_taps.named,
        )
        caller.request.drafts_for = outer[-1].request.id if outer and outer[-1].has_drafts else None
        running = verifier.running if verifier else set()
        try:
            thread.callers = (*outer, caller)
            running.add(caller.request.id)
            result = proceed()
            caller.finish(result)
            return result
        except Exception as error:
            self._failures.note_outside(error, caller.call, caller)
            raise
        finally:
            thread.callers = outer
            running.discard(caller.request.id)
            if not outer:
                self.flush()
            self._output.update_request(caller.request)
            with Remarks():
                if verifier is not None and caller.has_beams:
                    verifier.meet_returned(caller)
            if not outer and not thread.calls:
                self._settle()


os.register_at_fork(after_in_child=Tracer.after_fork)
