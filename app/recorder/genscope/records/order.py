"""What a recording is asked to do. It is the same in all the processes of a run."""

import json
import os
import sys
from dataclasses import asdict, dataclass, field, replace
from importlib.util import decode_source
from pathlib import Path
from typing import Any

from ..base import masking, process
from ..base.errors import attempt
from .schema import LATEST_STEPS, SessionInfo

LONGEST_SCRIPT = 1 << 16
LONGEST_ENCODED = 1 << 15  # well within what the system allows a variable of the environment


def source_of(script: str) -> str | None:
    """Reading anything but a plain file could take it from the program."""
    is_kept = os.path.isfile(script) and os.path.getsize(script) <= LONGEST_SCRIPT
    return decode_source(Path(script).read_bytes()) if is_kept else None


@dataclass
class Order:
    trace: str  # an absolute path, without the rank
    run: str
    rank: int | None  # of the process that gave the order
    command: list[str]
    script: str | None = None  # its absolute path
    verify: bool | None = None  # if it is not said, the reference keeps to its budget of time
    compiled: bool = True
    most_bytes: int | None = None
    options: list[str] = field(default_factory=list)  # those of `record` that the fields above do not tell again
    ranks: int | None = None  # if all of them are recorded
    is_named: bool = True  # by the user, and not after the script
    mode: int = 0o600  # of its files
    leader: int | None = None  # the process that tells the verdict as it ends
    focus: dict[str, Any] | None = None  # the fields of an `OperationSlice`, whose operations are to be recorded
    widens: bool = False  # half precision is computed in float32. Only a comparison's own runs ask for that
    checkpoint: str | None = None  # the folder that its models are held to

    @classmethod
    def of(cls, trace: str | os.PathLike[str], command: list[str] | None = None) -> "Order":
        """For a new run. Ranks that a launcher has started make one run, which their group names."""
        rank = process.rank()
        run = os.urandom(8).hex() if rank is None else process.group()
        return cls(str(Path(trace).absolute()), run, rank, list(map(str, sys.argv if command is None else command)))

    @property
    def first_path(self) -> Path:
        return process.path_of_rank(Path(self.trace), self.rank)

    def encoded(self) -> str:
        text = json.dumps(asdict(self))
        return text if len(text) <= LONGEST_ENCODED else json.dumps(asdict(replace(self, command=[])))

    @classmethod
    def decoded(cls, text: str) -> "Order":
        return cls(**json.loads(text))

    def read_script(self) -> str | None:
        return attempt(lambda: source_of(self.script)) if self.script else None  # type: ignore[arg-type]

    def session(self, script: str | None, rank: int | None, part: int | None) -> SessionInfo:
        masking.learn([*self.command, *sys.argv], script or "")
        return SessionInfo(
            writer=f"genscope recorder {process.VERSION}",
            versions=process.versions(),
            command=masking.masked_command(self.command),
            rank=rank,
            group="" if rank is None else process.group() if self.rank is None else self.run,
            script=masking.masked(script or ""),
            run_id=self.run,
            part=part,
            ranks=self.ranks,
            options=self.options,
            verifies=bool(self.verify),
            keeps="" if self.most_bytes is None else LATEST_STEPS,
        )
