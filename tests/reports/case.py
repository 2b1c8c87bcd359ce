"""A public bug report, made again as a small program. Its labels are model-labelled."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass
class Case:
    program: Callable  # takes `wrong`, and gives the logits or tokens that the bug changes
    report: str  # its address
    steps: list[int]  # at which a first finding is right; any if empty
    says: str  # a pattern that any fair wording of the cause matches

    @property
    def kind(self):
        return self.program.__module__.rpartition(".")[2]


CASES: list[Case] = []


def case(report, steps, says):
    def add(program):
        CASES.append(Case(program, report, steps, says))
        return program

    return add
