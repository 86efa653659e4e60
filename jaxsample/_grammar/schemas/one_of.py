"""Telling the alternatives of a `oneOf` apart.

The mask follows `anyOf`. That is the same where no value fits two alternatives: where they differ in their
type, in their constant, or in a *tag*, which is a key that has other fixed values in each of them.
"""

import collections
from typing import Any

from jaxsample._grammar.budget import Budget
from jaxsample._grammar.schemas.standard import types_of
from jaxsample._grammar.schemas.walk import Object, Subschema, listed_values, parts_of, target_of

_TYPE_NAMES = {type(None): "null", bool: "boolean", int: "number", float: "number", str: "string"}
_MAX_KEYS = 64  # That are tried as tags.

_Kind = tuple[str, Any]  # A type, and a value or the value of the tag. `...` stands for any.


def tags_of(document: Object, alternatives: list[Subschema], budget: Budget) -> tuple[frozenset[str], bool]:
    """The tags that an output must write, and whether it then fits only one alternative."""
    keys: dict[str, bool] = {}  # With whether it is required where it first comes.
    for part in parts_of(document, {"anyOf": alternatives}, ("allOf", "anyOf", "oneOf")):
        budget.spend(1 + len(part.get("properties", ())))
        for key, member in part.get("properties", {}).items():
            if len(keys) < _MAX_KEYS and key not in keys and _scalars(document, member, budget):
                keys[key] = key in part.get("required", ())

    def separates(key: str | None) -> bool:
        known: dict[int, set[_Kind]] = {}
        kinds = [_kinds(document, alternative, key, known, budget) for alternative in alternatives]
        budget.spend(sum(map(len, kinds)))
        sharing = collections.Counter(kind for own in kinds for kind in own)
        having = collections.Counter(name for own in kinds for name in {name for name, _ in own})
        return all((having[name] if value is ... else n) == 1 for (name, value), n in sharing.items())

    if separates(None):
        return frozenset(), True
    tags = [*filter(separates, keys)]
    # A tag with a default is not required, but whoever reads the output needs it to choose the alternative.
    return frozenset([tag for tag in tags if keys[tag]] or tags), bool(tags)


def _scalars(document: Object, schema: Subschema, budget: Budget) -> list[Any]:
    values = listed_values(document, schema, budget) or []
    return values if all(type(value) in _TYPE_NAMES for value in values) else []


def _kinds(
    document: Object, schema: Subschema, key: str | None, known: dict[int, set[_Kind]], budget: Budget
) -> set[_Kind]:
    """Kinds that cover all the values of a schema, if an output has to write the tag `key`."""
    if isinstance(schema, bool):
        return {(name, ...) for name in types_of({}) if schema}
    if id(schema) not in known:
        known[id(schema)] = own = {
            (name, ...) for name in types_of(schema)
        }  # Also where it refers to itself.
        covers: list[set[_Kind]] = [own]
        if values := _scalars(document, schema, budget):
            covers.append({(_TYPE_NAMES[type(value)], value) for value in values})
        if values := _scalars(document, schema.get("properties", {}).get(key, True), budget):
            others = own - {("object", ...)} if "type" in schema else set()
            covers.append({("object", value) for value in values} | others)
        targets = [target_of(document, schema["$ref"])] if "$ref" in schema else []
        covers += [
            _kinds(document, part, key, known, budget) for part in [*targets, *schema.get("allOf", ())]
        ]
        for keyword in filter(schema.__contains__, ("anyOf", "oneOf")):
            covers.append(
                set().union(*(_kinds(document, one, key, known, budget) for one in schema[keyword]))
            )
        budget.spend(sum(map(len, covers)) // 4)
        known[id(schema)] = min(covers, key=lambda kinds: sum(value is ... for _, value in kinds))
    return known[id(schema)]
