"""A user's schema of any draft, in the one form that the mask and the guard start from.

That form is draft 2020-12, with only the keywords that assert something, in the user's order. Each is well
formed, and bears on the type beside it. Each reference is `#` or points into the root's `$defs`. Patterns are
in the syntax of Rust's `regex` crate.
"""

import collections
import re
from collections.abc import Callable, Mapping
from typing import Any

from jaxsample._core.extras import import_extra
from jaxsample._grammar.budget import Budget
from jaxsample._grammar.schemas.exact_numbers import SIDES, is_number
from jaxsample._grammar.schemas.formats import STANDARD_FORMATS
from jaxsample._grammar.schemas.paths import Path, faults_at
from jaxsample._grammar.schemas.patterns import plain_pattern, plain_patterns
from jaxsample._grammar.schemas.walk import DEPENDENT, LISTED, NAMED, ONE, Object, Subschema, with_parts

_MAX_SUBSCHEMAS = 20_000
_MAX_COPIES = 8  # The target of each reference is copied, and targets can be inside each other.
_ROOT = "json-schema:///"
_MARK = "\0"
_DRAFT = re.compile(r"https?://json-schema\.org/(?:draft-0([467])|draft/(2019|2020)-\d\d)/schema#?")
_FIRST_DRAFT = {
    **dict.fromkeys(("contains", "propertyNames"), 6),
    **dict.fromkeys(("if", "then", "else"), 7),
    **dict.fromkeys(("dependentRequired", "dependentSchemas", "minContains", "maxContains"), 2019),
    **dict.fromkeys(("unevaluatedItems", "unevaluatedProperties", "$recursiveRef"), 2019),
    **dict.fromkeys(("prefixItems", "$dynamicRef"), 2020),
}

_TYPES = ("null", "boolean", "number", "integer", "string", "array", "object")
_BOUNDS = (*SIDES[1], *SIDES[-1])
_COUNTS = [end + what for end in ("min", "max") for what in ("Length", "Items", "Properties", "Contains")]
_KEYWORDS_OF_TYPE = {
    "number": (*_BOUNDS, "multipleOf"),
    "string": ("minLength", "maxLength", "pattern", "format"),
    "array": (
        *("items", "prefixItems", "minItems", "maxItems", "uniqueItems", "unevaluatedItems"),
        *("contains", "minContains", "maxContains"),
    ),
    "object": (
        *(*NAMED, "additionalProperties", "unevaluatedProperties", "propertyNames"),
        *("required", "minProperties", "maxProperties"),
    ),
}
_TYPE_OF_KEYWORD = {keyword: name for name, keywords in _KEYWORDS_OF_TYPE.items() for keyword in keywords}


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _is_types(value: Any) -> bool:
    return value in _TYPES or (_is_names(value) and bool(value) and {*value} <= {*_TYPES})


# What each keyword's value must be, and the test of that.
_FORMS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    **dict.fromkeys(_BOUNDS, ("a number", is_number)),
    **dict.fromkeys(_COUNTS, ("a count", lambda value: is_number(value) and value >= 0 and not value % 1)),
    **dict.fromkeys(("pattern", "format", "$ref"), ("a string", lambda value: isinstance(value, str))),
    **dict.fromkeys((*LISTED, "enum"), ("a list", lambda value: isinstance(value, list))),
    **dict.fromkeys(NAMED, ("an object", lambda value: isinstance(value, dict))),
    **dict.fromkeys((*ONE, "const"), ("", lambda _value: True)),
    "type": (f"one or more of {', '.join(_TYPES)}", _is_types),
    "multipleOf": ("a number other than 0", lambda value: is_number(value) and value != 0),
    "required": ("a list of names", _is_names),
    "uniqueItems": ("true or false", lambda value: isinstance(value, bool)),
}


class StandardSchema:
    """The standard form of one schema. Raises SchemaError if it has none.

    Attributes:
        document: That form.
        subschemas: Every object in it that stands for one of the user's.
        paths: Where each of those is in the user's schema, by `id`.
        options: llguidance's options, from the schema's `x-guidance`.
    """

    def __init__(self, schema: Any, budget: Budget) -> None:
        self.subschemas: list[Object] = []
        self.paths: dict[int, Path] = {}
        schema = {"allOf": [schema]} if isinstance(schema, bool) else schema
        self.options = schema.get("x-guidance", {})
        if not isinstance(self.options, dict):
            raise ValueError("x-guidance must be an object")
        self._budget = budget
        self._copies = copies_budget(schema)
        self._originals: list[tuple[Object, Path]] = []
        self._found: dict[tuple[str, str], str | bool] = {}  # For each reference that has been looked up.
        self._references = {0: "#"}  # By the target's index in `_originals`.
        self._pending: collections.deque[tuple[str, int, Any, int]] = collections.deque()

        marked = self._marked(schema, ())
        if not _DRAFT.fullmatch(str(marked.get("$schema"))):
            marked.pop("$schema", None)
        library = import_extra("jsonschema_rs", "structured")
        # Nothing is fetched. Any other document seems to be empty, and a reference to it is refused below.
        resolver = library.Registry([(_ROOT, marked)], retriever=lambda _uri: {}).resolver(_ROOT)
        self.document = self._copy_object(schema, (), resolver.lookup("#").resolver, _draft_of(schema, 2020))
        definitions = self.document["$defs"] = {}
        while self._pending:  # A chain of references may be longer than Python can recurse.
            name, index, resolver, draft = self._pending.popleft()
            target, path = self._originals[index]
            definitions[name] = self._copy_object(target, path, resolver, _draft_of(target, draft))

    def _marked(self, value: Any, path: Path) -> Any:
        """A copy in which each object has its index. The resolver gives back objects with sorted keys."""
        if isinstance(value, dict):
            self._originals.append((value, path))
            mark = {_MARK: len(self._originals) - 1}
            return {key: self._marked(item, (*path, key)) for key, item in value.items()} | mark
        if isinstance(value, list):
            return [self._marked(item, (*path, index)) for index, item in enumerate(value)]
        return value

    def _reference(self, reference: str, resolver: Any, draft: int) -> str | bool:
        """A reference in the standard form, or the boolean schema that it points to."""
        key = (resolver.base_uri, reference)
        if key not in self._found:
            found = _look_up(resolver, reference)
            target = found and found.contents
            if isinstance(target, dict) and _MARK in target:
                self._copies.spend(len(repr(target)))
                if (index := target[_MARK]) not in self._references:
                    self._references[index] = f"#/$defs/{index}"
                    self._pending.append((str(index), index, found.resolver, draft))
                target = self._references[index]
            elif not isinstance(target, bool):
                raise ValueError(f"{reference} is no part of this schema, and no other document is fetched")
            self._found[key] = target
        return self._found[key]

    def _copy(self, schema: Any, path: Path, resolver: Any, draft: int) -> Subschema:
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            with faults_at(path):
                raise ValueError('a schema must be an object, such as {"type": "string"}')
        draft = _draft_of(schema, draft)
        own_id = schema.get("id" if draft == 4 else "$id")
        if isinstance(own_id, str) and not own_id.startswith("#") and (draft >= 2019 or "$ref" not in schema):
            # An id inside an unknown keyword is not found, and changes nothing.
            resolver = found.resolver if (found := _look_up(resolver, own_id)) else resolver
        return self._copy_object(schema, path, resolver, draft)

    def _copy_object(self, schema: Object, path: Path, resolver: Any, draft: int) -> Object:
        def inner(subschema: Any, *steps: str | int) -> Subschema:
            return self._copy(subschema, (*path, *steps), resolver, draft)

        copy: Object = {}
        also: list[Any] = []
        with faults_at(path):
            for keyword, value in _assertions(schema, draft).items():
                if keyword in ONE:
                    copy[keyword] = inner(value, keyword)
                elif keyword in LISTED:
                    items = [inner(item, keyword, index) for index, item in enumerate(value)]
                    copy[keyword] = items or [keyword in ("allOf", "prefixItems")]
                elif keyword in NAMED:
                    copy[keyword] = {}
                    for name, item in value.items():
                        item = {"required": item} if keyword in DEPENDENT and _is_names(item) else item
                        key = plain_pattern([name], self._budget) if keyword == "patternProperties" else name
                        copy[keyword][key] = inner(item, keyword, name)
                elif keyword == "pattern":
                    copy[keyword], *others = plain_patterns(value, self._budget)
                    also += [{"pattern": other} for other in others]
                elif keyword != "$ref":
                    copy[keyword] = value
                elif isinstance(target := self._reference(value, resolver, draft), str):
                    copy[keyword] = target
                else:
                    also.append(target)
            copy = with_parts(copy, also)
            for part in (copy, *filter(lambda part: isinstance(part, dict), also)):
                self.subschemas.append(part)
                self.paths[id(part)] = path
        if len(self.subschemas) > _MAX_SUBSCHEMAS:
            raise ValueError(f"it has over {_MAX_SUBSCHEMAS} subschemas")
        return copy


def copies_budget(schema: Any) -> Budget:
    """For the characters of a schema that are copied."""
    cause = f"its references point to over {_MAX_COPIES} times its own size, so use $defs"
    return Budget(_MAX_COPIES * len(repr(schema)) + 1000, cause)


def types_of(schema: Mapping[str, Any]) -> set[str]:
    """The types that a schema's own `type` allows. An integer is a number."""
    given = schema.get("type", _TYPES)
    return {name.replace("integer", "number") for name in ([given] if isinstance(given, str) else given)}


def _look_up(resolver: Any, reference: str) -> Any:
    try:
        return resolver.lookup(reference)
    except import_extra("jsonschema_rs", "structured").ReferencingError:
        return None


def _draft_of(schema: Object, outer: int) -> int:
    match = _DRAFT.fullmatch(str(schema.get("$schema")))
    return int(match[1] or match[2]) if match else outer


def _assertions(schema: Object, draft: int) -> Object:
    """The keywords of one level that assert something, in the newest spelling."""
    known = {key: value for key, value in schema.items() if _FIRST_DRAFT.get(key, 0) <= draft}
    if (dynamic := "$dynamicRef" if draft == 2020 else "$recursiveRef") in known:
        raise ValueError(f"{dynamic} is not supported, so use $ref")
    if isinstance(known.get("items"), list):
        known["prefixItems"] = known.pop("items")
        known |= {"items": known["additionalItems"]} if "additionalItems" in known else {}
    for inclusive, exclusive in SIDES.values():  # Draft 4's flags, which OpenAPI still uses.
        if isinstance(known.get(exclusive), bool) and known.pop(exclusive) and inclusive in known:
            known[exclusive] = known[inclusive]

    types = types_of(known if _is_types(known.get("type")) else {})
    kept: Object = {}
    for keyword, value in known.items():
        if keyword not in _FORMS or (keyword in _TYPE_OF_KEYWORD and _TYPE_OF_KEYWORD[keyword] not in types):
            continue
        form, is_well_formed = _FORMS[keyword]
        if not is_well_formed(value):
            raise ValueError(f"{keyword} must be {form}")
        if (keyword == "format" and value not in STANDARD_FORMATS) or (
            keyword == "uniqueItems" and not value
        ):
            continue
        if keyword in ("type", "required") and isinstance(value, list):
            value = [*dict.fromkeys(value)]
        kept[keyword] = int(value) if keyword in _COUNTS else abs(value) if keyword == "multipleOf" else value
    return kept
