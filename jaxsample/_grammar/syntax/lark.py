"""Checking a user's Lark grammar, and adapting it to our vocabulary. llguidance does the real parsing."""

import dataclasses
import graphlib
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from jaxsample._grammar.syntax.token_sets import read_token_set, write_token_set
from jaxsample._grammar.terminal_size import ATOM, EMPTY, Part, Size, measure, regex_size
from jaxsample._grammar.token_table import TokenTable

MAX_LEXEMES = 300_000

_STRING, _REGEX = r'"(?:\\.|[^"\\\n])*+"', r"/(?:\\.|[^/\\])++/"
_LEXEME = re.compile(
    rf"""[ \t]*+(?: (?P<comment>(?:\#|//)[^\n]*) | (?P<string>{_STRING})i? | (?P<regex>{_REGEX})[imslux]*
    | (?P<token><[^<>\s]++>) | (?P<json>%(?:json|regex|llguidance)\s*+)(?=\{{) | (?P<ignore>%ignore)
    | (?P<name>[A-Za-z_][\w-]*+) | (?P<optional>[?*]|\{{\s*+0*+\s*+(?:,[\s0-9]*+)?\}}|~\s*+0+\b)
    | (?P<newline>\n) | (?P<other>.) | $ )""",
    re.VERBOSE | re.DOTALL,
)


@dataclasses.dataclass(frozen=True)
class _Name:
    text: str


def prepare_lark(text: str, table: TokenTable, write_json: Callable[[Any], str]) -> str:
    """The grammar with tokens by id, and `write_json(schema)` for `%json`. Raises ValueError if too large."""
    lexemes = []
    for lexeme in _scan(text, table, write_json):
        lexemes.append(lexeme)
        if len(lexemes) > MAX_LEXEMES:
            raise ValueError(f"it has over {MAX_LEXEMES} names, literals and operators")
    _check_terminals(lexemes)
    return "".join(written for _, _, written in lexemes)


def _scan(
    text: str, table: TokenTable, write_json: Callable[[Any], str]
) -> Iterator[tuple[str | None, str, str]]:
    """Each lexeme's kind, its text, and what to write for it and the space before it."""
    position = 0
    while position < len(text):
        match = _LEXEME.match(text, position)
        assert match
        kind, written, position = match.lastgroup, match[0], match.end()
        lexeme = match[kind] if kind else ""
        if kind == "token":
            written = write_token_set(read_token_set(lexeme, table))
        elif kind == "json":
            document, end = json.JSONDecoder().raw_decode(text, position)
            written = (
                f" {write_json(document)}" if lexeme.startswith("%json") else written + json.dumps(document)
            )
            position = end
        elif kind == "other" and lexeme in '"/':
            line = text.count("\n", 0, position) + 1
            raise ValueError(f"lexer error: the {lexeme} on line {line} is not closed")
        yield kind, lexeme, written


def _check_terminals(lexemes: list[tuple[str | None, str, str]]) -> None:
    """Measures whatever llguidance will compile as a terminal, each after those that it uses."""
    bodies: dict[str, list[Part | _Name]] = {}
    for index, (head, body, is_terminal) in enumerate(_definitions(lexemes)):
        if is_terminal:  # Nested grammars may use a name again.
            parts = bodies.setdefault(head if head.isupper() else str(index), [])
            parts += ["|", *body] if parts else body
    uses = {head: {p.text for p in body if isinstance(p, _Name)} - {head} for head, body in bodies.items()}
    sizes: dict[str, Size] = {}
    try:
        for head in graphlib.TopologicalSorter(uses).static_order():
            if head in bodies:
                sizes[head] = measure(
                    sizes.get(p.text, ATOM) if isinstance(p, _Name) else p for p in bodies[head]
                )
    except graphlib.CycleError as error:
        raise ValueError(f"the terminal {error.args[1][0]} refers to itself, as only a rule may") from None


def _definitions(
    lexemes: list[tuple[str | None, str, str]],
) -> Iterator[tuple[str, list[Part | _Name], bool]]:
    """Each definition's name, its body, and whether some or all of that becomes a terminal."""
    head, is_terminal = "", False
    body: list[Part | _Name] = []
    line_start = 0  # Where in `body` the current line began.
    for index, (kind, lexeme, _) in enumerate(lexemes):
        if kind == "ignore" or (kind == "other" and lexeme == ":" and not _is_double_colon(lexemes, index)):
            line, body = body[line_start:], body[:line_start]
            yield head, body, is_terminal
            head = next((part.text for part in line if isinstance(part, _Name)), "")
            is_terminal = kind == "ignore" or head.isupper() or "(" in line  # As in `rule[lazy]: ...`.
            body, line_start = [], 0
        elif kind == "newline" or (kind == "other" and lexeme == "{"):
            line_start = len(body)
        elif kind == "name":
            body.append(_Name(lexeme))
        elif kind == "string":
            body.append(EMPTY if lexeme == '""' else Size(length=len(lexeme) // 16 + 1))
        elif kind == "regex":
            body.append(regex_size(lexeme[1:-1]))
        elif kind == "optional":
            body.append("?")
        elif kind == "json":
            body.append(ATOM)
        elif kind == "other":
            body += {"(": "(", "[": "(", ")": ")", "]": ")?", "|": "|", "&": "|", "~": ""}.get(lexeme, "")
            is_terminal |= lexeme == "~"
    yield head, body, is_terminal


def _is_double_colon(lexemes: list[tuple[str | None, str, str]], index: int) -> bool:
    """Whether a colon is half of the `::` that gives a rule its parameter."""
    before = index > 0 and lexemes[index - 1][1] == ":" and lexemes[index][2] == ":"
    return before or (index + 1 < len(lexemes) and lexemes[index + 1][2] == ":")
