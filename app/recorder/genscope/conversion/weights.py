"""Holds each tensor of a GGUF file to its source, and names the mistake where one differs."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from ..base.errors import attempt
from .closeness import Closeness
from .layouts import Step, role_of, rotary_pairs, usual_steps
from .links import EMBEDDING, HEAD, Link, layer_of
from .report import Report, percent
from .stored import Array, Stored

AGAIN = "Convert the model again."
MOST_EXPLAINED = 3  # of the wrong tensors of one role, since the search for a mistake reads other tensors too


@dataclass(frozen=True)
class Mistake:
    effect: str  # what follows the tensor's name in a sentence
    cause: str = ""
    fix: str = AGAIN
    is_certain: bool = True  # no converter does this on purpose


def fitted(link: Link) -> tuple[Stored, Stored]:
    """A converter may drop the rows of a table that no token has."""
    assert link.source is not None
    assert link.target is not None
    rows = min(link.source.rows, link.target.rows)
    is_table = link.name in (EMBEDDING, HEAD, "output.bias")
    return (link.source.part(0, rows), link.target.part(0, rows)) if is_table else (link.source, link.target)


def pairs_of(link: Link) -> Iterator[tuple[Array, Array]]:
    """What is due beside what is stored, a part at a time. Raises ValueError if their shapes differ."""
    source, target = fitted(link)
    if link.steps or source.columns != target.columns or source.rows != target.rows:
        with np.errstate(all="ignore"):
            due = link.converted(source.read())
        if due.shape[1] != 1 and due.shape != (target.rows, target.columns):
            raise ValueError
        yield due.reshape(target.rows, target.columns), target.read()
    else:
        yield from ((ours.read(), theirs.read()) for ours, theirs in zip(source.chunks(), target.chunks(), strict=True))


def measured(link: Link, is_thorough: bool = True) -> Closeness | None:
    """None if the shapes differ. Unless it `is_thorough`, it stops once the two are apart."""
    closeness = Closeness.of(*fitted(link))
    try:
        for due, values in pairs_of(link):
            if not closeness.add(due, values).holds() and not is_thorough:
                break
    except ValueError:
        return None
    return closeness


def holds(link: Link) -> bool:
    closeness = measured(link, is_thorough=False)
    return closeness is not None and closeness.holds()


def undone(step: Step) -> Step:
    return replace(step, apply=step.undo, undo=step.apply)


def with_fitting_steps(link: Link, head_size: int) -> Link | None:
    """For an architecture whose steps are not known, those of another that turn the source into the target."""
    if link.source is None or link.target is None:
        return link
    usual = usual_steps(link.name, head_size)
    tries = (replace(link, steps=steps) for steps in (link.steps, [], *([*link.steps, step] for step in usual)))
    return next((each for each in tries if attempt(functools.partial(holds, each))), None)


class WeightComparison:
    def __init__(self, links: list[Link], head_size: int | None, is_known: bool, report: Report) -> None:
        """`is_known` says that the links' steps are all that a right conversion takes."""
        self._links, self._head_size, self._is_known, self._report = links, head_size, is_known, report
        self._source = report.source
        self._mistakes: list[tuple[Link, Mistake]] = []

    def run(self, progress: Callable[[float], None]) -> None:
        sizes = list(itertools.accumulate(link.target.size if link.target else 0 for link in self._links))
        doubts: list[tuple[Link, Mistake]] = []
        for link, done in zip(self._links, sizes, strict=True):
            progress(done / max(sizes[-1], 1))
            if (mistake := self._judge(link)) is not None:
                (self._mistakes if mistake.is_certain or self._is_known else doubts).append((link, mistake))
        for link, mistake in self._mistakes:
            self._list(link, mistake.effect)
            part = link.source.name.removesuffix(".weight").removesuffix(".bias") if link.source else ""
            facts = f"The tensor {link.name} {mistake.effect}.{self._others(link)}"
            self._report.blame(facts, mistake.cause, mistake.fix, part, layer_of(link.name))
        for link, mistake in doubts:
            self._list(link, mistake.effect)
        if doubts:
            self._report.unjudged.append(
                f"genscope does not know how this architecture is converted, and {doubts[0][0].name} "
                f"{doubts[0][1].effect}"
            )

    def _list(self, link: Link, effect: str, rounding: float | None = None) -> None:
        sides = (each.describe() if each else None for each in (link.source, link.target))
        difference = self._report.differ("weight", link.name, *sides)
        difference.effect, difference.rounding = effect, rounding

    def _others(self, link: Link) -> str:
        roles = list(dict.fromkeys(role_of(each.name) for each, _ in self._mistakes))
        listed = ", ".join(roles[:4]) + (" and others" if len(roles) > 4 else "")
        is_first = link is self._mistakes[0][0] and len(self._mistakes) > 1
        return f" In all, {len(self._mistakes)} tensors are wrong ({listed})." if is_first else ""

    def _judge(self, link: Link) -> Mistake | None:
        if link.source is None or link.target is None:
            return self._judge_alone(link)
        closeness = measured(link)
        if closeness is None or not closeness.holds():
            return self._explain(link, closeness)
        if closeness.error > 0:
            effect = f"differs by {percent(closeness.error)}, which its type {link.target.dtype} explains"
            self._list(link, effect, closeness.error)
        return None

    def _judge_alone(self, link: Link) -> Mistake | None:
        alone = link.source or link.target
        assert alone is not None
        if link.name.endswith(".bias") and not alone.read().any():
            return None
        if link.source is None:
            return Mistake(f"is in the file, but nothing in {self._source} corresponds to it", is_certain=False)
        if link.name == HEAD:
            embedding = next(each.target for each in self._links if each.name == EMBEDDING)
            if holds(replace(link, target=embedding)):
                return None
            return Mistake(
                "is missing, so llama.cpp uses the token embedding as the head",
                f"The head of {self._source}, {alone.name}, has weights of its own and is not tied to the embedding.",
            )
        if link.name.startswith("rope_"):
            return Mistake(f"is missing, so llama.cpp does not apply the RoPE scaling of {self._source}")
        origin = "" if alone.name == link.name else f" as {alone.name}"
        return Mistake(f"is missing from the file, although {self._source} has it{origin}", is_certain=False)

    def _explain(self, link: Link, closeness: Closeness | None) -> Mistake | None:
        source, target = fitted(link)
        twin = f"{self._source}'s" + ("" if source.name == link.name else f" {source.name}")
        if closeness is not None and not np.isfinite(closeness.apart):
            return Mistake(f"holds NaN or infinite values, from row {closeness.first_wrong} on")
        alike = [mistake for each, mistake in self._mistakes if role_of(each.name) == role_of(link.name)]
        if not self._is_known and with_fitting_steps(link, self._head_size or 0) is not None:
            return None
        if len(alike) < MOST_EXPLAINED:
            for steps, mistake in self._variants(link, twin) if self._is_known else ():
                if attempt(functools.partial(holds, replace(link, steps=steps))):
                    return mistake
            if (moved := self._misplaced(link)) is not None:
                return moved
        if closeness is None:
            return Mistake(f"has the shape {list(target.shape)}, and {twin} has {list(source.shape)}", is_certain=False)
        return self._changed(link, closeness, twin)

    def _variants(self, link: Link, twin: str) -> Iterator[tuple[list[Step], Mistake]]:
        """Other steps than those that are due."""
        for index, step in enumerate(link.steps):
            before, after = link.steps[:index], link.steps[index + 1 :]
            for made, how in (([], "was left out"), ([step] * 2, "was made twice"), ([undone(step)], "was reversed")):
                effect = f"is {twin} without {step.name}" if not made else f"is {twin}, but {step.name} {how}"
                cause = step.reason if made else f"{step.reason} The conversion left that step out."
                yield [*before, *made, *after], Mistake(effect, cause, "Convert the model again, with that step once.")
        for step in usual_steps(link.name, self._head_size):
            fix = f"Convert the model again, as {self._source} has it."
            yield [*link.steps, step], Mistake(f"is {twin} with {step.name}, which does not belong there", fix=fix)
            yield [*link.steps, undone(step)], Mistake(f"is {twin} with the reverse of {step.name}", fix=fix)
        if link.steps and link.target and self._head_size and role_of(link.name) in ("attn_q", "attn_k"):
            rows = link.target.size if len(link.target.shape) == 1 else link.target.rows
            for size in (size for size in range(4, rows + 1, 2) if rows % size == 0):
                step, due = rotary_pairs(size), rows // self._head_size
                effect = f"is {twin} with {step.name} for {rows // size} heads, but it has {due}"
                yield [step], Mistake(effect, "The conversion took the wrong number of heads for this tensor.")

    def _misplaced(self, link: Link) -> Mistake | None:
        """Whether it holds another tensor of its layer, or its own role's in another layer."""
        assert link.target is not None

        def is_near(other: Link) -> bool:
            if other is link or other.source is None or link.target is None or other.source.size != link.target.size:
                return False
            same_expert = re.findall(r"\[.*", other.name) == re.findall(r"\[.*", link.name)
            same_role = role_of(other.name) == role_of(link.name)
            return same_role + same_expert + (layer_of(other.name) == layer_of(link.name)) >= 2

        def is_in(holder: Link, other: Link) -> bool:
            return any(holds(replace(other, target=holder.target, steps=each)) for each in (other.steps, holder.steps))

        if not next(link.target.chunks()).read().std():
            return None
        for other in filter(is_near, self._links):
            if is_in(link, other):
                if other.target is not None and is_in(other, link):
                    return Mistake(f"is swapped with {other.name}: each holds the values that belong in the other")
                return Mistake(f"holds the values that belong in {other.name}")
        return None

    def _changed(self, link: Link, closeness: Closeness, twin: str) -> Mistake:
        assert link.target is not None
        due, values = next(pairs_of(link))
        if abs(closeness.factor) + closeness.scatter < 1e-6:
            return Mistake("is all zeros")
        if 0 < closeness.wrong_rows <= closeness.rows // 2 and link.target.columns > 1:
            rows = f"{closeness.wrong_rows} of its {closeness.rows} rows, the first of which is row"
            return Mistake(f"differs from {twin} in {rows} {closeness.first_wrong}", is_certain=False)
        shift = float(np.median(values - due))
        for near, effect in (
            ((closeness.factor * due, values), f"is {twin} scaled by {closeness.factor:.3g}"),
            ((due, values - shift), f"is {twin} shifted by {shift:+.3g}"),
            ((np.sort(due, 0), np.sort(values, 0)), f"is {twin} with its rows in another order"),
            ((np.sort(due, 1), np.sort(values, 1)), f"is {twin} with its columns in another order"),
        ):
            # Sorting brings any two samples of one distribution close, but not as close as rounding leaves them.
            found = Closeness.of(*fitted(link)).add(*near)
            is_exact = "order" not in effect or is_reordered(due, values, int("columns" in effect), closeness.allowed)
            if found.error <= min(closeness.allowed, closeness.error / 1.5) and is_exact:
                return Mistake(effect, is_certain=False)
        return Mistake(
            f"differs from {twin} by {percent(closeness.error)}, but its type {link.target.dtype} explains at most "
            f"{percent(closeness.allowed)}",
            fix="Check that the file was made from this checkpoint, and was quantised only once.",
            is_certain=False,
        )


def is_reordered(due: Array, values: Array, axis: int, allowed: float) -> bool:
    """Whether a sample of the lines of `values` are all lines of `due`."""
    due, values = (due.T, values.T) if axis else (due, values)
    sample = values[:: max(len(values) // 16, 1)]
    nearest = np.argmin((due**2).sum(1) - 2 * sample @ due.T, axis=1)
    return bool(np.linalg.norm(due[nearest] - sample) <= allowed * np.linalg.norm(sample))
