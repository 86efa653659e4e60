"""`disable_additional_properties`: an object that lists its properties has no others, unless it says so.

Several schemas can describe one object, through `allOf`, `anyOf`, `oneOf` and `$ref`. We call them its
*parts*. `additionalProperties` sees only the names beside it, so each part is closed over the names of all
the parts. The alternatives of one `anyOf` or `oneOf` do not lend names to each other.
"""

import dataclasses
import urllib.parse
from collections.abc import Iterator, Mapping
from typing import Any

from jaxsample._text.grammar.schema_walk import map_subschemas

_MAX_VISITS = 200_000
_LISTS = ("properties", "patternProperties")
_DESCRIBES_CONTENTS = frozenset([*_LISTS, "required", "additionalProperties", "items", "prefixItems"])
_NOT_COPIED = ("$defs", "definitions", "$id", "id", "$anchor", "$schema", "x-guidance")

Schema = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class _Place:
    """One value of the output.

    Attributes:
        schemas: The schemas given for it, whose parts are all its parts.
        chosen: For each list of alternatives that we are inside, by `id`, the index of ours.
        copying: The `id` of each target of a `$ref` that we are inside a copy of.
    """

    schemas: tuple[Any, ...]
    chosen: Mapping[int, int] = dataclasses.field(default_factory=dict)
    copying: frozenset[int] = frozenset()


def close_objects(document: Schema) -> dict[str, Any]:
    """A copy of a schema in which objects have only the properties that it lists for them."""
    return _Closer(document).close(document, _Place((document,)))


class _Closer:
    def __init__(self, document: Schema) -> None:
        self._document = document
        self._visits = 0

    def close(self, schema: Any, place: _Place) -> Any:
        if not isinstance(schema, Mapping):
            return schema
        parts = self._parts(place)

        def close_inner(keyword: str, key: Any, inner: Any) -> Any:
            if keyword == "allOf":
                return self.close(inner, place)
            if keyword in ("anyOf", "oneOf"):
                chosen = {**place.chosen, id(schema[keyword]): key}
                return self.close(inner, dataclasses.replace(place, chosen=chosen))
            others = [_inner(part, keyword, key) for part in parts if keyword in _DESCRIBES_CONTENTS]
            return self.close(inner, _Place((*others, inner), copying=place.copying))

        closed = map_subschemas(schema, close_inner)
        members = []
        target = self._target(schema)
        if target is not None and id(target) not in place.copying and self._has_company(target, parts):
            # The definition is closed over its own names alone, so this use needs a copy.
            copy = self.close(target, dataclasses.replace(place, copying=place.copying | {id(target)}))
            copy = {name: value for name, value in copy.items() if name not in _NOT_COPIED}
            rest = closed.pop("allOf", [])
            closed = {("allOf" if name == "$ref" else name): value for name, value in closed.items()}
            closed["allOf"] = [copy, *rest]
        is_open = any(part.get("additionalProperties", False) is not False for part in parts)
        if schema.keys() & _LISTS and "additionalProperties" not in schema and not is_open:
            names = {key: {name: True for part in parts for name in _names(part, key)} for key in _LISTS}
            if all(names[key].keys() == _named(schema, key).keys() for key in _LISTS):
                closed["additionalProperties"] = False
            else:
                members.append(
                    {**{key: names[key] for key in _LISTS if names[key]}, "additionalProperties": False}
                )
        if members:  # Last, since llguidance orders an object's keys as it first meets them.
            closed["allOf"] = [*closed.get("allOf", []), *members]
        return closed

    def _has_company(self, target: Schema, parts: list[Schema]) -> bool:
        own = {id(part) for part in self._parts(_Place((target,)))}
        return any(part.keys() & _DESCRIBES_CONTENTS for part in parts if id(part) not in own)

    def _parts(self, place: _Place) -> list[Schema]:
        """All the parts of a value, in the order in which they list their properties."""
        seen: set[int] = set()

        def visit(schema: Any) -> Iterator[Schema]:
            self._visits += 1
            if self._visits > _MAX_VISITS:
                raise ValueError("it combines too many schemas for disable_additional_properties")
            if not isinstance(schema, Mapping) or id(schema) in seen:
                return
            seen.add(id(schema))
            if "properties" not in schema:
                yield schema
            for keyword, value in schema.items():
                if keyword == "properties":
                    yield schema
                elif keyword == "$ref":
                    yield from visit(self._target(schema))
                elif keyword in ("allOf", "anyOf", "oneOf") and isinstance(value, list | tuple):
                    for member in [value[place.chosen[id(value)]]] if id(value) in place.chosen else value:
                        yield from visit(member)

        return [part for schema in place.schemas for part in visit(schema)]

    def _target(self, schema: Schema) -> Schema | None:
        """What a schema's `$ref` points to, if that is a JSON pointer into this document."""
        reference = schema.get("$ref")
        if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
            return None
        target: Any = self._document
        for step in urllib.parse.unquote(reference).split("/")[1:]:
            if isinstance(target, list | tuple):
                target = {str(index): item for index, item in enumerate(target)}
            target = (
                target.get(step.replace("~1", "/").replace("~0", "~"))
                if isinstance(target, Mapping)
                else None
            )
        return target if isinstance(target, Mapping) else None


def _named(schema: Schema, keyword: str) -> Schema:
    value = schema.get(keyword)
    return value if isinstance(value, Mapping) else {}


def _names(schema: Schema, keyword: str) -> list[str]:
    """The names, or patterns, that a part lists. To require a property is to list it."""
    required = schema.get("required") if keyword == "properties" else None
    return [*_named(schema, keyword), *(required if isinstance(required, list | tuple) else ())]


def _inner(schema: Schema, keyword: str, key: Any) -> Any:
    """The schema at the same spot in another part, if it has one."""
    value = schema.get(keyword)
    if isinstance(key, int):
        return value[key] if isinstance(value, list | tuple) and key < len(value) else None
    return value if key is None else _named(schema, keyword).get(key)
