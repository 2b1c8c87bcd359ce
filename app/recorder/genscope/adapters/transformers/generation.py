"""What a call of transformers' `generate` adds to its steps: settings, processed logits, choices and stops."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ...analyse.sequences.requests import GenerateCall
from ...base.errors import attempt
from ...base.identity import ByIdentity
from ...capture.model.embeddings import TokenTable
from ...capture.model.inputs import Call
from ...capture.readback import after_sync, later
from ...capture.step.evidence import Step
from ...capture.step.logits import Predictions
from ...capture.taps.methods import Arguments, Observer, Proceed, Taps
from ...capture.tensors import local
from ...records.rows import StepRecord
from ...records.schema import NO_TOKEN, Prompt, Request
from ...reference.aside import on_copy
from .. import peft
from .asked import attachments_of, given_settings, has_encoder, prompts_of, settings_of
from .penalties import padding_effects, reads_padding
from .tokens import LAST_USE

RECENT = 16  # tokens of a beam's or a draft's history, before those that a step feeds
MOST_DRAFTED = 64
MOST_ROWS_ALONE = 8
USUAL_CRITERIA = ("MaxLengthCriteria", "EosTokenCriteria")
ONE_CHOICE_A_STEP = ("greedy_search", "sample")
BEAMS = ("beam_search", "beam_sample")


def observe(members: Any, observer: Any) -> None:
    """For a list of processors or criteria. An added member could change the path that `generate` takes."""
    members.__class__ = observed(members.__class__)
    members.observer = observer


@functools.cache
def observed(kind: Any) -> Any:
    def call(self: Any, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        proceed = functools.partial(kind.__call__, self, input_ids, scores, **kwargs)
        return proceed() if self.observer is None else self.observer(self, input_ids, scores, proceed)

    return type(kind.__name__, (kind,), {"__call__": call, "observer": None})


def stops_alone(criteria: list[Any], ids: Tensor, scores: Any) -> bool | None:
    """None if they cannot be asked without the program noticing."""
    return attempt(lambda: on_copy(criteria, lambda copies: any(bool(each(ids, scores)) for each in copies)))


class Generation(GenerateCall):
    def __init__(
        self,
        call: Call,
        request: Request,
        flush: Callable[[], None],
        named: ByIdentity[tuple[str, ...]],
        asks_criteria: bool,
    ) -> None:
        super().__init__(call, request)
        self.mode = ""
        self._flush, self._asks_criteria = flush, asks_criteria
        self._config: Any = None
        self._last: StepRecord | None = None
        self._predictions = Predictions()
        self._choices: list[list[int]] = []  # for each step, of each row
        self._ends: dict[int, int] = {}  # how many choices each finished row had made
        self._has_processed = False
        self._prompt_length = 0
        self.held_ids: Tensor | None = None  # all that the loop holds for the next step
        with self.remarks:
            request.attachments = attachments_of(call) + peft.adapters_of(peft.wrapper_of(call.module))
            request.given = given_settings(call.arguments, named)
            request.given |= {} if LAST_USE.adds_special_tokens else {"add_special_tokens": "False"}

    def on_processors(self, config: Any, processors: Any, prompt_length: int) -> None:
        self._prompt_length = prompt_length
        self._config, self._choices, self._ends, self._has_processed = config, [], {}, False
        mode = config.get_generation_mode(self.call.arguments.get("assistant_model"))
        self.mode = "custom" if self.call.arguments.get("custom_generate") else str(getattr(mode, "value", mode))
        self.has_beams, self.has_drafts = self.mode in BEAMS, self.mode == "assisted_generation"
        request, eos = self.request, config.eos_token_id
        request.settings = settings_of(config, "pad_token_id", *request.given) | {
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
        if not self._is_limit_set():
            request.settings["limit"] = "default"
        request.max_new_tokens = config.max_new_tokens if type(config.max_new_tokens) is int else None
        if self.mode in ONE_CHOICE_A_STEP + BEAMS:
            observe(processors, self._around_processors)

    def _is_limit_set(self) -> bool:
        """By the caller, or by the model's own configuration."""
        own = getattr(self.call.module, "generation_config", None)
        chosen = (self.request.given or {}) | ({} if own is None else settings_of(own))
        return any(chosen.get(name, "None") != "None" for name in ("max_length", "max_new_tokens"))

    def on_criteria(self, criteria: Any) -> None:
        others = [name for each in criteria if (name := type(each).__name__) not in USUAL_CRITERIA]
        if others:
            self.request.settings["criteria"] = ", ".join(others)
        if self.mode in ONE_CHOICE_A_STEP:
            observe(criteria, self._around_criteria)

    def read_prompts(self, table: TokenTable) -> None:
        if not has_encoder(self.call.module):
            self.request.prompts = prompts_of(self.call, table)

    def adopt(self, step: Step, record: StepRecord, predictions: Predictions) -> None:
        is_first, remarks = self._last is None, step.remarks
        remarks.notes += self.remarks.notes if is_first else []
        self._last, self._predictions, self.remarks = record, predictions, remarks
        held, self.held_ids = self.held_ids, None
        held = held if isinstance(held, Tensor) and held.dim() == 2 and len(held) == record.rows else None
        is_prompt = is_first or (self.mode in ONE_CHOICE_A_STEP + BEAMS and not self._has_processed)
        after_sync(lambda: self._name_origins(record, is_prompt))
        if is_first:
            self.read_prompts(step.model.table)
        if is_first and held is not None and has_encoder(self.call.module):
            self.request.prompts = [Prompt(row) for row in held[:, : self._prompt_length].tolist()]
        if held is not None and (self.has_beams or self.has_drafts) and record.fed <= MOST_DRAFTED:

            def add_recent(ids: Tensor) -> None:
                for outcome, recent in zip(record.details.row_records, ids.tolist(), strict=True):
                    outcome.recent = recent

            later(add_recent, held[:, -RECENT - record.fed :])

    def _name_origins(self, record: StepRecord, is_prompt: bool) -> None:
        """Of the positions that hold this call's own choices."""
        for row in range(record.rows):
            letters = list(record.origins[row])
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

    def _try_without_padding(self, processors: Any, input_ids: Any, scores: Any) -> None:
        record, mask = self._last, self.call.arguments.get("attention_mask")
        if record is None or not any(prompt.padding and not prompt.past for prompt in self.request.prompts):
            return
        readers = [each for each in processors if reads_padding(each)]
        if readers and mask is not None and mask.shape[1] == self._prompt_length and len(scores) == record.rows:
            for row, effect in padding_effects(readers, input_ids, scores, mask):
                record.details.row_records[row].padding_effect = effect

    def _around_processors(self, processors: Any, input_ids: Any, scores: Any, proceed: Any) -> Any:
        with self.remarks:
            self._try_without_padding(processors, input_ids, scores)
        scores = self._choosing(proceed)
        self._has_processed = True
        with self.remarks:
            if self._last is not None and scores.dim() == 2 and len(scores) == self._last.rows:
                raw = self._predictions.raw
                is_unchanged = not processors and self.mode not in BEAMS and raw is not None
                self._predictions.processed = raw if is_unchanged else local(scores).clone()
        return scores

    def _around_criteria(self, criteria: Any, input_ids: Any, scores: Any, proceed: Any) -> Any:
        done = self._choosing(proceed)
        record = self._last
        with self.remarks:
            if record is not None and record.number is None and input_ids.shape[:-1] == (record.rows,):
                choose = functools.partial(self._choose, record, input_ids.shape[1])
                if self._asks_criteria and record.rows > 1 and "criteria" in self.request.settings:
                    self._try_rows_alone(record, criteria, input_ids, scores, done)
                # The ids may be on the host while the step's record still waits for a GPU.
                later(lambda ids, ends: after_sync(lambda: choose(ids, ends)), input_ids[:, -1], done)
        self._flush()
        return done

    def _try_rows_alone(self, record: StepRecord, criteria: Any, input_ids: Tensor, scores: Any, done: Tensor) -> None:
        """Where several rows stop at once, the program's criterion may have given one answer for them all."""
        own = [each for each in criteria if not type(each).__module__.startswith("transformers.")]
        if len(own) != len([each for each in criteria if type(each).__name__ not in USUAL_CRITERIA]) or not done.all():
            return
        for row, token in enumerate(input_ids[:MOST_ROWS_ALONE, -1].tolist()):
            if row not in self._ends and self._reason(token, input_ids.shape[1]) == "criteria":
                alone = input_ids[row, None].clone(), scores[row, None] if isinstance(scores, Tensor) else scores
                if stops_alone(own, *alone) is False:
                    record.details.row_records[row].goes_on_alone = ", ".join(type(each).__name__ for each in own)
                    return

    def _choose(self, record: StepRecord, length: int, ids: Tensor, ends: Tensor) -> None:
        tokens, done = ids.tolist(), ends.tolist()
        self._choices.append(tokens)
        for row, token in enumerate(tokens):
            if row in self._ends:
                continue
            record.chosen[row] = token
            if done[row]:
                self._ends[row] = len(self._choices)
                record.details.row_records[row].stop = self._reason(token, length)

    def _reason(self, token: int, length: int) -> str:
        if token in self.request.eos_ids:
            return "eos"
        return "length" if self._config.max_length is not None and length >= self._config.max_length else "criteria"

    def finish(self, result: Any) -> None:
        record = self._last
        sequences = getattr(result, "sequences", result)
        if record is None or self._config is None or not isinstance(sequences, Tensor) or sequences.dim() != 2:
            return
        with self.remarks:
            self.request.returned = sequences[:, self._prompt_length :].tolist()
            # Some modes do not show each choice.
            reason = self._reason(int(sequences[0, -1]) if sequences.numel() else NO_TOKEN, sequences.shape[1])
            for row, outcome in enumerate(record.details.row_records):
                if row not in self._ends:
                    outcome.stop = reason


class GenerateTaps:
    """Tells the innermost call of `generate` what its own methods make."""

    def __init__(self, innermost: Callable[[], GenerateCall | None]) -> None:
        self._innermost = innermost
        vars(LAST_USE).clear()  # of an earlier recording
        self.named: ByIdentity[tuple[str, ...]] = ByIdentity()  # the settings that each configuration was made with
        self._served: ByIdentity[int] = ByIdentity()  # the first request of each processor and criterion

    def class_taps(self) -> list[tuple[str, str, str, Observer]]:
        """A module to wait for, with a class in it, a method, and its observer."""
        return [
            ("transformers.generation.configuration_utils", "GenerationConfig", "__init__", self._around_configuration),
            ("transformers.tokenization_utils_base", "PreTrainedTokenizerBase", "__call__", self._around_tokenizer),
            ("transformers.tokenization_utils_base", "PreTrainedTokenizerBase", "encode", self._around_tokenizer),
        ]

    def _around_tokenizer(self, tokenizer: Any, arguments: Arguments, proceed: Proceed) -> Any:
        LAST_USE.note(tokenizer, arguments.get("add_special_tokens") is not False)
        return proceed()

    def _around_configuration(self, config: Any, arguments: Arguments, proceed: Proceed) -> Any:
        self.named[config] = tuple(arguments)
        return proceed()

    def add(
        self, taps: Taps, module: nn.Module, around_generate: Callable[[nn.Module, Arguments, Proceed], Any]
    ) -> None:
        if hasattr(type(module), "_get_logits_processor"):
            taps.add(module, "generate", around_generate)
            # A family's own `generate` makes the prompt, and then asks its base's.
            for base in type(module).__mro__:
                taps.add_to_class(base, "generate", around_generate)
            taps.add(module, "_get_logits_processor", self._around_processors)
            taps.add(module, "_get_stopping_criteria", self._around_criteria)
            taps.add(module, "prepare_inputs_for_generation", self._around_preparation)

    def _around_processors(self, module: nn.Module, arguments: Arguments, proceed: Proceed) -> Any:
        processors = proceed()
        if isinstance(generation := self._innermost(), Generation) and generation.call.module is module:
            with generation.remarks:
                generation.on_processors(
                    arguments["generation_config"], processors, arguments.get("input_ids_seq_length") or 0
                )
                self._note_reuse(generation.request, processors)
        return processors

    def _around_criteria(self, module: nn.Module, arguments: Arguments, proceed: Proceed) -> Any:
        criteria = proceed()
        if isinstance(generation := self._innermost(), Generation) and generation.call.module is module:
            with generation.remarks:
                generation.on_criteria(criteria)
                self._note_reuse(generation.request, criteria)
        return criteria

    def _note_reuse(self, request: Request, members: Any) -> None:
        for each in members:
            if (first := self._served.get(each)) is None:
                self._served[each] = request.id
            elif first != request.id:
                request.settings[f"reused {type(each).__name__}"] = str(first)

    def _around_preparation(self, module: nn.Module, arguments: Arguments, proceed: Proceed) -> Any:
        if isinstance(generation := self._innermost(), Generation):
            generation.held_ids = next(iter(arguments.values()), None)
            generation.padding_mask = None if has_encoder(module) else arguments.get("attention_mask")
        return proceed()
