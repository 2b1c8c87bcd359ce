"""What vLLM and SGLang load in each of their processes."""

import os

from .base.children import VARIABLE


def plug_in() -> None:
    """It does nothing unless `python -m genscope record` has asked."""
    if VARIABLE not in os.environ:
        return
    from .recording.program.servers import ServerTaps
    from .recording.program.whole_process import obey

    if not ServerTaps.is_started:
        obey(os.environ[VARIABLE])
