"""Follows the calls that pass through the taps, and hands each finished step to the output."""

import functools
import itertools
import threading
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from . import anatomy
from .assembly import add_logits, assemble, rank_logits
from .generation import Generation
from .inputs import Call, embeddings_among, ids_among
from .lineage import Lineage
from .model_info import Model
from .output import Output
from .remarks import Remarks
from .sdpa import SdpaWatch
from .session import calling_line, describe_error
from .step import Step
from .taps import Arguments, Proceed, Taps
from .verify import Claim, Verifier, logits_in
from .writer import StepRecord


@dataclass(eq=False)
class Finished:
    """A step that waits for its logits and its choice before it is written."""

    step: Step
    record: StepRecord
    claims: list[Claim]


class ThreadState(threading.local):
    def __init__(self) -> None:
        self.step: Step | None = None
        self.calls: list[Call] = []
        self.generations: list[Generation] = []
        self.finished: list[Finished] = []
        self.reruns: list[Step] | None = None  # set while the verifier runs the model


class Tracer:
    def __init__(self, output: Output, taps: Taps, verify: bool) -> None:
        self._output, self._taps = output, taps
        self._verifier = Verifier(self._rerun, output.add_references) if verify else None
        self._thread = ThreadState()
        self._sdpa = SdpaWatch(self._meet_sdpa)
        self._mixers = {kind: functools.partial(self._around_mixer, kind) for kind in ("attention", "recurrent")}
        self._stacks: weakref.WeakKeyDictionary[nn.Module, tuple[Model, Lineage] | None] = weakref.WeakKeyDictionary()
        self._caches, self._requests = itertools.count(), itertools.count()
        self._last_error: tuple[int, str] | None = None  # the exception itself would keep its frames alive

    def tap(self, module: nn.Module) -> None:
        """For a module that takes tokens or generates. Whether it is a decoder stack shows when it is called."""
        self._taps.add(module, "forward", self._around_forward)
        if hasattr(type(module), "generate"):
            self._taps.add(module, "generate", self._around_generate)
            self._taps.add(module, "_get_logits_processor", self._around_processors)
            self._taps.add(module, "_get_stopping_criteria", self._around_criteria)
            self._taps.add(module, "prepare_inputs_for_generation", self._around_preparation)

    def model_of(self, module: nn.Module, owner: nn.Module) -> tuple[Model, Lineage] | None:
        """None unless the module is a decoder stack."""
        if module in self._stacks and ((known := self._stacks[module]) is None or known[0].is_current()):
            return known
        if not anatomy.is_stack(module) or not anatomy.is_decoder(module, hasattr(type(owner), "generate")):
            self._stacks[module] = None
            return None
        model = Model(module, owner)
        for layer in model.layers.children():
            for kind, _, mixer in anatomy.mixers(layer):
                if kind in self._mixers:
                    self._taps.add(mixer, "forward", self._mixers[kind])
            self._taps.add(layer, "forward", self._around_layer)
        for name, part in anatomy.outside_layers(module, model.layers):
            if anatomy.is_rotary(part) or anatomy.is_position_table(name, part):
                self._taps.add(part, "forward", self._around_positions)
        self._stacks[module] = found = model, Lineage(self._caches)
        return found

    def _is_off(self) -> bool:
        is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined]
        return is_traced or not self._output.is_open()

    def _around_forward(self, module: nn.Module, arguments: Arguments, proceed: Proceed) -> Any:
        if self._is_off():
            return proceed()
        thread, call, remarks = self._thread, Call(module, arguments), Remarks()
        calls, step, found = [*thread.calls, call], None, None
        with remarks:
            if not thread.calls:
                call.take_digests()
        with remarks:
            owners = (each.module for each in calls if hasattr(type(each.module), "generate"))
            found = self.model_of(module, next(owners, calls[0].module))
            if found is not None and (ids_among(arguments) is not None or embeddings_among(arguments) is not None):
                if thread.reruns is None and not any(each.is_choosing for each in thread.generations):
                    self.flush()
                step = Step(found[0], calls)
        for note in remarks.notes:
            self._output.add_note(f"a call of {type(module).__name__} is missing: {note}")
        thread.calls.append(call)
        try:
            result = proceed() if step is None or found is None else self._run(step, found[1], proceed)
            if len(call.steps) == 1:
                self._meet_result(call, call.steps[0], result)
            return result
        finally:
            thread.calls.pop()
            if not thread.calls and thread.reruns is None:
                self._leave_model()

    def _run(self, step: Step, lineage: Lineage, proceed: Proceed) -> Any:
        thread = self._thread
        outer, thread.step = thread.step, step
        try:
            try:
                with self._sdpa:
                    result = proceed()
            finally:
                thread.step = outer
                step.end()
        except BaseException as error:
            self._finish(step, lineage, error)
            raise
        self._finish(step, lineage, None)
        return result

    def _finish(self, step: Step, lineage: Lineage, error: BaseException | None) -> None:
        thread = self._thread
        if thread.reruns is not None:
            thread.reruns.append(step)
            return
        generation = thread.generations[-1] if thread.generations else None
        generation = None if generation is None or generation.is_choosing else generation
        entry = thread.generations[0].call if thread.generations else step.calls[0]
        record, descent = assemble(step, lineage, error, entry, generation.padding_mask if generation else None)
        finished = Finished(step, record, [])
        with step.remarks:
            record.details["source"] = generation.source if generation else calling_line()
            if generation is not None and record.fed:
                generation.adopt(record, step.remarks)
            if self._verifier is not None and error is None:
                finished.claims = self._verifier.claims_of(step, record, descent)
        if error is not None:
            self._last_error = id(error), describe_error(error)
        thread.finished.append(finished)
        for call in step.calls:
            call.steps.append(weakref.ref(finished))

    def _meet_result(self, call: Call, latest: weakref.ref[Finished], result: Any) -> None:
        finished = latest()
        if finished is None or not finished.record.fed or "top" in finished.record.logits:
            return
        step, record = finished.step, finished.record
        with step.remarks:
            logits = logits_in(result, call.module, step.model)
            if logits is None or len(logits) != record.rows:
                return
            if logits.shape[1] > record.fed and not hasattr(type(call.module), "generate"):
                return  # `generate` chooses from the last position, however many there are
            add_logits(record, logits, call.arguments.get("logits_to_keep"))
            given = ids_among(call.arguments), embeddings_among(call.arguments)
            if given[0] is step.ids and given[1] is step.embeddings:
                for claim in finished.claims:
                    claim.module = call.module

    def _leave_model(self) -> None:
        thread = self._thread
        for finished in thread.finished:
            with finished.step.remarks:
                finished.step.inputs.take_digests_after()
        if not thread.generations:
            starts = any(finished.record.past == 0 for finished in thread.finished)
            self.flush()
            if self._verifier is not None:
                self._verifier.settle_if(starts)

    def flush(self) -> None:
        thread = self._thread
        waiting, thread.finished = thread.finished, []
        for finished in waiting:
            with finished.step.remarks:
                finished.step.inputs.take_digests_after()
            with finished.step.remarks:
                rank_logits(finished.record)
            self._output.add_step(finished.step.model, finished.record)
            if self._verifier is not None:
                self._verifier.wait(finished.claims)

    def close(self, error: BaseException | None) -> None:
        self.flush()
        if error is not None and (id(error), describe_error(error)) != self._last_error:
            self._output.add_exception(error)
        if self._verifier is not None and not isinstance(error, KeyboardInterrupt) and self._output.is_open():
            self._verifier.settle_all()

    def _rerun(self, call: Proceed) -> tuple[Any, dict[int, Tensor]]:
        steps: list[Step] = []
        self._thread.reruns = steps
        try:
            return call(), steps[-1].summaries()
        finally:
            self._thread.reruns = None

    def _around_layer(self, layer: nn.Module, arguments: Arguments, proceed: Proceed) -> Any:
        step = self._thread.step
        return proceed() if step is None else step.around_layer(layer, arguments, proceed)

    def _around_mixer(self, kind: str, mixer: nn.Module, arguments: Arguments, proceed: Proceed) -> Any:
        step = self._thread.step
        return proceed() if step is None else step.around_mixer(kind, mixer, arguments, proceed)

    def _around_positions(self, module: nn.Module, arguments: Arguments, proceed: Proceed) -> Any:
        if (step := self._thread.step) is not None:
            with step.remarks:
                step.meet_positions(arguments.get("position_ids", arguments.get("input")))
        return proceed()

    def _meet_sdpa(self, given: Arguments) -> None:
        if (step := self._thread.step) is not None:
            with step.remarks:
                step.meet_sdpa(given["query"], given["key"], given.get("attn_mask"), bool(given.get("is_causal")))

    def _around_generate(self, module: nn.Module, arguments: Arguments, proceed: Proceed) -> Any:
        if self._is_off():
            return proceed()
        thread = self._thread
        generation = Generation(Call(module, arguments), str(next(self._requests)), calling_line(), self.flush)
        thread.generations.append(generation)
        try:
            result = proceed()
            generation.finish(result)
            return result
        finally:
            thread.generations.pop()
            if not thread.generations:
                self.flush()
                if self._verifier is not None and not thread.calls:
                    self._verifier.settle_if(True)

    def _around_processors(self, module: nn.Module, arguments: Arguments, proceed: Proceed) -> Any:
        processors = proceed()
        for generation in self._thread.generations[-1:]:
            with generation.remarks:
                generation.meet_processors(arguments["generation_config"], processors)
        return processors

    def _around_criteria(self, module: nn.Module, arguments: Arguments, proceed: Proceed) -> Any:
        criteria = proceed()
        for generation in self._thread.generations[-1:]:
            with generation.remarks:
                generation.meet_criteria(criteria)
        return criteria

    def _around_preparation(self, module: nn.Module, arguments: Arguments, proceed: Proceed) -> Any:
        for generation in self._thread.generations[-1:]:
            generation.padding_mask = arguments.get("attention_mask")
        return proceed()
