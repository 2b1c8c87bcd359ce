"""What a comparison of a GGUF file with its source has found."""

from dataclasses import dataclass, field


@dataclass
class Difference:
    kind: str  # config, tokenizer, template or weight
    name: str
    a: str | None  # in the source
    b: str | None
    effect: str = ""  # what follows a weight's name in a sentence
    rounding: float | None = None  # the error of a weight that is only rounded
    is_fault: bool = False


@dataclass
class Fault:
    kind: str
    facts: str
    cause: str
    fix: str
    part: str  # the checkpoint's module
    layer: int | None


@dataclass
class Report:
    source: str  # what to call it in a sentence
    differences: list[Difference] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    unjudged: list[str] = field(default_factory=list)  # why the lack of a fault would not show that the file is right

    def differ(self, kind: str, name: str, a: str | None, b: str | None) -> Difference:
        self.differences.append(Difference(kind, name, a, b))
        return self.differences[-1]

    def blame(self, facts: str, cause: str = "", fix: str = "", part: str = "", layer: int | None = None) -> None:
        """Makes a fault of the last difference."""
        self.differences[-1].is_fault = True
        self.faults.append(Fault(self.differences[-1].kind, facts, cause, fix, part, layer))


def percent(share: float) -> str:
    return f"{100 * share:.2g}%" if share < 0.1 else f"{100 * share:.0f}%"
