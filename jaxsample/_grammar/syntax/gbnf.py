"""Reading GBNF, the grammar format of llama.cpp."""

import dataclasses
import re
from collections.abc import Iterator

from jaxsample._grammar.ranges import Ranges, complement, merged
from jaxsample._grammar.syntax.token_sets import read_token_set
from jaxsample._grammar.token_table import TokenTable

MAX_LEXEMES = 200_000
_MAX_REPEATS = 2**31 - 2
_LAST_CODE_POINT = 0x10FFFF
_SURROGATES = (0xD800, 0xDFFF)

_GBNF_RULE = re.compile(r"^[ \t]*+[\w-]++\s*+::=", re.MULTILINE)
_LARK_START = re.compile(r"^[ \t]*+(%llguidance\b|start[ \t]*+:(?!:=))", re.MULTILINE)
_SPACE = r"(?:\s|\#[^\r\n]*+)*+"
_LEXEME = re.compile(
    rf"""{_SPACE}(?: (?P<head>[\w-]++){_SPACE}::= | (?P<name>[\w-]++) | "(?P<text>(?:\\.|[^"\\])*+)"
    | \[(?P<set>(?:\\.|[^]\\])*+)\] | (?P<token>!?<[^>]++>)
    | (?P<repeat>[*+?]|\{{(?:[0-9,\s]|\#[^\r\n]*+)*+\}})
    | (?P<mark>[()|.]) | (?P<end>\Z) | (?P<fault>.) )""",
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)"
_ESCAPES = {"t": "\t", "r": "\r", "n": "\n"} | {character: character for character in '\\"[]-'}


@dataclasses.dataclass(eq=False)
class Node:
    """An expression of a grammar. A use of a rule is that rule's own node, so nodes can form cycles.

    Attributes:
        kind: "text", "sequence", "choice", "repeat", or one of the "characters" or "tokens" in `ranges`.
        items: The members of a sequence or choice, or the one expression that is repeated.
        least, most: How often it is repeated. None is no limit.
    """

    kind: str
    items: list["Node"] = dataclasses.field(default_factory=list)
    text: str = ""
    ranges: Ranges = ()
    least: int = 0
    most: int | None = None


def is_gbnf(text: str) -> bool:
    """Whether a grammar is in GBNF rather than Lark."""
    return bool(_GBNF_RULE.search(text)) and not _LARK_START.search(text)


def parse_gbnf(text: str, table: TokenTable) -> Node:
    """The rule `root`. Raises ValueError, with the line, for a grammar that is not well formed."""
    rules: dict[str, Node] = {}
    defined = set()
    groups: list[
        Node
    ] = []  # The rule that is being read, then each open bracket. All are choices of sequences.
    for count, match in enumerate(_LEXEME.finditer(text)):
        kind = match.lastgroup
        assert kind
        lexeme = match[kind]
        try:
            if count > MAX_LEXEMES:
                raise ValueError(f"it has over {MAX_LEXEMES} names, literals and operators")
            if kind in ("head", "end"):
                if len(groups) > 1:
                    raise ValueError("a bracket before this is not closed")
                if kind == "head":  # As in llama.cpp, a rule's last definition holds.
                    defined.add(lexeme)
                    groups = [rules.setdefault(lexeme, Node("choice"))]
                    groups[0].items = [Node("sequence")]
            elif not groups:
                raise ValueError("a rule must start with a name and ::=")
            elif kind == "name":
                groups[-1].items[-1].items.append(rules.setdefault(lexeme, Node("choice")))
            else:
                _add(kind, lexeme, groups, table)
        except ValueError as error:
            line = text.count("\n", 0, match.start(kind)) + 1
            raise ValueError(f"on line {line}, {error}") from None
    if missing := [name for name in ("root", *rules) if name not in defined]:
        raise ValueError(f"the rule {missing[0]!r} is not defined")
    for rule in rules.values():
        _recursion_to_loops(rule)
    for choice in rules.values():  # A long list of words has half as many nodes without these.
        choice.items = [s.items[0] if s.kind == "sequence" and len(s.items) == 1 else s for s in choice.items]
    return rules["root"]


def _add(kind: str, lexeme: str, groups: list[Node], table: TokenTable) -> None:
    items = groups[-1].items[-1].items
    match kind, lexeme:
        case "text", _:
            items.append(Node("text", text=re.sub(_CHARACTER, lambda escape: _character(escape[0]), lexeme)))
        case "set", _:
            items.append(Node("characters", ranges=_character_set(lexeme)))
        case "mark", ".":
            items.append(Node("characters", ranges=_character_set("^")))
        case "token", _:
            ids = read_token_set(lexeme.removeprefix("!"), table)
            items.append(Node("tokens", ranges=complement(ids, table.last_id) if lexeme[0] == "!" else ids))
        case "repeat", _ if items:
            least, most = _repeat_counts(lexeme)
            items[-1] = Node("repeat", [items[-1]], least=least, most=most)
        case "mark", "|":
            groups[-1].items.append(Node("sequence"))
        case "mark", "(":
            groups.append(Node("choice", [Node("sequence")]))
            items.append(groups[-1])
        case "mark", ")" if len(groups) > 1:
            groups.pop()
        case _:
            raise ValueError(f"{lexeme!r} is out of place, or is not closed")


def _character(written: str) -> str:
    if len(written) == 1:
        return written
    if len(written) > 2 and int(written[2:], 16) <= _LAST_CODE_POINT:
        return chr(int(written[2:], 16))
    if written[1] not in _ESCAPES:
        raise ValueError(f"{written} is not an escape of GBNF")
    return _ESCAPES[written[1]]


def _character_set(written: str) -> Ranges:
    def ranges() -> Iterator[tuple[int, int]]:
        for low, high in re.findall(
            f"({_CHARACTER}|.)(?:-({_CHARACTER}|.))?", written.removeprefix("^"), re.DOTALL
        ):
            yield _code_point(low), _code_point(high or low)

    listed = merged([(low, high) for low, high in ranges() if low <= high])
    excluded = listed if written.startswith("^") else complement(listed, _LAST_CODE_POINT)
    return complement(merged([*excluded, _SURROGATES]), _LAST_CODE_POINT)


def _code_point(written: str) -> int:
    """A range may reach past the end of Unicode."""
    return min(int(written[2:], 16), _LAST_CODE_POINT) if len(written) > 2 else ord(_character(written))


def _repeat_counts(written: str) -> tuple[int, int | None]:
    if written in "*+?":
        return int(written == "+"), 1 if written == "?" else None
    counts = re.fullmatch(r"\{\s*([0-9]{1,10})\s*(?:(,)\s*([0-9]{1,10})?\s*)?\}", re.sub(r"#.*", "", written))
    if counts:
        least = int(counts[1])
        most = int(counts[3]) if counts[3] else None if counts[2] else least
        if least <= (_MAX_REPEATS if most is None else most) <= _MAX_REPEATS:
            return least, most
    raise ValueError(
        f"{written} must be {{m}}, {{m,}} or {{m,n}}, with m at most n, and both below 2**31 - 1"
    )


def _recursion_to_loops(rule: Node) -> None:
    """Rewrites recursion at a rule's ends as loops. GBNF often loops so, and the parser is slow on that.

    `r ::= a r | r b | r j r | c` has the same sentences as `unit (j unit)*`, where `unit` is `a* c b*`.
    """
    before, after, joints, bases = [], [], [], []
    for sequence in rule.items:
        for items in _open_tail(sequence.items, rule):
            uses = items.count(rule)
            if uses == 1 and items[-1] is rule:
                before.append(items[:-1])
            elif uses == 1 and items[0] is rule:
                after.append(items[1:])
            elif uses == 2 and items[0] is rule is items[-1]:
                joints.append(items[1:-1])
            else:
                bases.append(items)
    if not (bases and (before or after or joints)):
        return

    def choice(alternatives: list[list[Node]]) -> Node:
        return Node("choice", [Node("sequence", items) for items in alternatives])

    def loop(alternatives: list[list[Node]]) -> list[Node]:
        return [Node("repeat", [choice(alternatives)])] if alternatives else []

    if bases in (before, after) and not (before and after):
        unit = Node("repeat", [choice(bases)], least=1)
    else:
        unit = Node("sequence", [*loop(before), choice(bases), *loop(after)])
    if joints == [[]]:
        rule.items = [Node("repeat", [unit], least=1)]
    else:
        rule.items = [Node("sequence", [unit, *loop([[*joint, unit] for joint in joints])])]


def _open_tail(items: list[Node], rule: Node) -> list[list[Node]]:
    """Writes `a (b r)?` as its two alternatives, so that the use of `r` shows."""
    if items and items[-1].kind == "repeat" and (items[-1].least, items[-1].most) == (0, 1):
        tail = items[-1].items
        if tail[0] is not rule and tail[0].kind == "choice" and len(tail[0].items) == 1:
            tail = tail[0].items[0].items
        if tail and tail[-1] is rule:
            return [items[:-1], [*items[:-1], *tail]]
    return [items]
