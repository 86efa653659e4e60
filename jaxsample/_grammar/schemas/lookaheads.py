"""Writing patterns that have look-aheads as one that has none.

Neither llguidance nor the guard's engine can look ahead, but such a pattern still describes a regular
language. So we build its automaton from derivatives, and write that as a pattern by eliminating its states.
"""

import bisect
import dataclasses
import itertools
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from re import _parser  # type: ignore[attr-defined]
from typing import Any, NamedTuple

from jaxsample._grammar.budget import Budget
from jaxsample._grammar.ranges import Ranges, complement, merged

SPACES = merged(
    [(9, 13), (0x2000, 0x200A), *((ord(c),) * 2 for c in " \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff")]
)
_CATEGORIES = {"DIGIT": ((48, 57),), "WORD": ((48, 57), (65, 90), (95, 95), (97, 122)), "SPACE": SPACES}
_SURROGATES = (0xD800, 0xDFFF)
_MAX_NESTING = 80  # Rust allows 250 levels, and each of our groups takes three.
_ANCHORS = {"AT_BEGINNING": "start", "AT_BEGINNING_STRING": "start", "AT_END": "end", "AT_END_STRING": "end"}


@dataclasses.dataclass(eq=False)
class _Part:
    """Of the kind "characters", "sequence", "choice", "repeat", "ahead", "not ahead", "start" or "end"."""

    kind: str
    items: Sequence["_Part"] = ()
    ranges: Ranges = ()
    least: int = 0
    most: int | None = None


# What the rest of the text must begin with: parts, each with how often it has been repeated so far.
_Rest = tuple[tuple[_Part, int], ...]
# What the rest of the text must do: meet all the conditions of one of these sets.
_State = frozenset[frozenset["_Rest | _Not"]]
_ANYTHING: _State = frozenset([frozenset()])
_NOTHING: _State = frozenset()


class _Not(NamedTuple):
    state: _State


def without_lookaheads(patterns: Sequence[str], budget: Budget) -> str:
    """A pattern for the texts in which each of the patterns finds a match. Raises ValueError if it cannot."""
    automaton = _Automaton(budget)
    return _as_pattern(*automaton.explore([automaton.read(pattern) for pattern in patterns]), budget)


def written_ranges(ranges: Iterable[tuple[int, int]]) -> str:
    """The inside of a class, in a spelling that Rust and Python read alike."""

    def written(code: int) -> str:
        if chr(code).isascii() and chr(code).isalnum():
            return chr(code)
        return rf"\x{code:02x}" if code < 128 else rf"\U{code:08x}"

    return "".join(written(low) + f"-{written(high)}" * (high > low) for low, high in ranges)


class _Automaton:
    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._edges = {0, _SURROGATES[0], _SURROGATES[1] + 1}  # Between two, all characters act alike.

    def read(self, pattern: str) -> _Part:
        """A pattern, which may match anywhere in the text."""
        self._budget.spend(len(pattern))
        if re.search(r"\[[^]]*(?:\[|&&|--|~~|\|\|)", re.sub(r"\\.", "_", pattern)):
            raise ValueError("a class inside a class cannot be used with a look-ahead")
        try:
            parsed = _parser.parse(pattern)
        except (re.error, OverflowError) as error:
            raise ValueError(f"a pattern with a look-ahead cannot be read: {error}") from None
        before = _Part("repeat", [self._characters([(0, sys.maxunicode)])])
        return _Part("sequence", [before, self._sequence(parsed, parsed.state.flags)])

    def _sequence(self, parsed: Any, flags: int) -> _Part:
        if flags & (re.IGNORECASE | re.MULTILINE):
            raise ValueError("the flags i and m cannot be used with a look-ahead")
        return _Part("sequence", [self._part(operator.name, value, flags) for operator, value in parsed])

    def _part(self, operator: str, value: Any, flags: int) -> _Part:
        match operator:
            case "LITERAL" | "NOT_LITERAL":
                return self._characters([(value, value)], negated=operator == "NOT_LITERAL")
            case "ANY":
                return self._characters([] if flags & re.DOTALL else [(10, 10)], negated=True)
            case "IN":
                ranges = [each for kind, member in value for each in _member_ranges(kind.name, member)]
                return self._characters(ranges, negated=value[0][0].name == "NEGATE")
            case "BRANCH":
                return _Part("choice", [self._sequence(branch, flags) for branch in value[1]])
            case "SUBPATTERN":
                return self._sequence(value[3], (flags | value[1]) & ~value[2])
            case "MAX_REPEAT" | "MIN_REPEAT":
                most = None if value[1] == _parser.MAXREPEAT else value[1]
                return _Part("repeat", [self._sequence(value[2], flags)], least=value[0], most=most)
            case "ASSERT" | "ASSERT_NOT" if value[0] > 0:
                return _Part(
                    "ahead" if operator == "ASSERT" else "not ahead", [self._sequence(value[1], flags)]
                )
            case "AT" if value.name in _ANCHORS:
                return _Part(_ANCHORS[value.name])
        raise ValueError(f"a pattern with a look-ahead cannot have a part of the kind {operator.lower()}")

    def _characters(self, listed: list[tuple[int, int]], *, negated: bool = False) -> _Part:
        ranges = complement(merged(listed), sys.maxunicode) if negated else merged(listed)
        self._edges.update(edge for low, high in ranges for edge in (low, high + 1))
        return _Part("characters", ranges=ranges)

    def explore(self, patterns: list[_Part]) -> tuple[Ranges, list[list[int]], list[bool]]:
        """The kinds of character, each state's successor for each kind, and whether each state may end."""
        edges = sorted(self._edges)
        kinds = [(low, end - 1) for low, end in itertools.pairwise(edges) if not 0xD800 <= low <= 0xDFFF]
        states = [self._all(self._opened(((pattern, 0),), at_start=True) for pattern in patterns)]
        numbers: dict[_State, int] = {}  # Without the first, which alone is at the start of the text.
        successors = []
        for state in states:  # This list grows as we go.
            after = [self._after(state, low) for low, _ in kinds]
            for new in after:
                if new not in numbers:
                    numbers[new] = len(states)
                    states.append(new)
            successors.append([numbers[new] for new in after])
        may_end = [self._may_end(state, at_start=not number) for number, state in enumerate(states)]
        return tuple(kinds), successors, may_end

    def _opened(
        self, rest: _Rest, *, at_start: bool = False, loops: frozenset[_Rest] = frozenset()
    ) -> _State:
        """A state in which each condition begins with characters, or with the end of the text."""
        self._budget.spend(1 + len(rest) // 16)
        if not rest:
            return _ANYTHING
        (part, count), later = rest[0], rest[1:]

        def opened(*parts: tuple[_Part, int], then: _Rest = later) -> _State:
            return self._opened((*parts, *then), at_start=at_start, loops=loops)

        match part.kind:
            case "sequence":
                return opened(*((item, 0) for item in part.items))
            case "choice":
                return _any(opened((item, 0)) for item in part.items)
            case "repeat":
                done = opened() if count >= part.least else _NOTHING
                if count == part.most or rest in loops:  # The latter has gone round without any text.
                    return done
                loops |= {rest}
                count = min(count + 1, part.least if part.most is None else part.most)
                return _any([done, opened((part.items[0], 0), (part, count))])
            case "ahead" | "not ahead":
                ahead = self._opened(((part.items[0], 0),), at_start=at_start)
                return self._all([ahead if part.kind == "ahead" else _negated(ahead), opened()])
            case "start":
                return opened() if at_start else _NOTHING
        return frozenset([frozenset([rest])])

    def _after(self, state: _State, character: int) -> _State:
        def moved(condition: _Rest | _Not) -> _State:
            if isinstance(condition, _Not):
                return _negated(self._after(condition.state, character))
            ranges = condition[0][0].ranges
            place = bisect.bisect(ranges, (character, sys.maxsize))
            return self._opened(condition[1:]) if place and character <= ranges[place - 1][1] else _NOTHING

        self._budget.spend(1)
        return _any(self._all(map(moved, conditions)) for conditions in state)

    def _may_end(self, state: _State, *, at_start: bool) -> bool:
        def holds(condition: _Rest | _Not) -> bool:
            if isinstance(condition, _Not):
                return not self._may_end(condition.state, at_start=at_start)
            is_end = condition[0][0].kind == "end"
            return is_end and self._may_end(self._opened(condition[1:], at_start=at_start), at_start=at_start)

        return any(all([*map(holds, conditions)]) for conditions in [*state])

    def _all(self, states: Iterable[_State]) -> _State:
        product = _ANYTHING
        for state in [*states]:
            self._budget.spend(1 + len(product) * len(state))
            product = frozenset(first | second for first in product for second in state)
        return product


def _any(states: Iterable[_State]) -> _State:
    union = _NOTHING.union(*states)
    return _ANYTHING if frozenset() in union else union


def _negated(state: _State) -> _State:
    if state in (_ANYTHING, _NOTHING):
        return _NOTHING if state else _ANYTHING
    return frozenset([frozenset([_Not(state)])])


def _member_ranges(kind: str, member: Any) -> Ranges:
    """The characters of one member of a class."""
    if kind != "CATEGORY":
        return () if kind == "NEGATE" else (member if kind == "RANGE" else (member, member),)
    ranges = _CATEGORIES[member.name.rpartition("_")[2]]
    return complement(ranges, sys.maxunicode) if "NOT" in member.name else ranges


def _as_pattern(kinds: Ranges, successors: list[list[int]], may_end: list[bool], budget: Budget) -> str:
    groups, count = [int(ends) for ends in may_end], 0  # States that allow the same texts become one.
    while count != (count := len({*groups})):
        budget.spend(len(groups) * len(kinds) // 16)
        numbers: dict[tuple[int, ...], int] = {}
        rows = ((group, *(groups[new] for new in row)) for group, row in zip(groups, successors, strict=True))
        groups = [numbers.setdefault(row, len(numbers)) for row in rows]

    first, last = -1, -2
    ways: defaultdict[int, dict[int, list[str]]] = defaultdict(dict)  # The alternatives from state to state.
    ways[first][groups[0]] = [""]
    for group, state in {group: state for state, group in enumerate(groups)}.items():
        characters = defaultdict(list)
        for kind, new in zip(kinds, successors[state], strict=True):
            characters[groups[new]].append(kind)
        ways[group] = {new: [f"[{written_ranges(merged(ranges))}]"] for new, ranges in characters.items()}
        ways[group] |= {last: [""]} if may_end[state] else {}

    def one(alternatives: list[str]) -> str:
        return alternatives[0] if len(alternatives) == 1 else f"(?:{'|'.join(alternatives)})"

    while len(ways) > 1:
        budget.spend(len(ways))
        sources = defaultdict(list)
        for source, targets in ways.items():
            for target in targets.keys() - {source}:
                sources[target].append(source)
        # The state that is removed is the one whose ways in and out make the fewest pairs.
        state = min(ways.keys() - {first}, key=lambda s: (len(sources[s]) * len(ways[s].keys() - {s}), -s))
        onward = ways.pop(state)
        loop = f"(?:{'|'.join(onward.pop(state))})*" if state in onward else ""
        for source in sources[state]:
            inward = one(ways[source].pop(state)) + loop
            for target, alternatives in onward.items():
                ways[source].setdefault(target, []).append(way := inward + one(alternatives))
                budget.spend(1 + len(way) // 8)
    pattern = f"^{one(ways[first][last])}$" if last in ways[first] else r"[^\s\S]"
    if max(itertools.accumulate({"(": 1, ")": -1}.get(character, 0) for character in pattern)) > _MAX_NESTING:
        raise ValueError("a look-ahead counts too far to be written out, so use maxLength for a length")
    budget.spend(len(pattern))  # For what the mask and the guard will make of it.
    return pattern
