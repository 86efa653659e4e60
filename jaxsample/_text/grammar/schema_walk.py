"""Visiting the schemas inside a JSON schema."""

from collections.abc import Callable, Mapping
from typing import Any

_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_DATA = ("const", "enum", "default", "examples", "example", "required", "type", "x-guidance")


def map_subschemas(schema: Mapping[str, Any], change: Callable[[str, Any, Any], Any]) -> dict[str, Any]:
    """A copy with `change(keyword, name or index or None, subschema)` for each schema directly inside.

    Objects under unknown keys count as schemas, since a `$ref` can point anywhere.
    """
    changed = dict(schema)
    for keyword, value in schema.items():
        if keyword in _DATA:
            continue
        if isinstance(value, list | tuple):
            changed[keyword] = [change(keyword, index, item) for index, item in enumerate(value)]
        elif isinstance(value, Mapping) and keyword in _BY_NAME:
            changed[keyword] = {name: change(keyword, name, item) for name, item in value.items()}
        elif isinstance(value, Mapping):
            changed[keyword] = change(keyword, None, value)
    return changed
