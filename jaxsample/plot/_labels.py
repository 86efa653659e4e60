"""Tokens and numbers as short text, with no character that could control its display."""

import math
from collections.abc import Mapping, Sequence
from itertools import starmap

_LONGEST = 20
# A float64 sum of all probabilities may fall this far short of 1.
_ROUNDING = 1e-12


def token_label(token: int, text: str | None) -> str:
    """A token's text in quotes or, if it has no whole character, its id."""
    if not text:
        return f"#{token}"
    return repr(text) if len(text) <= _LONGEST else f"{text[:_LONGEST]!r}..."


def escape(character: str) -> str:
    return character.encode("unicode_escape").decode()


def percent(probability: float) -> str:
    """A percentage with at least two significant digits, so that tail probabilities can be told apart."""
    if math.isnan(probability):
        return "NaN"
    if 0 < probability < 0.00995:
        return f"{100 * probability:#.2g}%"
    return ">99.9%" if 0.9995 <= probability < 1 - _ROUNDING else f"{probability:.1%}"


def assignment(name: str, value: float | str) -> str:
    return f"{name}={value:g}" if isinstance(value, float) else f"{name}={value}"


def call(name: str, arguments: Mapping[str, float | str]) -> str:
    """Such as `Boost(token=7, amount=2)`, or the name alone if there are no arguments."""
    return f"{name}({', '.join(starmap(assignment, arguments.items()))})" if arguments else name


def table(rows: Sequence[Sequence[str]]) -> str:
    """Aligned columns: the first to the left, the others to the right."""
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], others)]) for row in rows)
    return "\n".join(map(str.rstrip, lines))
