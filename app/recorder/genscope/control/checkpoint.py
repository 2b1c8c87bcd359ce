"""A target that loads a checkpoint with this Python's transformers, and steps it with genscope's own loop."""

import ctypes
import os
import signal
from pathlib import Path

import torch

from ..adapters.decoders import decoders_in
from ..adapters.transformers import loading
from ..adapters.transformers.tokens import LAST_USE
from ..base.errors import InputError, attempt, describe_error, warn
from ..capture.model.weights import applied_fingerprints
from ..recording.destination import output_at
from ..records.schema import ModelContents
from .channel import QUESTIONS, Channel, Message, Untrusted
from .live_model import LiveModel, loaded
from .loop_reference import LoopReference
from .server import Server, put_pieces

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def devices_of(options: dict[str, object]) -> list[str]:
    given = options.get("devices")
    devices = [str(each) for each in given] if isinstance(given, list) else []
    if options.get("tp", 1) != 1 or options.get("tp_plan"):
        raise InputError("tensor parallelism", "only genscope's engine shards a model, and Python runs this one")
    if devices in (["cpu"], ["cpu:0"]) or not (devices or torch.cuda.is_available()):
        return ["cpu"]
    known = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    for name in devices:
        if name not in known:
            raise InputError(
                name, f"Python runs this model, so it can use only cpu:0 or its GPUs: {', '.join(known) or 'none'}"
            )
    return devices or known[:1]


def why_on_cpu() -> str:
    """Empty unless the NVIDIA driver knows of a GPU."""
    if attempt(lambda: ctypes.CDLL("libcuda.so.1").cuInit(0)) != 0:
        return ""
    cause = f"needs a driver for CUDA {torch.version.cuda}" if torch.version.cuda else "has no CUDA"
    return f"the model runs on the CPU, although this machine has a GPU: torch {torch.__version__} {cause}"


class Checkpoint:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._live: LiveModel | None = None
        self._verifies: bool | None = None
        self.servers: dict[str, Server] = {}  # by their traces; the latest takes the steps

    def load(self, question: Message, answer: Message) -> None:
        folder, options, trusts = (
            Path(question.path("model")),
            question.record_at(question["options"])[0],
            question["trusts_code"],
        )
        self._verifies = question.fields.get("verifies")
        devices, dtype = devices_of(options), options.get("dtype")
        if dtype not in (None, *DTYPES):
            raise InputError(dtype, "expected float32, bfloat16 or float16")
        if devices == ["cpu"] and not options.get("devices") and (why := why_on_cpu()):
            warn(why)
            self._channel.send(Message({"is": "log", "text": f"warning: {why}"}))
        try:
            if not trusts and loading.needs_own_code(folder):
                raise Untrusted(
                    folder, "transformers has no such model, so loading it would run the code that comes with it"
                )
            usual = torch.float32 if devices == ["cpu"] else "auto"
            model, missing = loading.load_model(folder, DTYPES.get(dtype, usual), devices, trusts)
        except (Untrusted, MemoryError):
            raise
        except Exception as error:
            raise InputError(folder, f"transformers cannot load it: {describe_error(error).splitlines()[0]}") from None
        if missing:
            raise InputError(folder, f"it lacks {len(missing)} of the model's weights, such as {missing[0]}")
        if model.config.is_encoder_decoder:
            raise InputError(
                folder, "it has an encoder, which genscope's loop does not run. Debug a script that uses it"
            )
        if (tokenizer := loading.load_tokenizer(folder, trusts)) is not None:
            LAST_USE.note(tokenizer, True)
        stack = max(
            (each.stack for each in decoders_in(model)), key=lambda each: sum(map(torch.numel, each.parameters()))
        )
        self._live = live = loaded(model, stack, tokenizer and loading.encoder_of(tokenizer))
        live.info.name, live.info.path = loading.name_of(folder), str(folder)
        if hasattr(model.config, "quantization_config") or loading.base_of(folder) != folder:
            live.model.record.contents = lambda: ModelContents(weights=applied_fingerprints(model))
        answer.fields.update(
            model=answer.put_record(live.info),
            path=answer.put(os.fsencode(folder)),
            options=answer.put_record(options),
            has_tokenizer=tokenizer is not None,
            gpus=0 if devices == ["cpu"] else torch.cuda.device_count(),
            is_python=True,
        )

    def begin(self, question: Message, answer: Message) -> None:
        assert self._live is not None
        output, model = output_at(question.path("trace"), [], may_be_empty=True), self._live.model
        output.order.verify = self._verifies
        model.record.is_written, model.record.pieces_of = False, model.library.token_pieces(model.info)
        output.add_model(model.record)
        self.servers[question.path("trace")] = server = Server(self._channel, output, self._live)
        if self._verifies is not False:
            server.reference = LoopReference(self._live, output, is_timed=not self._verifies)

    def end(self, question: Message, answer: Message) -> None:
        if (server := self.servers.pop(question.path("trace"), None)) is not None:
            server.output.close()

    def pieces(self, question: Message, answer: Message) -> None:
        """These need no trace to be open."""
        assert self._live is not None
        put_pieces(self._live, question, answer)

    def hand_on(self, question: Message, answer: Message) -> None:
        getattr([*self.servers.values()][-1], question["do"])(question, answer)


def serve(channel: Channel) -> None:
    # Ctrl-C reaches the whole group. The parent's end then closes the channel, and the traces are closed in order.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    target = Checkpoint(channel)
    own = {"load": target.load, "begin": target.begin, "end": target.end, "pieces": target.pieces}
    channel.answer_all(dict.fromkeys(QUESTIONS, target.hand_on) | own)
    for server in target.servers.values():
        server.output.close()
