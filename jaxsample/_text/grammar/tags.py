"""Structural tags: free text, in which a trigger starts a part that follows a schema."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from jaxsample._params.structured import StructuredOutputsParams
from jaxsample._text.grammar.schema import prepare_schema
from jaxsample._text.grammar.vocabulary import Vocabulary

_TAG_FORM = (
    'it must look like {"triggers": ["<f"], "structures": [{"begin": "<f>", "schema": {}, "end": "</f>"}]}'
)


def tags_to_lark(document: Mapping[str, Any], params: StructuredOutputsParams, vocabulary: Vocabulary) -> str:
    """The Lark grammar. Where a tag holds the text of a special token, it stands for that token."""

    def literal(text: str) -> str:
        pieces = enumerate(vocabulary.split_at_special(text))
        return "".join(
            f" <[{vocabulary.special[p]}]>" if i % 2 else f" {json.dumps(p)}" for i, p in pieces if p
        )

    tags, rules = [], []
    for index, (trigger, begin, schema, end) in enumerate(_read_tags(document)):
        rules.append(f"body_{index}: %json {json.dumps(prepare_schema(schema, params))}{literal(end)}")
        # A trigger that the model spells out in plain text counts, even if a special token could write it.
        rules.append(f"trigger_{index}[lazy]: TEXT {json.dumps(trigger)}")
        tags.append(f"trigger_{index}{literal(begin[len(trigger) :])} body_{index}")
        plain = vocabulary.split_at_special(begin)[0]
        if len(plain) < len(trigger):
            rules.append(f"BEFORE_{index}: TEXT {json.dumps(plain)}")
            tags.append(f"BEFORE_{index}{literal(begin[len(plain) :])} body_{index}")
    return "\n".join([f"start: ({' | '.join(tags)})* TEXT", r"TEXT: /(.|\n)*/", *rules])


def _read_tags(document: Mapping[str, Any]) -> Iterator[tuple[str, str, Mapping[str, Any], str]]:
    """Each tag's trigger, beginning, schema and end, from either form that vLLM's clients send."""
    match document:
        case {"triggers": [*triggers], "structures": [_, *_] as structures}:
            pass
        case {
            "format": {
                "type": "triggered_tags",
                "triggers": [*triggers],
                "tags": [_, *_] as structures,
                **rest,
            }
        }:
            if unsupported := [name for name, value in rest.items() if value]:
                raise ValueError(f"{unsupported[0]!r} is not supported")
        case _:
            raise ValueError(_TAG_FORM)
    known = {text for text in triggers if text}
    lengths = sorted(set(map(len, known)))
    for structure in structures:
        match structure:
            case {"begin": str(begin), "end": str(end), "schema": Mapping() as schema}:
                pass
            case {"begin": str(begin), "end": str(end), "content": {"json_schema": Mapping() as schema}}:
                pass
            case _:
                raise ValueError(_TAG_FORM)
        trigger = next((begin[:length] for length in lengths if begin[:length] in known), None)
        if trigger is None:
            raise ValueError(f"{begin!r} starts with none of the triggers")
        yield trigger, begin, schema, end
