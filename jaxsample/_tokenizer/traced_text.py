"""Text that knows which of its characters a chat template wrote itself.

A template's literals are marked as its own, and the marks follow them through the operations that build the
prompt. Everything else is unmarked. So however a template cuts, joins or rewrites a user's text, the result
cannot pass for the template's. Marks do not change what a string equals or holds, so the text stays the same.
"""

import re
from collections.abc import Callable, Iterable
from typing import Any, SupportsIndex

_STAND_IN = "`"
# What an operation may act on: whitespace, what JSON escapes, and the fields of `format` and `%`.
_SYNTAX = re.compile(r"""[\s"'\\]|\{[\w.:!<>^\[\]]*\}|[{}]|%(\(\w*\))?[-+ #\d.]*[a-zA-Z%]""")


class Traced(str):
    """A string with a mark for each character. A template can reach only the methods that any string has."""

    _marks: bytes = b""

    def __str__(self) -> "Traced":  # Jinja calls `str` on whatever it writes.
        return self

    def __add__(self, other: str) -> str:
        # Jinja's `Markup` has an addition of its own, which escapes.
        return concat([self, other]) if type(other) in (str, Traced) else str.__str__(self) + other

    def __radd__(self, other: str) -> str:
        return concat([other, self]) if isinstance(other, str) else NotImplemented

    def __mul__(self, count: SupportsIndex) -> "Traced":
        return traced(super().__mul__(count), marks_of(self) * count)

    __rmul__ = __mul__

    def __mod__(self, values: Any) -> Any:
        return follow(str.__mod__, self, values)

    def __getitem__(self, index: SupportsIndex | slice) -> "Traced":
        text, marks = super().__getitem__(index), marks_of(self)[index]
        return traced(text, bytes([marks]) if isinstance(marks, int) else marks)

    def lstrip(self, chars: str | None = None, /) -> "Traced":
        return self[len(self) - len(super().lstrip(chars)) :]

    def rstrip(self, chars: str | None = None, /) -> "Traced":
        return self[: len(super().rstrip(chars))]

    def strip(self, chars: str | None = None, /) -> "Traced":
        return self.lstrip(chars).rstrip(chars)

    def removeprefix(self, prefix: str, /) -> "Traced":
        return self[len(self) - len(super().removeprefix(prefix)) :]

    def removesuffix(self, suffix: str, /) -> "Traced":
        return self[: len(super().removesuffix(suffix))]

    def split(self, sep: str | None = None, maxsplit: SupportsIndex = -1) -> list[str]:
        return _located(self, super().split(sep, maxsplit), sep)

    def rsplit(self, sep: str | None = None, maxsplit: SupportsIndex = -1) -> list[str]:
        return _located(self, super().rsplit(sep, maxsplit), sep)

    def splitlines(self, keepends: bool = False) -> list[str]:
        return _located(self, super().splitlines(keepends), None)

    def partition(self, sep: str, /) -> Any:
        return tuple(_located(self, super().partition(sep), None))

    def rpartition(self, sep: str, /) -> Any:
        return tuple(_located(self, super().rpartition(sep), None))

    def join(self, pieces: Iterable[str], /) -> "Traced":
        listed = list(pieces)
        return traced(super().join(listed), marks_of(self).join(map(marks_of, listed)))

    def replace(self, old: str, new: str, /, count: SupportsIndex = -1) -> str:
        if not old or not isinstance(new, str):
            return super().replace(old, new, count)
        return traced(new).join(self.split(old, count)) if old in self else self


def traced(text: str, marks: bytes | None = None) -> Traced:
    """`text` with these marks, or with those that it has."""
    result = Traced(str.__str__(text))
    result._marks = marks_of(text) if marks is None else marks
    return result


def own(text: str) -> Traced:
    """`text`, marked as the template's."""
    return traced(text, b"\1" * len(text))


def marks_of(text: str) -> bytes:
    """For each character, 1 if the template wrote it, and otherwise 0."""
    return getattr(text, "_marks", b"") or bytes(len(text))


def concat(pieces: Iterable[str]) -> Traced:
    """`"".join`, with the marks."""
    return Traced().join(pieces)


def follow(operation: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The result of an operation that lays text out, such as `format` or `indent`, with the marks.

    It runs again with stand-ins for the marked characters, and where those land shows where the marks go.
    """
    result = operation(*args, **kwargs)
    if type(result) is not str or (hidden := _hidden((args, kwargs))) == (args, kwargs):
        return result
    try:
        again = operation(*hidden[0], **hidden[1])
    except (ValueError, LookupError, TypeError):  # It needs those very characters.
        return result
    if len(again) != len(result) or any(b not in (a, _STAND_IN) for a, b in zip(result, again, strict=True)):
        return result
    return traced(result, bytes(map(str.__ne__, result, again)))


def _hidden(value: Any) -> Any:
    """A copy with a stand-in for each marked character that is not syntax."""
    if isinstance(value, Traced) and 1 in marks_of(value):
        marks = bytearray(marks_of(value))
        for match in _SYNTAX.finditer(value):
            marks[match.start() : match.end()] = bytes(match.end() - match.start())
        return "".join(_STAND_IN if mark else letter for letter, mark in zip(value, marks, strict=True))
    if isinstance(value, dict):
        return {key: _hidden(item) for key, item in value.items()}
    return type(value)(map(_hidden, value)) if type(value) in (list, tuple) else value


def _located(text: Traced, pieces: Iterable[str], separator: str | None) -> list[str]:
    """The pieces that `text` was cut into, with their marks."""
    located: list[str] = []
    start = 0
    for piece in pieces:
        start = text.index(piece, start)
        located.append(text[start : start + len(piece)])
        start += len(piece) + len(separator or "")
    return located
