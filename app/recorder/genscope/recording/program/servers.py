"""Has a server recorded in whichever process runs its model: this one, a fork of it, or one that it starts."""

import functools
import importlib
import os
import sys
from typing import Any

from ...base.children import VARIABLE
from ...base.errors import Remarks
from ...base.imports import AfterImport
from ...base.libraries import SERVERS, Server
from ...records.output import Output


class ServerTaps:
    is_started = False  # in this process

    def __init__(self, output: Output) -> None:
        self._output = output
        self._taps: list[Any] = []
        ServerTaps.is_started = True
        self._waiting = [AfterImport(server.package, self._announce) for server in SERVERS]
        self._waiting += [AfterImport(server.module, functools.partial(self._tap, server)) for server in SERVERS]

    def _announce(self) -> None:
        """A server hands `os.environ` on to its workers on other machines."""
        os.environ[VARIABLE] = self._output.order.encoded()

    def _tap(self, server: Server) -> None:
        remarks = Remarks()
        with remarks:
            adapter = importlib.import_module(f"genscope.adapters.{server.adapter}")
            self._taps.append(adapter.tap(self._output, sys.modules[server.module]))
        for note in remarks.notes:
            self._output.lose(f"{server.name} cannot be recorded, and continues without the recorder: {note}")

    def cancel(self) -> None:
        for each in self._waiting:
            each.cancel()

    def close(self) -> None:
        for taps in self._taps:
            taps.close()
