"""What a call of transformers' `generate` adds to its steps: settings, processed logits, choices and stops."""

import functools
from typing import Any

from torch import Tensor

from .inputs import Call
from .remarks import Remarks
from .tensors import local
from .writer import NO_TOKEN, StepRecord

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


class Generation:
    def __init__(self, call: Call, request: str, source: str, flush: Any) -> None:
        self.call, self.request, self.source = call, request, source
        self.settings: dict[str, str] = {}
        self.mode = ""
        self.padding_mask: Tensor | None = None  # as it was before `generate` made a 4D mask of it
        self.is_choosing = False  # a processor may run the model too, as guidance does
        self._flush = flush
        self._config: Any = None
        self._last: StepRecord | None = None
        self.remarks = Remarks()
        self._choices: list[list[int]] = []  # for each step, of each row
        self._ends: dict[int, int] = {}  # how many choices each finished row had made
        self._has_processed = False

    def meet_processors(self, config: Any, processors: Any) -> None:
        self._config, self._choices, self._ends, self._has_processed = config, [], {}, False
        mode = config.get_generation_mode(self.call.arguments.get("assistant_model"))
        self.mode = "custom" if self.call.arguments.get("custom_generate") else str(getattr(mode, "value", mode))
        given = config.to_diff_dict().items()
        self.settings = {name: str(value) for name, value in given if name[0] != "_" and name != "transformers_version"}
        self.settings |= {"mode": self.mode, "processors": ", ".join(type(each).__name__ for each in processors)}
        if self.mode in ONE_CHOICE_A_STEP + BEAMS:
            observe(processors, self._around_processors)

    def meet_criteria(self, criteria: Any) -> None:
        if self.mode in ONE_CHOICE_A_STEP:
            observe(criteria, self._around_criteria)

    def adopt(self, record: StepRecord, remarks: Remarks) -> None:
        """Names the step's request, and the positions that hold this call's own choices."""
        is_first = self._last is None
        self._last, self.remarks = record, remarks
        record.details["settings"] = self.settings
        for row, outcome in enumerate(record.details["rows"]):
            outcome["request"] = self.request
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
        self.is_choosing = True
        try:
            return proceed()
        finally:
            self.is_choosing = False

    def _around_processors(self, processors: Any, input_ids: Any, proceed: Any) -> Any:
        scores = self._choosing(proceed)
        self._has_processed = True
        with self.remarks:
            if self._last is not None and scores.dim() == 2 and len(scores) == self._last.rows:
                logits = self._last.logits
                is_unchanged = not processors and self.mode not in BEAMS and "top" in logits
                logits["processed"] = logits["top"] if is_unchanged else local(scores).clone()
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
                record.details["rows"][row]["stop"] = self._reason(token, length)

    def _reason(self, token: int, length: int) -> str:
        eos = self._config.eos_token_id
        if token in (eos if isinstance(eos, list | tuple | Tensor) else [eos]):
            return "eos"
        return "length" if self._config.max_length is not None and length >= self._config.max_length else "criteria"

    def finish(self, result: Any) -> None:
        """For the modes that do not show each choice."""
        record = self._last
        sequences = getattr(result, "sequences", result)
        if record is None or self._config is None or not isinstance(sequences, Tensor) or sequences.dim() != 2:
            return
        with self.remarks:
            reason = self._reason(int(sequences[0, -1]) if sequences.numel() else NO_TOKEN, sequences.shape[1])
            for row, outcome in enumerate(record.details["rows"]):
                if row not in self._ends:
                    outcome["stop"] = reason
