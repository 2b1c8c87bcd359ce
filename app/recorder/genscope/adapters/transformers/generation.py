"""What a call of transformers' `generate` adds to its steps: settings, processed logits, choices and stops."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ...errors import Remarks
from ...observe.inputs import Call, tensors_among
from ...observe.logits import Predictions
from ...observe.masks import runs_in
from ...observe.requests import Caller
from ...observe.taps import Arguments, Proceed, Taps
from ...observe.tensors import digest, digest_sums, format_digests, local
from ...records.attachments import Prompt, Request, RequestAttachment
from ...records.steps import NO_TOKEN, StepRecord

PROMPT_NAMES = ("inputs", "input_ids", "inputs_embeds", "decoder_input_ids", "attention_mask")
ONE_CHOICE_A_STEP = ("greedy_search", "sample")
BEAMS = ("beam_search", "beam_sample")


def observe(members: Any, observer: Any) -> None:
    """For a list of processors or criteria. An added member could change the path that `generate` takes."""
    members.__class__ = observed(members.__class__)
    members.observer = observer


@functools.cache
def observed(kind: Any) -> Any:
    def call(self: Any, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        return self.observer(self, input_ids, lambda: kind.__call__(self, input_ids, scores, **kwargs))

    return type(kind.__name__, (kind,), {"__call__": call})


def settings_of(config: Any) -> dict[str, str]:
    given = config.to_diff_dict().items()
    return {name: str(value) for name, value in given if name[0] != "_" and name != "transformers_version"}


def has_encoder(module: nn.Module) -> bool:
    return bool(getattr(getattr(module, "config", None), "is_encoder_decoder", False))


def prompts_of(call: Call) -> list[Prompt]:
    """An encoder's input is an attachment, and no part of the decoder's prompt."""
    mask, ids, rows = call.arguments.get("attention_mask"), call.ids, call.embeddings
    if has_encoder(call.module):
        mask, ids, rows = None, call.arguments.get("decoder_input_ids"), None
    if rows is not None and "inputs_embeds" in call.arguments:
        prompts = [Prompt([NO_TOKEN] * len(row), format_digests(digest_sums(row))) for row in local(rows)]
    else:
        prompts = [Prompt(row) for row in ids.tolist()] if ids is not None and ids.dim() == 2 else []
    if isinstance(mask, Tensor) and mask.dim() == 2:
        for prompt, padding in zip(prompts, runs_in((mask == 0).cpu().numpy()), strict=False):
            prompt.padding = padding
    return prompts


class Generation(Caller):
    def __init__(self, call: Call, request: Request, flush: Callable[[], None]) -> None:
        super().__init__(call, request)
        self.mode = ""
        self._flush = flush
        self._config: Any = None
        self._last: StepRecord | None = None
        self._predictions = Predictions()
        self._choices: list[list[int]] = []  # for each step, of each row
        self._ends: dict[int, int] = {}  # how many choices each finished row had made
        self._has_processed = False
        with self.remarks:
            self._read_request()

    def _read_request(self) -> None:
        arguments, request = self.call.arguments, self.request
        request.prompts = prompts_of(self.call)
        is_encoded = has_encoder(self.call.module)
        others = [(path, each) for path, each in tensors_among(arguments) if is_encoded or path not in PROMPT_NAMES]
        request.attachments = [RequestAttachment(path, each.shape, digest(each)) for path, each in others]
        given = arguments.get("generation_config")
        request.given = {} if given is None else settings_of(given)
        request.given |= {
            name: str(value)
            for name, value in arguments.items()
            if isinstance(value, int | float | str | list) and type(value).__module__ == "builtins"
        }

    def meet_processors(self, config: Any, processors: Any) -> None:
        self._config, self._choices, self._ends, self._has_processed = config, [], {}, False
        mode = config.get_generation_mode(self.call.arguments.get("assistant_model"))
        self.mode = "custom" if self.call.arguments.get("custom_generate") else str(getattr(mode, "value", mode))
        self.has_beams = self.mode in BEAMS
        request, eos = self.request, config.eos_token_id
        request.settings = settings_of(config) | {
            "mode": self.mode,
            "processors": ", ".join(type(each).__name__ for each in processors),
        }
        request.eos_ids = (
            []
            if eos is None
            else [
                int(each)
                for each in (
                    eos if isinstance(eos, list | tuple) else eos.flatten() if isinstance(eos, Tensor) else [eos]
                )
            ]
        )
        request.max_new_tokens = config.max_new_tokens if type(config.max_new_tokens) is int else None
        if self.mode in ONE_CHOICE_A_STEP + BEAMS:
            observe(processors, self._around_processors)

    def meet_criteria(self, criteria: Any) -> None:
        if self.mode in ONE_CHOICE_A_STEP:
            observe(criteria, self._around_criteria)

    def adopt(self, record: StepRecord, predictions: Predictions, remarks: Remarks) -> None:
        """Names the positions that hold this call's own choices."""
        is_first = self._last is None
        remarks.notes += self.remarks.notes if is_first else []
        self._last, self._predictions, self.remarks = record, predictions, remarks
        record.details.settings = self.request.settings
        for row, outcome in enumerate(record.details.rows):
            outcome.request = str(self.request.id)
            letters = list(record.origins[row])
            is_prompt = is_first or (self.mode in ONE_CHOICE_A_STEP + BEAMS and not self._has_processed)
            if is_prompt:
                letters = ["p" if letter == "?" else letter for letter in letters]
            elif self.mode in BEAMS and letters[-1] in "?p":
                letters[-1] = "g"
            for age in range(1, min(len(self._choices), record.fed) + 1):
                choice = self._choices[-age]
                if len(choice) == record.rows and record.ids and record.ids[row][-age] == choice[row]:
                    is_filler = len(self._choices) - age >= self._ends.get(row, len(self._choices))
                    if letters[-age] != "_":
                        letters[-age] = "." if is_filler else "g"
            record.origins[row] = "".join(letters)

    def _choosing(self, proceed: Any) -> Any:
        try:
            self.is_choosing = True
            return proceed()
        finally:
            self.is_choosing = False

    def _around_processors(self, processors: Any, input_ids: Any, proceed: Any) -> Any:
        scores = self._choosing(proceed)
        self._has_processed = True
        with self.remarks:
            if self._last is not None and scores.dim() == 2 and len(scores) == self._last.rows:
                raw = self._predictions.raw
                is_unchanged = not processors and self.mode not in BEAMS and raw is not None
                self._predictions.processed = raw if is_unchanged else local(scores).clone()
        return scores

    def _around_criteria(self, criteria: Any, input_ids: Any, proceed: Any) -> Any:
        done = self._choosing(proceed)
        record = self._last
        with self.remarks:
            if record is not None and record.number is None and input_ids.shape[:-1] == (record.rows,):
                self._choose(record, input_ids[:, -1].tolist(), done.tolist(), input_ids.shape[1])
        self._flush()
        return done

    def _choose(self, record: StepRecord, tokens: list[int], done: list[bool], length: int) -> None:
        self._choices.append(tokens)
        for row, token in enumerate(tokens):
            if row in self._ends:
                continue
            record.chosen[row] = token
            if done[row]:
                self._ends[row] = len(self._choices)
                record.details.rows[row].stop = self._reason(token, length)

    def _reason(self, token: int, length: int) -> str:
        if token in (self.request.eos_ids or ()):
            return "eos"
        return "length" if self._config.max_length is not None and length >= self._config.max_length else "criteria"

    def finish(self, result: Any) -> None:
        record = self._last
        sequences = getattr(result, "sequences", result)
        if record is None or self._config is None or not isinstance(sequences, Tensor) or sequences.dim() != 2:
            return
        with self.remarks:
            # The prompt comes back too, unless it was embeddings. An encoder-decoder's is at least its start token.
            is_encoded = has_encoder(self.call.module)
            given = self.call.arguments.get("decoder_input_ids") if is_encoded else self.call.ids
            self.request.returned = sequences[:, int(is_encoded) if given is None else given.shape[-1] :].tolist()
            # Some modes do not show each choice.
            reason = self._reason(int(sequences[0, -1]) if sequences.numel() else NO_TOKEN, sequences.shape[1])
            for row, outcome in enumerate(record.details.rows):
                if row not in self._ends:
                    outcome.stop = reason


class GenerateTaps:
    """Tells the innermost call of `generate` what its own methods make."""

    def __init__(self, innermost: Callable[[], Caller | None]) -> None:
        self._innermost = innermost

    def add(
        self, taps: Taps, module: nn.Module, around_generate: Callable[[nn.Module, Arguments, Proceed], Any]
    ) -> None:
        if hasattr(type(module), "_get_logits_processor"):
            taps.add(module, "generate", around_generate)
            taps.add(module, "_get_logits_processor", self._around_processors)
            taps.add(module, "_get_stopping_criteria", self._around_criteria)
            taps.add(module, "prepare_inputs_for_generation", self._around_preparation)

    def _around_processors(self, module: nn.Module, arguments: Arguments, proceed: Proceed) -> Any:
        processors = proceed()
        if isinstance(generation := self._innermost(), Generation) and generation.call.module is module:
            with generation.remarks:
                generation.meet_processors(arguments["generation_config"], processors)
        return processors

    def _around_criteria(self, module: nn.Module, arguments: Arguments, proceed: Proceed) -> Any:
        criteria = proceed()
        if isinstance(generation := self._innermost(), Generation) and generation.call.module is module:
            with generation.remarks:
                generation.meet_criteria(criteria)
        return criteria

    def _around_preparation(self, module: nn.Module, arguments: Arguments, proceed: Proceed) -> Any:
        if (generation := self._innermost()) is not None and not has_encoder(module):
            generation.padding_mask = arguments.get("attention_mask")
        return proceed()
