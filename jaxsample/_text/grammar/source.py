"""From a request's constraint to the text of an llguidance grammar."""

import functools
import json
import re
from typing import Any

from jaxsample._extras import import_extra
from jaxsample._params.structured import StructuredOutputsParams
from jaxsample._text.grammar.gbnf import is_gbnf, parse_gbnf
from jaxsample._text.grammar.lark import prepare_lark
from jaxsample._text.grammar.lexemes import to_lark
from jaxsample._text.grammar.schema import prepare_schema
from jaxsample._text.grammar.tags import tags_to_lark
from jaxsample._text.grammar.terminal_size import check_regex
from jaxsample._text.grammar.vocabulary import Vocabulary

_CACHED_TRANSLATIONS = 64


def grammar_source(kind: str, value: Any, params: StructuredOutputsParams, vocabulary: Vocabulary) -> str:
    """The grammar for what `read_constraint` returned. Raises ValueError for a constraint that has none."""
    match kind:
        case "json" | "json_object":
            schema = prepare_schema(value if kind == "json" else {"type": "object"}, params)
            return json.dumps({"grammars": [{"json_schema": schema}]})
        case "choice":  # As one terminal, since a rule can have only some thousand alternatives.
            return "start: CHOICE\nCHOICE: " + " | ".join(map(json.dumps, value))
        case "structural_tag":
            return tags_to_lark(value, params, vocabulary)
        case "grammar":  # Often read from a file, with a byte-order mark and CRLF.
            return _translate(value.removeprefix("\ufeff").replace("\r\n", "\n"), vocabulary)
        case _:  # As in a schema's patterns, \d and \w are ASCII.
            check_regex(value)
            return f"start: /{import_extra('llguidance', 'structured').regex_to_lark(value, 'dw')}/"


@functools.lru_cache(maxsize=_CACHED_TRANSLATIONS)
def _translate(text: str, vocabulary: Vocabulary) -> str:
    if is_gbnf(text):
        return to_lark(parse_gbnf(text, vocabulary))
    if not text.lstrip().startswith("{"):
        return prepare_lark(text, vocabulary)
    match document := json.loads(text):  # llguidance's own format: a list of grammars and schemas.
        case {"grammars": [*grammars]}:
            for grammar in grammars:
                match grammar:
                    case {"lark_grammar": str(lark)}:
                        grammar["lark_grammar"] = prepare_lark(lark, vocabulary)
                    case {"json_schema": schema}:
                        grammar["json_schema"] = prepare_schema(schema)
    return json.dumps(document)


def named_tokens(source: str) -> frozenset[int]:
    """The ids that a source names one by one."""
    return frozenset(map(int, re.findall(r" <\[([0-9]{1,9})\]>", source)))


def without_tokens(source: str) -> str:
    """A source that costs as much to compile, but suits a tokenizer of single bytes."""
    return re.sub(r" <\[[0-9,-]+\]>", lambda ids: re.sub("[0-9]+", lambda n: "0" * len(n[0]), ids[0]), source)
