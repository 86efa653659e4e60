"""Finding the schemas inside one that is in the standard form."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jaxsample._grammar.budget import Budget

DEPENDENT = ("dependencies", "dependentRequired", "dependentSchemas")
UNEVALUATED = ("unevaluatedItems", "unevaluatedProperties")
# The keywords that hold one schema, a list of them, or one for each name.
ONE = (
    "items",
    "contains",
    "additionalProperties",
    "propertyNames",
    "if",
    "then",
    "else",
    "not",
    *UNEVALUATED,
)
LISTED = ("prefixItems", "allOf", "anyOf", "oneOf")
NAMED = ("properties", "patternProperties", *DEPENDENT)

Object = dict[str, Any]
Subschema = Object | bool


def map_subschemas(schema: Mapping[str, Any], change: Callable[[str, Any, Any], Any]) -> Object:
    """A copy with `change(keyword, name or index or None, subschema)` for each schema directly inside."""
    changed = dict(schema)
    for keyword, value in schema.items():
        if keyword in ONE:
            changed[keyword] = change(keyword, None, value)
        elif keyword in LISTED:
            changed[keyword] = [change(keyword, index, item) for index, item in enumerate(value)]
        elif keyword in NAMED or keyword == "$defs":
            changed[keyword] = {name: change(keyword, name, item) for name, item in value.items()}
    return changed


def target_of(document: Object, reference: str) -> Object:
    """What a `$ref` points to."""
    return document if reference == "#" else document["$defs"][reference.removeprefix("#/$defs/")]


def parts_of(document: Object, schema: Subschema, keywords: tuple[str, ...]) -> Iterator[Object]:
    """A schema, and all that it applies to its own value through `$ref` and the `keywords`, once each."""
    parts, seen = [schema], set()
    for part in parts:  # This list grows as we go.
        if isinstance(part, dict) and id(part) not in seen:
            seen.add(id(part))
            yield part
            parts += [target_of(document, part["$ref"])] if "$ref" in part else []
            parts += [inner for keyword in keywords for inner in part.get(keyword, ())]


def listed_values(document: Object, schema: Subschema, budget: Budget) -> list[Any] | None:
    """A list that holds each value that a schema allows, if the schema gives one."""
    for part in parts_of(document, schema, ("allOf",)):
        for options in ([part], part.get("anyOf"), part.get("oneOf")):
            budget.spend(len(options or ()))
            if options and all(isinstance(one, dict) and one.keys() & {"const", "enum"} for one in options):
                values = [value for one in options for value in one.get("enum", [one.get("const")])]
                budget.spend(len(values))
                return values
    return None


def with_parts(schema: Object, parts: list[Object]) -> Object:
    """A schema that asks for these too. They come last, since the mask orders keys as it first meets them."""
    return schema | {"allOf": [*schema.get("allOf", ()), *parts]} if parts else schema
