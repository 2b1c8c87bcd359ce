"""What is known of the latest exceptions, for the one that ends the program."""

from ...analyse.sequences.requests import GenerateCall, request_of
from ...base.errors import Remarks, describe_error
from ...base.process import raising_line
from ...capture.model.inputs import Call
from ...capture.step.failure import error_of
from ...records.output import Sink
from ...records.rows import ModelRecord
from ...records.schema import Request
from .known_models import KnownModels


class Failures:
    """It keeps an exception's `id`, since the exception itself would keep its frames alive."""

    def __init__(self, output: Sink, models: KnownModels) -> None:
        self._output, self._models = output, models
        self._in_step: tuple[int, str] | None = None
        self._outside: tuple[int, ModelRecord | None, Request | None] = 0, None, None

    def note_in_step(self, error: BaseException) -> None:
        self._in_step = id(error), describe_error(error)

    def note_outside(self, error: Exception, call: Call, caller: GenerateCall | None) -> None:
        """Outside a decoder. It is written only if it ends the program, which may have expected it."""
        if self._outside[0] == id(error) or (self._in_step or (0,))[0] == id(error):
            return
        with Remarks():
            model = self._models.first_in(call.module)
            request = caller.request if caller else request_of(call, next(self._output.request_numbers), model.library)
            if caller is not None and request.step < 0:
                caller.read_prompts(model.table)
            self._outside = id(error), model.record, request

    def write(self, error: BaseException) -> None:
        """Unless its step has it."""
        if (id(error), describe_error(error)) == self._in_step:
            return
        key, model, request = self._outside
        is_known = key == id(error)
        self._output.add_exception(
            error_of(error), raising_line(error), model if is_known else None, request if is_known else None
        )
