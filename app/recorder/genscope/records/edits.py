"""A change by hand to one step, as core/target/tampering.h has read it."""

import math
from dataclasses import dataclass, field
from typing import Any

from ..base.errors import InputError


@dataclass(frozen=True)
class Edit:
    text: str
    kind: str
    values: dict[str, str]
    tensor: Any = field(default=None, compare=False)  # a NumPy array, if it takes one

    def refusal(self, cause: str) -> InputError:
        return InputError(self.text, cause)

    def number(self, name: str) -> int:
        try:
            return int(self.values[name])
        except ValueError:
            raise self.refusal(f"{name} is not a whole number") from None

    def factor(self, name: str) -> float:
        try:
            if math.isfinite(value := float(self.values[name])):
                return value
        except ValueError:
            pass
        raise self.refusal(f"{name} is not a number")

    def index(self, name: str, count: int) -> int:
        """One of `count`. A negative value counts from the end."""
        if not -count <= (value := self.number(name)) < count:
            raise self.refusal(f"{name} is out of range: there are {count}")
        return value % count
