"""The one pass that rewrites a standard schema into keywords that llguidance follows exactly."""

import collections
import contextlib
import itertools
import json
from collections.abc import Iterator

from jaxsample._grammar.budget import Budget
from jaxsample._grammar.schemas.exact_numbers import with_exact_numbers
from jaxsample._grammar.schemas.formats import FORMAT_PATTERNS, LLGUIDANCE_FORMATS
from jaxsample._grammar.schemas.number_ranges import fractional_bounds, with_all_spellings
from jaxsample._grammar.schemas.one_of import tags_of
from jaxsample._grammar.schemas.paths import Path, faults_at
from jaxsample._grammar.schemas.patterns import literal, plain_pattern, with_standard_spaces
from jaxsample._grammar.schemas.standard import StandardSchema, copies_budget, types_of
from jaxsample._grammar.schemas.walk import (
    DEPENDENT,
    UNEVALUATED,
    Object,
    Subschema,
    listed_values,
    map_subschemas,
    parts_of,
    target_of,
    with_parts,
)
from jaxsample._grammar.terminal_size import check_regex

# The mask could not steer an output towards these at all, so most outputs would end with an error.
_REFUSED = ("not", "if", "contains", *DEPENDENT, *UNEVALUATED)
_WITHOUT_EFFECT_ALONE = ("then", "else", "minContains", "maxContains")
_MAX_LISTED_KEYS = 500  # More are too wide for the parser, and become a pattern.
_MAX_COUNTED_KEYS = 16  # To have one of them, llguidance writes the object out for each.
_MAX_UNIQUE_VALUES = 4  # These have 65 orders.
_MAX_SETS = 16  # That are written out so. With many more, llguidance would refuse the schema as too large.
_JOIN_STEPS = 20_000  # Enough to join a short pattern to a length of some tens.


class MaskSchema:
    """What llguidance gets. Raises SchemaError for a schema that it would get wrong, or be slow on.

    Attributes:
        document: The schema.
        unmasked: The keywords that it leaves to the guard, in whole or in part.
        subschemas: Each object in the document that stands for one of the user's, with the path of that.
        definition_paths: The same path for each of its `$defs`, by name.
    """

    def __init__(self, standard: StandardSchema, budget: Budget) -> None:
        self.unmasked: set[str] = set()
        self.subschemas: list[tuple[Path, Object]] = []
        self.definition_paths: dict[str, Path] = {}
        self._standard, self._root, self._budget = standard, standard.document, budget
        self._copies = copies_budget(self._root)
        self._sets_left = _MAX_SETS
        self._has_integers = '"integer"' in json.dumps(self._root)
        self._fractions = fractional_bounds(standard.subschemas)
        self._references = {(id(self._root), frozenset[str]()): "#"}
        self._pending: collections.deque[tuple[str, Object, frozenset[str]]] = collections.deque()

        self.document = self._rewrite(self._root, frozenset())
        definitions = {}
        while self._pending:
            name, target, tags = self._pending.popleft()
            definitions[name] = self._rewrite(target, tags)
        self.document |= {"$defs": definitions} if definitions else {}

    def _reference(self, target: Object, tags: frozenset[str]) -> str:
        """A target is rewritten for each set of tags, since llguidance cannot add to a recursive one."""
        if (key := (id(target), tags)) not in self._references:
            self._copies.spend(len(repr(target)))
            name = str(len(self._references))
            self._references[key] = f"#/$defs/{name}"
            self.definition_paths[name] = self._standard.paths[id(target)]
            self._pending.append((name, target, tags))
        return self._references[key]

    def _rewrite(self, given: Object, tags: frozenset[str]) -> Object:
        """`tags` are those of each `oneOf` that this is an alternative of, or a part of one."""
        path = self._standard.paths.get(id(given), ())
        with faults_at(path):
            schema = self._with_tags(self._without_refused(given), tags)
            own_tags: frozenset[str] = frozenset()
            if "oneOf" in schema:
                own_tags, is_exact = tags_of(self._root, schema["oneOf"], self._budget)
                self.unmasked.update([] if is_exact else ["oneOf"])
            if "$ref" in schema:
                schema["$ref"] = self._reference(target_of(self._root, schema["$ref"]), tags)
            schema = self._with_key_names(self._with_unique_items(schema))

            def rewrite_inner(keyword: str, _key: object, inner: Subschema) -> Subschema:
                if isinstance(inner, bool) or id(inner) not in self._standard.paths:
                    return inner  # We have made it, and it is ready.
                inner_tags = {"allOf": tags, "anyOf": tags, "oneOf": tags | own_tags}.get(
                    keyword, frozenset()
                )
                return self._rewrite(inner, inner_tags)

            schema = _one_of_as_any_of(map_subschemas(schema, rewrite_inner))
            schema = with_exact_numbers(schema, may_be_integer=self._has_integers)
            schema = with_all_spellings(schema, self._fractions, may_be_integer=self._has_integers)
            schema = self._with_plain_strings(self._with_followable_counts(schema))
        self.subschemas.append((path, schema))
        return schema

    def _without_refused(self, given: Object) -> Object:
        schema = {key: value for key, value in given.items() if key not in ("$defs", *_WITHOUT_EFFECT_ALONE)}
        if schema.get("not") in ({}, True):  # This is how zod writes `never`.
            return {"enum": []}
        for keyword in filter(given.__contains__, _REFUSED):
            if not self._standard.options.get("lenient"):
                raise ValueError(f"the keyword {keyword!r} cannot be enforced while the output is written")
            self.unmasked.add(keyword)
            del schema[keyword]
        return schema

    def _with_tags(self, schema: Object, tags: frozenset[str]) -> Object:
        own = [key for key in schema.get("properties", ()) if key in tags]
        own = [key for key in own if listed_values(self._root, schema["properties"][key], self._budget)]
        required = [*dict.fromkeys([*schema.get("required", ()), *own])]
        return {"type": "object"} | schema | {"required": required} if own else schema

    def _with_unique_items(self, schema: Object) -> Object:
        """A few possible items are written out in each order. The guard finds a repeat among others."""
        if not schema.pop("uniqueItems", False):
            return schema
        values = listed_values(self._root, schema.get("items", True), self._budget)
        if values is None or "prefixItems" in schema:
            self.unmasked.add("uniqueItems")
            return schema
        schema["maxItems"] = min(schema.get("maxItems", len(values)), len(values))
        is_few = len(values) <= _MAX_UNIQUE_VALUES and all(values.count(value) == 1 for value in values)
        if not (is_few and self._sets_left and schema.get("type") == "array"):
            self.unmasked.add("uniqueItems")
            return schema
        self._sets_left -= 1
        lengths = range(schema.get("minItems", 0), schema["maxItems"] + 1)
        orders = [[*order] for length in lengths for order in itertools.permutations(values, length)]
        self._budget.spend(len(repr(orders)))
        return with_parts(schema, [with_exact_numbers({"enum": orders}, may_be_integer=self._has_integers)])

    def _with_key_names(self, schema: Object) -> Object:
        """`propertyNames` becomes `properties` where it lists the names, and else `patternProperties`."""
        names = schema.pop("propertyNames", True)
        if names in (True, {}, {"type": "string"}):
            return schema
        self.unmasked.add("propertyNames")
        value, listed = schema.get("additionalProperties", True), schema.get("properties", {})
        keys = listed_values(self._root, names, self._budget) if names and "string" in types_of(names) else []
        if keys is None:
            patterns = [*self._patterns_for(names)]
        else:
            keys = [key for key in keys if isinstance(key, str)]
            self._budget.spend(len(repr(keys)))
            if len(keys) <= _MAX_LISTED_KEYS and "patternProperties" not in schema:
                value = value if isinstance(value, bool) else {"$ref": self._reference(value, frozenset())}
                members = {key: listed[key] for key in listed if key in keys}
                members |= {key: value for key in keys if key not in listed}
                return schema | {"properties": members, "additionalProperties": False}
            patterns = [f"^(?:{'|'.join(map(literal, keys))})$" if keys else r"[^\s\S]"]
        if listed or not patterns or ("patternProperties" in schema and isinstance(value, dict)):
            return schema
        if (
            "patternProperties" in schema
        ):  # Its writer means no other keys, as for pydantic's `dict[constr, T]`.
            by_pattern = {
                self._joined([own, *patterns]): one for own, one in schema["patternProperties"].items()
            }
        else:
            by_pattern = {self._joined(patterns): value}
        schema.pop("patternProperties", None)  # llguidance joins the two only if no `allOf` stands between.
        schema.pop("additionalProperties", None)
        return schema | {"patternProperties": by_pattern, "additionalProperties": False}

    def _patterns_for(self, names: Subschema) -> Iterator[str]:
        """Patterns that a key must match, with those that say the most first."""
        parts = [*parts_of(self._root, names, ("allOf",))]
        self._budget.spend(len(parts))
        formats = [FORMAT_PATTERNS[part["format"]] for part in parts if part.get("format") in FORMAT_PATTERNS]
        yield from [part["pattern"] for part in parts if "pattern" in part] or formats
        least = max(part.get("minLength", 0) for part in parts)
        most = min((part["maxLength"] for part in parts if "maxLength" in part), default=None)
        if least or most is not None:
            yield rf"^[\s\S]{{{least},{'' if most is None else max(most, least)}}}$"

    def _joined(self, patterns: list[str]) -> str:
        """A key can have only one pattern. If these cannot be joined, the guard checks all but the first."""
        self._budget.spend(len(patterns[0]) + _JOIN_STEPS // 2 * (len(patterns) > 1))
        with contextlib.suppress(ValueError):
            return plain_pattern(patterns, Budget(_JOIN_STEPS, ""))
        return patterns[0]

    def _with_followable_counts(self, schema: Object) -> Object:
        """llguidance counts an object's keys only if it has no optional ones, or is to have one of those."""
        required = schema.get("required", ())
        optional = len({*schema.get("properties", ())} - {*required})
        least = schema.get("minProperties", 0) - len(required)
        most = schema["maxProperties"] - len(required) if "maxProperties" in schema else None
        is_closed = schema.get("additionalProperties") is False and "patternProperties" not in schema
        is_one = is_closed and least <= 1 and (most == 1 or (most is None and optional <= _MAX_COUNTED_KEYS))
        if not optional or (least <= 0 and most is None) or is_one:
            return schema
        self.unmasked.add("minProperties")
        return {key: value for key, value in schema.items() if key not in ("minProperties", "maxProperties")}

    def _with_plain_strings(self, schema: Object) -> Object:
        def checked(pattern: str) -> str:
            check_regex(pattern)
            return with_standard_spaces(pattern)

        if "pattern" in schema:
            schema["pattern"] = checked(schema["pattern"])
        if "patternProperties" in schema:
            schema["patternProperties"] = {
                checked(key): one for key, one in schema["patternProperties"].items()
            }
        if "format" not in schema or schema["format"] in LLGUIDANCE_FORMATS:
            return schema
        if (name := schema.pop("format")) not in FORMAT_PATTERNS:
            self.unmasked.add("format")
            return schema
        exact = {"pattern": FORMAT_PATTERNS[name]}
        return with_parts(schema, [exact]) if "pattern" in schema else schema | exact


def _one_of_as_any_of(schema: Object) -> Object:
    if "oneOf" in schema and "anyOf" in schema:
        return with_parts(schema, [{"anyOf": schema.pop("oneOf")}])
    return {("anyOf" if keyword == "oneOf" else keyword): value for keyword, value in schema.items()}
