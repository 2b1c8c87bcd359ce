"""A target that is a script. It runs on the main thread as it always would, while another thread answers questions."""

import os
import signal
import sys
import threading
from typing import TYPE_CHECKING

from ..base.errors import InputError, attempt, describe_error
from ..base.process import raising_line
from ..recording.program.exits import EXIT
from ..recording.program.launch import Options, Program
from ..records.output import Output
from ..records.schema import ModelInfo, StepError
from .channel import QUESTIONS, Channel, End, Message
from .gate import Gate
from .journal import Counts, Entry, Keeping, Place

if TYPE_CHECKING:
    from .debug_session import DebugSession
    from .server import Server

STOPPED = "the program was stopped before its end"


class HeldOutput(Output):
    """It stays open after the program's end, for branches."""

    def close(self) -> None:
        if self.is_worker:
            self.release()

    def release(self) -> None:
        super().close()


class DebuggedProgram(Program):
    def __init__(
        self, options: Options, channel: Channel, gate: Gate, keeping: Keeping, is_over: threading.Event
    ) -> None:
        super().__init__(options, HeldOutput)
        self.output.order.leader = None  # the debugger tells the verdict
        self._channel, self._gate, self._is_over = channel, gate, is_over
        self._keeping = keeping
        self.server: Server | None = None
        self.following: DebugSession | None = None

    def make_listener(self) -> "DebugSession":
        from .debug_session import DebugSession
        from .server import Server

        self.server = Server(self._channel, self.output)
        self.following = DebugSession(self.server, self._gate, self._keeping)
        return self.following

    def on_error(self, error: BaseException) -> None:
        """One that comes before torch has been imported has its line shown too."""
        super().on_error(error)
        if self.server is None:
            self.output.add_exception(StepError(describe_error(error)), raising_line(error), None, None)

    def leave(self) -> None:
        super().leave()
        if isinstance(self.output, HeldOutput):
            self.output.release()

    def at_exit(self) -> None:
        """The process stays, with the program's model."""
        self.finish()
        if self.output.is_worker:
            return
        flush_streams()
        self._gate.end(self.output.step_count(), self.status)
        self._is_over.wait()


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        attempt(stream.flush)


class Target:
    def __init__(self, channel: Channel) -> None:
        self._channel, self._gate = channel, Gate()
        self._keeping = Keeping()
        self._words, self._compiles = sys.argv[2:], True
        self._verifies: bool | None = None
        self.program: DebuggedProgram | None = None
        self.has_begun, self._is_over = threading.Event(), threading.Event()
        self._told = 0  # the program's steps that have been answered with
        self._judged = 0
        self._is_programs_turn = True

    def load(self, question: Message, answer: Message) -> None:
        os.chdir(question.path("folder") or ".")
        self._verifies, self._compiles = question["verifies"], question["compiles"]
        answer.fields.update(
            model=answer.put_record(ModelInfo(os.path.basename(self._words[0]))),
            path=answer.put(b""),
            options=answer.put_record({}),
            has_tokenizer=True,
            gpus=0,
            is_python=True,
            is_program=True,
        )

    def keep(self, question: Message, answer: Message) -> None:
        self._keeping.paths, self._keeping.everything = question["paths"], question["everything"]

    def begin(self, question: Message, answer: Message) -> None:
        if self.program is not None:
            raise InputError(self._words[0], "it has been started already")
        options = Options(self._words, False, question.path("trace"), self._verifies, self._compiles)
        self.program = DebuggedProgram(options, self._channel, self._gate, self._keeping, self._is_over)
        self.program.output.open()
        self.has_begun.set()

    def end(self, question: Message | None = None, answer: Message | None = None) -> None:
        if self.program is not None and isinstance(output := self.program.output, HeldOutput):
            if self._gate.status is None:
                output.lose(STOPPED, is_told=False)
            output.release()

    def hand_on(self, question: Message, answer: Message) -> None:
        if self.program is None or self.program.server is None:
            raise InputError(self._words[0], "it has not called a model")
        getattr(self.program.server, question["do"])(question, answer)

    def prepare(self, question: Message, answer: Message) -> None:
        self._gate.wait_until(lambda: self._gate.has_arrived, self._channel.report, opens=False)
        self._is_programs_turn = (question["branch"], question["step"]) == (0, self._told - 1) and not question[
            "inputs"
        ]
        if not self._is_programs_turn or (self.program is not None and self.program.server is not None):
            self.hand_on(question, answer)

    def step(self, question: Message, answer: Message) -> None:
        assert self.program is not None
        server = self.program.server
        if self._is_programs_turn and not (question["edits"] or question["label"] or question["fault"]):
            self._step_program(self.program, answer)
        elif server is None:
            self.hand_on(question, answer)
        elif server.order.place.step < 0 and not server.order.inputs and not self._told:
            raise InputError(self._words[0], "it has fed nothing yet. Step once, and then go back")
        else:
            server.step(question, answer)
            self._is_programs_turn = False

    def _step_program(self, program: DebuggedProgram, answer: Message) -> None:
        gate, server = self._gate, program.server
        if program.following is not None:
            program.following.release()
        gate.wait_until(lambda: gate.steps > self._told, self._channel.report, opens=True)
        if not gate.has_arrived:  # its steps, if any, are a server's or an exception's, which wait for nobody
            self._told = max(gate.steps - 1, self._told)
        has_stepped = gate.steps > self._told
        self._told += has_stepped
        place, judged = Place(0, self._told - 1), program.output.judgements
        answer.fields.update(place._asdict(), end=End.NONE, is_judged=judged > self._judged)
        self._judged, entry = judged, None
        if server is not None and has_stepped:
            server.order.place = place
            if (entry := server.journal.find(place)) is None:  # an exception outside the model
                before = server.journal.find(Place(0, place.step - 1))
                server.journal.add(entry := Entry(place, None, before.counts if before else Counts(), has_failed=True))
        if gate.status is not None and gate.steps == self._told:
            news = f"The program has ended with status {gate.status}."
            news += "" if self._told else " It called no decoder that genscope could find."
            answer.fields.update(end=End.EXIT, news=news, status=gate.status)
        elif entry is not None and entry.has_failed:
            answer.fields.update(
                end=End.FAILED, news=f"Step {place.step} failed. Step or Run raises the exception in the program."
            )

    def answer_all(self) -> None:
        own = {"load": self.load, "begin": self.begin, "end": self.end, "prepare": self.prepare, "step": self.step}
        self._channel.answer_all(dict.fromkeys(QUESTIONS, self.hand_on) | own | {"keep": self.keep})
        self.end()
        if self._gate.status is not None:
            self._is_over.set()  # Python then ends as it would have
            return
        flush_streams()
        if os.getpgrp() == os.getpid():
            os.killpg(0, signal.SIGKILL)  # with all that it has started
        EXIT(0)


def serve(channel: Channel) -> None:
    target = Target(channel)
    threading.Thread(target=target.answer_all, name="genscope", daemon=True).start()
    target.has_begun.wait()
    assert target.program is not None
    target.program.run()
