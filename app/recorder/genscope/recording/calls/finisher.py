"""The one place where a step is finished. Its methods are called in the order in which they stand."""

import itertools
from typing import Any

from ...analyse.assembly import Assembly, Context
from ...analyse.sequences.compiled import COMPILED_LATE, goes_on_from_unknown
from ...analyse.sequences.requests import GenerateCall, add_requests
from ...base.errors import Remarks
from ...base.process import calling_line
from ...capture.model import anatomy
from ...capture.model.inputs import Call
from ...capture.readback import READBACK, after_sync, sync
from ...capture.step.cross import Encodings
from ...capture.step.decode_fast_path import DecodePattern
from ...capture.step.gathering import gather
from ...capture.step.kept import copy_on_host
from ...capture.step.logits import logits_in
from ...capture.step.scatters import SCATTERS
from ...capture.step.watcher import StepWatcher
from ...capture.taps.effects import Effects
from ...capture.taps.writes import tensors_of
from ...records.output import Sink
from ...witnesses.panel import Panel
from .failures import Failures
from .heap import Heap
from .listener import StepListener
from .thread_state import ModelTrack, ThreadState, UnwrittenStep
from .verification import StepChecks, Verification


class StepFinisher:
    def __init__(
        self,
        output: Sink,
        thread: ThreadState,
        verification: Verification,
        failures: Failures,
        listener: StepListener | None,
        panel: Panel | None,
    ) -> None:
        self.encodings = Encodings()
        self.last_number: int | None = None
        self._output = output
        self._thread = thread
        self._verification = verification
        self._failures = failures
        self._listener = listener
        self._panel = panel
        self._caches = itertools.count()
        self._heap = Heap()

    def on_stack_left(
        self, watcher: StepWatcher, track: ModelTrack, checks: StepChecks, effects: Effects, error: BaseException | None
    ) -> None:
        """The decoder stack has returned or thrown."""
        step, callers = watcher.step, self._thread.callers
        if not step.visits and not step.calls[-1].is_forward:
            return
        watcher.end()
        step.model.behaviour.merge(step.behaviour)
        with step.remarks:
            track.decode_pattern = DecodePattern.of(step)
        caller = callers[-1] if callers and not callers[-1].is_choosing else None
        context = Context(
            request=caller.request.id if caller else None,
            given_embeddings=(callers[0].call if callers else step.calls[0]).embeddings is not None,
            padding_mask=caller.padding_mask if caller else None,
            caches=self._caches,
            encodings=self.encodings,
            effects=effects,
            has_drafts=any(each.has_drafts for each in callers),
        )
        assembly = Assembly(step, track.memory, context, error)
        unwritten, record = UnwrittenStep(step, track, assembly, checks, step.calls[-1].module), assembly.record
        unwritten.is_asked = bool(callers)
        if step.uses_gpu:
            step.copies.ask(context.padding_mask)
            gather(step)
        with step.remarks:
            details = record.details
            details.source, details.source_function = caller.calling_line if caller else calling_line()
            details.scatter = SCATTERS.take()
        # On a GPU this is put off until the step's logits and its choice can come with the same wait.
        after_sync(lambda: self._analyse(unwritten, caller))
        with step.remarks:
            is_plain = step.fed == 1 and step.embeddings is None and not checks.reads_parts
            if (checks.verifier and not is_plain) or self._listener is not None or step.cache.digests is not None:
                sync()  # these go on to read the program's own tensors, which it may change
            if caller is not None and record.fed:
                caller.adopt(step, record, unwritten.predictions)
            elif caller is not None and caller.request.step < 0:
                caller.read_prompts(step.model.table)
            if checks.before is not None and error is None:
                checks.after_step(step)
                after_sync(lambda: self._prepare_checks(unwritten, caller))
        if error is not None and not (record.details.error and record.details.error.is_stop):
            self._failures.note_in_step(error)
        for call in step.calls:
            call.steps += 1
        self._thread.unwritten += (unwritten,)

    def _analyse(self, unwritten: UnwrittenStep, caller: GenerateCall | None) -> None:
        assembly = unwritten.assembly
        with unwritten.track.memory.lock:
            assembly.fill(READBACK.loss)
        with unwritten.step.remarks:
            add_requests(assembly.record, assembly.spans, caller, self._output.request_numbers)

    def _prepare_checks(self, unwritten: UnwrittenStep, caller: GenerateCall | None) -> None:
        step, assembly = unwritten.step, unwritten.assembly
        with step.remarks:
            unwritten.checks.gather(step, assembly, caller)
            assembly.record.details.needs_reference = step.is_compiled
            if step.is_compiled and unwritten.track.lacks_digests and goes_on_from_unknown(assembly.spans):
                self._output.lose(COMPILED_LATE)

    def on_result(self, call: Call, result: Any) -> None:
        """The stack or a module around it has returned, perhaps with a step's logits."""
        for unwritten in self._thread.unwritten if call.steps == 1 and not call.is_assumed else ():
            if call in unwritten.step.calls and unwritten.head is None:
                with unwritten.step.remarks:
                    self._take_logits(unwritten, call, result)

    @staticmethod
    def _take_logits(unwritten: UnwrittenStep, call: Call, result: Any) -> None:
        step, record = unwritten.step, unwritten.assembly.record
        generates = anatomy.generates(call.module)
        logits = logits_in(result, record.rows, step.model, generates) if record.fed else None
        if logits is None or (logits.shape[1] > record.fed and not generates):
            return
        # `generate` chooses from the last position, however many there are.
        unwritten.predictions.take(record, logits[:, -record.fed :], call.arguments.get("logits_to_keep"))
        unwritten.head = call.module
        if step.on_value is not None:
            step.on_value(None, tensors_of([logits]))
        if step.kept is not None:
            step.kept.logits = copy_on_host(logits[:, -1])
        if call.ids is step.calls[-1].ids and call.embeddings is step.embeddings:
            unwritten.module = call.module
        # Now, since a wrapper may have set the model up only for this call.
        unwritten.checks.freeze(step, unwritten.module)

    def on_model_left(self) -> None:
        """The outermost module has returned or thrown. Inside `generate`, a step still waits for its choice."""
        thread = self._thread
        for unwritten in thread.unwritten:
            with unwritten.step.remarks:
                unwritten.step.inputs.take_digests_after()
        if not thread.callers:
            has_begun = any(span.past == 0 for each in thread.unwritten for span in each.assembly.spans[:1])
            self.write()
            sync()  # what was asked of a call that made no step
            self._verification.on_model_left(has_begun)

    def write(self) -> None:
        """All the steps that wait in this thread."""
        thread = self._thread
        while thread.unwritten:
            unwritten, thread.unwritten = thread.unwritten[0], thread.unwritten[1:]
            step, assembly, record = unwritten.step, unwritten.assembly, unwritten.assembly.record
            with step.remarks:
                step.inputs.take_digests_after()
                if self._panel is not None and not unwritten.is_asked:
                    self._panel.before_writing(record, unwritten.predictions.raw)
                unwritten.predictions.rank(record)
            sync(step.remarks)
            with step.remarks:
                assembly.conclude(has_logits=unwritten.head is not None)
            unwritten.checks.freeze(step, unwritten.module)
            self._output.add_step(step.model.record, record)
            assembly.note_number()
            self.last_number = record.number
            self._verification.on_written(unwritten.checks, record.number)
            if self._panel is not None:
                with Remarks():
                    self._panel.after_step(step, record)
            self._heap.after_step(record.rows * (record.past + record.fed))
            if self._listener is not None:
                self._listener.after_step(
                    step, record, unwritten.head, lambda: self._verification.run_pending_checks(is_extra=True)
                )
