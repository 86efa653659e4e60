"""Bounding what one step of llguidance's lexer can cost.

llguidance writes each terminal out in full, and counts its work only between bytes. One byte costs the square
of a run of optional parts, and a copy of each sequence that it is nested in. A terminal can keep that cost
for the middle of an output, where no trial would meet it, so it is measured beforehand.
"""

import re
import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple

MAX_OPTIONAL_RUN = 1000
MAX_COPIED = 5_000_000

_REGEX_PART = re.compile(
    r"""(?P<empty>\(\?[a-zA-Z-]*\)|\^|\$|\\[AzZ]) | (?P<open>\((?:\?[a-zA-Z-]*:|\?P?<\w+>)?)
    | (?P<optional>[?*]|\{\s*0*\s*(?:,[\s0-9]*)?\}) | (?P<count>\{[\s0-9,]*\})\?? | (?P<ignored>\+\??)
    | (?P<same>[)|])
    | \[\^?\]?(?:\\.|\[:\w+:\]|[^]\\])*+\]? | \\[pPxuU]\{[^{}]*\} | \\. | [^][(){}|?*+^$\\]+ | .""",
    re.VERBOSE | re.DOTALL,
)


class Size(NamedTuple):
    """Measures of a terminal when written out.

    Attributes:
        length: The parts along its longest path.
        copied: The parts that one byte may have to copy.
        optional: Whether it matches the empty text.
        first_run, last_run, longest_run: Counts of optional parts in a row.
        text: At least the bytes that it can still need before it may end, with counts written out.
    """

    length: int = 1
    copied: int = 0
    optional: bool = False
    first_run: int = 0
    last_run: int = 0
    longest_run: int = 0
    text: int = 1


EMPTY = Size(length=0, optional=True, text=0)
ATOM = Size()
Part = Size | str | int  # Or one of "(", ")", "|" and "?", or how often the last part must be written.


def measure(parts: Iterable[Part]) -> Size:
    """The size of an expression. Raises ValueError if it is too large. Faults of syntax are passed over."""
    groups: list[list[list[Size]]] = [[[]]]  # Each open group's alternatives, and each one's items.
    for part in parts:
        items = groups[-1][-1]
        if isinstance(part, Size):
            items.append(part)
        elif isinstance(part, int) and items:
            items[-1] = items[-1]._replace(text=min(items[-1].text * part, sys.maxsize))
        elif part == "?" and items:
            items[-1] = _either([items[-1], EMPTY])
        elif part == "|":
            groups[-1].append([])
        elif part == "(":
            groups.append([[]])
        elif part == ")" and len(groups) > 1:
            size = _either([_sequence(items) for items in groups.pop()])
            groups[-1][-1].append(size)
    size = _either([_sequence(items) for items in groups[0]])
    if size.longest_run > MAX_OPTIONAL_RUN:
        raise ValueError(f"written out, it has over {MAX_OPTIONAL_RUN} optional parts in a row")
    if max(size.length, size.copied) > MAX_COPIED:
        raise ValueError(f"written out, it has over {MAX_COPIED} parts")
    return size


def check_regex(pattern: str) -> None:
    """Raises ValueError for a regular expression that is too large as a terminal of its own."""
    if sum(map(pattern.count, "?*{(")) > MAX_OPTIONAL_RUN:  # Each optional part needs one of these.
        regex_size(pattern)


def regex_size(pattern: str) -> Size:
    """The size of a regular expression. Raises ValueError if it is too large."""
    return measure(_regex_parts(pattern))


def _regex_parts(pattern: str) -> Iterator[Part]:
    for part in _REGEX_PART.finditer(pattern):
        match part.lastgroup:
            case "open":
                yield "("
            case "optional":
                yield "?"
            case "count":
                yield int(re.sub(r"\D", "", part[0].split(",")[0])[:20] or 1)
            case "same":
                yield part[0]
            case None:
                if (
                    len(part[0]) > 1 and part[0][0] not in "[\\"
                ):  # An operator after text takes its last letter.
                    yield Size(length=len(part[0]) // 16 + 1, text=len(part[0].encode()) - 1)
                yield ATOM


def _sequence(items: list[Size]) -> Size:
    if len(items) == 1:
        return items[0]
    length = copied = first_run = run = longest_run = 0
    optional = True
    for item in items:
        length += item.length
        copied = max(copied, item.copied)
        longest_run = max(longest_run, item.longest_run, run + item.first_run)
        first_run += item.first_run * optional
        run = item.last_run + run * item.optional
        optional &= item.optional
    copied += max((item.length for item in items[:-1]), default=0)
    return Size(length, copied, optional, first_run, run, longest_run, sum(item.text for item in items))


def _either(alternatives: list[Size]) -> Size:
    if len(alternatives) == 1:
        return alternatives[0]
    length, copied, optional, *runs, text = map(max, *alternatives)
    first_run, last_run, longest_run = (max(run, int(optional and length > 0)) for run in runs)
    return Size(length, copied, bool(optional), first_run, last_run, longest_run, text)
