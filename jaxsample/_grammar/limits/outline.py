"""Reading the outline of a Lark grammar: which symbols each one is made of, and how long its texts are.

llguidance reports faults of syntax, so they are passed over here.
"""

import dataclasses
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxsample._grammar.limits.forced_json import longest_forced_json
from jaxsample._grammar.terminal_size import regex_size

_MAX_SEPARATE_TERMINALS = 64  # In one choice. More are joined into one terminal.

_WORD = re.compile(
    r"""[ \t\r]++ | (?:\#|//)[^\n]*+ | ->[ \t]*+[\w-]++
    | (?P<string>"(?:\\.|[^"\\\n])*+"i?)(?:[ \t]*+\.\.[ \t]*+"(?:\\.|[^"\\\n])*+")?
    | (?P<regex>/(?:\\.|[^/\\])++/)[imslux]*+ | (?P<token><[^<>\s]++>)
    | (?P<json>%(?:json|regex|llguidance)\s*+(?=\{)) | (?P<name>@?[\w-]++)
    | (?P<repeat>[*+?] | \{[0-9,\s+]++\} | ~[ \t]*+[0-9]++(?:[ \t]*+\.\.[ \t]*+[0-9]++)?)
    | (?P<parameter>::[ \t]*+\w++(?:[ \t]*+\([^()]*+\))?) | (?P<mark>%\w++|.)""",
    re.VERBOSE | re.DOTALL,
)
_ENDS = frozenset(["|", ")", "]", "}", "\n", ""])


@dataclasses.dataclass(eq=False)
class Symbol:
    """A rule, a terminal, or a part of one. Symbols can form cycles.

    Attributes:
        alternatives: Each is a sequence of symbols.
        length: The bytes of text that it adds to those of its alternatives.
        times: How often, at the least, an alternative is written.
        is_terminal: Whether the lexer reads all of it, so that the parser sees none of its parts.
        schema: The JSON schema that it stands for, if any.
        changes_parameter: Whether it is a use of a rule with a new parameter, as in `rule::incr(_)`.
    """

    alternatives: list[list["Symbol"]] = dataclasses.field(default_factory=lambda: [[]])
    length: int = 0
    times: int = 1
    is_terminal: bool = False
    schema: Any = None
    changes_parameter: bool = False


def text_of(length: int) -> Symbol:
    """A terminal of that many bytes."""
    return Symbol(length=length, is_terminal=True)


def json_of(schema: Any) -> Symbol:
    """A JSON value. Its rules are llguidance's own, so it counts as a terminal."""
    return Symbol(length=1 + longest_forced_json(schema), is_terminal=True, schema=schema)


def read_outline(lark: str, grammars: defaultdict[str, Symbol]) -> tuple[Symbol, str]:
    """The rule `start`, and a text that allows the same sentences with less work for the parser.

    That text captures only JSON values, which the guard reads. It has one terminal in place of each long
    choice of terminals.

    Args:
        lark: The grammar.
        grammars: The grammars that `@name` can refer to.
    """
    reader = _Reader(lark, grammars)
    start = reader.read_grammar()
    pieces, position = [], 0
    for begin, end, replacement in sorted(reader.edits):
        pieces += [lark[position:begin], replacement]
        position = end
    return start, "".join([*pieces, lark[position:]])


class _Word(NamedTuple):
    kind: str
    text: str
    begin: int
    end: int


def _words(lark: str) -> Iterator[_Word]:
    position = 0
    while match := _WORD.match(lark, position):
        kind, position = match.lastgroup, match.end()
        if kind == "json":
            position = json.JSONDecoder().raw_decode(lark, position)[1]
            yield _Word(kind, lark[match.start() : position], match.start(), position)
        elif kind:
            yield _Word(kind, match[kind], match.start(), position)
    yield _Word("mark", "", position, position)


class _Reader:
    def __init__(self, lark: str, grammars: defaultdict[str, Symbol]) -> None:
        self.edits: list[tuple[int, int, str]] = []  # What to write from one position to another.
        self._lark, self._grammars = lark, grammars
        self._literals: dict[str, Symbol] = {}
        self._words, self._index = list(_words(lark)), 0

    @property
    def _next(self) -> _Word:
        return self._words[self._index]

    def _take(self) -> _Word:
        word = self._next
        self._index += bool(word.text)
        return word

    def read_grammar(self) -> Symbol:
        """Reads to the end of the text, or of a nested `%lark { ... }`."""
        names: defaultdict[str, Symbol] = defaultdict(lambda: text_of(1))  # One that stays so is imported.
        while (word := self._take()).text not in ("", "}"):
            if word.kind == "name":
                self._read_definition(word.text, names)
            elif word.text in ("%ignore", "%import", "%declare"):
                self._read_choice(names, None)
        return names["start"]

    def _read_definition(self, name: str, names: defaultdict[str, Symbol]) -> None:
        is_terminal, captures = name.isupper(), []
        while self._next.text not in (":", "\n", ""):
            word = self._take()
            is_terminal |= word.text in ("lazy", "stop", "suffix", "max_tokens", "temperature")
            if word.text == "capture":  # It would copy the rule's whole text each time that the rule ends.
                end = word.end
                while self._next.text == "=" or self._next.kind == "string":
                    end = self._take().end
                captures.append((word.begin, self._take().end if self._next.text == "," else end, ""))
        self._take()
        if self._next.kind != "json" or self._words[self._index + 1].text != "\n":
            self.edits += captures
        joined: list[str] = []
        symbol = names[name]
        symbol.alternatives = self._read_choice(names, None if is_terminal else joined)
        symbol.length, symbol.is_terminal = 0, is_terminal
        if joined:
            self.edits.append((self._next.begin, self._next.begin, "".join(joined)))

    def _read_choice(self, names: defaultdict[str, Symbol], joined: list[str] | None) -> list[list[Symbol]]:
        """In a rule, `joined` gets the definitions of the new terminals. In a terminal it is None."""
        alternatives: list[list[Symbol]] = []
        terminals: dict[int, tuple[int, _Word]] = {}  # With the end of the alternative before each.
        end = 0
        while True:
            first = self._index
            alternatives.append(self._read_sequence(names, joined))
            word = self._words[first]
            is_terminal = word.kind in ("string", "regex") or (word.kind == "name" and word.text.isupper())
            if is_terminal and self._index == first + 1:
                terminals[len(alternatives) - 1] = end, word
            end, after = self._words[self._index - 1].end, self._index
            while self._words[after].text == "\n":
                after += 1
            if self._words[after].text != "|":
                break
            self._index = after + 1
        if joined is None or len(terminals) <= _MAX_SEPARATE_TERMINALS:
            return alternatives
        (_, word), *others = terminals.values()
        name = f"_JOINED_{word.begin}"
        joined.append(f"\n{name}: " + " | ".join(self._lark[w.begin : w.end] for _, w in terminals.values()))
        self.edits += [(word.begin, word.end, name), *((before, w.end, "") for before, w in others)]
        terminal = Symbol([alternatives[index] for index in terminals], is_terminal=True)
        return [[terminal], *(items for index, items in enumerate(alternatives) if index not in terminals)]

    def _read_sequence(self, names: defaultdict[str, Symbol], joined: list[str] | None) -> list[Symbol]:
        items: list[Symbol] = []
        while self._next.text not in _ENDS:
            word = self._take()
            match word.kind, word.text:
                case "name", name:
                    items.append(self._grammars[name[1:]] if name[0] == "@" else names[name])
                case "string", text:
                    items.append(self._literals.setdefault(text, text_of(len(text.encode()) - 2)))
                case "regex", text:
                    size = regex_size(text[1:-1])
                    regex = Symbol([[text_of(size.text)], *[[]] * size.optional], is_terminal=True)
                    items.append(self._literals.setdefault(text, regex))
                case "json", text if text.startswith("%json"):
                    items.append(json_of(json.loads(text.removeprefix("%json"))))
                case "json" | "token", _:
                    items.append(text_of(1))
                case "repeat", text if items:
                    items[-1] = _repeated(items[-1], text)
                case "parameter", text if items:
                    items[-1] = Symbol([[items[-1]]], changes_parameter="(" in text)
                case "mark", "(" | "[":
                    group = Symbol(self._read_choice(names, joined))
                    items.append(group if word.text == "(" else _repeated(group, "?"))
                    self._take()
                case "mark", "%lark":
                    self._take()
                    items.append(self.read_grammar())
                case "mark", "%if":
                    self._read_sequence(names, None)
        return items


def _repeated(item: Symbol, operator: str) -> Symbol:
    numbers = re.split(r",|\.\.", {"*": "0,", "+": "1,", "?": "0,1"}.get(operator, operator).strip("{}~"))
    least, most = (int(number.strip() or 0) for number in (numbers[0], numbers[-1]))
    repeat = Symbol([[item]] if least else [[], [item]], times=max(least, 1))
    if most in (1, least) and most:
        return repeat
    loop = Symbol()  # A count that can vary is taken for a loop.
    loop.alternatives = [[repeat] if least else [], [loop, item]]
    return loop
