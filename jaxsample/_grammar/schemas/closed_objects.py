"""`disable_additional_properties`: an object that lists its properties has no others, unless it says so.

Several schemas can describe one object, through `allOf`, `anyOf` and `$ref`. We call them its
*parts*. `additionalProperties` sees only the names beside it, so each part is closed over the names of all
the parts. The alternatives of one `anyOf` do not lend names to each other.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from jaxsample._grammar.budget import Budget
from jaxsample._grammar.schemas.walk import Object, map_subschemas, target_of, with_parts

_MAX_VISITS = 200_000
_LISTS = ("properties", "patternProperties")
_DESCRIBES_CONTENTS = frozenset([*_LISTS, "required", "additionalProperties", "items", "prefixItems"])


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


def close_objects(document: Object) -> Object:
    """A copy of a schema in which objects have only the properties that it lists for them."""
    return _Closer(document).close(document, _Place((document,)))


class _Closer:
    def __init__(self, document: Object) -> None:
        self._document = document
        self._visits = Budget(_MAX_VISITS, "it combines too many schemas for disable_additional_properties")

    def close(self, schema: Any, place: _Place) -> Any:
        if not isinstance(schema, dict):
            return schema
        parts = self._parts(place)

        def close_inner(keyword: str, key: Any, inner: Any) -> Any:
            if keyword == "allOf":
                return self.close(inner, place)
            if keyword == "anyOf":
                chosen = {**place.chosen, id(schema[keyword]): key}
                return self.close(inner, dataclasses.replace(place, chosen=chosen))
            others = [_inner(part, keyword, key) for part in parts if keyword in _DESCRIBES_CONTENTS]
            return self.close(inner, _Place((*others, inner), copying=place.copying))

        closed = map_subschemas(schema, close_inner)
        target = target_of(self._document, schema["$ref"]) if "$ref" in schema else None
        if target is not None and id(target) not in place.copying and self._has_company(target, parts):
            # The definition is closed over its own names alone, so this use needs a copy.
            copy = self.close(target, dataclasses.replace(place, copying=place.copying | {id(target)}))
            copy.pop("$defs", None)
            rest = closed.pop("allOf", [])
            closed = {("allOf" if name == "$ref" else name): value for name, value in closed.items()}
            closed["allOf"] = [copy, *rest]
        is_open = any(part.get("additionalProperties", False) is not False for part in parts)
        if schema.keys() & _LISTS and "additionalProperties" not in schema and not is_open:
            names = {key: {name: True for part in parts for name in _names(part, key)} for key in _LISTS}
            if all(names[key].keys() == schema.get(key, {}).keys() for key in _LISTS):
                closed["additionalProperties"] = False
            else:
                listed = {key: names[key] for key in _LISTS if names[key]}
                return with_parts(closed, [listed | {"additionalProperties": False}])
        return closed

    def _has_company(self, target: Object, parts: list[Object]) -> bool:
        own = {id(part) for part in self._parts(_Place((target,)))}
        return any(part.keys() & _DESCRIBES_CONTENTS for part in parts if id(part) not in own)

    def _parts(self, place: _Place) -> list[Object]:
        """All the parts of a value, in the order in which they list their properties."""
        seen: set[int] = set()

        def visit(schema: Any) -> Iterator[Object]:
            self._visits.spend(1)
            if not isinstance(schema, dict) or id(schema) in seen:
                return
            seen.add(id(schema))
            if "properties" not in schema:
                yield schema
            for keyword, value in schema.items():
                if keyword == "properties":
                    yield schema
                elif keyword == "$ref":
                    yield from visit(target_of(self._document, value))
                elif keyword in ("allOf", "anyOf"):
                    for member in [value[place.chosen[id(value)]]] if id(value) in place.chosen else value:
                        yield from visit(member)

        return [part for schema in place.schemas for part in visit(schema)]


def _names(schema: Object, keyword: str) -> list[str]:
    """The names, or patterns, that a part lists. To require a property is to list it."""
    return [*schema.get(keyword, ()), *(schema.get("required", ()) if keyword == "properties" else ())]


def _inner(schema: Object, keyword: str, key: Any) -> Any:
    """The schema at the same spot in another part, if it has one."""
    value = schema.get(keyword)
    if value is None or key is None:
        return value
    return (dict(enumerate(value)) if isinstance(key, int) else value).get(key)
