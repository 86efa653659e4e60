"""Finding the JSON in an output that follows a structural tag."""

import heapq
import json
from collections.abc import Iterator
from typing import Any

from jaxsample._grammar.guard.guards import after_space, fault_of
from jaxsample._grammar.guard.validator import Json, Validator, read_json, validators_for
from jaxsample._grammar.guard.work import OverLimitError, WorkCount
from jaxsample._grammar.tags.steps import Graph, Kind, Step, past

# Only llguidance can match these. We take one to end wherever the next part can begin.
_UNREAD: tuple[Kind, ...] = ("regex", "grammar", "tokens")


class TagGuard:
    """Follows the text through the tag's graph, since llguidance does not always say where its parts are."""

    def __init__(self, graph: Graph, start: Step) -> None:
        self._steps, self._start = graph.steps, start
        schemas = {id(step.schema): step.schema for step in graph.steps if step.schema}
        self._validators = dict(zip(schemas, validators_for([*schemas.values()]), strict=True))

    def fault(self, text: str, matcher: Any, count: WorkCount, *, is_cut: bool) -> str | None:
        """Tags that begin alike can give several readings, and one without a fault is enough."""
        reading = _Reading(text, self._validators, count, is_cut)
        # A place in the text, the number of a step, and where an unread part began if that place is a guess.
        pending, seen = [(0, self._start.number, len(text))], set()
        try:
            while pending:
                place, number, guessed_from = heapq.heappop(pending)
                if (place, number) in seen or guessed_from < reading.last_json:
                    continue  # An unread part is not taken to hold the JSON that follows it.
                seen.add((place, number))
                step = self._steps[number]
                if place == len(text) and (is_cut or step.kind == "end"):
                    return None
                guess = min(guessed_from, place) if step.kind in _UNREAD else len(text)
                for end, after in reading.ways_on(step, place):
                    count.spend_on_reading(1 / 4)
                    heapq.heappush(pending, (end, after.number, guess))
        except OverLimitError as error:
            return str(error)
        return reading.fault or "is not inside a whole tag"


class _Reading:
    """One output's text, which is read from its start to its end.

    Attributes:
        fault: What was wrong with the last value that had a fault.
        last_json: Where the last object or array of JSON began.
    """

    def __init__(self, text: str, validators: dict[int, Validator], count: WorkCount, is_cut: bool) -> None:
        self.fault: str | None = None
        self.last_json = -1
        self._text, self._validators, self._count, self._is_cut = text, validators, count, is_cut
        self._found: dict[str, int] = {}  # Where each string comes next.
        self._values: dict[int, Json | str] = {}  # The value at each place, or why there is none.
        self._following: dict[Step, list[Step]] = {}

    def ways_on(self, step: Step, place: int) -> Iterator[tuple[int, Step]]:
        """Each place and step that can follow a step that begins at `place`."""
        text = self._text
        if step.kind == "fork":
            self._count.spend_on_reading(len(step.then) / 8)
            yield from ((place, after) for after in step.then if self._can_begin(after, place))
        elif step.kind in ("text", "token"):
            if self._can_begin(step, place):
                yield min(place + len(step.text), len(text)), step.then[0]
        elif step.kind == "space":
            yield from self._after_space(place, step.then[0])
        elif step.kind == "json":
            for end in self._json_ends(step, after_space(text, place)):
                yield from self._after_space(end, step.then[0])
        elif step.kind == "free":
            yield from self._after_free_text(step, place)
        elif step.kind in _UNREAD:
            starts = [(self._next_start(after, place), after) for after in self._after(step)]
            if (first := min((start for start, _ in starts), default=len(text) + 1)) < len(text):
                yield first + 1, step
            yield from ((start, after) for start, after in starts if start == first <= len(text))
            yield from [(len(text), step)] * self._is_cut

    def _can_begin(self, step: Step, place: int) -> bool:
        rest = self._text[place : place + len(step.text)]
        return rest == step.text or (self._is_cut and step.text.startswith(rest))

    def _after_space(self, place: int, then: Step) -> Iterator[tuple[int, Step]]:
        """What follows may begin with white space too."""
        last = after_space(self._text, place)
        return ((end, then) for end in range(place, last + 1) if self._can_begin(then, end))

    def _after(self, step: Step) -> list[Step]:
        """The fixed texts, JSON or end that can come first after a step."""
        if step not in self._following:
            self._following[step], work = past(step.then[0], ("fork", "space", "free", *_UNREAD))
            self._count.spend_on_reading(work / 8)
        self._count.spend_on_reading(len(self._following[step]) / 4)
        return self._following[step]

    def _next_start(self, step: Step, place: int) -> int:
        return len(self._text) if step.kind == "end" else self._find(step.text, place)

    def _find(self, string: str, place: int) -> int:
        """Where a string comes next, or a place past the end."""
        if self._found.get(string, -1) < place:
            found = self._found[string] = self._text.find(string, place) % (len(self._text) + 2)
            self._count.spend_on_reading((found - place) / 100)
        return self._found[string]

    def _after_free_text(self, step: Step, place: int) -> Iterator[tuple[int, Step]]:
        self._count.spend_on_reading(len(step.excludes) / 8)
        last = min([len(self._text), *(self._find(one, place) + len(one) - 1 for one in step.excludes)])
        for after in self._after(step):
            if (end := self._next_start(after, place)) <= last and self._is_valid_string(step, place, end):
                yield end, after
        if self._is_cut and last == len(self._text):
            yield last, step

    def _is_valid_string(self, step: Step, start: int, end: int) -> bool:
        if not step.schema:
            return True
        self._count.spend_on_reading((end - start) / 8)
        return self._is_valid(step, json.dumps(self._text[start:end].strip(" \t\n\r")))

    def _is_valid(self, step: Step, text: str) -> bool:
        fault = fault_of(text, [self._validators[id(step.schema)]], self._count)
        self.fault = fault or self.fault
        return not fault

    def _json_ends(self, step: Step, start: int) -> Iterator[int]:
        text = self._text
        if start == len(text):
            yield from [start] * self._is_cut  # Its JSON has not begun.
            return
        if start not in self._values:
            try:
                self._values[start] = read_json(text, start)
            except ValueError as error:
                self._count.spend_on_reading((len(text) - start) / 8)
                self._values[start] = str(error)
        if text[start] in "{[":
            self.last_json = start
        if isinstance(value := self._values[start], str):
            self.fault = value
            return
        self._count.spend_on_reading(len(step.excludes) / 8)
        held = [one for one in step.excludes if self._find(one, start) + len(one) <= value.end]
        fault = self._validators[id(step.schema)].fault(value, self._count)
        if held or fault:
            self.fault = fault or f"has the excluded text {held[0]!r} in its JSON"
        else:
            yield value.end
        if text[start] in "-0123456789":  # The number may have run on into the text after it.
            for end in range(start + 1, value.end):
                self._count.spend_on_reading(1 + (end - start) / 8)
                if any(after.text and self._can_begin(after, end) for after in self._after(step)):
                    yield from [end] * self._is_valid(step, text[start:end])
