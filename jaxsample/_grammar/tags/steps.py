"""The graph that a structural tag becomes. An output is a path through it."""

import dataclasses
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Literal

from jaxsample._grammar.budget import Budget
from jaxsample._grammar.schemas import Schema

MAX_REPEATS = 200  # A counted repeat is written out.
_MAX_WORK = 100_000
_CHARACTERS_PER_WORK = 100

Kind = Literal["text", "space", "regex", "free", "json", "token", "tokens", "grammar", "fork", "end"]


@dataclasses.dataclass(eq=False, repr=False)
class Step:
    """One part of an output.

    Attributes:
        kind: `text` is fixed, `free` runs up to the next fixed text, and a `fork` writes nothing.
        number: Its place in the order of making. Only a loop's fork leads to a higher one.
        then: What may follow. Only a fork has several, and only the end has none.
        lark: What it matches, in Lark. A text, a fork and the end have none.
        text: The text of a `text`, or of a single `token`.
        is_spelled: Whether ordinary tokens write that text even where it names a special token.
        excludes: The strings that a `free` or `json` part must not hold.
        schema: What the guard checks a `json` part against, or a `free` part as a string.
    """

    kind: Kind
    number: int
    then: list["Step"]
    lark: str = ""
    text: str = ""
    is_spelled: bool = False
    excludes: tuple[str, ...] = ()
    schema: Schema | None = None


Part = Callable[[Step], Step]  # Makes the steps of a part, given what follows it, and returns the first.


class Graph:
    """Makes steps from the last to the first, within a limit on our work."""

    def __init__(self) -> None:
        self.budget = Budget(_MAX_WORK, "written out, it has too many parts")
        self.steps: list[Step] = []
        self.end = self.add("end", [])

    def add(self, kind: Kind, then: Iterable[Step], lark: str = "") -> Step:
        """A new step, whose other attributes the caller may set."""
        self.spend_on(lark)
        self.steps.append(Step(kind, len(self.steps), [*then], lark))
        return self.steps[-1]

    def spend_on(self, text: str) -> None:
        """Counts the work of copying a text once."""
        self.budget.spend(1 + len(text) // _CHARACTERS_PER_WORK)

    def text(self, text: str, then: Step, *, is_spelled: bool = False) -> Step:
        self.spend_on(text)
        if not text:
            return then
        step = self.add("text", [then])
        step.text, step.is_spelled = text, is_spelled
        return step

    def free(self, excludes: Iterable[str], then: Step, terminals: Sequence[str] = ()) -> Step:
        """Any text that holds none of the `excludes`, and that matches all the `terminals`."""
        strings = tuple(dict.fromkeys(filter(None, excludes)))
        without = [f"~(ANY {one_of(strings)} ANY)"] if strings else []
        step = self.add("free", [then], " & ".join([*(terminals or ["ANY"]), *without]))
        step.excludes = strings
        return step

    def either(self, options: Iterable[Step]) -> Step:
        if not (steps := [*dict.fromkeys(options)]):
            raise ValueError("it has nothing to choose from")
        return steps[0] if len(steps) == 1 else self.add("fork", steps)

    def repeat(
        self, part: Part, least: int, most: int | None, then: Step, between: Part | None = None
    ) -> Step:
        """A part from `least` to `most` times, where None is no limit."""
        if max(least, most or 0) > MAX_REPEATS:
            raise ValueError(f"it counts over {MAX_REPEATS} repeats")
        if least < 0 or (most is not None and most < least):
            raise ValueError("it must repeat at least 0 times, and its maximum cannot be below its minimum")
        if most == 0:
            return then
        between = between or (lambda step: step)
        if most is None:
            loop = self.add("fork", [then])
            first = part(loop)
            loop.then.append(between(first))
        else:
            first = part(then)
        for done in reversed(range(1, most or least)):
            first = part(self.either([between(first), *[then] * (done >= least)]))
        return first if least else self.either([first, then])


def one_of(texts: Iterable[str]) -> str:
    """The Lark for any one of some texts."""
    return f"({' | '.join(json.dumps(text, ensure_ascii=False) for text in texts)})"


def past(step: Step, kinds: Sequence[Kind] = ("fork",)) -> tuple[list[Step], int]:
    """The first steps from `step` on that are of none of the `kinds`, and how many it took to find them."""
    steps, seen = [step], {step}
    for one in steps:  # This list grows as we go.
        if one.kind in kinds:
            steps += [after for after in one.then if after not in seen]
            seen.update(one.then)
    return [one for one in steps if one.kind not in kinds], len(steps)
