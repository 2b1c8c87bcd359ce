"""Has llama-cpp-python recorded by the library that `genscope-cli record` preloads."""

import ctypes
import json
import os
from types import ModuleType

from ..base.programs import find_library
from ..records.encoding import encode
from ..records.output import Output


class Preloaded:
    def __init__(self, output: Output) -> None:
        order = output.order
        # Loaded before ggml and for all to see, it stands in front of ggml as a preloaded one would.
        self._library = ctypes.CDLL(str(find_library("libgenscope-preload.so")), ctypes.RTLD_GLOBAL)
        session = encode(order.session(order.read_script(), order.rank, None))[0]
        told = {"trace": list(os.fsencode(order.first_path)), "session": session, "is_locked": True}
        if order.focus is not None:
            told["focus"] = json.dumps(order.focus)
        self._library.genscope_start(json.dumps(told).encode())

    def close(self) -> None:
        self._library.genscope_close()


def tap(output: Output, module: ModuleType) -> Preloaded:
    return Preloaded(output)
