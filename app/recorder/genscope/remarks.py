"""What the recorder could not read."""

from types import TracebackType
from typing import Any

from .session import describe_error


class Remarks:
    """Turns a failure of the recorder's into a remark, so that the program goes on."""

    def __init__(self) -> None:
        self.notes: list[str] = []

    def add(self, note: str) -> None:
        if note and note not in self.notes:
            self.notes.append(note)

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: BaseException | None, trace: TracebackType | None) -> bool:
        if not isinstance(error, Exception):
            return False
        failed = trace.tb_next if trace is not None and trace.tb_next is not None else trace
        where = "" if failed is None else f" in {failed.tb_frame.f_code.co_name}"
        self.add(f"something could not be read{where}: {describe_error(error)}")
        return True
