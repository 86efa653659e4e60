"""Estimating the rows of parser items that the unions of a JSON schema make.

The parser follows all of a union's objects and arrays side by side. Its strings and numbers are one terminal.
"""

import itertools
from collections import Counter
from typing import Any, NamedTuple

from jaxsample._grammar.schemas.standard import types_of
from jaxsample._grammar.schemas.walk import Object, map_subschemas, target_of

_ITEMS_PER_OPTIONAL_KEY = 4
_MAX_ALTERNATIVES = 100_000


class _Union(NamedTuple):
    """How many alternatives have each tag, and their items. A tag is a required key with a fixed value."""

    tags: Counter[str | None]
    items: int


class UnionSizes(NamedTuple):
    """Measures of a schema.

    Attributes:
        width: The items in the row of the widest union or object.
        alternatives: The most objects and arrays in one union.
        alike: The most of them that may match the same text, in a union that a `$ref` points to.
    """

    width: int
    alternatives: int
    alike: int


def measure_unions(root: Any) -> UnionSizes:
    """Raises ValueError for a schema with too many alternatives to count."""
    known: dict[int, _Union] = {}
    referred: list[_Union] = []

    def union_of(schema: Any) -> _Union:
        if not isinstance(schema, dict):
            return _Union(Counter([None]), 0)
        if id(schema) not in known:
            known[id(schema)] = union = _own(schema)  # This stands in where the schema refers to itself.
            if "$ref" in schema:
                referred.append(union_of(target_of(root, schema["$ref"])))
                union = _both(union, referred[-1])
            for part in schema.get("allOf", ()):
                union = _both(union, union_of(part))
            if "anyOf" in schema:
                union = _both(union, _either([*map(union_of, schema["anyOf"])]))
            _check_size(union.tags.total())
            known[id(schema)] = union
        return known[id(schema)]

    schemas = [root]
    for schema in schemas:  # This list grows as we go.
        if isinstance(schema, dict):
            map_subschemas(schema, lambda _keyword, _key, inner: schemas.append(inner))
    unions = [union_of(schema) for schema in reversed(schemas)]
    # After a required key, the alternatives of a union have usually parted, so each counts alone.
    later = (items for schema in schemas if isinstance(schema, dict) for items in _optional_items(schema))
    return UnionSizes(
        width=max([*later, *(union.tags.total() + union.items for union in unions)]),
        alternatives=max(union.tags.total() for union in unions),
        alike=max((count for union in referred for count in union.tags.values()), default=0),
    )


def _values(schema: Any) -> list[Any]:
    """The values that a schema lists, if it does."""
    if not isinstance(schema, dict):
        return []
    return [schema["const"]] if "const" in schema else schema.get("enum", [])


def _own(schema: Object) -> _Union:
    if values := _values(schema):
        return _Union(Counter({repr(value) for value in values if isinstance(value, dict | list)}), 0)
    if not types_of(schema) & {"array", "object"}:
        return _Union(Counter(), 0)
    members, required = schema.get("properties", {}), {*schema.get("required", ())}
    tags = (
        repr((key, _values(member))) for key, member in members.items() if key in required and _values(member)
    )
    return _Union(Counter([next(tags, None)]), _optional_items(schema)[0])


def _optional_items(schema: Object) -> list[int]:
    """The items for the optional keys at an object's start, and for those after each required key."""
    required, items = {*schema.get("required", ())}, [0]
    for key in schema.get("properties", ()):
        if key in required:
            items.append(0)
        else:
            items[-1] += _ITEMS_PER_OPTIONAL_KEY
    return items


def _either(parts: list[_Union]) -> _Union:
    tags: Counter[str | None] = Counter()
    for part in parts:
        tags.update(part.tags)
    return _Union(tags, sum(part.items for part in parts))


def _check_size(alternatives: int) -> None:
    if alternatives > _MAX_ALTERNATIVES:
        raise ValueError(f"written out, one of its unions has over {_MAX_ALTERNATIVES} alternatives")


def _both(first: _Union, second: _Union) -> _Union:
    """llguidance writes out each pair of alternatives."""
    _check_size(len(first.tags) * len(second.tags))
    tags: Counter[str | None] = Counter()
    for (tag, count), (other, other_count) in itertools.product(first.tags.items(), second.tags.items()):
        tags[tag if len(first.tags) > len(second.tags) else other or tag] += count * other_count
    return _Union(tags, first.items * second.tags.total() + second.items * first.tags.total())
