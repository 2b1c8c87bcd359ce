"""Runs one side of a comparison to its end: a program, or a checkpoint that is fed another run's sequences."""

import os
import sys
from pathlib import Path
from typing import Any

from ..base.errors import InputError, describe_error
from ..recording.program.launch import Options, Program
from .channel import Channel, Message


class FedCheckpoint(Program):
    def __init__(self, options: Options, order: Message) -> None:
        super().__init__(options)
        self._order = order

    def _execute(self) -> None:
        import torch

        from ..adapters.transformers import loading
        from .rough_pass import roughen

        order, device = self._order, "cuda:0" if torch.cuda.is_available() else "cpu"
        folder = Path(order.path("checkpoint"))
        try:
            if not order["trusts_code"] and loading.needs_own_code(folder):
                sys.exit("loading it would run the code that comes with it, which needs --trust-remote-code")
            dtype = torch.float32 if device == "cpu" else "auto"
            model, missing = loading.load_model(folder, dtype, [device], order["trusts_code"])
        except Exception as error:
            sys.exit(describe_error(error).splitlines()[0])
        if missing:
            sys.exit(f"it lacks {len(missing)} of the model's weights, such as {missing[0]}")

        def rows_of(segment: dict[str, Any], floats: bytes) -> torch.Tensor:
            if "ids" in segment:
                return torch.tensor(segment["ids"], device=device)
            rows = torch.frombuffer(bytearray(floats), dtype=torch.float32).view(segment["embeddings"]["shape"])
            return rows.to(device, model.dtype)

        with torch.no_grad():
            for sequence in order["sequences"]:
                if order["roughness"] and sequence is order["sequences"][-1]:
                    roughen(model, **order["roughness"])
                pieces = [rows_of(*order.record_at(each)) for each in sequence]
                if any(each.is_floating_point() for each in pieces):
                    rows = [each if each.is_floating_point() else model.get_input_embeddings()(each) for each in pieces]
                    model(inputs_embeds=torch.cat(rows)[None], use_cache=False)
                else:
                    model(input_ids=torch.cat(pieces)[None], use_cache=False)


def serve(channel: Channel) -> None:
    if (order := channel.receive()) is None:
        return
    checkpoint = order.path("checkpoint")
    words = [checkpoint] if checkpoint else sys.argv[2:]
    is_module = words[0] == "-m"
    if is_module and sys.path[0] == os.devnull:
        sys.path[0] = os.getcwd()
    options = Options(words[is_module:], is_module, order.path("trace"), order["verifies"], order["compiles"])
    options.focus = order["focus"] and order.record_at(order["focus"])[0]
    options.widens = order["widens"]
    try:
        program = FedCheckpoint(options, order) if checkpoint else Program(options)
    except InputError as error:
        sys.exit(str(error))
    program.output.order.leader = None  # the comparison tells the verdict
    program.run()
