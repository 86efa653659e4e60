"""Makes the edits that docs/recipes.md describes to an imported stack, leaving its files as they are."""

import inspect
import sys
import textwrap

_LINES: dict[tuple[type, str], list[str]] = {}  # Each method with its edits so far.


def replace_lines(owner: type, method: str, first: str, until: str, code: str) -> None:
    """Puts `code` in place of a method's lines, from the first that holds `first` to the next with `until`.

    The line with `until` stays, so with the same text for both the code is only inserted.
    """
    lines = _lines_of(owner, method)
    start = next(number for number, line in enumerate(lines) if first in line)
    end = next(number for number, line in enumerate(lines) if number >= start and until in line)
    indent = " " * (len(lines[start]) - len(lines[start].lstrip()))
    lines[start:end] = textwrap.indent(textwrap.dedent(code), indent).splitlines()
    _define(owner, method)


def replace_text(owner: type, method: str, old: str, new: str) -> None:
    """Puts `new` in place of `old`, which must stand in exactly one of a method's lines."""
    lines = _lines_of(owner, method)
    (number,) = (number for number, line in enumerate(lines) if old in line)
    lines[number] = lines[number].replace(old, new)
    _define(owner, method)


def _lines_of(owner: type, method: str) -> list[str]:
    if (owner, method) not in _LINES:
        _LINES[owner, method] = textwrap.dedent(inspect.getsource(getattr(owner, method))).splitlines()
    return _LINES[owner, method]


def _define(owner: type, method: str) -> None:
    defined: dict[str, object] = {}
    source = "from __future__ import annotations\n" + "\n".join(_LINES[owner, method])
    exec(source, vars(sys.modules[owner.__module__]), defined)
    setattr(owner, method, defined[method])
