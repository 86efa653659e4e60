"""Makes the edits that docs/recipes.md describes to an imported stack, leaving its files as they are."""

import inspect
import sys
import textwrap

_LINES: dict[tuple[type, str], list[str]] = {}  # Each method with its edits so far.


def replace_lines(owner: type, method: str, first: str, until: str, code: str) -> None:
    """Puts `code` in place of a method's lines, from the first that holds `first` to the next with `until`.

    The line with `until` stays, so with the same text for both the code is only inserted.
    """
    if (owner, method) not in _LINES:
        _LINES[owner, method] = textwrap.dedent(inspect.getsource(getattr(owner, method))).splitlines()
    lines = _LINES[owner, method]
    start = next(number for number, line in enumerate(lines) if first in line)
    end = next(number for number, line in enumerate(lines) if number >= start and until in line)
    indent = " " * (len(lines[start]) - len(lines[start].lstrip()))
    lines[start:end] = textwrap.indent(textwrap.dedent(code), indent).splitlines()
    defined: dict[str, object] = {}
    source = "from __future__ import annotations\n" + "\n".join(lines)
    exec(source, vars(sys.modules[owner.__module__]), defined)
    setattr(owner, method, defined[method])
