"""Follows the calls that pass through the taps, and runs each step under the right watcher."""

import contextlib
import functools
import gc
import os
import sys
import weakref
from typing import Any, ClassVar

import torch
from torch import nn

from ...adapters.registry import library_of
from ...adapters.transformers.generation import GenerateTaps, Generation
from ...analyse.assembly import ModelMemory
from ...base import process
from ...base.errors import Remarks, attempt
from ...base.identity import ByIdentity
from ...base.imports import AfterImport
from ...base.patches import wrapped
from ...capture.attention.kernels import KERNELS
from ...capture.model import anatomy
from ...capture.model.compiled import COMPILER
from ...capture.model.compiled import THREAD as COMPILED
from ...capture.model.inputs import Call
from ...capture.model.model import Model
from ...capture.readback import is_capturing, sync
from ...capture.step.decode_fast_path import FastDecodeWatcher
from ...capture.step.evidence import Step
from ...capture.step.layer_watcher import LayerWatcher
from ...capture.step.scatters import SCATTERS
from ...capture.step.watcher import StepWatcher
from ...capture.taps.effects import CURRENT, Effects
from ...capture.taps.methods import Arguments, Observer, Proceed, Taps
from ...capture.taps.modes import remove_stale_modes
from ...records.output import Sink
from ...records.schema import ReferenceGap, Request, Runs
from ...reference import fence
from ...reference.aside import RUNNING
from ...reference.passes import Reference
from ...witnesses.panel import Panel
from .blocks import Block
from .compiled_calls import CompiledCalls, has_compiled_layers
from .failures import Failures
from .finisher import StepFinisher
from .known_models import KnownModels
from .listener import StepListener
from .step_taps import StepTaps
from .thread_state import ModelTrack, ThreadState
from .verification import StepChecks, Verification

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
        listener: StepListener | None,
        block: Block | None,
        checkpoint: str | None,
    ) -> None:
        self._output, self._verify, self._reference = output, verify, reference
        self._listener, self._block, self._taps = listener, block, Taps()
        self._thread = ThreadState()
        self._request_taps = GenerateTaps(lambda: self._thread.callers[-1] if self._thread.callers else None)
        # Ranks must all run the same passes, and each holds only its share of the weights.
        is_alone = verify is not False and process.rank() is None
        self._panel = Panel(output, self._taps, not verify, checkpoint) if is_alone else None
        class_taps = self._request_taps.class_taps() + (self._panel.class_taps() if self._panel else [])
        self._imports = [AfterImport(each[0], functools.partial(self._tap_class, *each)) for each in class_taps]
        self._undo = contextlib.ExitStack()
        if self._panel is not None:
            self._undo.callback(self._panel.close)
        self._undo.enter_context(KERNELS.in_use())
        self._undo.enter_context(SCATTERS.in_use())
        self._taps.add_to_class(torch.cuda.CUDAGraph, "replay", self._around_replay)
        if verify is not False:
            for owner, name in BEFORE_WEIGHTS_GO:
                self._undo.enter_context(wrapped(owner, name, self._before_weights_go))
        self.models, self._step_taps = KnownModels(self._on_model), StepTaps(self._taps, self._thread)
        self._watched = self.models.watched
        self.compiled_calls = CompiledCalls(
            self.models, self._taps, self._thread, self._is_ours, self._around_call, self._miss_steps
        )
        self._start_afresh()
        self._all.add(self)

    def _start_afresh(self) -> None:
        output = self._output
        self._tracks: ByIdentity[ModelTrack] = ByIdentity()
        self._failures = Failures(output, self.models)
        self._verification = Verification(output, self._verify, self._reference)
        self._verifier = self._verification.verifier
        self._finisher = StepFinisher(
            output, self._thread, self._verification, self._failures, self._listener, self._panel
        )
        if self._verifier is not None and self._panel is not None:
            self._panel.start_afresh()
            self._verifier.on_answer = self._panel.on_answer
        self._unseen: str | None = None  # why some steps may be missing
        self._has_replayed = False
        for each in SENDERS if output.is_worker else ():
            self._imports.append(AfterImport(each[0], functools.partial(self._tap_class, *each, self._around_send)))

    @classmethod
    def after_fork(cls) -> None:
        """A child has a trace of its own, which holds nothing of what its parent has seen."""
        for tracer in cls._all:
            vars(tracer._thread).clear()
            tracer._listener = None
            tracer._taps.after_fork()
            tracer.models.forget()
            tracer._start_afresh()

    def catch_up(self) -> bool:
        """Verifies the steps that wait, unless this thread is in the middle of a call."""
        thread = self._thread
        is_busy = thread.calls or thread.callers or RUNNING.is_in_pass or COMPILED.is_inside
        if self._finisher.last_number is None or is_busy:
            return False
        self._verification.run_pending_checks()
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
        if self._listener is not None:
            self._listener.on_model()
        self._taps.add(module, "forward", self._around_forward)
        self._taps.notice_calls(type(module), self._on_own_forward)
        self._request_taps.add(self._taps, module, self._around_request)
        for name in library_of(module).methods_of(module)[1:]:
            self._taps.add(module, name, self._around_method)

    def watch_encoder(self, module: nn.Module) -> None:
        self._taps.add_to_class(type(module), "forward", self._around_encoder)

    def _around_encoder(self, module: nn.Module, arguments: Arguments, proceed: Proceed) -> Any:
        result = proceed()
        if not torch.compiler.is_compiling() and not torch.jit.is_tracing() and self._is_ours(None):  # type: ignore[attr-defined]
            with Remarks():
                self._on_encoding(module, arguments, result, self._finisher.encodings.add_any(arguments, result))
        return result

    def _on_encoding(self, module: nn.Module, arguments: Arguments, result: Any, padding: list[Runs]) -> None:
        if self._panel is not None and any(padding):
            self._panel.on_encoding(module, arguments, result, padding)

    def _on_own_forward(self, module: nn.Module) -> None:
        if not self._is_off(module):
            attempt(lambda: self._taps.add(module, "forward", self._around_forward))

    def watches(self, module: nn.Module) -> bool:
        return module in self._watched

    def _on_model(self, model: Model, stack: nn.Module) -> None:
        KERNELS.search(
            [] if model.library.has_known_layers else [part for _, part in anatomy.parts_of(stack)] + model.layers
        )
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
            self._miss_steps(
                "the program replays a CUDA graph, and genscope could not see the replays or the steps in them"
            )
        return proceed()

    def _around_method(self, module: nn.Module, arguments: Arguments, proceed: Proceed) -> Any:
        """A hand-written model may decode through another method. Its call is a step if it runs the layers itself."""
        if self._is_off(module) or (call := Call(module, arguments, is_forward=False)).ids is None:
            return proceed()
        watcher = self._thread.watcher
        if watcher is not None and watcher.step.calls[-1].is_forward:
            return proceed()
        return self._around_call(call, proceed)

    def _around_forward(self, module: nn.Module, arguments: Arguments, proceed: Proceed) -> Any:
        calls = self._thread.calls
        # A subclass's `forward` calls its base's, and an object's own may call its class's.
        if self._is_off(module) or (calls and calls[-1].module is module):
            return proceed()
        return self._around_call(Call(module, arguments), proceed)

    def _around_call(self, call: Call, proceed: Proceed) -> Any:
        thread, remarks, begun = self._thread, Remarks(), None
        outer = thread.calls
        with remarks:
            if not outer:
                call.take_digests()
        with remarks:
            begun = self._begin((*outer, call))
        for note in remarks.notes:
            self._output.lose(f"a call of {type(call.module).__name__} is missing: {note}")
        if self._listener is not None and not outer and (call.is_forward or begun is not None):
            proceed = functools.partial(self._listener.around_model, call.module, proceed)
        try:
            thread.calls = (*outer, call) if call.is_forward else outer
            result = proceed() if begun is None else self._run(*begun, proceed)
            if begun is None and not call.steps and call.is_forward and thread.watcher is None:
                self._note_encoding(call, result)
            self._finisher.on_result(call, result)
            return result
        except Exception as error:
            if not outer and not thread.callers and not call.steps:
                self._failures.note_outside(error, call, None)
            raise
        finally:
            thread.calls = outer
            if not outer:
                self._finisher.on_model_left()

    def _note_encoding(self, call: Call, result: Any) -> None:
        """A call that makes no step may be an encoder's, and only now is the padding of its output known."""
        if (library := library_of(call.module)).has_standard_arguments:
            with Remarks():
                padding = self._finisher.encodings.add(call, result, library.pad_of(call.module))
                self._on_encoding(call.module, call.arguments, result, padding)

    def _stack_in(self, calls: tuple[Call, ...]) -> Model | None:
        """The model whose step the last of these calls is, if it is one."""
        call, running = calls[-1], self._thread.watcher
        if len(calls) == 1:
            children = [each for each in call.module.children() if each in self._watched]
            self._taps.add_to_each(children, self._around_forward)
        is_inside = running is not None and (running.step.visit is not None or running.step.calls[-1].is_forward)
        if (call.ids is None and call.embeddings is None) or is_inside:
            return None
        owners = [each.module for each in calls if anatomy.generates(each.module)]
        return self.models.of(call.module, owners[0] if owners else calls[0].module)

    def _begin(self, calls: tuple[Call, ...]) -> tuple[StepWatcher, ModelTrack, StepChecks] | None:
        if (model := self._stack_in(calls)) is None:
            return None
        if not any(each.is_choosing for each in self._thread.callers):
            self._finisher.write()
        elif self._thread.unwritten:
            sync()
        self._output.mark_idle(False)
        kept = None if self._listener is None else self._listener.before_step(model, calls)
        if (track := self._tracks.get(model)) is None:
            self._tracks[model] = track = ModelTrack(ModelMemory(model))
        call = calls[-1]
        is_compiled = may_compile = call.is_compiled
        if COMPILER.is_in_use() and not is_compiled:
            is_compiled = has_compiled_layers(model, call.module)
            may_compile = is_compiled or COMPILER.may_run(set(map(id, calls[0].module.modules())), call.module)
        if self._verify is None and not track.needs_reference:
            track.needs_reference = may_compile or pads_into_state(model, call)
        checks = self._verification.plan(model, self._may_begin_sequence(call, track), track.needs_reference)
        step = Step(model, calls, kept, is_compiled)
        if self._listener is not None:
            self._listener.on_step(step)
        pattern, track.decode_pattern = track.decode_pattern, None
        if is_compiled:
            step.take_cache_digests()
            return StepWatcher(step), track, checks
        if may_compile or track.needs_reference or checks.reads_parts:
            with step.remarks:
                step.take_cache_digests()
        track.lacks_digests |= step.cache.digests is None
        watcher: LayerWatcher | None = None
        with step.remarks:
            if pattern is not None and not checks.reads_parts and self._listener is None and pattern.fits(step):
                watcher = FastDecodeWatcher(step, self._step_taps.add_cache, pattern)
        self._step_taps.add_parts(step)
        return watcher or LayerWatcher(step, self._step_taps.add_cache, checks.reads_parts), track, checks

    def _may_begin_sequence(self, call: Call, track: ModelTrack) -> bool:
        if self._thread.callers:
            return self._thread.callers[-1].request.step < 0
        tokens = call.ids if call.embeddings is None else call.embeddings[..., 0]
        is_long = tokens is not None and tokens.shape[1:2] not in ((), (1,))
        return is_long or not track.memory.history.last_step

    def _run(self, watcher: StepWatcher, track: ModelTrack, checks: StepChecks, proceed: Proceed) -> Any:
        thread, step = self._thread, watcher.step
        watching_hooks = checks.before_step(step)
        effects = Effects(step.running_layer, step.model.info.width)
        outer, outer_effects = thread.watcher, CURRENT.effects
        try:
            try:
                thread.watcher, CURRENT.effects = watcher, effects
                if not step.is_compiled:
                    KERNELS.enter()
                with watching_hooks:
                    result = proceed()
            finally:
                thread.watcher, CURRENT.effects = outer, outer_effects
                if outer is None:
                    KERNELS.leave()
        except BaseException as error:
            self._finisher.on_stack_left(watcher, track, checks, effects, error)
            raise
        if step.cache.digests is not None:
            with step.remarks:
                step.cache.digests.on_result(result)
        self._finisher.on_stack_left(watcher, track, checks, effects, None)
        return result

    def on_error(self, error: BaseException) -> None:
        self._finisher.write()
        self._failures.write(error)

    def close(self, verifies: bool) -> None:
        try:
            self._finisher.write()
            if self._listener is not None:
                self._listener.on_close()
            if verifies:
                self._verification.run_pending_checks()
            if self._panel is not None and verifies:
                self._panel.hear_last()
            if self._verify and self._unseen is not None and self._finisher.last_number is not None:
                self._output.attach([ReferenceGap(self._finisher.last_number, 0, problem=self._unseen)])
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
            Request(next(self._output.request_numbers)),
            lambda: self._finisher.write(),
            self._request_taps.named,
            asks_criteria=self._panel is not None,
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
                self._finisher.write()
            self._output.update_request(caller.request)
            with Remarks():
                if verifier is not None and caller.has_beams:
                    verifier.on_returned(caller)
            if not outer and not thread.calls:
                self._verification.run_pending_checks()


os.register_at_fork(after_in_child=Tracer.after_fork)
