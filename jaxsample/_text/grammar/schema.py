"""Adapting a JSON schema to llguidance and to a request's options."""

import json
from collections.abc import Mapping
from typing import Any

from jaxsample._params.structured import StructuredOutputsParams
from jaxsample._text.grammar.closed_objects import close_objects
from jaxsample._text.grammar.numbers import fractional_bounds, with_exact_numbers, with_excluded_integers
from jaxsample._text.grammar.schema_walk import map_subschemas
from jaxsample._text.grammar.terminal_size import check_regex

_ONE_LINE = {
    "whitespace_flexible": False,
    "whitespace_pattern": None,
    "item_separator": ", ",
    "key_separator": ": ",
}


def prepare_schema(schema: Any, params: StructuredOutputsParams | None = None) -> Any:
    """A copy for llguidance. Raises ValueError for a schema that it would get wrong, or be slow on."""
    schema = _checked(schema, '"integer"' in json.dumps(schema), fractional_bounds(schema))
    if params is None:
        return schema
    options: Mapping[str, Any] = {}
    if params.disable_any_whitespace:
        options = _ONE_LINE
    elif params.whitespace_pattern:
        check_regex(params.whitespace_pattern)
        options = {"whitespace_pattern": params.whitespace_pattern}
    if params.disable_additional_properties:
        schema = close_objects(schema)
    return {**schema, "x-guidance": {**schema.get("x-guidance", {}), **options}}


def _checked(schema: Any, has_integers: bool, bounds: set[tuple[int, float]]) -> Any:
    if not isinstance(schema, Mapping):
        return schema
    patterns = schema.get("patternProperties")
    for pattern in (schema.get("pattern"), *(patterns if isinstance(patterns, Mapping) else ())):
        if isinstance(pattern, str):
            check_regex(pattern)
    schema = map_subschemas(schema, lambda _keyword, _key, inner: _checked(inner, has_integers, bounds))
    return with_exact_numbers(with_excluded_integers(schema, bounds), may_be_integer=has_integers)
