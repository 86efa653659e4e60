"""Estimating the longest text that a JSON schema can leave no choice in."""

import json
from collections.abc import Iterator
from typing import Any

from jaxsample._grammar.schemas.walk import target_of
from jaxsample._grammar.terminal_size import regex_size

_RECURSION_DEPTH = 16  # How many levels of a recursive schema are taken to close at once.


def longest_forced_json(schema: Any) -> int:
    """In bytes. Free whitespace is a choice, so by default this is the longest single string."""
    options = schema.get("x-guidance") if isinstance(schema, dict) else None
    longest = max(_string_lengths(schema), default=0)
    if not isinstance(options, dict):
        return longest
    spacing = [options.get(key) for key in ("whitespace_pattern", "item_separator", "key_separator")]
    gap = sum(regex_size(pattern).text for pattern in spacing if isinstance(pattern, str))
    if options.get("whitespace_flexible", True) and not spacing[0]:
        return max(longest, gap)
    return max(longest, gap, _FixedValues(schema, gap + 1).longest())


def _string_lengths(schema: Any) -> Iterator[int]:
    for value in (values := [schema]):  # This list grows as we go.
        if isinstance(value, str):
            yield len(value.encode(errors="replace"))
        elif isinstance(value, list):
            values += value
        elif isinstance(value, dict):
            values += [*value, *value.values()]
            if isinstance(value.get("pattern"), str):
                yield _pattern_length(value)


def _pattern_length(schema: dict[str, Any]) -> int:
    least = schema.get("minLength")  # This may be a constant, which only looks like a schema.
    return max(regex_size(schema["pattern"]).text, least if isinstance(least, int) else 0)


class _FixedValues:
    """Where whitespace is fixed, the values that leave no choice add up."""

    def __init__(self, root: dict[str, Any], gap: int) -> None:
        self._root, self._gap = root, gap
        self._lengths: dict[int, int | None] = {}  # By id. None while a schema is being measured.
        self._is_recursive = False

    def longest(self) -> int:
        try:
            length = self._length(self._root)
        except RecursionError:
            return 1 << 40
        return length * _RECURSION_DEPTH if self._is_recursive else length

    def _length(self, schema: Any) -> int:
        """0 for a value that is the model's to choose."""
        if not isinstance(schema, dict):
            return 0
        if id(schema) not in self._lengths:
            self._lengths[id(schema)] = None
            self._lengths[id(schema)] = sum(self._length_by(keyword, schema) for keyword in schema)
        self._is_recursive |= self._lengths[id(schema)] is None
        return self._lengths[id(schema)] or 0

    def _length_by(self, keyword: str, schema: dict[str, Any]) -> int:
        match keyword, schema[keyword]:
            case ("const", value) | ("enum", [value]):
                return len(json.dumps(value))
            case ("type", "null" | ["null"]) | ("maxLength" | "maxItems" | "maxProperties", 0):
                return 4
            case "maximum", value if value == schema.get("minimum"):
                return len(str(value))
            case "pattern", str():
                return _pattern_length(schema)
            case "$ref", str(pointer):
                return self._length(target_of(self._root, pointer))
            case "anyOf", list(parts):
                return max(map(self._length, parts), default=0)
            case "allOf" | "prefixItems", list(parts):
                return sum(map(self._length, parts))
            case "items", item if length := self._length(item):
                return (length + self._gap) * max(schema.get("minItems", 0), 1)
            case "properties", dict(members):
                required = {*schema.get("required", ())}
                lengths = {
                    key: len(key) + n + self._gap for key, v in members.items() if (n := self._length(v))
                }
                optional = max((length for key, length in lengths.items() if key not in required), default=0)
                return optional + sum(length for key, length in lengths.items() if key in required)
        return 0
