"""From a request's constraint to the text of an llguidance grammar, and the guard of its JSON."""

import functools
import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jaxsample._core import saved_text
from jaxsample._core.extras import import_extra
from jaxsample._grammar.guard.guards import Guard, LarkGuard, WholeGuard
from jaxsample._grammar.guard.tagged import TagGuard
from jaxsample._grammar.schemas import SchemaReader
from jaxsample._grammar.syntax.gbnf import is_gbnf, parse_gbnf
from jaxsample._grammar.syntax.gbnf_to_lark import to_lark
from jaxsample._grammar.syntax.lark import prepare_lark
from jaxsample._grammar.tags.formats import read_tag
from jaxsample._grammar.tags.lark import graph_to_lark
from jaxsample._grammar.terminal_size import check_regex
from jaxsample._grammar.token_table import TokenTable
from jaxsample._params.structured import StructuredOutputsParams

_CACHED_TRANSLATIONS = 64


class Translation(NamedTuple):
    """A constraint in llguidance's terms.

    Attributes:
        source: The grammar.
        reader: It has read the constraint's schemas.
        guard: Gives the last check of its JSON, if it has any. Raises ValueError if there can be none.
        holds_grammar: Whether it is a structural tag with rules of the user's, and so has a grammar's limits.
    """

    source: str
    reader: SchemaReader
    guard: Callable[[], Guard | None]
    holds_grammar: bool = False


def translate(kind: str, value: Any, params: StructuredOutputsParams, table: TokenTable) -> Translation:
    """For what `read_constraint` returned. Raises ValueError for a constraint that has no grammar."""
    return _translate(kind, json.dumps(value), params, table)  # Only the text shows the order of keys.


@functools.lru_cache(maxsize=_CACHED_TRANSLATIONS)
def _translate(kind: str, text: str, params: StructuredOutputsParams, table: TokenTable) -> Translation:
    value, reader = json.loads(text), SchemaReader(params)

    def translation(source: str, guard: Callable[[], Guard | None] = lambda: None) -> Translation:
        return Translation(source, reader, functools.cache(guard))

    match kind:
        case "json" | "json_object":
            schema = reader.read(value if kind == "json" else {"type": "object"})
            return translation(
                f'{{"grammars": [{{"json_schema": {schema.text}}}]}}', lambda: WholeGuard(schema)
            )
        case "choice":  # As one terminal, since a rule can have only some thousand alternatives.
            return translation("start: CHOICE\nCHOICE: " + " | ".join(map(json.dumps, value)))
        case "structural_tag":
            graph, start = read_tag(value, reader, table)
            guard = functools.cache(lambda: TagGuard(graph, start) if reader.schemas else None)
            has_rules = any(step.kind == "grammar" for step in graph.steps)
            return Translation(graph_to_lark(graph, start, table), reader, guard, has_rules)
        case "grammar":
            source = _own_grammar(value, reader, table)
            return translation(source, lambda: LarkGuard(reader.schemas, table) if reader.schemas else None)
        case _:  # As in a schema's patterns, \d and \w are ASCII.
            check_regex(value)
            return translation(
                f"start: /{import_extra('llguidance', 'structured').regex_to_lark(value, 'dw')}/"
            )


def _own_grammar(text: str, reader: SchemaReader, table: TokenTable) -> str:
    """The source for a grammar that the user has written."""
    text = saved_text.decode(text).replace("\r\n", "\n")  # It is often read from a file.

    def write_json(schema: Any) -> str:
        index = len(reader.schemas)
        return LarkGuard.captured(reader.read(schema, f"schema number {index + 1}"), index)

    if is_gbnf(text):
        return to_lark(parse_gbnf(text, table))
    if not text.lstrip().startswith("{"):
        return prepare_lark(text, table, write_json)
    match document := json.loads(text):  # llguidance's own format: a list of grammars and schemas.
        case {"grammars": [*grammars]}:
            for grammar in grammars:
                match grammar:
                    case {"lark_grammar": str(lark)}:
                        grammar["lark_grammar"] = prepare_lark(lark, table, write_json)
                    case {"json_schema": Mapping() | bool()}:
                        grammar["lark_grammar"] = f"start: {write_json(grammar.pop('json_schema'))}"
    return json.dumps(document)


def named_tokens(source: str) -> frozenset[int]:
    """The ids that a source names one by one."""
    return frozenset(map(int, re.findall(r" <\[([0-9]{1,9})\]>", source)))


def without_tokens(source: str) -> str:
    """A source that costs as much to compile, but suits a tokenizer of single bytes."""
    return re.sub(r" <\[[0-9,-]+\]>", lambda ids: re.sub("[0-9]+", lambda n: "0" * len(n[0]), ids[0]), source)
