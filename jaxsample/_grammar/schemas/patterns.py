"""Patterns as JavaScript and Python write them, in the syntax of Rust's `regex` crate."""

import re
from collections.abc import Sequence

from jaxsample._grammar.budget import Budget
from jaxsample._grammar.schemas.lookaheads import SPACES, without_lookaheads, written_ranges

_ESCAPE = r"\\[pPxuU]\{[^{}]*+\}|\\."
_COUNT = r"\{\s*+[0-9]++\s*+(?:,[\s0-9]*+)?\}"
_MAX_NESTED_CLASSES = 8
# In a pattern's outline: what Rust would refuse.
_FOREIGN = re.compile(rf"\(\?<?[=!]|\[|(?!{_COUNT})\{{|\\[Zb1-9k]")
_LOOKAHEAD = re.compile(r"\(\?[=!]")
_PART = re.compile(
    rf"""(?P<any>\[\^\](?![^[]*\])) | \[(?P<members>\^?+\]?+(?:\\.|[^]\\])*+)\] | (?P<end>\\Z)
    | (?P<refused>\\[bB1-9k] | \(\?<[=!] | \(\?P=) | {_ESCAPE} | {_COUNT} | (?P<up_to>\{{,(?=[0-9]+\}}))
    | (?P<brace>\{{) | (?P<group>\(\?P?<\w+>)""",
    re.VERBOSE | re.DOTALL,
)
_RESPELLED = {"any": r"[\s\S]", "end": "$", "up_to": "{0,", "brace": r"\{", "group": "(?:"}
_CLASSES = {r"\s": f"[{written_ranges(SPACES)}]", r"\S": f"[^{written_ranges(SPACES)}]"}


def plain_patterns(pattern: str, budget: Budget) -> list[str]:
    """Patterns that a text matches all of if it matches this one. Raises ValueError if there are none."""
    if not _FOREIGN.search(_outline(pattern)):
        return [pattern]
    budget.spend(len(pattern) * pattern.count("[") // 64)  # Each that is not closed is followed to the end.
    parts = _leading_lookaheads_apart(_PART.sub(_respelled, pattern), budget)
    return [without_lookaheads([p], budget) if _LOOKAHEAD.search(_outline(p)) else p for p in parts]


def plain_pattern(patterns: Sequence[str], budget: Budget) -> str:
    """One pattern that a text matches if it matches all of these. Raises ValueError if there is none."""
    parts = [part for pattern in patterns for part in plain_patterns(pattern, budget)]
    return parts[0] if len(parts) == 1 else without_lookaheads(parts, budget)


def with_standard_spaces(pattern: str) -> str:
    """A pattern with the `\\s` and `\\S` of ECMA 262 written out. Rust's differ in two characters."""
    return re.sub(r"\\.", lambda escape: _CLASSES.get(escape[0], escape[0]), pattern)


def literal(text: str) -> str:
    """A part of a pattern that matches just this text."""
    return "".join(written_ranges([(ord(character),) * 2]) for character in text)


def _outline(pattern: str) -> str:
    """A pattern with blanks in place of its classes, and of the escapes that Rust has too."""

    def blank(match: re.Match[str]) -> str:
        return match[0] if re.fullmatch(r"\\[Zb1-9k]", match[0]) else "_" * len(match[0])

    outline = re.sub(_ESCAPE, blank, pattern, flags=re.DOTALL)
    for _ in range(_MAX_NESTED_CLASSES):
        outline = re.sub(r"\[\^?+\]?+[^][]*+\]", blank, outline)
    return outline


def _respelled(part: re.Match[str]) -> str:
    """One part of a pattern, in a spelling that Rust and Python read alike."""
    if part["refused"]:
        raise ValueError(f"a pattern can have no look-behind, \\b or backreference, but this has {part[0]}")
    if part.lastgroup != "members":
        return _RESPELLED.get(part.lastgroup or "", part[0])
    # Rust has operators inside a class, and Python no hyphen beside a class such as `\w`.
    special = r"(\\[dDsSwW]-|\\.)|[][&~|]|-(?=\\[dDsSwW]|-)"
    members = re.sub(
        special, lambda m: m[1][:2] + m[1][2:].replace("-", r"\-") if m[1] else f"\\{m[0]}", part["members"]
    )
    return f"[{members}]"


def _leading_lookaheads_apart(pattern: str, budget: Budget) -> list[str]:
    """Writes `^(?=a)(?!b)c` as `^(?:a)`, `^(?!b)` and `^c`, which are far smaller than their product."""
    outline, depth, start, parts = _outline(pattern), 0, 1, []
    for mark in re.finditer(r"[()|]", outline):
        depth += {"(": 1, ")": -1, "|": 0}[mark[0]]
        if mark[0] == "|" and not depth:
            return [pattern]
        is_leading = (
            start < len(pattern) and _LOOKAHEAD.match(outline, start) and mark[0] == ")" and not depth
        )
        if is_leading and pattern[0] == "^" and not outline.startswith(tuple("?*+{"), mark.end()):
            budget.spend(1000)  # For what the mask and the guard will make of it.
            parts.append("^" + re.sub(r"^\(\?=", "(?:", pattern[start : mark.end()]))
            start = mark.end()
    return [pattern[0] + pattern[start:], *parts]
